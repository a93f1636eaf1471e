"""A checkpoint's weights as lazy tensors, with one file for each encoding. Only float data costs an import of torch."""
