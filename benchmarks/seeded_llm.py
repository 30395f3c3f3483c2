"""Writes a Hugging Face folder with seeded weights: a tiny model of each family, or one of a real model's shape."""

import argparse
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Json = dict[str, Any]
SPECIAL = ["<s>", "</s>", "<turn>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role[0] }}:{{ message['content'].strip() }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<turn>a:{% endif %}"
)
CLASSES = {"gemma3_text": "Gemma3", "granitemoehybrid": "GraniteMoeHybrid", "smollm3": "SmolLM3"}


def config(family: str, sizes: tuple[int, int, int, int, int, int], **settings: Any) -> Json:
    names = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
    return {
        "model_type": family,
        "architectures": [f"{CLASSES.get(family, family.capitalize())}ForCausalLM"],
        **dict(zip([*names, "vocab_size"], sizes, strict=True)),
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "torch_dtype": "bfloat16",
        **settings,
    }


def llama3_rope(factor: float, original: int) -> Json:
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": original}
    return {"rope_type": "llama3", "factor": factor, **bands}


def long_rope(pairs: int) -> Json:
    short = [1 + pair / 4 for pair in range(pairs)]
    return {"type": "longrope", "short_factor": short, "long_factor": [3 * factor for factor in short]}


GRANITE = {"embedding_multiplier": 6, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 3}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, "hidden_activation": "gelu_pytorch_tanh"}
MODELS = {
    "llama2": config("llama", (2, 64, 96, 2, 2, 264), torch_dtype="float16", attention_bias=True, mlp_bias=True),
    "llama3": config(
        "llama", (2, 64, 96, 4, 2, 264), head_dim=32, tie_word_embeddings=True, rope_scaling=llama3_rope(8.0, 32)
    ),
    "mistral": config("mistral", (2, 48, 80, 3, 1, 264), torch_dtype="float32", sliding_window=9, rope_theta=1e6),
    "qwen2": config("qwen2", (2, 144, 96, 4, 2, 264), use_sliding_window=False, sliding_window=8, rope_theta=1e6),
    "qwen3": config(
        "qwen3", (2, 64, 96, 4, 2, 264), head_dim=32, rope_parameters={"rope_type": "default", "rope_theta": 500.0}
    ),
    "granite3": config("granite", (2, 64, 96, 4, 2, 264), **GRANITE),
    "granite4": config(
        "granitemoehybrid",
        (2, 64, 32, 4, 2, 264),
        **GRANITE,
        layer_types=["attention"] * 2,
        mamba_n_heads=8,
        num_local_experts=0,
        position_embedding_type="rope",
        shared_intermediate_size=96,
        tie_word_embeddings=True,
    ),
    "phi3": config("phi3", (2, 96, 96, 2, 2, 264), sliding_window=7, pad_token_id=1),
    "phi4": config(
        "phi3",
        (2, 128, 96, 4, 2, 264),
        original_max_position_embeddings=128,
        pad_token_id=1,
        partial_rotary_factor=0.75,
        rope_scaling=long_rope(12),
        tie_word_embeddings=True,
    ),
    "smollm3": config("smollm3", (2, 64, 96, 4, 2, 264), no_rope_layers=[1, 0], pad_token_id=1),
    "gemma2": config(
        "gemma2",
        (2, 64, 96, 4, 2, 264),
        **GEMMA,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=5.0,
        sliding_window=6,
    ),
    "gemma3": config(
        "gemma3_text",
        (3, 72, 96, 4, 1, 264),
        **GEMMA,
        rope_local_base_freq=100.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        sliding_window=10,
        sliding_window_pattern=2,
    ),
    "wide": config("llama", (4, 1024, 64, 2, 1, 264), head_dim=32),
    "deep": config("llama", (10, 64, 96, 2, 2, 264)),
    "llama-3.2-1b": config(
        "llama",
        (16, 2048, 8192, 32, 8, 128256),
        tie_word_embeddings=True,
        rope_theta=5e5,
        rope_scaling=llama3_rope(32.0, 8192),
        max_position_embeddings=131072,
    ),
    "llama-2-7b": config("llama", (32, 4096, 11008, 32, 32, 32000), torch_dtype="float16"),
}


def is_tied(model: Json) -> bool:
    return bool(model.get("tie_word_embeddings", model["model_type"] in ("gemma2", "gemma3_text", "smollm3")))


def shapes(model: Json) -> dict[str, tuple[int, ...]]:
    hidden, inner, heads = model["hidden_size"], model["intermediate_size"], model["num_attention_heads"]
    size = model.get("head_dim", hidden // heads)
    queries, keys = heads * size, model["num_key_value_heads"] * size
    has_bias, has_mlp_bias = model.get("attention_bias", False), model.get("mlp_bias", False)
    family = model["model_type"]
    has_qkv_bias = has_bias or family == "qwen2"
    qkv = {"qkv": queries + 2 * keys} if family == "phi3" else {"q": queries, "k": keys, "v": keys}
    layers = [(f"self_attn.{name}_proj", width, hidden, has_qkv_bias) for name, width in qkv.items()]
    layers.append(("self_attn.o_proj", hidden, queries, has_bias))
    if family == "granitemoehybrid":
        inner = model["shared_intermediate_size"]
        layers.append(("shared_mlp.input_linear", 2 * inner, hidden, False))
        layers.append(("shared_mlp.output_linear", hidden, inner, False))
    else:
        widening = {"gate_up": 2 * inner} if family == "phi3" else {"gate": inner, "up": inner}
        layers += [(f"mlp.{name}_proj", width, hidden, has_mlp_bias) for name, width in widening.items()]
        layers.append(("mlp.down_proj", hidden, inner, has_mlp_bias))
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if family in ("qwen3", "gemma3_text"):
        norms |= {"self_attn.q_norm": size, "self_attn.k_norm": size}
    if family in ("gemma2", "gemma3_text"):
        norms |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
    found: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (model["vocab_size"], hidden)}
    for prefix in (f"model.layers.{layer}" for layer in range(model["num_hidden_layers"])):
        found |= {f"{prefix}.{name}.weight": (outputs, inputs) for name, outputs, inputs, _ in layers}
        found |= {f"{prefix}.{name}.bias": (outputs,) for name, outputs, _, biased in layers if biased}
        found |= {f"{prefix}.{name}.weight": (width,) for name, width in norms.items()}
    found["model.norm.weight"] = (hidden,)
    return found if is_tied(model) else found | {"lm_head.weight": (model["vocab_size"], hidden)}


def seeded(name: str, shape: tuple[int, ...], norm_mean: float = 1) -> NDArray[np.float32]:
    """Each tensor depends on its name alone. The first rows of a table do not depend on its length."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, dtype=np.float32)
    if "norm" in name:
        return norm_mean + values * np.float32(0.2)
    if "embed" in name:
        values[0] *= 4
    elif name in ("model.layers.0.mlp.gate_proj.weight", "model.layers.0.mlp.up_proj.weight"):
        # As in trained models, the first token makes one channel enormous, and the more so the wider they are.
        gain = max(5, shape[1] // 25)
        values[5] = seeded("model.embed_tokens.weight", (1, shape[1]))[0] * gain / shape[1] ** 0.5
    return values * np.float32(shape[1] ** -0.5 if len(shape) == 2 and "embed" not in name else 0.3)


def write_shard(path: Path, tensors: dict[str, tuple[int, ...]], model: Json) -> None:
    # Gemma adds the 1 itself.
    dtype, norm_mean = model["torch_dtype"], 0 if model["model_type"].startswith("gemma") else 1
    code, size = {"float32": ("F32", 4), "float16": ("F16", 2), "bfloat16": ("BF16", 2)}[dtype]
    header, end = {}, 0
    for name, shape in tensors.items():
        start, end = end, end + size * int(np.prod(shape))
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in tensors.items():
            values = seeded(name, shape, norm_mean)
            file.write((values.view(np.uint16)[..., 1::2] if code == "BF16" else values.astype(dtype)).tobytes())


def tokenizer(size: int) -> Json:
    """A token for each byte, and others that no text gives."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    words = [*SPECIAL, *map(chr, plain), *map(chr, range(256, 512 - len(plain)))]
    words += [f"unused{index}" for index in range(size - len(words))]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    by_byte = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": word, **flags} for index, word in enumerate(SPECIAL)],
        "pre_tokenizer": by_byte,
        "decoder": by_byte,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": {word: index for index, word in enumerate(words)}, "merges": []},
    }


def write_model(name: str, folder: Path) -> None:
    model, tensors = MODELS[name], list(shapes(MODELS[name]).items())
    files = {
        "config.json": model,
        "tokenizer.json": tokenizer(model["vocab_size"] - 4),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
    }
    shards = {"model.safetensors": dict(tensors)}
    if not is_tied(model):
        shards = {f"model-0000{index + 1}-of-00002.safetensors": dict(tensors[index::2]) for index in range(2)}
        places = {tensor: file for file, shard in shards.items() for tensor in shard}
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    folder.mkdir(parents=True, exist_ok=True)
    for file, shard in shards.items():
        write_shard(folder / file, shard, model)
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_model(arguments.model, arguments.folder)
