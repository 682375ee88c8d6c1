"""TensorFlow and Keras: their files, and their graphs as ONNX."""
