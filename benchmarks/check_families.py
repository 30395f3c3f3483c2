"""Compile each model of export_families.py with the defaults, and print its error against PyTorch as a table.

It exits with 1 if one is refused, or is over the limit.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from compare import PROGRAM

LIMIT = 0.02


def check(model: Path, program: Path) -> tuple[str, bool]:
    """The table's cell for one file, and whether it is within the limit."""
    name = model.name.split(".")[0]
    given, expected = (model.with_name(f"{name}.{kind}.npz") for kind in ("input", "expected"))
    shapes = [f"--shape={key}={','.join(map(str, value.shape))}" for key, value in np.load(given).items()]
    with tempfile.TemporaryDirectory() as folder:
        binary, outputs = Path(folder, "model.bin"), Path(folder, "outputs.npz")
        command = [str(program), "compile", str(model), "--soc=SM8650", f"--input={given}", "-o", str(binary), *shapes]
        report = json.loads(subprocess.run([*command, "--json", "-q"], stdout=subprocess.PIPE, check=False).stdout)
        if "outputs" not in report:
            return f"refused: {report['findings'][0]['message']}", False
        built = report["outputs"][0]["path"]
        subprocess.run([program, "run", built, "--input", given, "-o", outputs], capture_output=True, check=True)
        [(key, wanted)] = np.load(expected).items()
        error = np.abs(np.load(outputs)[key] - wanted).max() / np.abs(wanted).max()
    exact = f" (exact {', '.join(report['exact'])})" if report["exact"] else ""
    return f"{error:.2%}{exact}", bool(error <= LIMIT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="by default, all in the folder")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    args = parser.parse_args()
    passed = True
    for name in args.names or sorted({path.name.split(".")[0] for path in args.folder.glob("*.onnx")}):
        results = {
            path.suffixes[0][1:]: check(path, args.program) for path in sorted(args.folder.glob(f"{name}.*.onnx"))
        }
        print(f"| {name} |", *(f"{exporter}: {cell} |" for exporter, (cell, _) in results.items()), flush=True)
        passed &= all(is_close for _, is_close in results.values())
    sys.exit(not passed)


if __name__ == "__main__":
    main()
