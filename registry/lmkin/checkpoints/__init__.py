"""Tensors on disk, one at a time, and folders written atomically. Only tensor data costs an import of torch."""
