"""Small forms for the large tensors that ``sightpack check`` needs.

A ``pattern`` generates an input. A ``sketch`` stands for an expected output, and ``residues`` for
a sketch's levels or the input of a DPU region. ``hashing`` gives them random bytes and digests that
are the same on every machine. What these modules compute is part of the package format, and must
never change.
"""
