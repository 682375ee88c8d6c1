"""Generates the code that a GPU variant needs.

device_code  The entry point: the GPU's code and plan for a package.
source       CUDA C or OpenCL C from TIR. The dialect files define the helpers that it calls.
nvrtc        PTX and a cubin from CUDA C.
plugin/      The C code that launches kernels, which is linked into the host's library.
"""
