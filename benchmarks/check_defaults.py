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
    name, choices = model.name.split(".")[0], [[], [f"--choices={forbidden}"]]
    builds = [compile_json(hexlift, model, ",".join(CHIPS), *it)["outputs"] for it in choices]
    simulated, *phones = zip(*builds, strict=True)
    uncosted = [output["uncosted_ops"] for output in simulated]
    cells, harm = [name, "{} / {}".format(*uncosted)], ["more uncosted operators"] * (uncosted[0] > uncosted[1])
    for outputs in phones:
        moved = [(it["traffic"]["read_bytes"] + it["traffic"]["written_bytes"]) / 1e6 for it in outputs]
        spilled = [it["traffic"]["spill_bytes"] / 1e6 for it in outputs]
        cells.append("{:.1f} / {:.1f} ({:.1f} / {:.1f})".format(*moved, *spilled))
        if moved[0] > moved[1] * MORE_TRAFFIC:
            harm.append(f"more traffic on {outputs[0]['soc']}")
    print("|", " | ".join(cells), "|", flush=True)
    return [f"{name}: {it}" for it in harm]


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
        harm = [it for model in args.models for it in check(args.hexlift.resolve(), model.resolve(), forbidden)]
    sys.exit("\n".join(harm) or None)


if __name__ == "__main__":
    main()
