"""Kernels: TIR functions over strided views, scheduled by rule."""
