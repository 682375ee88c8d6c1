"""ONNX, which is both a source format and the form that every other format is converted to.

`importing` parses a file, and `old_opsets` and `nchwc` rewrite two kinds that only some runtimes
read. `class_labels` cuts off outputs that are text, and `graph` normalises any front end's graph
for the passes. `external_data` reads weights that are stored beside a model, `detaching` takes
large ones out of the proto, and `reference` runs ONNX Runtime.
"""
