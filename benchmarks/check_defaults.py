"""Check that the default choices do no harm that the simulated time could hide.

Each model is built with the defaults, and with every choice that they take forbidden. The exit status is 1 if the
defaults leave more operators without a cost, or move more memory on a phone's chip.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from compare import PROGRAM, compile_json

CHIPS = ["QCS9100", "SM8550", "SM8650", "SM8750"]
# What --tune allows, too.
MORE_TRAFFIC = 1.05
CHOICES = [
    "split-heads",
    "fold-sequence",
    "stand-sequence",
    "space-to-depth",
    "fold-stride",
    "fold-column-stride",
    "split-projection",
    "hoist-slice",
    "pool-mean",
    "ungroup-conv",
    "resize-by-products",
    "shuffle-by-conv",
    "pad-by-lines",
    "fold-upsampling",
]


def check(hexlift: Path, model: Path, forbidden: Path) -> list[str]:
    """Print a model's row, and return the harm."""
    name = model.name.split(".")[0]
    defaults = compile_json(hexlift, model, ",".join(CHIPS))["outputs"]
    baselines = compile_json(hexlift, model, ",".join(CHIPS), f"--choices={forbidden}")["outputs"]
    cells = [name, f"{defaults[0]['uncosted_ops']} / {baselines[0]['uncosted_ops']}"]
    harms = []
    if defaults[0]["uncosted_ops"] > baselines[0]["uncosted_ops"]:
        harms.append(f"{name}: more uncosted operators")
    for default, baseline in zip(defaults[1:], baselines[1:], strict=True):
        traffic = [default["traffic"], baseline["traffic"]]
        moved = [(build["read_bytes"] + build["written_bytes"]) / 1e6 for build in traffic]
        spilled = [build["spill_bytes"] / 1e6 for build in traffic]
        cells.append("{:.1f} / {:.1f} ({:.1f} / {:.1f})".format(*moved, *spilled))
        if moved[0] > moved[1] * MORE_TRAFFIC:
            harms.append(f"{name}: more traffic on {default['soc']}")
    print("|", " | ".join(cells), "|", flush=True)
    return harms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="ONNX files with fixed shapes")
    parser.add_argument("--hexlift", type=Path, default=PROGRAM)
    args = parser.parse_args()

    print("| Model | Uncosted operators |", *(f"{chip}, MB |" for chip in CHIPS[1:]))
    print("|---" * (len(CHIPS) + 1) + "|")
    with tempfile.TemporaryDirectory() as folder:
        forbidden = Path(folder, "choices.json")
        forbidden.write_text(json.dumps({"hexlift_choices_version": 1, "rewrites": dict.fromkeys(CHOICES, False)}))
        harms = [harm for model in args.models for harm in check(args.hexlift.resolve(), model.resolve(), forbidden)]
    sys.exit("\n".join(harms) or None)


if __name__ == "__main__":
    main()
