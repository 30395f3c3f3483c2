"""Run the peer's EPContext model on the emulator, and save its first output for each sample, stacked."""

import argparse
from pathlib import Path

import numpy as np
from peer_compile import SM8650, open_session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("samples", type=Path, help="a folder of .npz files")
    parser.add_argument("output", type=Path, help="the .npz file to write")
    args = parser.parse_args()
    session = open_session(args.model, {"soc_model": SM8650})
    outputs = [session.run(None, dict(np.load(file)))[0] for file in sorted(args.samples.glob("*.npz"))]
    np.savez(args.output, np.stack(outputs))


if __name__ == "__main__":
    main()
