"""A user's file of examples: its records, their shapes, and the tokens that each trains."""
