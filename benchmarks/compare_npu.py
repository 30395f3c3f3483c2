"""Print models' simulated NPU times in each precision, beside their floors and the peer's, and check the targets.

A model is NAME.onnx or NAME.EXPORTER.onnx, with NAME.input.npz beside it. It is calibrated on the folder
NAME.calibration if there is one, and else on that one sample. Brackets hold the number of operators that the simulation
has no cost for. The exit status is 1 if a model fails to compile or a target is missed.
"""

import argparse
import hashlib
import itertools
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from compare import NAMES, PROGRAM, Estimate, Failed, PeerEstimate, peer_estimate, precision_flags, simulate
from floor import PRECISIONS, count_work

HARD_MODELS = ["upscaler", "deberta", "fastvit", "mobilevit"]
FLOAT_BYTES = 4


@dataclass
class Model:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name.split(".")[0]

    @property
    def sample(self) -> Path:
        return self.path.with_name(f"{self.name}.input.npz")

    @property
    def calibration(self) -> Path:
        folder = self.path.with_name(f"{self.name}.calibration")
        return folder if folder.is_dir() else self.sample


@dataclass
class Result:
    """A model's times in each precision. One that failed, or was not asked for, is absent."""

    name: str
    ours: dict[str, Estimate] = field(default_factory=dict)
    peer: dict[str, PeerEstimate] = field(default_factory=dict)

    def to_peer(self, precision: str) -> float | None:
        if precision not in self.ours or precision not in self.peer:
            return None
        return self.ours[precision].us / self.peer[precision].us

    def to_own(self, narrow: str, wide: str) -> float | None:
        if narrow not in self.ours or wide not in self.ours:
            return None
        return self.ours[narrow].us / self.ours[wide].us


class Peer:
    """Its results, which a file can keep: it is slow, and its simulated times are the same in every run."""

    def __init__(self, file: Path | None, may_run: bool) -> None:
        self.file = file
        self.may_run = may_run
        self.results = json.loads(file.read_text()) if file and file.exists() else {}

    def estimate(self, model: Model, precision: str) -> PeerEstimate | None:
        flags = precision_flags(precision, model.calibration)
        result = self.kept(model, precision, lambda: asdict(peer_estimate(model.path, *flags)))
        return PeerEstimate(**result) if result else None

    def kept(self, model: Model, what: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any] | None:
        with model.path.open("rb") as content:
            key = f"{model.name} {what} {hashlib.file_digest(content, 'sha256').hexdigest()[:16]}"
        if key not in self.results and self.may_run:
            try:
                self.results[key] = measure()
            except Failed as failure:
                print(failure, file=sys.stderr)
                self.results[key] = None
            self.save()
        return self.results.get(key)

    def save(self) -> None:
        if self.file:
            partial = self.file.with_suffix(".partial")
            partial.write_text(json.dumps(self.results, indent=1) + "\n")
            partial.replace(self.file)


@dataclass
class Target:
    """A limit on an average of one ratio over a set of models."""

    title: str
    includes: Callable[[str], bool]
    ratio: Callable[[Result], float | None]
    average: Callable[[list[float]], float] = statistics.geometric_mean
    limit: float | None = None


def is_benchmark(name: str) -> bool:
    return name in NAMES + HARD_MODELS


def is_other(name: str) -> bool:
    return not is_benchmark(name)


def to_peer(precision: str) -> Callable[[Result], float | None]:
    return lambda result: result.to_peer(precision)


def to_own(narrow: str, wide: str) -> Callable[[Result], float | None]:
    return lambda result: result.to_own(narrow, wide)


TARGETS = [
    Target("fp16 / peer, the six", lambda name: name in NAMES, to_peer("fp16"), limit=0.52),
    Target("fp16 / peer, other families", is_other, to_peer("fp16")),
    Target("fp16 / peer, other families, median", is_other, to_peer("fp16"), statistics.median, limit=0.75),
    Target("w8a16 / peer, all", lambda _: True, to_peer("w8a16")),
    Target("w8a8 / peer, all", lambda _: True, to_peer("w8a8")),
    Target("w8a16 / fp16, the ten", is_benchmark, to_own("w8a16", "fp16"), limit=0.6),
    Target("w8a16 / fp16, other families", is_other, to_own("w8a16", "fp16"), limit=0.7),
    Target("w8a16 / fp16, other families, median", is_other, to_own("w8a16", "fp16"), statistics.median),
    Target("w8a8 / w8a16, the ten", is_benchmark, to_own("w8a8", "w8a16")),
    Target("w8a8 / w8a16, other families", is_other, to_own("w8a8", "w8a16")),
]


def time_cell(estimate: Estimate | None) -> str:
    if not estimate:
        return "none"
    return f"{estimate.us:,}" + (f" ({estimate.uncosted})" if estimate.uncosted else "")


def ratio_cell(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def placement_cell(peer: PeerEstimate | None) -> str:
    if not peer:
        return ""
    return "whole" if peer.is_whole() else f"{peer.partitions} partitions, {len(peer.on_cpu)} nodes on the CPU"


def measure(hexlift: Path, model: Model, precisions: list[str], flags: list[str], peer: Peer) -> Result:
    """Print a model's rows."""
    sample = dict(np.load(model.sample))
    work = count_work(model.path, sample)
    shapes = [f"--shape={name}={','.join(map(str, array.shape))}" for name, array in sample.items()]
    result = Result(model.name)
    wider = {narrow: wide for wide, narrow in itertools.pairwise(PRECISIONS)}
    for precision in precisions:
        try:
            result.ours[precision] = simulate(hexlift, model.path, precision, model.calibration, *shapes, *flags)
        except Failed as failure:
            print(failure, file=sys.stderr)
        if theirs := peer.estimate(model, precision):
            result.peer[precision] = theirs
        cells = [
            model.name,
            precision,
            time_cell(result.ours.get(precision)),
            f"{work.floor_us(precision, FLOAT_BYTES * work.io_elements):,.0f}",
            ratio_cell(result.to_own(precision, wider[precision])) if precision in wider else "",
            time_cell(theirs),
            ratio_cell(result.to_peer(precision)),
            placement_cell(theirs),
        ]
        print("|", " | ".join(cells), "|", flush=True)
    return result


def model_misses(result: Result, precisions: list[str]) -> list[str]:
    missed = [f"{precision} fails to compile" for precision in precisions if precision not in result.ours]
    for wide, narrow in itertools.pairwise(PRECISIONS):
        ratio = result.to_own(narrow, wide)
        if ratio and ratio > 1:
            missed.append(f"{narrow} takes {ratio:.3f} of {wide}")
    for precision, peer in result.peer.items():
        ratio = result.to_peer(precision)
        if ratio and ratio > 1 and peer.is_whole() and not peer.uncosted:
            missed.append(f"{precision} takes {ratio:.3f} of the peer")
    return [f"{result.name}: {miss}" for miss in missed]


def average_misses(results: list[Result]) -> list[str]:
    """Print the averages over the models that have both times."""
    print("\n| Ratio | Models | Geometric mean, or median | Target |\n|---|---|---|---|")
    missed = []
    for target in TARGETS:
        ratios = [ratio for result in results if target.includes(result.name) and (ratio := target.ratio(result))]
        if not ratios:
            continue
        average = target.average(ratios)
        print(f"| {target.title} | {len(ratios)} | **{average:.2f}** | {ratio_cell(target.limit)} |")
        if target.limit and average > target.limit:
            missed.append(f"{target.title}: {average:.3f} is over {target.limit}")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", help="ONNX files")
    parser.add_argument("--hexlift", type=Path, default=PROGRAM)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--tune", metavar="BUDGET", help="tune each model for this long, as in 5m")
    parser.add_argument(
        "--peer-results",
        type=Path,
        metavar="FILE",
        help="keep the peer's results here, and run it only for what is missing; delete the file when the peer changes",
    )
    parser.add_argument("--no-peer", action="store_true", help="do not run the peer, but use the results that are kept")
    args = parser.parse_args()
    precisions = [precision for precision in PRECISIONS if precision in args.precisions]
    flags = ["--tune", "--tune-budget", args.tune] if args.tune else []
    peer = Peer(args.peer_results, may_run=not args.no_peer)

    print("| Model | Precision | hexlift, µs | Floor, µs | To more bits | Peer, µs | To the peer | Peer's graph |")
    print("|---" * 8 + "|")
    results = [measure(args.hexlift.resolve(), Model(path.resolve()), precisions, flags, peer) for path in args.models]
    missed = [miss for result in results for miss in model_misses(result, precisions)]
    sys.exit("\n".join(missed + average_misses(results)) or None)


if __name__ == "__main__":
    main()
