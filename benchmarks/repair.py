"""Switch off each erratum's workaround, and see whether `compile` repairs the fault by itself, and in what time.

The models are the self-test's. The exit status is 1 if under 80% are repaired within ten times the plain build's time.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

ROOT = Path(__file__).resolve().parents[1]
LEAST_SHARE = 0.8
MOST_RATIO = 10.0
# An erratum is tried on the first of these that shows its fault.
CHIPS = ["SM8650", "QCS6490"]
# Without repair, nothing stops a compiler that hangs.
HANG_SECONDS = 30.0
DTYPES = {"f16": "float16", "f32": "float32", "i32": "int32", "i64": "int64", "u8": "uint8"}


class Case:
    """A line of `src/selftest/errata.txt`. `cases.txt` beside it explains the notation."""

    def __init__(self, line: str) -> None:
        head, nodes = line.split(": ", 1)
        self.name, self.precision = head.split()
        self.rng = np.random.default_rng(0)
        self.inputs: dict[str, NDArray[Any]] = {}
        self.constants: list[Any] = []
        self.nodes = [self.node(text, number) for number, text in enumerate(nodes.split(" | "), 1)]

    def node(self, text: str, number: int) -> Any:
        operator, *words = text.split()
        attributes = dict(word.split("=") for word in words if re.match(r"\w+=", word))
        operands = [self.operand(word) for word in words if not re.match(r"\w+=", word)]
        values = {name: attribute(text) for name, text in attributes.items()}
        return helper.make_node(operator, operands, [f"%{number}"], f"{operator}_{number}", **values)

    def constant(self, array: NDArray[Any]) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def operand(self, word: str) -> str:
        typed = re.fullmatch(r"(\$?)(\w+)\[(.*)\](.*)", word)
        if word == "_":
            return ""
        if word.startswith("%"):
            return word
        if not typed:
            return self.constant(np.array(attribute(word), np.float32 if "." in word else np.int64))
        is_constant, code, sizes, values = typed.groups()
        dtype = np.dtype(DTYPES[code])
        shape = [int(size) for size in sizes.split(",")]
        if values.startswith("="):
            return self.constant(np.array([float(value) for value in values[1:].split(",")], dtype).reshape(shape))
        reach = 8.0 if dtype.kind != "f" else 0.5 if is_constant else 2.0
        low, high = map(float, values[1:].split("..")) if values else (-reach, reach)
        count = math.prod(shape)
        spread = self.rng.permutation(low + (high - low) * (np.arange(count) + 0.5) / count)
        array = (spread if dtype.kind == "f" else np.floor(spread)).astype(dtype).reshape(shape)
        if is_constant:
            return self.constant(array)
        name = f"x{len(self.inputs)}"
        self.inputs[name] = array
        return name

    def write(self, folder: Path) -> list[str]:
        """Write the model and its sample, and return the arguments that compile it."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.inputs.items()
        ]
        output = onnx.ValueInfoProto(name=self.nodes[-1].output[0])
        graph = helper.make_graph(self.nodes, self.name, inputs, [output], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=10)
        path, sample = folder / f"{self.name}.onnx", folder / f"{self.name}.npz"
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        np.savez(sample, allow_pickle=False, **self.inputs)
        quantizing = [] if self.precision == "fp16" else ["--precision", self.precision, "--calibration", str(sample)]
        return [str(path), "--input", str(sample), "-o", str(path.with_suffix(".bin")), *quantizing]


def attribute(text: str) -> Any:
    if text.startswith("("):
        return [int(number) for number in text.strip("()").split(",")]
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?[\d.]+", text) else text


def cases() -> list[Case]:
    lines = (ROOT / "src/selftest/errata.txt").read_text().splitlines()
    return [Case(line) for line in lines if line and not line.startswith("#")]


@dataclass
class Build:
    passed: bool
    seconds: float
    report: dict[str, Any]


def build(program: Path, arguments: list[str], disabled: list[str], timeout: float | None = None) -> Build:
    switches = [word for name in disabled for word in ("--disable-rule", name)]
    command = [str(program), "compile", *arguments, *switches, "--no-cache", "--json"]
    began = time.perf_counter()
    try:
        result = subprocess.run(command, capture_output=True, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        return Build(False, time.perf_counter() - began, {})
    return Build(result.returncode == 0, time.perf_counter() - began, json.loads(result.stdout))


def measure(program: Path, case: Case, folder: Path) -> float | None:
    """Print a row. Return the ratio of the times, which is infinite with no repair, or None if no build fails."""
    for chip in CHIPS[:1] if case.precision == "fp16" else CHIPS:
        arguments = [*case.write(folder), "--soc", chip]
        if build(program, arguments, [case.name, "repair"], HANG_SECONDS).passed:
            continue
        plain = build(program, arguments, ["repair"])
        if not plain.passed:
            sys.exit(f"{case.name} fails for {chip} even with its workaround")
        repaired = build(program, arguments, [case.name])
        ratio = repaired.seconds / plain.seconds
        remedies = ", ".join(repair["remedy"] for repair in repaired.report.get("repairs", []))
        outcome = remedies if repaired.passed else "not repaired"
        print(f"| `{case.name}` | {chip} | {outcome} | {plain.seconds:.2f} | {ratio:.1f} |", flush=True)
        return ratio if repaired.passed else math.inf
    print(f"| `{case.name}` | | passes verification as it is | | |", flush=True)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the errata to try; by default all")
    parser.add_argument("--program", type=Path, default=ROOT / "target/release/hexlift")
    arguments = parser.parse_args()
    chosen = [case for case in cases() if not arguments.names or case.name in arguments.names]

    print("| Erratum | Chip | Remedy | Plain build, s | Times as long |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        measured = [measure(arguments.program, case, Path(folder)) for case in chosen]
    failing = [ratio for ratio in measured if ratio is not None]
    repaired = [ratio for ratio in failing if math.isfinite(ratio)]
    in_time = [ratio for ratio in repaired if ratio <= MOST_RATIO]
    print(f"\n{len(failing)} of {len(chosen)} fail without their workaround, and {len(repaired)} are repaired.")
    if repaired:
        print(
            f"That takes a median of {statistics.median(repaired):.1f} times as long, and at most {max(repaired):.1f}."
        )
    print(f"Repaired within {MOST_RATIO:.0f} times: {len(in_time)}, which is {len(in_time) / len(chosen):.0%} of all.")
    sys.exit(len(in_time) < LEAST_SHARE * len(chosen))


if __name__ == "__main__":
    main()
