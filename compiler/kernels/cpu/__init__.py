"""Vectorized, multi-threaded kernels for SSE4, AVX2, AVX-512 and NEON.

loading                           Widens, packs and transforms weights while a model loads.
preprocess                        From an image's bytes to the model's input.
input_packing, microkernel        Building blocks of the convolutions.
transpose                         Transposes an elementwise kernel's operands in registers.
convolution                       Direct convolution and matrix products. Read this one first.
convolution_plan                  Its block sizes; `convolution_prefetch` is its prefetching.
winograd, winograd_transforms     Winograd convolution; `winograd_plan` chooses its tiles.
winograd_stem                     Winograd convolution of few channels, such as an image's.
paired_product, paired_weights    Large products with fewer multiplications, for AMD's Zen.
integer_dot, integer_microkernel  The int8 kernels' instructions, innermost loop and weights.
integer_convolution               Direct int8 convolution; `quantize` rounds floats to its input.
integer_winograd                  Exact int8 Winograd convolution.
integer_depthwise                 Depthwise int8 convolution.
sliding_window                    Pooling, and depthwise convolution of any type and window.
separable, separable_plan         Fast depthwise convolution, alone or fused with pointwise ones.
lines, reduction, cumulative      Reductions, softmax and scans.
normalization, attention          LayerNorm and its kin, and attention, each as one kernel.
sorting, nms, nonzero, roi_pool   TopK, Unique, NonMaxSuppression, NonZero and MaxRoiPool.
checks                            Run-time checks of indices and thresholds.
allocator, shape_arithmetic       Helpers that the vm executor's bytecode calls.
profiling                         The profiler's timer and peak-rate loop.
"""
