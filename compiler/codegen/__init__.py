"""Turns a lowered `Program` into the code that a package holds.

bytecode/  Relax VM bytecode that allocates memory and calls the kernels.
objects    Compiles each host kernel with LLVM.
library    Gathers the objects of the kernels and the bytecode.
linker     Links the objects into a shared library.
gpu/       CUDA or OpenCL code for the GPU kernels, and the plug-in that launches them.
"""
