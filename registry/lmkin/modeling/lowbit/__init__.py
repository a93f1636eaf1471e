"""A transformers model whose linear layers hold blocks."""
