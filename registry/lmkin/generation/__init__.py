"""From a model's name to its reply. `pipeline` is the way through. torch is imported only if the model needs it."""
