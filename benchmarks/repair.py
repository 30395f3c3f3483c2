"""Switch off each erratum's workaround, and see whether `compile` repairs the fault by itself, and in what time.

The models are the self-test's. The exit status is 1 if under 80% are repaired within ten times the plain build's time.
"""

import argparse
import json
import math
import re
import resource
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
    cpu_seconds: float
    report: dict[str, Any]


@dataclass
class Ratios:
    """A repaired build's times over the plain build's. That of processor time depends less on the machine's load."""

    wall: float
    cpu: float


NOT_REPAIRED = Ratios(math.inf, math.inf)


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def build(program: Path, arguments: list[str], disabled: list[str]) -> Build:
    command = [str(program), "compile", *arguments, "--disable-rule", ",".join(disabled), "--no-cache", "--json"]
    cpu_before = children_cpu_seconds()
    began = time.perf_counter()
    result = subprocess.run(command, capture_output=True, check=False)
    seconds = time.perf_counter() - began
    return Build(result.returncode == 0, seconds, children_cpu_seconds() - cpu_before, json.loads(result.stdout))


def measure(program: Path, case: Case, folder: Path) -> Ratios | None:
    """Print a row. Return None if no build fails."""
    for chip in CHIPS[:1] if case.precision == "fp16" else CHIPS:
        arguments = [*case.write(folder), "--soc", chip]
        repaired = build(program, arguments, [case.name])
        remedies = ", ".join(repair["remedy"] for repair in repaired.report.get("repairs", []))
        if repaired.passed and not remedies:
            continue
        plain = build(program, arguments, ["repair"])
        if not plain.passed:
            sys.exit(f"{case.name} fails for {chip} even with its workaround")
        ratios = Ratios(repaired.seconds / plain.seconds, repaired.cpu_seconds / plain.cpu_seconds)
        outcome = remedies if repaired.passed else "not repaired"
        figures = f"{plain.seconds:.2f} | {ratios.wall:.1f} | {ratios.cpu:.1f}"
        print(f"| `{case.name}` | {chip} | {outcome} | {figures} |", flush=True)
        return ratios if repaired.passed else NOT_REPAIRED
    print(f"| `{case.name}` | | passes verification as it is | | | |", flush=True)
    return None


def summarize(clock: str, ratios: list[float], total: int) -> float:
    """Print a line, and return the share of all errata that is repaired in time."""
    in_time = sum(ratio <= MOST_RATIO for ratio in ratios)
    print(
        f"By {clock} time, a repair takes a median of {statistics.median(ratios):.1f} times the plain build, and at "
        f"most {max(ratios):.1f}. Within {MOST_RATIO:.0f} times: {in_time}, which is {in_time / total:.0%} of all."
    )
    return in_time / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the errata to try; by default all")
    parser.add_argument("--program", type=Path, default=ROOT / "target/release/hexlift")
    arguments = parser.parse_args()
    chosen = [case for case in cases() if not arguments.names or case.name in arguments.names]

    print("| Erratum | Chip | Remedy | Plain build, s | Wall ratio | Processor ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        measured = [measure(arguments.program, case, Path(folder)) for case in chosen]
    failing = [ratios for ratios in measured if ratios is not None]
    repaired = [ratios for ratios in failing if ratios is not NOT_REPAIRED]
    print(f"\n{len(failing)} of {len(chosen)} fail without their workaround, and {len(repaired)} are repaired.")
    if not repaired:
        sys.exit(1)
    share = summarize("wall", [ratios.wall for ratios in repaired], len(chosen))
    summarize("processor", [ratios.cpu for ratios in repaired], len(chosen))
    sys.exit(share < LEAST_SHARE)


if __name__ == "__main__":
    main()
