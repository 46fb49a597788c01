"""The shared kernels, and some more that reach CUDA's own ways with a few rows or queries."""

from ostinato._dtypes import DType
from ostinato._ir.operators import ZeroedRows
from ostinato._symbolic.term import substitute
from tests.codegen import kernels
from tests.codegen.kernels import HALF, attention, n, product, quantized_matmul

KERNELS = kernels.KERNELS | {
    "gemv": (product(HALF, HALF, rows=1, depth=570, batch=2), [0]),
    "signed_byte_product": (product(DType.int8, DType.int8, depth=150), [1, 9, 70]),
    "shallow_signed_byte_product": (product(DType.int8, DType.int8, rows=20, depth=5, constant=False), [0]),
    "one_row_of_bytes": (product(DType.uint8, DType.int8, rows=1, depth=70), [0]),
    "quantized_matmul_of_one_row": (substitute(quantized_matmul(HALF, 21, 384, 16, has_zeros=True), {n: 1}), [0]),
    "unpacked_matmul": (quantized_matmul(HALF, 21, 64, 32, has_zeros=True), [300]),
    "two_queries": (attention(HALF, queries=2, zeroed=ZeroedRows.NAN, reach=600), [0, 1, 90, 700]),
    "windowed_decoding": (kernels.windowed_attention(HALF, queries=2, reach=600), [0, 90, 330]),
    "deep_attention_of_five": (attention(DType.bfloat16, queries=5, depth=256), [40]),
}
# One of each way that the generator has to write a kernel.
SAMPLE = (
    "pointer_chase",
    *("attention_with_sink", "decoding_with_sink"),
    "signed_byte_product",
    "long_scan",
    *("storage", "indexing", "gather", "depthwise", "convolution", "first_convolution", "float32_product"),
    *(
        "byte_product",
        "free_product",
        "merged_products",
        "quantized_matmul",
        "byte_quantized_matmul",
        "grouped_quantized_matmul",
        "grouped_product",
        "long_normalisation",
        "reductions",
        "scan",
    ),
    *("attention", "float32_attention", "deep_attention_of_five", "quantized_matmul_of_one_row", "two_queries"),
    *("windowed_attention", "wide_attention", "wide_decoding"),
    *("partly_used_cache", "decoding_from_partly_used_cache"),
)
