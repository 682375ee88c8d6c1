"""From the simplified graph to kernels, and from kernels to a Relax function."""
