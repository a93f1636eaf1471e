"""A model's weights in a transformers class: in float, in blocks, or as another tool packed them."""
