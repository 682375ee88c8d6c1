"""The kernels: TIR functions over strided views, with loops and vectors written out explicitly.

Tile sizes follow from the shapes and the target. Each entry imports only those listed above it.

views           `View`, a tensor as a storage with strides.
expressions     Helpers that build scalar and vector expressions.
memory          Registers, arrays and tensors inside a kernel.
runtime_errors  Raising an error from compiled code.
builder         `KernelBuilder`, through which every kernel is written.
epilogue        The fused elementwise work that a kernel applies before it stores a result.
window          Kernel size, stride, dilation and padding.
transcendental  Vectorized exp, log, tanh, erf, sigmoid, SiLU and GELU.
common/         Parts that CPU and GPU kernels share.
cpu/, gpu/      The kernels for each kind of processor.
portable/       Kernels that are written once for both, and the dispatch between the others.
"""
