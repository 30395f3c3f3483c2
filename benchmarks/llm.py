"""Build language models, print the tables of docs/benchmarks.md, and check the targets.

The exit status is 1 if a target is missed. `quality` and `answers` need llama.cpp's programs on the PATH, and its
convert_hf_to_gguf.py. The seeded 7B model needs 20 GB of disk, and an hour on two cores.
"""

import argparse
import json
import re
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
LARGER_SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
# None of these is in hexlift's calibration text.
QUESTIONS = {
    "What is the capital of France?": "Paris",
    "What is the largest planet in the solar system?": "Jupiter",
    "Who wrote Romeo and Juliet?": "Shakespeare",
}
QUALITY = [(SMOL, "w8a16"), (SMOL, "w4a16"), (LARGER_SMOL, "w4a16")]
MAX_PERPLEXITY_INCREASE = {"w8a16": 0.03, "w4a16": 0.08}
WINDOW = "256"
# The precision, the calibration tokens, and the limit in gigabytes.
SEEDED = {"llama-3.2-1b": ("w8a16", 4096, 6), "llama-2-7b": ("w4a16", 2048, 16)}
MAX_TIMES_THE_FLOOR = 1.3


@dataclass
class Build:
    report: dict[str, Any]
    minutes: float
    peak_gigabytes: float

    def megabytes(self) -> float:
        manifest = self.report["manifest"]
        return float(sum(file["bytes"] for file in manifest["parts"] + manifest["files"])) / 1e6

    def costs(self) -> str:
        """Its memory and its time, each with the forecast."""
        forecast = self.report["forecast"]
        memory = f"{self.peak_gigabytes:.1f} ({forecast['memory_bytes'] / 1e9:.1f})"
        return f"{memory} | {self.minutes:.1f} ({forecast['seconds'] / 60:.1f})"


def resident_bytes(pid: int) -> int:
    """The resident memory of a process and its descendants."""
    try:
        fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return 1024 * int(fields.get("VmRSS", "0 kB").split()[0]) + sum(resident_bytes(int(child)) for child in children)


def build(hexlift: Path, model: Path | str, bundle: Path, *flags: str | Path, soc: str = "SM8750") -> Build:
    command = [hexlift, "llm", "build", model, "--soc", soc, "-o", bundle, "--json", *flags]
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


def gguf(model: str, kind: str, arguments: argparse.Namespace) -> Path:
    """The model as llama.cpp converts and quantizes it."""
    path: Path = arguments.folder / f"{Path(model).name}-{kind}.gguf"
    if path.exists():
        return path
    command: list[str | Path]
    if kind == "F16":
        folder = snapshot_download(model, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
        command = [sys.executable, arguments.converter, folder, "--outtype", "f16", "--outfile", path]
    else:
        command = ["llama-quantize", gguf(model, "F16", arguments), path, kind]
    subprocess.run(command, capture_output=True, check=True)
    return path


def loss_in_llama_cpp(model: str, arguments: argparse.Namespace) -> str:
    """It scores only the second half of each window, so its perplexities are lower than hexlift's."""
    found = []
    for kind in ("Q4_0", "F16"):
        command = ["llama-perplexity", "-m", str(gguf(model, kind, arguments)), "-f", str(arguments.text), "-c", WINDOW]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        found += [float(ppl) for ppl in re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)]
    return f"{found[0]:.2f} / {found[1]:.2f} = {found[0] / found[1] - 1:+.1%}"


def quality(arguments: argparse.Namespace) -> bool:
    print("| Model | Perplexity | Same top token | dB | Genie (simulation), dB | MB | GB | Minutes | Q4_0 |")
    reached = True
    for model, precision in QUALITY:
        flags = ["--precision", precision, "--context", WINDOW, "--evaluate", arguments.text]
        built = build(arguments.hexlift, model, arguments.folder / "bundle", *flags)
        simulated, genie = (built.report["verification"][key] for key in ("simulation", "genie"))
        lost = simulated["perplexity"] / simulated["float_perplexity"] - 1
        reached &= lost <= MAX_PERPLEXITY_INCREASE[precision]
        in_genie = f"{genie['snr_db']:.1f} ({genie['expected_snr_db']:.1f})" if genie else ""
        peer = loss_in_llama_cpp(model, arguments) if precision == "w4a16" else ""
        print(
            f"| {model}, {precision} | {simulated['perplexity']:.2f} / {simulated['float_perplexity']:.2f} = "
            f"**{lost:+.1%}** | {simulated['same_top']:,} of {simulated['tokens']:,} | {simulated['snr_db']:.1f} "
            f"| {in_genie} | {built.megabytes():.0f} | {built.costs()} | {peer} |",
            flush=True,
        )
    return reached


def answers(arguments: argparse.Namespace) -> bool:
    """Asks in one conversation, which is kept short: the emulator takes seconds for a token."""
    print("| Model | Question | Answer | Tokens read, of the conversation's |")
    hexlift, bundle = arguments.hexlift, arguments.folder / "bundle"
    reached = True
    for model in (gguf(SMOL, "Q4_0", arguments), GRANITE):
        build(hexlift, model, bundle, "--context", "128", "--no-share")
        command = [hexlift, "llm", "chat", bundle, "--system", "Answer briefly.", "--max-tokens", "12", "--json"]
        chat = subprocess.run(command, input="\n".join(QUESTIONS), stdout=subprocess.PIPE, text=True, check=True)
        for (question, word), answer in zip(QUESTIONS.items(), json.loads(chat.stdout)["answers"], strict=True):
            reached &= word in answer["text"]
            read = f"{answer['prompt_tokens'] - answer['cached_tokens']} of {answer['prompt_tokens']}"
            print(f"| {Path(model).name} | {question} | {answer['text']} | {read} |", flush=True)
    return reached


def seeded(arguments: argparse.Namespace) -> bool:
    """For QCS9100, which Qualcomm's compiler simulates."""
    print("| Shape | Parts | MB | GB | Minutes | Worst part, dB | Tokens: simulated µs / floor |")
    reached = True
    for name in arguments.shapes:
        precision, tokens, gigabytes = SEEDED[name]
        model, bundle = arguments.folder / name, arguments.folder / "bundle"
        if not (model / "config.json").exists():
            write_model(name, model)
        flags = ["--precision", precision, "--calibration-tokens", str(tokens), "--max-memory", f"{gigabytes}GB"]
        built = build(arguments.hexlift, model, bundle, *flags, soc="QCS9100")
        shutil.rmtree(bundle)
        graphs = built.report.get("simulated", [])
        times = "; ".join(f"{it['tokens']}: {it['estimated_us']:,} / {it['floor_us']:,.0f}" for it in graphs)
        print(
            f"| {name}, {precision} | {len(built.report['manifest']['parts'])} | {built.megabytes():.0f} "
            f"| {built.costs()} | {min(built.report['verification']['parts_snr_db']):.1f} | {times} |",
            flush=True,
        )
        reached &= built.peak_gigabytes <= gigabytes
        reached &= all(it["estimated_us"] <= MAX_TIMES_THE_FLOOR * it["floor_us"] for it in graphs if it["tokens"] == 1)
    return reached


def main() -> int:
    tables = {table.__name__: table for table in (quality, answers, seeded)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models and the bundles")
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--text", type=Path, default=Path("wikitext.txt"), help="the text for perplexity")
    parser.add_argument("--converter", type=Path, default=Path("convert_hf_to_gguf.py"))
    parser.add_argument("--shapes", nargs="+", choices=SEEDED, default=list(SEEDED))
    parser.add_argument("--hexlift", type=Path, default=Path(__file__).resolve().parents[1] / "target/release/hexlift")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    reached = [tables[name](arguments) for name in arguments.tables]
    return 0 if all(reached) else 1


if __name__ == "__main__":
    sys.exit(main())
