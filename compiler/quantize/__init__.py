"""Moves convolutions and matrix products to the integer kernels."""
