"""onnxruntime's Python interface."""
