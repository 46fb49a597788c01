"""torch.compile, with frozen weights and channels last, inside a CUDA graph that includes the copies."""

import torch
import torch._inductor.config

from benchmarks import models


def capture(function):
    """A CUDA graph of a function, and the function's result, which each replay writes again."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def compile_model(case, device, mode=None):
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = True
    torch._inductor.config.freezing = True
    model = models.build(case.model).to(device, models.torch_type(case), memory_format=torch.channels_last)
    return torch.compile(model, mode=mode)


def open_autotuned(case, settings):
    return open_compiled(case, settings, "max-autotune-no-cudagraphs")


def open_compiled(case, settings, mode=None):
    compiled = compile_model(case, "cuda", mode)
    inputs = {name: torch.from_numpy(array).pin_memory() for name, array in case.feed().items()}

    def compute():
        return compiled(**{name: tensor.to("cuda", non_blocking=True) for name, tensor in inputs.items()})

    first = compute()
    output = torch.empty(first.shape, dtype=first.dtype, pin_memory=True)
    graph, _ = capture(lambda: output.copy_(compute(), non_blocking=True))
    staged, result = {name: tensor.numpy() for name, tensor in inputs.items()}, output.numpy()
    replay, synchronize = graph.replay, torch.cuda.current_stream().synchronize

    def run(feed):
        for name, array in feed.items():
            staged[name][...] = array
        replay()
        synchronize()
        return result.copy()

    # The graph holds bare addresses of the frozen weights.
    run.owner = compiled
    return run
