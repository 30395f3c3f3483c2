"""Time `hexlift inspect`, which imports, rewrites and lowers a model, on ever longer transformer-like graphs."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

PROGRAM = Path(__file__).resolve().parents[1] / "target/release/hexlift"
WIDTH = 16


def block(x: str, mask: str, index: int) -> list[onnx.NodeProto]:
    steps = [
        ("LayerNormalization", [x, "gain"]),
        ("MatMul", ["0", f"w{index}"]),
        ("Transpose", ["1"]),
        ("MatMul", ["1", "2"]),
        ("Add", ["3", mask]),
        ("Softmax", ["4"]),
        ("MatMul", ["5", "0"]),
        ("Gelu", ["6"]),
        ("Mul", ["7", "gain"]),
        ("Add", ["8", x]),
    ]
    return [
        helper.make_node(op, [f"b{index}.{name}" if name.isdigit() else name for name in inputs], [f"b{index}.{at}"])
        for at, (op, inputs) in enumerate(steps)
    ]


def model(count: int) -> onnx.ModelProto:
    rng, blocks = np.random.default_rng(0), count // 10
    weights = {f"w{index}": rng.normal(size=(WIDTH, WIDTH)) for index in range(blocks)}
    weights |= {"gain": rng.normal(size=WIDTH), "mask": np.triu(np.full((WIDTH, WIDTH), -np.inf), 1)}
    nodes = [node for index in range(blocks) for node in block(f"b{index - 1}.9", "mask", index)]
    first, last = (
        helper.make_tensor_value_info(f"b{at}.9", onnx.TensorProto.FLOAT, [WIDTH] * 2) for at in (-1, blocks - 1)
    )
    constants = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "chain", [first], [last], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def main() -> None:
    print("| Nodes | Seconds | Peak memory, MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path, peak = Path(folder, "chain.onnx"), Path(folder, "peak")
        for count in (6_250, 12_500, 25_000, 50_000):
            onnx.save(model(count), path)
            start = time.perf_counter()
            # A child of this process would count this one's memory too.
            command = ["time", "--format=%M", f"--output={peak}", os.fspath(PROGRAM), "inspect", os.fspath(path)]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            print(f"| {count:,} | {time.perf_counter() - start:.2f} | {int(peak.read_text()) / 1000:.0f} |", flush=True)


if __name__ == "__main__":
    main()
