"""Build SmolLM2 and ask it questions, and build seeded models of real sizes. Print the tables, and check the targets.

The exit status is 1 if a target is missed. The 7B model needs 20 GB of disk, and an hour on two cores.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from seeded_llm import write_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# None of these is in hexlift's calibration text.
QUESTIONS = {
    "What is the capital of France?": "Paris",
    "What is the largest planet in the solar system?": "Jupiter",
    "Who wrote Romeo and Juliet?": "Shakespeare",
}
MAX_PERPLEXITY_INCREASE = {"w8a16": 0.03, "w4a16": 0.15}
# The precision, the calibration tokens, and the limits in gigabytes and minutes.
SEEDED = {"llama-3.2-1b": ("w8a16", 4096, 6, 20.0), "llama-2-7b": ("w4a16", 2048, 16, float("inf"))}


@dataclass
class Build:
    report: dict[str, Any]
    minutes: float
    peak_gigabytes: float


def resident_bytes(pid: int) -> int:
    """The resident memory of a process and its descendants."""
    try:
        fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return 1024 * int(fields.get("VmRSS", "0 kB").split()[0]) + sum(resident_bytes(int(child)) for child in children)


def build(hexlift: Path, model: Path, bundle: Path, *flags: str | Path) -> Build:
    command = [hexlift, "llm", "build", model, "--soc", "SM8750", "-o", bundle, "--json", *flags]
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output)
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.02)
        output.seek(0)
        report = json.load(output)
    if process.returncode:
        sys.exit(f"{model} failed: {report['findings']}")
    return Build(report, (time.perf_counter() - start) / 60, peak / 1e9)


def smol_accuracy(hexlift: Path, folder: Path, text: Path) -> bool:
    model = Path(snapshot_download(SMOL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]))
    print("| Precision | Perplexity | Same top token | Simulation, dB | Genie, dB | Genie against simulation, dB |")
    reached = True
    for precision, limit in MAX_PERPLEXITY_INCREASE.items():
        flags: list[str | Path] = ["--precision", precision, "--context", "256", "--no-share", "--evaluate", text]
        checks = build(hexlift, model, folder / precision, *flags).report["verification"]
        simulated, genie = checks["simulation"], checks["genie"]
        lost = simulated["perplexity"] / simulated["float_perplexity"] - 1
        reached &= lost <= limit
        print(
            f"| {precision} | {simulated['perplexity']:.2f} / {simulated['float_perplexity']:.2f} = **{lost:+.1%}** "
            f"| {simulated['same_top']:,} of {simulated['tokens']:,} | {simulated['snr_db']:.1f} "
            f"| {genie['snr_db']:.1f} | {genie['simulation_snr_db']:.1f} |",
            flush=True,
        )
    return reached


def smol_answers(hexlift: Path, bundle: Path) -> bool:
    reached = True
    for question, word in QUESTIONS.items():
        command: list[str | Path] = [hexlift, "llm", "chat", bundle, "--max-tokens", "14", "--prompt", question, "-q"]
        answer = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        reached &= word in answer
        print(f"| {question} | {answer} |", flush=True)
    return reached


def seeded_size(hexlift: Path, folder: Path, name: str) -> bool:
    precision, tokens, gigabytes, minutes = SEEDED[name]
    model = folder / name
    if not (model / "config.json").exists():
        write_model(name, model)
    flags = ["--precision", precision, "--calibration-tokens", str(tokens), "--max-memory", f"{gigabytes}GB"]
    built = build(hexlift, model, folder / "bundle", *flags)
    shutil.rmtree(folder / "bundle")
    manifest, forecast, checks = (built.report[key] for key in ("manifest", "forecast", "verification"))
    print("| Shape | Calibration tokens | Parts | Size, GB | Peak memory, GB | Minutes | Worst part, dB |")
    print(
        f"| {name}, {precision} | {manifest['model']['calibration_tokens']:,} | {len(manifest['parts'])} "
        f"| {sum(part['bytes'] for part in manifest['parts']) / 1e9:.2f} "
        f"| **{built.peak_gigabytes:.1f}** ({forecast['memory_bytes'] / 1e9:.1f}) "
        f"| **{built.minutes:.1f}** ({forecast['seconds'] / 60:.0f}) | {min(checks['parts_snr_db']):.1f} |",
        flush=True,
    )
    return built.peak_gigabytes <= gigabytes and built.minutes <= minutes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models and the bundles")
    parser.add_argument("--text", type=Path, help="the text for SmolLM2's perplexity; without it SmolLM2 is left out")
    parser.add_argument("--seeded", nargs="*", choices=SEEDED, default=list(SEEDED))
    parser.add_argument("--hexlift", type=Path, default=Path(__file__).resolve().parents[1] / "target/release/hexlift")
    arguments = parser.parse_args()
    hexlift, folder = arguments.hexlift.resolve(), arguments.folder
    reached = [seeded_size(hexlift, folder, name) for name in arguments.seeded]
    if arguments.text:
        reached += [smol_accuracy(hexlift, folder, arguments.text), smol_answers(hexlift, folder / "w8a16")]
    return 0 if all(reached) else 1


if __name__ == "__main__":
    sys.exit(main())
