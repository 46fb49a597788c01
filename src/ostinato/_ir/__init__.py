"""The languages of the compiler: sizes, scalar expressions, tensors and kernels."""
