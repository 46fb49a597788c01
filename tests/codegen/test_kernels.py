"""Every device gives the oracle's numbers, for kernels of every form and for every operator."""

import numpy as np
import pytest

from ostinato._api.providers import PROVIDERS, package
from ostinato._dtypes import DType
from tests.codegen import kernels
from tests.codegen.harness import check, check_operators, execute
from tests.codegen.kernels import KERNELS, OPERATOR_TYPES
from tests.codegen.wgsl.kernels import operator_groups


@pytest.fixture(scope="module")
def device(provider):
    (name,) = (name for name in PROVIDERS if PROVIDERS[name] == provider)
    return package(name).open_device({"use_tf32": "0"}, 2)


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_agrees_with_the_oracle(device, name):
    kernel, sizes = KERNELS[name]
    for n in sizes:
        check(device, kernel, n)


@pytest.mark.parametrize("dtype", OPERATOR_TYPES, ids=str)
def test_every_operator_at_awkward_values(device, dtype):
    is_webgpu = device.description.target.device == "webgpu"
    for kernel in operator_groups(dtype, device.description.emulated) if is_webgpu else [kernels.operators(dtype)]:
        check_operators(device, kernel)


def test_an_index_out_of_range_leaves_its_code_in_the_fault_word(device):
    kernel = kernels.gather(10)
    arrays = dict(zip(kernel.buffers, [np.uint8([3, 10]), np.ones(80, np.float32), np.zeros(16, np.float32)]))
    assert execute(device, kernel, arrays, 2)[1] != 0
    arrays[kernel.buffers[0]][1] = 9
    assert execute(device, kernel, arrays, 2)[1] == 0


def test_a_product_of_doubles_is_stored_channels_first(device):
    if device.description.target.device == "webgpu":
        pytest.skip("WebGPU has no float64")
    check(device, kernels.planar_product(DType.float64, 2, 3), 75)
