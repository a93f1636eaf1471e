"""The C kernels. Nothing here imports torch or transformers."""
