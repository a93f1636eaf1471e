"""Many requests at once, behind OpenAI's protocol."""
