"""How a model will run, and loading it that way. The plan imports torch only if it must."""
