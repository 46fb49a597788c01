"""Times the compiler on models of more and more layers. The time for a layer should not rise."""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx.parser

from benchmarks import timing
from ostinato._api.targets import targets_for
from ostinato._compiler.pipeline import compile_model
from ostinato._onnx.reader import read_model

WIDTH = 64
# Each has its input's type, a layer from `x#` to `y#`, and the shapes of that layer's weights.
KINDS = {
    "transformer": (
        f"float[batch, length, {WIDTH}]",
        """n# = LayerNormalization(x#, gain#)  q# = MatMul(n#, wq#)  k# = MatMul(n#, wk#)  v# = MatMul(n#, wv#)
        t# = Transpose<perm = [0, 2, 1]>(k#)  s# = MatMul(q#, t#)  p# = Softmax(s#)  a# = MatMul(p#, v#)
        r# = Add(x#, a#)  u# = MatMul(r#, up#)  g# = Gelu(u#)  d# = MatMul(g#, down#)  y# = Add(r#, d#)""",
        {"gain": (WIDTH,)} | dict.fromkeys(("wq", "wk", "wv", "up", "down"), (WIDTH, WIDTH)),
    ),
    "convolutions": (
        f"float[batch, {WIDTH}, height, width]",
        f"""d# = Conv<group = {WIDTH}, pads = [1, 1, 1, 1]>(x#, window#)  r# = Relu(d#)  m# = GlobalAveragePool(r#)
        g# = Sigmoid(m#)  s# = Mul(r#, g#)  c# = Conv(s#, w#, bias#)  y# = Add(x#, c#)""",
        {"window": (WIDTH, 1, 3, 3), "w": (WIDTH, WIDTH, 1, 1), "bias": (WIDTH,)},
    ),
}


def model_of(kind, layers):
    declared, layer, shapes = KINDS[kind]
    nodes = " ".join(layer.replace("y#", f"x{k + 1}").replace("#", str(k)) for k in range(layers))
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(f"{header} deep ({declared} x0) => ({declared} x{layers}) {{ {nodes} }}")
    random = np.random.default_rng(0)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(random.random(shape, np.float32), f"{name}{k}")
        for k in range(layers)
        for name, shape in shapes.items()
    )
    return model.SerializeToString()


def seconds(model, target):
    """Processor time, from the model's bytes to its Plan. Layers that are alike share their kernels' binaries."""
    start = time.process_time()
    compile_model(read_model(model), target, {})
    return time.process_time() - start


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--target", default="cpu", help="what to compile for, such as cuda:sm_90. It need not be here.")
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40, 400], help="the depths")
    parser.add_argument("--json", type=Path, help="writes the results to this file")
    arguments = parser.parse_args(command_line)
    target, results = targets_for([arguments.target], [])[0], {}
    for kind in KINDS:
        # The first compile imports the back end.
        seconds(model_of(kind, 1), target)
        results[kind] = {layers: seconds(model_of(kind, layers), target) for layers in arguments.layers}
    rows = [
        [kind, layers, f"{spent:.2f}", f"{1e3 * spent / layers:.1f}"]
        for kind, times in results.items()
        for layers, spent in times.items()
    ]
    timing.print_table(["model", "layers", "seconds", "ms a layer"], rows)
    timing.write_json(arguments.json, results=results)


if __name__ == "__main__":
    main()
