"""Many requests at once: behind OpenAI's protocol (`server`), or from a file (`batch`)."""
