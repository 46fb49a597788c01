"""Times a language model token by token, beside transformers on CUDA and beside onnxruntime on the CPU."""
