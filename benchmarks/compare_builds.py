"""Run two builds of hexlift side by side: their compile time, peak memory and artifacts, and the cost of tuning.

The exit status is 1 if the newer is over a target.
"""

import argparse
import hashlib
import statistics
import sys
import tempfile
from pathlib import Path

import onnx
from compare import NAMES, PROGRAM, Command, Pair, compile_json, peak_megabytes, run, wall_seconds
from front_end_scaling import model as chain_of_blocks

# Wall times vary by a few percent from run to run.
NO_WORSE = 1.05
TRIAL_TARGET = 1.2
FRONT_END_NODES = 50_000


def precision_flags(model: Path, precision: str) -> Command:
    if precision == "fp16":
        return []
    return ["--precision", precision, "--calibration", model.with_suffix(".calibration")]


def median_seconds(newer: Command, older: Command, repeats: int) -> Pair:
    """Taking turns spreads any drift of the machine over both."""
    turns = [(wall_seconds(newer), wall_seconds(older)) for _ in range(repeats)]
    return Pair(*map(statistics.median, zip(*turns, strict=True)))


def compare_compiles(programs: list[Path], model: Path, precision: str, repeats: int) -> tuple[Pair, Pair]:
    """Print a row, and return its time and its memory."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, f"{index}.bin") for index in range(len(programs))]
        flags = ["--soc", "SM8650", "--no-verify", "--no-cache", *precision_flags(model, precision)]
        newer, older = (
            [program, "compile", model, *flags, "-o", output] for program, output in zip(programs, outputs, strict=True)
        )
        memory = Pair(peak_megabytes(newer), peak_megabytes(older))
        seconds = median_seconds(newer, older, repeats)
        hashes = {hashlib.sha256(output.read_bytes()).digest() for output in outputs}
    same = "yes" if len(hashes) == 1 else "no"
    print(f"| {model.stem}, {precision} | {seconds.cell(2)} | {memory.cell(0)} | {same} |", flush=True)
    return seconds, memory


def trial_cost(program: Path, model: Path) -> Pair:
    """The time of all trials in tuning a quantized model, and the part of it in Qualcomm's compiler."""
    report = compile_json(program, model, "QCS9100", *precision_flags(model, "w8a8"), "--tune")
    trials = report["tuning"]["trials"]
    return Pair(sum(trial["seconds"] for trial in trials), sum(trial["compiler_seconds"] for trial in trials))


def front_end(programs: list[Path], repeats: int) -> Pair:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chain.onnx")
        onnx.save(chain_of_blocks(FRONT_END_NODES), path)
        commands: list[Command] = [[program, "inspect", path] for program in programs]
        newer, older = commands
        run(newer)  # Into the page cache, for both.
        return median_seconds(newer, older, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("older", type=Path, help="the hexlift program to compare with")
    parser.add_argument("folder", type=Path, help="as export_models.py and make_samples.py wrote it")
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--hexlift", type=Path, default=PROGRAM)
    parser.add_argument("--precisions", nargs="*", default=["fp16", "w8a8"])
    parser.add_argument("--tuned", nargs="*", default=["resnet18", "mobilebert"], help="the models to time tuning on")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    programs = [args.hexlift.resolve(), args.older.resolve()]
    missed = []

    print("| Model | Compile time, s | Peak memory, MB | Same bytes |\n|---|---|---|---|")
    rows = [
        compare_compiles(programs, args.folder.resolve() / f"{name}.onnx", precision, args.repeats)
        for name in args.names
        for precision in args.precisions
    ]
    for measure, pairs in zip(("compile time", "peak memory"), zip(*rows, strict=True), strict=False):
        mean = statistics.geometric_mean(pair.ratio() for pair in pairs)
        print(f"Geometric mean of {measure}: {mean:.2f}")
        if mean > NO_WORSE:
            missed.append(measure)

    for name in args.tuned:
        cost = trial_cost(programs[0], args.folder.resolve() / f"{name}.onnx")
        print(f"Tuning trials of {name} at w8a8, against Qualcomm's part of them, s: {cost.cell(2)}", flush=True)
        if cost.ratio() > TRIAL_TARGET:
            missed.append(f"the trials of {name}")

    seconds = front_end(programs, args.repeats)
    print(f"Front end on {FRONT_END_NODES:,} nodes, s: {seconds.cell(2)}")
    if seconds.ratio() > NO_WORSE:
        missed.append("the front end")
    sys.exit(f"over the target: {', '.join(missed)}" if missed else None)


if __name__ == "__main__":
    main()
