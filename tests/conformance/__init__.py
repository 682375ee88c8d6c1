"""ONNX's own node tests, and the page of operators that reports them."""
