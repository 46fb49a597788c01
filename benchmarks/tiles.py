"""Times CUDA's tiles for large products, fits their cost model, and shows what the model's choices lose."""

import argparse
import json
import os
import statistics
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks import timing
from ostinato._codegen.backend import backend_for, build
from ostinato._codegen.triton import large_tiles
from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.costs import Problem, Tile
from ostinato._codegen.triton.tiles import problem_of
from ostinato._compiler.schedule.products import product_bucket
from ostinato._devices import cuda
from ostinato._devices.device import Launch, Work
from ostinato._dtypes import DType
from ostinato._ir import schedule
from ostinato._ir.arithmetic import erf, greater
from ostinato._ir.kernel import Buffer, Contraction, Read, Size, Store
from ostinato._ir.scalar import Accumulator, inside_of
from ostinato._plan.plan import Slot
from ostinato._symbolic.dim import Axis, Symbol, evaluate
from ostinato._symbolic.index import extents, ravel, volume

TARGET, N, MEGABYTE = cuda.target_for("sm_90", {}), Size(0, Symbol("n")), 1 << 20
CHIP, HALF, FLOAT = Chip.of(TARGET), DType.float16, DType.float32


def dense(position, dtype, axes, constant=False):
    return Read(dtype.compute, (), Buffer(position, dtype, volume(axes), constant), ravel(axes, extents(axes)))


def product(rows, column, depth, left, finish):
    """With a bias, and then `finish(sum, residual)`."""
    dtype = left.buffer.dtype
    right, result = dense(1, dtype, (*depth, column), True), HALF if dtype is HALF else FLOAT
    total = Accumulator(dtype.compute).astype(FLOAT) + dense(2, result, (column,), True)
    place, residual = (dense(position, result, (*rows, column)) for position in (3, 4))
    return Contraction(
        (Store(place.buffer, place.offset, finish(total, residual)),), (), rows, (column,), depth, left, right
    )


def layer(columns, depth, dtype=HALF):
    """As in a transformer, the widest products have a GELU, and those that do not widen add a residual."""

    def finish(x, residual):
        return x * 0.5 * (1 + erf(x * 0.707)) if columns == 4 * depth else x + residual if columns <= depth else x

    i, k = Axis(N, "i"), Axis(depth, "k")
    return product((i,), Axis(columns, "j"), (k,), dense(0, dtype, (i, k)), finish), (
        197,
        400,
        700,
        1024,
        1500,
        2500,
        4096,
        12000,
    )


def convolution(channels, side):
    image, y, x, r, s, c = map(Axis, (N, side, side, 3, 3, channels), "nyxrsc")
    pixel, place = dense(0, HALF, (image, y, x, c)), (y + r - 1, x + s - 1)
    left = Read(
        FLOAT, inside_of(place, (side, side)), pixel.buffer, ravel((image, *place, c), (N, side, side, channels))
    )
    kernel = product((image, y, x), Axis(channels, "j"), (r, s, c), left, lambda total, _: greater(total, 0))
    return kernel, sorted({-(-rows // side**2) for rows in (1500, 3000, 8000, 25000, 60000)})


def kernels():
    widths = [(768, 768), (2304, 768), (3072, 768), (768, 3072), (1536, 384), (384, 1536), (2048, 512), (512, 512)]
    yield from (layer(*each) for each in [*widths, (512, 128), (256, 1024), (4096, 4096)])
    yield from (
        layer(*each, dtype) for each in [(768, 768), (3072, 768), (2048, 2048)] for dtype in (FLOAT, DType.int8)
    )
    yield from (convolution(*each) for each in [(64, 56), (128, 28), (256, 14), (320, 32), (512, 7)])


def measure():
    """Each sample is a chain of launches, whose weights are not in the cache."""
    backend, device, jobs = backend_for(TARGET), cuda.open_device({}, 0), []
    for kernel, sizes in kernels():
        buckets = {n: replace(product_bucket(kernel), rows=evaluate(volume(kernel.rows), {"n": n})) for n in sizes}
        problems = {n: problem_of(kernel, bucket, backend.chip) for n, bucket in buckets.items()}
        for tile in large_tiles.tiles(problems[sizes[-1]], backend.chip):
            variant = backend.emit(schedule.Launch(kernel), tile, "product", kernel.buffers, False)
            jobs.append((kernel, tile, variant, problems))
    binaries = list(build([variant.program for _, _, variant, _ in jobs], TARGET, os.cpu_count()))
    queue, noise = device.queue(), np.random.default_rng(0).normal(0, 0.1, 128 * MEGABYTE).astype(np.float16)
    table, fault, *memories = (device.allocate(nbytes, Slot("scratch")) for nbytes in (4, 4, *[noise.nbytes] * 5))
    for memory in memories:
        queue.write(memory, noise)
    for (kernel, tile, variant, problems), binary in zip(jobs, binaries):
        (loaded,) = device.load([variant.program], [binary])
        nbytes = -(-kernel.right.buffer.size * kernel.right.buffer.dtype.itemsize // MEGABYTE) * MEGABYTE
        for n, problem in problems.items():
            count = 4 if problem.rows * problem.columns * problem.depth > 1e10 else 16
            copies = (
                SimpleNamespace(address=memories[1].address + k * nbytes % (128 * MEGABYTE)) for k in range(count)
            )
            grid, used = (evaluate(variant.grid[0], {"n": n}),), len(kernel.buffers)
            launches = [Launch(loaded, grid, (memories[0], copy, *memories[2:used]), ()) for copy in copies]
            queue.write(table, np.int32([n]))
            record = queue.record(Work(launches, table, fault))
            once, twice = (min(replays(queue, record, times) for _ in range(2)) for times in (1, 2))
            yield problem, tile, (twice - once) / count * 1e6


def replays(queue, record, count):
    queue.finish()
    return timing.seconds(lambda: queue.replay(record), count) + timing.seconds(queue.finish)


def fit(samples):
    from scipy.optimize import least_squares

    def errors(factors):
        costs = large_tiles.Costs(*(factors * large_tiles.FITTED).tolist())
        return np.log([large_tiles.microseconds(problem, tile, CHIP, costs) / time for problem, tile, time in samples])

    found = least_squares(errors, np.ones(len(large_tiles.FITTED)), bounds=(0, np.inf), loss="soft_l1", f_scale=0.08)
    return large_tiles.Costs(*(float(f"{cost:.3g}") for cost in found.x * large_tiles.FITTED))


def losses(samples, costs):
    """For each problem, the time of the tile that the model chooses over that of the best."""
    for problem, group in groupby(sorted(samples, key=lambda each: str(each[0])), lambda each: each[0]):
        times = {tile: time for _, tile, time in group}
        yield times[min(times, key=lambda tile: large_tiles.microseconds(problem, tile, CHIP, costs))] / min(
            times.values()
        )


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="a JSON file of times. Unless it exists, the card fills it")
    path = parser.parse_args(command_line).samples
    if not path.exists():
        path.write_text(json.dumps([(asdict(problem), asdict(tile), time) for problem, tile, time in measure()]))
    samples = [(Problem(**problem), Tile(**tile), time) for problem, tile, time in json.loads(path.read_text())]
    samples = [each for each in samples if large_tiles.suit(each[0], CHIP) and each[2] > 0]
    for costs in large_tiles.FITTED, fit(samples):
        lost = list(losses(samples, costs))
        print(f"{costs}\n  takes {statistics.mean(lost):.3f} times the best tile's time, at worst {max(lost):.2f}")


if __name__ == "__main__":
    main()
