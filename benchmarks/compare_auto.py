"""Build the models of export_tasks.py with `--precision auto`, print them beside the peer's, and check the targets.

Each figure of accuracy is on NAME.test, against the float model. hexlift's is from `verify`. The peer's is that of its
QDQ model on ONNX Runtime's CPU, calibrated on the first 32 samples of NAME.calibration. Times on the NPU are simulated.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime as ort
from compare import PROGRAM, Command, Failed, PeerEstimate, peer_estimate, precision_flags
from compare_npu import Model, Peer, placement_cell, time_cell
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Sample = dict[str, NDArray[Any]]

METRICS = {"resnet18": "top1", "resnet50": "top1", "vit": "top1", "distilbert-sst2": "top1", "minilm": "cosine"}
LIMITS = {"top1": 0.97, "cosine": 0.99}
TIME_TARGET = 0.3
SEARCH_SECONDS = 600
PEER_PRECISIONS = ["w8a16", "w8a8"]
PEER_CALIBRATION_SAMPLES = 32


def load(file: Path) -> Sample:
    """Pixels are stored in float16, and the models take float32."""
    return {
        name: array.astype(np.float32) if array.dtype.kind == "f" else array for name, array in np.load(file).items()
    }


class Task(Model):
    @property
    def metric(self) -> str:
        return METRICS[self.name]

    @property
    def test(self) -> Path:
        return self.path.with_suffix(".test")

    def outputs(self, model: Path) -> list[Floats]:
        """For each test sample, the rows of the first output that are not padding."""
        options = ort.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if model != self.path:
            # Its fused products of 8-bit integers saturate on a CPU without VNNI, which the NPU's do not.
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = ort.InferenceSession(model, options)
        outputs = []
        for sample in map(load, sorted(self.test.glob("*.npz"))):
            output = session.run(None, sample)[0]
            outputs.append(output[sample["attention_mask"] == 1] if self.metric == "cosine" else output)
        return outputs

    @cached_property
    def expected(self) -> Floats:
        return np.concatenate(self.outputs(self.path))

    def score(self, model: Path) -> float:
        actual = np.concatenate(self.outputs(model))
        if self.metric == "top1":
            return float(np.mean(actual.argmax(-1) == self.expected.argmax(-1)))
        lengths = np.linalg.norm(actual, axis=-1) * np.linalg.norm(self.expected, axis=-1)
        return float(np.mean((actual * self.expected).sum(-1) / lengths))


def quantize_with_peer(task: Task, precision: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        calibration, output = Path(scratch, "calibration"), Path(scratch, "peer.onnx")
        calibration.mkdir()
        for file in sorted(task.calibration.glob("*.npz"))[:PEER_CALIBRATION_SAMPLES]:
            np.savez(calibration / file.name, allow_pickle=False, **load(file))
        estimate = peer_estimate(task.path, *precision_flags(precision, calibration), output=output)
        return {"estimate": vars(estimate), "score": task.score(output.with_suffix(".qdq.onnx"))}


def peer_cell(peer: Peer, task: Task, precision: str) -> str:
    result = peer.kept(task, f"{precision} {task.metric}", lambda: quantize_with_peer(task, precision))
    if not result:
        return "none"
    estimate = PeerEstimate(**result["estimate"])
    placement = "" if estimate.is_whole() else f", {placement_cell(estimate)}"
    return f"{time_cell(estimate)} µs, {result['score']:.3f}{placement}"


@dataclass
class Job:
    """A run of hexlift. Its memory is the peak of its largest process."""

    report: dict[str, Any]
    seconds: float
    megabytes: float

    @classmethod
    def run(cls, command: Command, statuses: tuple[int, ...] = (0,)) -> "Job":
        start = time.perf_counter()
        with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in statuses:
            raise Failed(f"{' '.join(map(str, command))} failed:\n{printed}")
        return cls(json.loads(printed), time.perf_counter() - start, usage.ru_maxrss / 1024)


@dataclass
class Build:
    search: Job
    us: int
    score: float
    is_verified: bool

    @classmethod
    def of(cls, hexlift: Path, task: Task) -> "Build":
        with tempfile.TemporaryDirectory() as scratch:
            binary = Path(scratch, f"{task.name}.bin")
            metric = ["--metric", f"{task.metric}={LIMITS[task.metric]}"]
            flags: Command = [*precision_flags("auto", task.calibration), *metric, "--no-cache", "-o", binary]
            search = Job.run([hexlift, "compile", task.path, "--soc", "QCS9100", *flags])
            verify: Command = [hexlift, "verify", binary, "--against", task.path, "--input", task.test, *metric]
            verification = Job.run(verify, statuses=(0, 1)).report["verification"]
        [score] = [check["value"] for check in verification["metrics"] if check["name"] == task.metric]
        return cls(search, search.report["outputs"][0]["estimated_us"], score, verification["passed"])

    def misses(self, task: Task) -> list[str]:
        missed = []
        if self.score < LIMITS[task.metric]:
            missed.append(f"{task.metric} is {self.score:.3f} on the test set, under {LIMITS[task.metric]}")
        elif not self.is_verified:
            missed.append("verification fails on the test set")
        if self.search.seconds > SEARCH_SECONDS:
            missed.append(f"the search takes {self.search.seconds:.0f} s, over {SEARCH_SECONDS}")
        return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder that export_tasks.py wrote; it keeps the peer's results")
    parser.add_argument("names", nargs="*", default=list(METRICS), help=f"of {', '.join(METRICS)}")
    parser.add_argument("--hexlift", type=Path, default=PROGRAM)
    side = parser.add_mutually_exclusive_group()
    side.add_argument("--no-peer", action="store_true", help="do not run the peer, but use the results that are kept")
    side.add_argument("--only-peer", action="store_true", help="do not run hexlift")
    args = parser.parse_args()
    peer = Peer(args.folder / "peer.json", may_run=not args.no_peer)

    columns = ["Model", "Metric", "hexlift", "To the peer's fp16", "Search, s", "Peak MB", "Peer, fp16"]
    columns += [f"Peer, {precision}" for precision in PEER_PRECISIONS]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    missed, ratios = [], []
    for name in args.names:
        task = Task(args.folder.resolve() / f"{name}.onnx")
        fp16 = peer.estimate(task, "fp16")
        ours = [""] * 4
        if not args.only_peer:
            try:
                build = Build.of(args.hexlift.resolve(), task)
            except Failed as failure:
                missed.append(str(failure))
            else:
                missed += [f"{name}: {miss}" for miss in build.misses(task)]
                if fp16:
                    ratios.append(build.us / fp16.us)
                else:
                    missed.append(f"{name}: the peer has no time in fp16")
                ours = [
                    f"{build.us:,} µs, {build.score:.3f}",
                    f"**{ratios[-1]:.2f}**" if fp16 else "",
                    f"{build.search.seconds:.0f}",
                    f"{build.search.megabytes:,.0f}",
                ]
        theirs = [f"{time_cell(fp16)} µs" if fp16 else "none"]
        theirs += [peer_cell(peer, task, precision) for precision in PEER_PRECISIONS]
        print("|", " | ".join([name, task.metric, *ours, *theirs]), "|", flush=True)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean of the time to the peer's fp16, over {len(ratios)} models: **{mean:.2f}**")
        if mean > TIME_TARGET:
            missed.append(f"the geometric mean is {mean:.3f}, over {TIME_TARGET}")
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
