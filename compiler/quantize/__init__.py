"""Precisions other than fp32: fp16 for GPUs, and int8 for CPUs.

``precisions`` is the table that ``--precision`` chooses from. ``fp16`` picks the layers that use
fp16. ``int8`` quantizes a float model, and ``prequantized`` finds the integer layers of a model
that arrives quantized.

For int8, ``layers`` finds the layers that the integer kernels can compute, and ``families`` finds
the tensors that must share a zero point. ``calibration`` chooses the scales, and ``rounding`` the
weights, whose errors cancel by the input's ``correlation``. ``rewrite`` changes the graph, and
``epilogues`` shortens its arithmetic. ``accuracy`` measures noise, and ``agreement`` compares
results.
"""
