"""The compiler's graph form: an onnx-ir graph whose shapes may hold symbolic dimensions.

Front ends produce this form, the passes rewrite it, and lowering reads it. Each module here imports
only those listed above it.

dims         Arithmetic on static and symbolic dimensions.
shapes       How symbolic dimensions and run-time checks are stored in a graph.
values       Read-only helpers on values and nodes.
spilling     Keeping large weights in temporary files.
elementwise  Each elementwise operator, declared once as a formula.
probing      Evaluating elementwise nodes on sample numbers.
operators    The sets of operators, including the core that back ends implement.
editing      Fresh names, attributes and node removal.
inference/   The output shapes of one node, and its value where that is known at compile time.
builder      `Builder`, which adds typed nodes, and the functions that apply rewrite rules.
dead_nodes   Dead code elimination.
regions      Replacing part of a graph by a call to an accelerator.
"""
