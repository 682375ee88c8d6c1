"""Lowers a simplified graph to a `Program`: kernel calls on strided views, in execution order.

graph       `lower_graph`, the entry point.
fusion      Groups elementwise nodes with their producer; `tir_math` evaluates their formulas.
stitching/  Joins the groups of a normalization or of an attention into one CPU kernel.
operators/  One function for each other operator, which chooses its kernels.
context     `Lowering`, which those functions receive. It extends `builder`'s `ProgramBuilder`.
narrowing   Finds the 8-bit or 16-bit form in which weights are stored.
packing     Puts weights in the order in which kernels read them.
schedules   Per-layer overrides from tuning and precision checks.
placement   Writes results directly into their Concat or model output.
residency   Splits a GPU program between the host and the device, and inserts the copies.
program     The result: `Program` and its steps.
"""
