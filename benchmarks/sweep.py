"""Looks for cliffs: runs single operations at seeded shapes and layouts, and lists those furthest from their floors."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks import options, timing
from benchmarks.cases import relative_error
from benchmarks.floors import CEILINGS
from benchmarks.runtimes.sessions import import_onnxruntime, ostinato_session
from ostinato import profiler

# TF32 products are within this, and a wrong answer is not.
TOLERANCE = 5e-3


class Draw:
    """Builds one model, node by node, with its feed."""

    def __init__(self, seed, elements):
        self.random, self.elements = np.random.default_rng(seed), elements
        self.feed, self.weights, self.nodes = {}, {}, []

    def size(self, low, high):
        """Evenly in the logarithm, and a multiple of 8 half of the time."""
        size = round(math.exp(self.random.uniform(math.log(low), math.log(max(high, low)))))
        return size - size % 8 if size > 8 and self.random.random() < 0.5 else size

    def shape(self, rank):
        """Of about `elements` elements, dealt unevenly among the axes."""
        return [self.size(*[self.elements**share] * 2) for share in self.random.dirichlet([0.7] * rank)]

    def choice(self, *values):
        return values[self.random.integers(len(values))]

    def input(self, array):
        self.feed[name := f"x{len(self.feed)}"] = array
        return name

    def weight(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def tensor(self, *shape):
        """An input of this shape, whose axes lie in another order in memory half of the time."""
        order = self.random.permutation(len(shape)) if self.random.random() < 0.5 else np.arange(len(shape))
        name = self.input(self.normal(*(shape[axis] for axis in order)))
        return name if list(order) == sorted(order) else self.node("Transpose", name, perm=np.argsort(order).tolist())

    def indices(self, limit, *shape):
        """Spread evenly, or mostly the same few."""
        skewed = (self.random.zipf(1.5, shape) - 1) % limit
        return self.input(self.choice(self.random.integers(limit, size=shape), skewed))

    def node(self, operator, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{number}" for number in range(outputs)]
        self.nodes.append(onnx.helper.make_node(operator, inputs, names, **attributes))
        return names[0]

    def model(self):
        helper = onnx.helper
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feed.items()
        ]
        weights = [onnx.numpy_helper.from_array(array, name) for name, array in self.weights.items()]
        result = helper.make_empty_tensor_value_info(self.nodes[-1].output[0])
        graph = helper.make_graph(self.nodes, "sweep", inputs, [result], weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10).SerializeToString()

    def __str__(self):
        def call(node):
            values = (f"{each.name}={onnx.helper.get_attribute_value(each)}" for each in node.attribute)
            return f"{node.op_type}({', '.join(values)})".removesuffix("()")

        arrays = (*self.feed.values(), *(each for each in self.weights.values() if each.ndim > 1))
        small = (str(each.tolist()) for each in self.weights.values() if each.dtype == np.int64)
        return " ".join([*map(call, self.nodes), *("×".join(map(str, each.shape)) for each in arrays), *small])


def pointwise(draw):
    shape = draw.shape(3)
    draw.node("Add", draw.tensor(*shape), draw.tensor(*(draw.choice(size, size, 1) for size in shape)))


def transpose(draw):
    rank = draw.choice(2, 3, 4)
    order = np.roll(np.arange(rank), draw.random.integers(1, rank)).tolist()
    draw.node("Transpose", draw.input(draw.normal(*draw.shape(rank))), perm=order)


def gather(draw):
    count, width = draw.shape(2)
    rows = draw.size(2, 2 * count)
    draw.node("Gather", draw.tensor(rows, width), draw.indices(rows, count))


def reduction(draw):
    axes = draw.choice([0], [1], [2], [0, 1], [1, 2], [0, 2], [0, 1, 2])
    draw.node(draw.choice("ReduceSum", "ReduceMax"), draw.tensor(*draw.shape(3)), draw.weight(axes))


def argmax(draw):
    draw.node("ArgMax", draw.tensor(*draw.shape(2)), axis=draw.choice(0, 1))


def softmax(draw):
    draw.node("Softmax", draw.tensor(*draw.shape(3)), axis=draw.choice(0, 1, 2))


def group_normalization(draw):
    batch, groups, members = draw.size(1, 4), draw.size(1, 32), draw.size(1, 40)
    channels = groups * members
    x = draw.tensor(batch, channels, max(draw.elements // (batch * channels), 2))
    scale, bias = (draw.weight(draw.normal(channels)) for _ in range(2))
    draw.node("GroupNormalization", x, scale, bias, num_groups=groups)


def scan(draw):
    draw.node("CumSum", draw.tensor(*draw.shape(2)), draw.weight(draw.choice(0, 1)))


def top_k(draw):
    rows, size = sorted(draw.shape(2), reverse=draw.random.random() < 0.3)
    draw.node("TopK", draw.tensor(rows, size), draw.weight([draw.size(1, min(size, 1000))]), outputs=2)


def scatter(draw):
    count, width = draw.shape(2)
    rows = draw.size(2, 2 * count)
    x, updates = draw.input(draw.normal(rows, width)), draw.tensor(count, width)
    draw.node("ScatterND", x, draw.indices(rows, count, 1), updates, reduction=draw.choice("none", "add", "max"))


def product(draw):
    sizes = [draw.elements]
    while max(sizes) > 2 * draw.elements or len(sizes) == 1:
        batch, rows, depth, columns = (draw.size(1, draw.elements**power) for power in (0.7, 0.6, 0.9, 0.6))
        sizes = [batch * rows * depth, batch * depth * columns, batch * rows * columns]
    is_weight = draw.random.random() < 0.5
    right = draw.weight(draw.normal(depth, columns)) if is_weight else draw.tensor(batch, depth, columns)
    draw.node("MatMul", draw.tensor(batch, rows, depth), right)


def convolution(draw):
    rank, width, step = draw.choice(1, 2, 2, 3), draw.choice(1, 3, 3, 5), draw.choice(1, 1, 2)
    groups = draw.choice(1, 1, draw.size(2, 128))
    members, filters = (draw.size(1, 128 // groups) for _ in range(2))
    side = max(round((draw.elements / (4 * groups * max(members, filters))) ** (1 / rank)), width)
    operator = draw.choice("Conv", "Conv", "ConvTranspose")
    channels = (groups * filters, members) if operator == "Conv" else (groups * members, filters)
    x, weights = draw.tensor(1, groups * members, *[side] * rank), draw.weight(draw.normal(*channels, *[width] * rank))
    draw.node(operator, x, weights, group=groups, strides=[step] * rank, pads=[width // 2] * 2 * rank)


def image(draw, growth=1):
    """Of a size that leaves about `elements` once it has grown."""
    channels = draw.size(1, min(256, draw.elements // 256))
    side = max(math.sqrt(draw.elements / channels / growth), 4)
    return draw.tensor(1, channels, *(draw.size(0.7 * side, 1.4 * side) for _ in range(2))), channels


def depthwise(draw):
    (x, channels), width, step = image(draw, 4), draw.choice(3, 3, 5, 7, 13), draw.choice(1, 1, 2)
    weights = draw.weight(draw.normal(channels, 1, width, width))
    draw.node("Conv", x, weights, group=channels, strides=[step] * 2, pads=[width // 2] * 4)


def pool(draw):
    width, step = draw.choice((2, 2), (3, 2), (3, 1), (5, 1), (9, 1))
    geometry = {"kernel_shape": [width] * 2, "strides": [step] * 2, "pads": [(width - 1) // 2] * 4}
    draw.node(draw.choice("MaxPool", "AveragePool"), image(draw)[0], **geometry)


def pad(draw):
    amounts = draw.weight([0, 0, *draw.random.integers(1, 3, 2)] * 2)
    draw.node("Pad", image(draw)[0], amounts, mode=draw.choice("constant", "edge", "reflect", "wrap"))


def resize(draw):
    scale, mode = draw.choice(0.5, 0.75, 1.5, 2, 4), draw.choice("nearest", "linear", "cubic")
    draw.node(
        "Resize", image(draw, max(scale, 1) ** 2)[0], "", draw.weight(np.float32([1, 1, scale, scale])), mode=mode
    )


def grid_sample(draw):
    x, channels = image(draw)
    grid = draw.input(draw.normal(1, 16, max(draw.elements // (16 * channels), 1), 2) / 2)
    draw.node("GridSample", x, grid, mode=draw.choice("linear", "nearest"))


def pixel_shuffle(draw):
    block, channels = draw.choice(2, 2, 3, 4), draw.size(1, 32)
    side = block * max(round(math.sqrt(draw.elements / channels) / block**2), 1)
    x = draw.tensor(1, channels * block**2, side, side)
    draw.node(draw.choice("DepthToSpace", "SpaceToDepth"), x, blocksize=block)


def attention(draw):
    heads, width = draw.size(1, 16), draw.size(8, 160)
    queries, keys = (draw.size(1, min(draw.elements // (heads * width), 2048)) for _ in range(2))
    logits = draw.node("MatMul", draw.tensor(heads, queries, width), draw.tensor(heads, width, keys))
    weights = draw.node("Softmax", draw.node("Mul", logits, draw.weight(np.float32(width**-0.5))))
    draw.node("MatMul", weights, draw.tensor(heads, keys, width))


FORMS = {
    form.__name__: form
    for form in (
        *(pointwise, transpose, gather, reduction, argmax, softmax, group_normalization),
        *(scan, top_k, scatter, product, convolution, depthwise, attention),
        *(pool, pad, resize, grid_sample, pixel_shuffle),
    )
}


@dataclass(frozen=True)
class Timed:
    """A kernel's least time, and its work, for one run."""

    microseconds: float
    flops: float
    nbytes: float

    def floor(self, ceilings):
        return max(self.flops / ceilings.operations["fp32"], self.nbytes / ceilings.memory, ceilings.launch, 0.1)


def kernels_of(session, feed, rounds):
    def below(frame):
        metrics = frame["metrics"]
        if "min_time (ns)" in metrics and not frame["children"]:
            work = (metrics.get(name, 0) / rounds for name in ("flops", "bytes"))
            yield Timed(metrics["min_time (ns)"] / 1e3 * metrics["count"] / rounds, *work)
        for child in frame["children"]:
            yield from below(child)

    with tempfile.TemporaryDirectory() as folder:
        profile = profiler.start(str(Path(folder, "sweep")))
        for _ in range(rounds):
            session.run(None, feed)
        tree = profiler.get(profile)[0]
        profiler.finalize(profile)
    return list(below(tree))


def measure(draw, settings, rounds):
    """The floor is that of one kernel, which does all the operations and moves what the largest one does."""
    model, ceilings = draw.model(), CEILINGS[settings.device]
    session = ostinato_session(model, settings)
    peer = import_onnxruntime().InferenceSession(model, providers=["CPUExecutionProvider"])
    got, expected = (each.run(None, draw.feed)[0].astype(float) for each in (session, peer))
    session.run(None, draw.feed)
    kernels = kernels_of(session, draw.feed, rounds)
    whole = Timed(*map(sum, zip(*((k.microseconds, k.flops) for k in kernels))), max(k.nbytes for k in kernels))
    slowest = max(kernels, key=lambda kernel: kernel.microseconds)
    return {
        "over floor": whole.microseconds / whole.floor(ceilings),
        "µs": whole.microseconds,
        "floor, µs": whole.floor(ceilings),
        "kernels": len(kernels),
        "slowest, µs": slowest.microseconds,
        "its floor, µs": slowest.floor(ceilings),
        "error": relative_error(got, expected) if expected.any() else float(got.any()),
    }


def main(command_line=None):
    parser = options.parser(__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS), help="the kinds of operation")
    parser.add_argument("--cases", type=int, default=4, help="how many are drawn of each kind")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first case of each kind")
    parser.add_argument("--elements", type=int, default=1 << 20, help="about how many a case's tensors have")
    parser.add_argument("--worst", type=int, default=20, help="how many cases are listed")
    parser.set_defaults(threads=1)
    arguments = parser.parse_args(command_line)
    results = {}
    with options.empty_cache():
        for name in arguments.forms:
            for seed in range(arguments.seed, arguments.seed + arguments.cases):
                FORMS[name](draw := Draw([seed, *name.encode()], arguments.elements))
                results[f"{name} {seed}: {draw}"] = measure(draw, options.settings(arguments), arguments.rounds)
    wrong = [case for case, row in results.items() if not row["error"] <= TOLERANCE]
    worst = sorted(results, key=lambda case: (case not in wrong, -results[case]["over floor"]))[: arguments.worst]
    rows = [[*(f"{value:.3g}" for value in results[case].values()), case] for case in worst]
    timing.print_table([*results[worst[0]], arguments.device], rows)
    timing.write_json(arguments.json, results=results)
    return int(bool(wrong))


if __name__ == "__main__":
    raise SystemExit(main())
