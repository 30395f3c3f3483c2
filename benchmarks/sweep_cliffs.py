"""Hold the simulated NPU time of operators and common blocks against their floors, in each precision.

A lone block would spend its time on converting and transposing the graph's floats. So each stands in a frame: a layer
from 8 channels before it, and one to 8 channels after it. The two layers of a shape are also timed with nothing between
them, and half of that is subtracted for each side. The NPU overlaps the block with its frame, so a time that is no
more than the frame's is rough, and may be 0. The floor is that of the block alone, with inputs and outputs as wide as
its activations, or as floats where they are the model's own.

Each cell is the block's time / its floor in µs, and in brackets the operators that the simulation has no cost for.
The exit status is 1 if a case is marked: over ten times its floor, slower with fewer bits, or failing to compile.
"""

import argparse
import itertools
import math
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from blocks import CASES, Border, Case
from compare import PROGRAM, Estimate, Failed, simulate
from floor import PRECISIONS, count_work
from graph_builder import Graph, Shape, Value

FRAME_CHANNELS = 8
CLIFF = 10
# A difference counts from this share and this many microseconds on, for a smaller one may be the frame's.
SLOWER = 1.1
RESOLUTION_US = 20


def open_frame(shape: Shape, border: Border) -> Value:
    """Begin a graph, and return a value of this shape. The input has its channels last, as the NPU holds them."""
    if border is Border.APP:
        return Graph(shape).input
    if border is Border.LINEAR:
        return Graph((*shape[:-1], FRAME_CHANNELS)).input.linear(shape[-1])
    batch, channels, *sizes = shape
    last = len(shape) - 1
    return Graph((batch, *sizes, FRAME_CHANNELS)).input.transpose(0, last, *range(1, last)).conv(channels)


def close_frame(x: Value, border: Border) -> Value:
    if border is Border.APP:
        return x
    if border is Border.LINEAR:
        return x.linear(FRAME_CHANNELS)
    return x.conv(FRAME_CHANNELS).transpose(0, *range(2, len(x.shape)), 1)


@dataclass
class Sweep:
    hexlift: Path
    folder: Path
    precisions: list[str]
    timeout: int
    frames: dict[tuple[Path, str], int] = field(default_factory=dict)

    def save(self, name: str, output: Value) -> Path:
        model = self.folder / f"{name}.onnx"
        model.write_bytes(output.graph.serialize(output))
        np.savez(model.with_suffix(".input.npz"), allow_pickle=False, **output.graph.sample)
        return model

    def simulate(self, model: Path, precision: str) -> Estimate:
        return simulate(self.hexlift, model, precision, model.with_suffix(".input.npz"), timeout=self.timeout)

    def frame_us(self, shape: Shape, border: Border, precision: str) -> float:
        """The time of one side of a frame."""
        if border is Border.APP:
            return 0
        output = close_frame(open_frame(shape, border), border)
        model = self.save(f"frame-{border.name.lower()}-{'x'.join(map(str, shape))}", output)
        if (model, precision) not in self.frames:
            self.frames[model, precision] = self.simulate(model, precision).us
        return self.frames[model, precision] / 2

    def check(self, case: Case) -> list[str]:
        """Print a case's row, and return its marks."""
        alone = case.block(Graph(case.shape).input)
        work = count_work(alone.graph.serialize(alone), alone.graph.sample)
        sides = [(case.shape, case.before), (alone.shape, case.after)]
        floats = sum(math.prod(shape) for shape, border in sides if border is Border.APP)
        framed = close_frame(case.block(open_frame(case.shape, case.before)), case.after)
        model = self.save(case.name, framed)
        cells = []
        marks = []
        times = {}
        for precision in self.precisions:
            try:
                whole = self.simulate(model, precision)
                frame = sum(self.frame_us(shape, border, precision) for shape, border in sides)
            except Failed as failure:
                print(failure, file=sys.stderr)
                cells.append("")
                marks.append(f"{precision} {failure.verdict}")
                continue
            time = times[precision] = max(whole.us - frame, 0)
            io_bytes = 4 * floats + PRECISIONS[precision].activation_bytes * (work.io_elements - floats)
            floor = work.floor_us(precision, io_bytes)
            cells.append(f"{time:,.0f} / {floor:,.0f}" + (f" ({whole.uncosted})" if whole.uncosted else ""))
            if time > CLIFF * floor + RESOLUTION_US:
                marks.append(f"{precision} at {time / floor:.0f} floors")
        for wide, narrow in itertools.pairwise(PRECISIONS):
            if wide in times and narrow in times and times[narrow] > SLOWER * times[wide] + RESOLUTION_US:
                marks.append(f"{narrow} slower than {wide}")
        print("|", " | ".join([case.name, *cells, "; ".join(marks)]), "|", flush=True)
        return marks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("filters", nargs="*", help="run the cases whose names contain one of these")
    parser.add_argument("--hexlift", type=Path, default=PROGRAM)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--timeout", type=int, default=60, help="seconds for each compilation")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave each NAME.onnx and NAME.input.npz here")
    args = parser.parse_args()
    cases = [case for case in CASES if not args.filters or any(part in case.name for part in args.filters)]
    if not cases:
        parser.error("no case has such a name")

    print("| Case |", *(f"{precision} |" for precision in args.precisions), "Marks |")
    print("|---" * (len(args.precisions) + 2) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        sweep = Sweep(args.hexlift.resolve(), folder, args.precisions, args.timeout)
        marked = [case for case in cases if sweep.check(case)]
    sys.exit(f"{len(marked)} of {len(cases)} cases are marked" if marked else None)


if __name__ == "__main__":
    main()
