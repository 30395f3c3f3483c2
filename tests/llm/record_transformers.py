"""Writes transformers.json: what transformers makes of each tiny seeded model. It needs benchmarks/requirements.txt."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).resolve().parent
TOKENS = [0, *(3 + 37 * index % 256 for index in range(31))]
FAMILIES = ["llama2", "llama3", "mistral", "qwen2", "qwen3"]
FAMILIES += ["granite3", "granite4", "phi3", "phi4", "smollm3", "gemma2", "gemma3"]

lines = []
for family in FAMILIES:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        subprocess.run([sys.executable, HERE / "../../benchmarks/seeded_llm.py", family, folder], check=True)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        turns = [{"role": "user", "content": "Hello"}]
        prompt = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(turns, add_generation_prompt=True)
        prompt = torch.tensor([prompt["input_ids"]])
        record = {
            "tokens": TOKENS,
            "logits_at_15": [round(logit, 4) for logit in model(torch.tensor([TOKENS])).logits[0, 15].tolist()],
            "prompt_tokens": prompt.shape[1],
            # Later tokens are near ties.
            "answer": model.generate(prompt, max_new_tokens=2, do_sample=False)[0, prompt.shape[1] :].tolist(),
        }
        lines.append(f'"{family}": {json.dumps(record)}')
(HERE / "transformers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
