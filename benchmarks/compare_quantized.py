"""Quantize the exported models with hexlift and with the peer, print the tables, and check the targets.

It compares the noise and the time of the whole job; compare_npu.py has the simulated times. Run make_samples.py first.
The exit status is 1 if a target is missed.
"""

import argparse
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime as ort
from compare import HERE, NAMES, PROGRAM, Command, Pair, precision_flags, run, wall_seconds
from numpy.typing import NDArray

Floats = NDArray[np.float32]

WALL_TARGET = 0.5
# The emulator is slow, so the noise is measured on the first few test samples.
NOISE_SAMPLES = {"resnet18": 6, "deeplabv3": 1}
DEFAULT_NOISE_SAMPLES = 4
# The chips, and the fraction of the test samples that must get the float model's label at w8a16.
TASKS = {"resnet18": (["QCS6490", "SM8650"], 0.9), "distilbert-sst2": (["SM8650"], 0.98)}


@dataclass
class Case:
    hexlift: Path
    model: Path
    precision: str
    folder: Path

    def flags(self) -> Command:
        return precision_flags(self.precision, self.model.with_suffix(".calibration"))

    def ours(self, soc: str) -> Command:
        # A .pte costs what a .bin does, and shows that the format takes a quantized graph.
        rest: Command = ["--no-verify", "--no-cache", "--soc", soc, "-o", self.folder / f"{soc}.pte"]
        return [self.hexlift, "compile", self.model, *self.flags(), *rest]

    def peer(self) -> Command:
        return [sys.executable, HERE / "peer_compile.py", self.model, self.folder / "peer.onnx", *self.flags()]

    def samples(self, count: int | None = None) -> Path:
        copy = Path(tempfile.mkdtemp(dir=self.folder))
        for file in sorted(self.model.with_suffix(".test").glob("*.npz"))[:count]:
            shutil.copy(file, copy)
        return copy

    def on_cpu(self, samples: Path) -> Floats:
        session = ort.InferenceSession(self.model)
        return np.stack([session.run(None, dict(np.load(file)))[0] for file in sorted(samples.iterdir())])

    def emulated(self, command: Command, like: Floats) -> Floats:
        """Run a command whose last argument is the file for its outputs."""
        run([*command, self.folder / "outputs.npz"])
        outputs: Floats = next(iter(np.load(self.folder / "outputs.npz").values()))
        return outputs.reshape(like.shape)

    def run_ours(self, soc: str, samples: Path) -> Command:
        return [self.hexlift, "run", self.folder / f"{soc}.pte", "--input", samples, "-o"]


def snr_db(actual: Floats, expected: Floats) -> float:
    return float(10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum()))


def compare(case: Case, emulate: bool) -> list[str]:
    """Print a row, and return the targets that it misses."""
    case.model.read_bytes()  # Into the page cache, for both.
    wall = Pair(wall_seconds(case.ours("SM8650")), wall_seconds(case.peer()))
    checks = [("time", wall.ratio() <= WALL_TARGET)]
    noise = ""
    if emulate:
        samples = case.samples(NOISE_SAMPLES.get(case.model.stem, DEFAULT_NOISE_SAMPLES))
        expected = case.on_cpu(samples)
        run_peer: Command = [sys.executable, HERE / "peer_run.py", case.folder / "peer.onnx", samples]
        ours = snr_db(case.emulated(case.run_ours("SM8650", samples), expected), expected)
        peer = snr_db(case.emulated(run_peer, expected), expected)
        checks.append(("signal-to-noise ratio", ours >= peer))
        noise = f"**{ours:.1f}** / {peer:.1f}"
    name = f"{case.model.stem}, {case.precision}"
    print(f"| {name} | {noise} | {wall.cell(1)} |", flush=True)
    return [f"{name}: the {what} misses its target" for what, holds in checks if not holds]


def agreement(case: Case) -> list[str]:
    socs, target = TASKS[case.model.stem]
    samples = case.samples()
    missed = []
    expected = case.on_cpu(samples)
    for soc in socs:
        run(case.ours(soc))
        same = case.emulated(case.run_ours(soc, samples), expected).argmax(-1) == expected.argmax(-1)
        print(f"{case.model.stem} for {soc}: {same.sum()} of {same.size} have the float model's label", flush=True)
        if same.mean() < target:
            missed.append(f"{case.model.stem} for {soc}: under {target:.0%} agree")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder that export_models.py wrote")
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--hexlift", type=Path, default=PROGRAM)
    parser.add_argument("--no-emulation", action="store_true", help="leave out the accuracy, which takes hours")
    args = parser.parse_args()

    print("| Model | Signal to noise, dB | Whole job, s |\n|---|---|---|")
    steps = [(name, precision, False) for name in args.names for precision in ("w8a8", "w8a16")]
    steps += [(name, "w8a16", True) for name in args.names if name in TASKS and not args.no_emulation]
    missed = []
    for name, precision, is_task in steps:
        with tempfile.TemporaryDirectory() as folder:
            case = Case(args.hexlift.resolve(), args.models.resolve() / f"{name}.onnx", precision, Path(folder))
            missed += agreement(case) if is_task else compare(case, not args.no_emulation)
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
