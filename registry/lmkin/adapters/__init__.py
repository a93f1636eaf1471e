"""What a saved adapter is: its config, its tensors under every spelling, and the record of its base."""
