"""LoRA and QLoRA: the builders, and the way from a file of examples to an adapter."""
