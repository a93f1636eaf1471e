"""How well a model predicts a file, and how far it is from another model."""
