"""Writes tests/llm/adapters: seeded LoRA adapters as PEFT saves them, for gguf/mistral.gguf, and PEFT's logits."""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from record_llama_cpp import HERE, MODELS, write_folder

OUT = HERE / "adapters"
ADAPTERS = {
    "plain": {"target_modules": ["q_proj", "k_proj", "down_proj"]},
    "dora": {"target_modules": ["q_proj", "up_proj"], "use_dora": True},
    "varied": {
        "target_modules": ["embed_tokens", "lm_head", "v_proj", "o_proj"],
        "modules_to_save": ["input_layernorm"],
        "use_rslora": True,
        "rank_pattern": {"v_proj": 3},
        "alpha_pattern": {r"layers\.0\..*o_proj": 1},
    },
}


def record(name, model_folder, prompt):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    for tensor in model.parameters():
        if tensor.dim() == 2:
            tensor.data = tensor.data.bfloat16().float()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, task_type="CAUSAL_LM", **ADAPTERS[name]))
    model.peft_config["default"].base_model_name_or_path = "seeded/mistral"
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += torch.randn_like(tensor) * 0.2
    model.save_pretrained(OUT / name, save_embedding_layers=False)
    (OUT / name / "README.md").unlink()
    return [round(float(x), 5) for x in model.eval()(torch.tensor([prompt])).logits.detach()[0, -1, ::8]]


if __name__ == "__main__":
    prompt = json.loads((HERE / "gguf/llama_cpp.json").read_text())["mistral"]["prompt"]
    with tempfile.TemporaryDirectory() as temporary:
        write_folder(Path(temporary), "mistral", MODELS["mistral"][2])
        logits = {name: record(name, temporary, prompt) for name in ADAPTERS}
    (OUT / "peft.json").write_text(json.dumps(logits, separators=(",", ":")) + "\n")
