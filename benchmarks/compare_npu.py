"""Print the simulated NPU time of any models beside the peer's, and with --tune what tuning adds.

The exit status is 1 if the geometric mean of the ratios, without tuning, is over the target.
"""

import argparse
import statistics
import sys
from pathlib import Path

from compare import PROGRAM, Failed, Pair, compile_json, peer_estimate

TARGET = 0.7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="ONNX files with fixed shapes")
    parser.add_argument("--hexlift", type=Path, default=PROGRAM)
    parser.add_argument("--tune", metavar="BUDGET", help="as in 5m")
    args = parser.parse_args()
    flags = ["--tune", "--tune-budget", args.tune] if args.tune else []

    print("| Model | Simulated NPU time, µs | Uncosted | Tuned | By |\n|---|---|---|---|---|")
    ratios = []
    for model in map(Path.resolve, args.models):
        name = model.name.split(".")[0]
        try:
            peer = peer_estimate(model)
        except Failed:
            print(f"| {name} | the peer fails | | | |", flush=True)
            continue
        report = compile_json(args.hexlift.resolve(), model, "QCS9100", *flags)
        [output], tuning = report["outputs"], report["tuning"]
        best = output["estimated_us"]
        npu = Pair(tuning["baseline_us"] if tuning else best, peer)
        kept = [trial["change"] for trial in tuning["trials"] if not trial["rejected"]] if tuning else []
        tuned = f"{best / npu.peer:.2f}" if kept else ""
        print(f"| {name} | {npu.cell(0)} | {output['uncosted_ops']} | {tuned} | {', '.join(kept)} |", flush=True)
        ratios.append((npu.ratio(), best / npu.peer))
    mean, tuned_mean = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"| Geometric mean | **{mean:.2f}** | | {f'{tuned_mean:.2f}' if flags else ''} | |")
    sys.exit(f"the geometric mean is over {TARGET}" if mean > TARGET else None)


if __name__ == "__main__":
    main()
