"""Writes tests/llm/gguf: tiny seeded models as llama.cpp converts and quantizes them, and its logits and tokens.

It needs torch, transformers, sentencepiece and gguf, llama.cpp's programs on the PATH, and its convert_hf_to_gguf.py.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers

HERE = Path(__file__).parent
OUT = HERE / "gguf"
PROSE = HERE / "../../crates/llm/data/prose.txt"
VOCABULARY = 352
# The tests can see the logits of 20 positions.
PROMPT = "The water is in the air"
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }} {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant{% endif %}"
)
TEXTS = [
    "The water is in the air.",
    " Two  spaces,\ttabs\n\n  and lines \r\n",
    "I'LL say it's 1234567 or 3.14, McDonald's camelCase a/b\n/c",
    "naïve Ünïcödé 日本語 🦙!",
    "<|turn|>user Hello<|end|> and <think>more",
]
PRE_TOKENIZERS = ["gpt-2", "smollm", "refact", "llama-bpe", "smaug-bpe", "dbrx", "qwen2", "tekken", "gpt-4o"]
SIZES = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "tie_word_embeddings": True, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
LONG |= {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 8.0, 16.0]}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 4}
BLOCK_TYPES = {
    "token_embd": "q2_k",
    "0.attn_q": "q3_k",
    "0.attn_k": "q4_k",
    "0.attn_v": "q5_k",
    "0.attn_output": "q4_1",
    "0.ffn_gate": "q6_k",
    "0.ffn_up": "iq4_xs",
    "0.ffn_down": "q5_0",
    "1.attn_output": "q5_1",
    "1.ffn_down": "iq4_nl",
}
# The name of each file: its family, the quantizer's type, and its settings.
MODELS = {
    "llama": ("llama", "Q4_0", {"head_dim": 32, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "blocks": ("llama", "Q4_K_S", {"hidden_size": 256, "head_dim": 16, "num_hidden_layers": 2}),
    "mistral": ("mistral", "BF16", {"tie_word_embeddings": False, "sliding_window": None}),
    "qwen2": ("qwen2", "F16", {}),
    "qwen3": ("qwen3", "Q8_0", {"head_dim": 32}),
    "granite": (
        "granite",
        "Q4_0",
        {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "phi3": ("phi3", "Q4_0", {"rope_parameters": LONG, "original_max_position_embeddings": 2048}),
    "smollm3": ("smollm3", "Q4_0", {"num_hidden_layers": 4}),
    "gemma2": ("gemma2", "Q4_0", GEMMA | {"num_hidden_layers": 2, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", "Q4_0", GEMMA | {"num_hidden_layers": 6}),
}
MODELS["phi3"][2]["max_position_embeddings"] = 8192


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def write_folder(folder, family, settings):
    torch.manual_seed(0)
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES | ids | settings)
    )
    for name, tensor in model.named_parameters():
        spread = tensor.shape[-1] ** -0.5 if tensor.dim() == 2 else 0.3
        tensor.data = torch.randn_like(tensor) * spread + ("norm" in name and "gemma" not in family)
    model.save_pretrained(folder)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            input=PROSE,
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCABULARY,
            byte_fallback=True,
            character_coverage=0.99,
            control_symbols=["<|turn|>", "<|end|>", "<|endoftext|>"],
            minloglevel=2,
        )
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def tokens_of(path, scratch):
    found = []
    for text in TEXTS:
        (scratch / "text").write_bytes(text.encode())
        listed = run("llama-tokenize", "-m", path, "-f", scratch / "text", "--ids", "--no-bos", "--no-escape")
        found.append(json.loads(listed.splitlines()[-1]))
    return found


def record_model(name, converter, scratch):
    family, block_type, settings = MODELS[name]
    folder, floats, path = scratch / name, scratch / "floats.gguf", OUT / f"{name}.gguf"
    write_folder(folder, family, settings)
    run(sys.executable, converter, folder, "--outtype", "f32", "--model-name", name, "--outfile", floats)
    flags = [f"--tensor-type {tensor}={kind}" for tensor, kind in BLOCK_TYPES.items()] if name == "blocks" else []
    run("llama-quantize", *" ".join(flags).split(), *["--pure"] * (name != "blocks"), floats, path, block_type)
    # On blocks llama.cpp rounds the activations too. So it expands them first, and the logits hold to five digits.
    run("llama-quantize", "--allow-requantize", path, floats, "F32")
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256"]
    run("llama-debug", "-m", floats, "-p", PROMPT, *exact, "--save-logits", "--logits-output-dir", scratch)
    return {
        "prompt": np.fromfile(scratch / "llamacpp-floats-tokens.bin", np.int32).tolist(),
        "logits": [round(float(x), 5) for x in np.fromfile(scratch / "llamacpp-floats.bin", np.float32)[::8]],
        "tokens": tokens_of(path, scratch),
    }


def write_bpe(path, pre_tokenizer):
    """A vocabulary whose merges cross every boundary, so that each way to split a text gives other tokens."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    bpe.train_from_iterator(TEXTS[:4], trainer)
    model = json.loads(bpe.to_str())["model"]
    # No merge leads to this word, so only a tokenizer that looks whole words up finds it.
    words = [*sorted(model["vocab"], key=model["vocab"].get), "Ġspaces"]
    kinds = [gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.USER_DEFINED]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([*words, "<|turn|>", "<|end|>", "<think>"])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(len(words))
    writer.add_eos_token_id(len(words) + 1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(converter, scratch):
    recorded = {"texts": TEXTS} | {name: record_model(name, converter, scratch) for name in MODELS}
    for name in PRE_TOKENIZERS:
        write_bpe(OUT / "bpe.gguf", name)
        recorded[name + " tokens"] = tokens_of(OUT / "bpe.gguf", scratch)
    run("llama-gguf-split", "--split-max-tensors", 8, OUT / "qwen3.gguf", OUT / "split")
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in recorded.items()]
    (OUT / "llama_cpp.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converter", type=Path, help="the path of convert_hf_to_gguf.py")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args().converter, Path(temporary))
