"""From a graph of tensors to kernels and the memory that they use."""
