"""Build SmolLM2-135M-Instruct from a Q4_0 GGUF file, and ask it questions in one conversation through Genie.

The exit status is 1 if an answer is wrong. Make the file with llama.cpp:

    python convert_hf_to_gguf.py SmolLM2-135M-Instruct --outtype f16 --outfile f16.gguf
    llama-quantize f16.gguf SmolLM2-135M-Instruct-Q4_0.gguf Q4_0
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from llm import QUESTIONS, build

# The emulator takes seconds for a token, so the conversation is kept short.
CONTEXT = 128
MAX_TOKENS = 12


def main(hexlift: Path, gguf: Path, bundle: Path) -> bool:
    report = build(hexlift, gguf, bundle, "--context", str(CONTEXT), "--no-share").report
    simulated, genie = report["verification"]["simulation"], report["verification"]["genie"]
    print(
        f"{report['manifest']['target']['precision']}: perplexity {simulated['perplexity']:.2f}, and "
        f"{simulated['float_perplexity']:.2f} with the file's weights in floats. Genie: {genie['snr_db']:.1f} dB\n",
        flush=True,
    )
    flags = ["--system", "Answer briefly.", "--max-tokens", str(MAX_TOKENS), "--json"]
    chat = subprocess.run(
        [hexlift, "llm", "chat", bundle, *flags], input="\n".join(QUESTIONS), stdout=subprocess.PIPE, text=True, check=True
    )
    print("| Question | Answer | Tokens read | Of the conversation's |")
    is_right = True
    for (question, expected), answer in zip(QUESTIONS.items(), json.loads(chat.stdout)["answers"], strict=True):
        is_right &= expected in answer["text"]
        length = answer["prompt_tokens"]
        print(f"| {question} | {answer['text']} | {length - answer['cached_tokens']} | {length} |")
    return is_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--hexlift", type=Path, default=Path("target/release/hexlift"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(arguments.hexlift, arguments.gguf, Path(folder) / "bundle"))
