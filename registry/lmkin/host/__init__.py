"""The registry: which plugins there are, which of them owns a model, and where its files lie."""
