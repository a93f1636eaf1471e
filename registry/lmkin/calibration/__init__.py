"""Choosing a low-bit model's blocks by what its layers do to text, and not by the weights alone."""
