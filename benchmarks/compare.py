"""Run hexlift and the peer side by side on the exported models, print the table, and check the targets.

The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
PROGRAM = HERE.parent / "target/release/hexlift"
NAMES = ["resnet18", "mobilenet_v2", "wav2letter", "distilbert-sst2", "mobilebert", "deeplabv3"]
# The most that each model may take, and the most for their geometric mean. All but the error are ratios.
TARGETS = {"simulated NPU time": 1.0, "compile time": 0.8, "rebuild": 0.1, "peak memory": 1.0, "error": 0.02}
MEAN_TARGETS = {"simulated NPU time": 0.52, "compile time": 0.4}
TIMEOUT_STATUS = 124

Command = Sequence[str | Path]


@dataclass
class Pair:
    ours: float
    peer: float

    def ratio(self) -> float:
        return self.ours / self.peer

    def cell(self, digits: int) -> str:
        return f"{self.ours:,.{digits}f} / {self.peer:,.{digits}f} = **{self.ratio():.2f}**"


@dataclass
class Estimate:
    """The simulated time, and the number of operators that it leaves out for want of a cost."""

    us: int
    uncosted: int


@dataclass
class PeerEstimate(Estimate):
    partitions: int
    on_cpu: list[str]

    def is_whole(self) -> bool:
        return self.partitions == 1 and not self.on_cpu


class Failed(SystemExit):
    """A command failed. Unless it is caught, the benchmark ends with its output."""

    verdict = "fails"


class TimedOut(Failed):
    verdict = "times out"


def run(command: Command, timeout: int | None = None) -> str:
    """Run a command in an empty folder, and return what it printed."""
    if timeout:
        # Unlike subprocess's timeout, this also ends the command's children.
        command = ["timeout", str(timeout), *command]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        failure = TimedOut if timeout and result.returncode == TIMEOUT_STATUS else Failed
        raise failure(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def wall_seconds(command: Command) -> float:
    start = time.perf_counter()
    run(command)
    return time.perf_counter() - start


def record_peaks(pid: int, peaks: dict[int, int]) -> None:
    """Note the peak resident kilobytes of a process and its descendants."""
    try:
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                peaks[pid] = int(line.split()[1])
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            record_peaks(int(child), peaks)
    except (FileNotFoundError, ProcessLookupError):
        pass


def peak_megabytes(command: Command) -> float:
    """The sum of each process's own peak. Those need not coincide, so for several processes it is an upper bound."""
    peaks: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            record_peaks(process.pid, peaks)
            time.sleep(0.002)
    return sum(peaks.values()) / 1024


def rebuild_fraction(hexlift: Path, model: Path) -> float:
    """The time of an unchanged rebuild, as a fraction of the first build's. It empties the cache."""
    command: Command = [hexlift, "compile", model, "--no-verify", "--soc", "SM8650"]
    run([hexlift, "cache", "clear"])
    first = wall_seconds(command)
    return statistics.median(wall_seconds(command) for _ in range(3)) / first


def error_against_pytorch(hexlift: Path, model: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        binary, outputs = Path(folder, "model.bin"), Path(folder, "outputs.npz")
        run([hexlift, "compile", model, "--soc", "SM8650", "--no-verify", "-o", binary])
        run([hexlift, "run", binary, "--input", model.with_suffix(".input.npz"), "-o", outputs])
        got, expected = np.load(outputs), np.load(model.with_suffix(".expected.npz"))
        return max(float(np.abs(got[name] - expected[name]).max() / np.abs(expected[name]).max()) for name in expected)


def compile_json(
    hexlift: Path, model: Path, soc: str, *flags: str | Path, timeout: int | None = None
) -> dict[str, Any]:
    command: Command = [hexlift, "compile", model, "--no-verify", "--no-cache", "--json", "--soc", soc, *flags]
    report: dict[str, Any] = json.loads(run(command, timeout))
    return report


def precision_flags(precision: str, calibration: Path) -> Command:
    return [] if precision == "fp16" else ["--precision", precision, "--calibration", calibration]


def simulate(
    hexlift: Path, model: Path, precision: str, calibration: Path, *flags: str, timeout: int | None = None
) -> Estimate:
    report = compile_json(hexlift, model, "QCS9100", *precision_flags(precision, calibration), *flags, timeout=timeout)
    [output] = report["outputs"]
    return Estimate(output["estimated_us"], output["uncosted_ops"])


def peer_estimate(model: Path, *flags: str | Path, output: Path = Path("context.onnx")) -> PeerEstimate:
    printed = run([sys.executable, HERE / "peer_compile.py", model, output, "--estimate", *flags])
    # Qualcomm's libraries print to the same stream, before it and after.
    [summary] = re.findall(r'{"us".*}', printed)
    return PeerEstimate(**json.loads(summary))


def compare(hexlift: Path, model: Path, repeats: int) -> dict[str, float]:
    """Print a model's row, and return its figures."""
    ours: Command = [hexlift, "compile", model, "--no-verify", "--no-cache", "--soc", "SM8650"]
    peer: Command = [sys.executable, HERE / "peer_compile.py", model, "context.onnx"]

    # These runs come first, and also bring the files into the page cache for both.
    error = error_against_pytorch(hexlift, model)
    memory = Pair(peak_megabytes(ours), peak_megabytes(peer))
    # Taking turns spreads any drift of the machine over both.
    turns = [[wall_seconds(command) for command in (ours, peer)] for _ in range(repeats)]
    wall = Pair(*(statistics.median(times) for times in zip(*turns, strict=True)))
    rebuild = rebuild_fraction(hexlift, model)
    npu = Pair(compile_json(hexlift, model, "QCS9100")["outputs"][0]["estimated_us"], peer_estimate(model).us)
    cells = [model.stem, npu.cell(0), wall.cell(2), f"{rebuild:.3f}", memory.cell(0), f"{error:.2%}"]
    print("|", " | ".join(cells), "|", flush=True)
    return dict(zip(TARGETS, [npu.ratio(), wall.ratio(), rebuild, memory.ratio(), error], strict=True))


def misses(name: str, figures: dict[str, float], targets: dict[str, float]) -> list[str]:
    return [
        f"{name}: {metric} is {figures[metric]:.3f}, over {limit}"
        for metric, limit in targets.items()
        if not figures[metric] <= limit
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder that export_models.py wrote")
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--hexlift", type=Path, default=PROGRAM)
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each tool; the median is shown")
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"

    print("| Model | Simulated NPU time, µs | Compile time, s | Rebuild | Peak memory, MB | Error |")
    print("|---|---|---|---|---|---|")
    models = [args.models.resolve() / f"{name}.onnx" for name in args.names]
    rows = {model.stem: compare(args.hexlift.resolve(), model, args.repeats) for model in models}
    means = {metric: statistics.geometric_mean(row[metric] for row in rows.values()) for metric in MEAN_TARGETS}
    print("| Geometric mean |", *(f"**{mean:.2f}** |" for mean in means.values()), "| | |")
    missed = [miss for name, row in rows.items() for miss in misses(name, row, TARGETS)]
    sys.exit("\n".join(missed + misses("the geometric mean", means, MEAN_TARGETS)) or None)


if __name__ == "__main__":
    main()
