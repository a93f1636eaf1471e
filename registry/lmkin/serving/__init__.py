"""Many requests at once, behind the protocols that clients speak."""
