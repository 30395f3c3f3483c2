"""Turns the seeded llama3 folder into an export as AIMET writes one: ONNX files and encodings of version 1.0.0.

Usage: make_export.py FOLDER whole|parts
"""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

CONTEXT, HIDDEN, HEADS, KV_HEADS, SIZE, LAYERS, VOCABULARY = 64, 64, 4, 2, 32, 2, 264
folder, form = Path(sys.argv[1]), sys.argv[2]
contents = (folder / "model.safetensors").read_bytes()
start = 8 + int.from_bytes(contents[:8], "little")
WEIGHTS = {
    name: (np.frombuffer(contents[start + first : start + last], np.uint16).astype(np.uint32) << 16)
    .view(np.float32)
    .reshape(entry["shape"])
    for name, entry in json.loads(contents[8:start]).items()
    for first, last in [entry["data_offsets"]]
}


def build(rows):
    nodes, constants, inputs, outputs = [], {}, {}, {}

    def op(kind, *operands, name=None, **attributes):
        names = [it if isinstance(it, str) else constant(f"constant{len(constants)}", it) for it in operands]
        nodes.append(helper.make_node(kind, names, [name or f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(name, values):
        constants[name] = np.asarray(values)
        return name

    def linear(x, layer, name=None):
        return op("MatMul", x, constant(f"{layer}.transposed", WEIGHTS[f"{layer}.weight"].T), name=name)

    def norm(x, name):
        return op("RMSNormalization", x, WEIGHTS[f"{name}.weight"], epsilon=1e-5)

    def heads(x, count):
        return op("Transpose", op("Reshape", x, [rows, count, 1, SIZE]), perm=[1, 2, 0, 3])

    def rope(x):
        a, b = (op("Slice", x, [first], [first + SIZE // 2], [3]) for first in (0, SIZE // 2))
        first = op("Sub", op("Mul", a, "position_ids_cos"), op("Mul", b, "position_ids_sin"))
        second = op("Add", op("Mul", a, "position_ids_sin"), op("Mul", b, "position_ids_cos"))
        return op("Concat", first, second, axis=3)

    inputs["attention_mask"] = [1, 1, rows, CONTEXT]
    inputs["position_ids_cos"] = inputs["position_ids_sin"] = [1, 1, rows, SIZE // 2]
    x = op("Gather", constant("table", WEIGHTS["model.embed_tokens.weight"]), "input_ids", name="embedded")
    for layer in range(LAYERS):
        scope, key, value = f"model.layers.{layer}", f"past_key_{layer}", f"past_value_{layer}"
        inputs[f"{key}_in"], outputs[f"{key}_out"] = ([KV_HEADS, 1, SIZE, n] for n in (CONTEXT - rows, rows))
        inputs[f"{value}_in"], outputs[f"{value}_out"] = ([KV_HEADS, 1, n, SIZE] for n in (CONTEXT - rows, rows))
        normal = norm(x, f"{scope}.input_layernorm")
        q, k, v = (linear(normal, f"{scope}.self_attn.{it}_proj") for it in "qkv")
        k = op("Transpose", rope(heads(k, KV_HEADS)), perm=[0, 1, 3, 2], name=f"{key}_out")
        v = op("Identity", heads(v, KV_HEADS), name=f"{value}_out")
        k = op("Concat", f"{key}_in", k, axis=3, name=f"{key}_all")
        v = op("Concat", f"{value}_in", v, axis=2, name=f"{value}_all")
        q = op("Reshape", rope(heads(q, HEADS)), [KV_HEADS, HEADS // KV_HEADS, rows, SIZE])
        scores = op("Add", op("Mul", op("MatMul", q, k), np.float32(SIZE**-0.5)), "attention_mask")
        mixed = op("Transpose", op("MatMul", op("Softmax", scores), v), perm=[2, 0, 1, 3])
        x = op("Add", x, linear(op("Reshape", mixed, [1, rows, HEADS * SIZE]), f"{scope}.self_attn.o_proj"))
        normal = norm(x, f"{scope}.post_attention_layernorm")
        gate, up = (linear(normal, f"{scope}.mlp.{it}_proj") for it in ("gate", "up"))
        gated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        x = op("Add", x, linear(gated, f"{scope}.mlp.down_proj"), name=f"after_{layer}")
    linear(norm(x, "model.norm"), "model.embed_tokens", name="logits")
    outputs["logits"] = [1, rows, VOCABULARY]

    def floats(shapes):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    tokens = helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, [1, rows])
    initializers = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "llama", [tokens, *floats(inputs)], floats(outputs), initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)


def entry(name, bits, scales, offset):
    kind = "PER_CHANNEL" if len(scales) > 1 else "PER_TENSOR"
    numbers = {"scale": [float(it) for it in scales], "offset": [offset] * len(scales)}
    return {"name": name, "bw": bits, "dtype": "INT", "enc_type": kind, "is_sym": offset == -(1 << bits - 1), **numbers}


def encodings():
    rows = CONTEXT - 1
    model, angles = build(rows), np.arange(rows, dtype=np.float32)[None, None, :, None] * np.ones(SIZE // 2, np.float32)
    names = [node.output[0] for node in model.graph.node]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    feed = {it.name: np.zeros([d.dim_value for d in it.type.tensor_type.shape.dim], "f") for it in model.graph.input}
    feed |= {"position_ids_cos": np.cos(angles), "position_ids_sin": np.sin(angles)}
    feed["attention_mask"][:] = np.triu(np.full((rows, CONTEXT), -50), 2)
    feed["input_ids"] = np.arange(rows)[None] * 4
    seen = dict(zip(names, onnxruntime.InferenceSession(model.SerializeToString()).run(names, feed), strict=True))
    activations = [entry("attention_mask", 16, [50 / 65535], -65535)]
    activations += [entry(f"position_ids_{it}", 16, [1 / 32767], -32768) for it in ("cos", "sin")]
    for node in model.graph.node:
        name = node.output[0]
        largest = np.abs(seen[name]).max()
        if name.endswith("_all"):
            activations += [entry(name[:-3] + end, 8, [largest / 110], -128) for end in ("in", "out", "all")]
        elif node.op_type in ("Sigmoid", "Softmax"):
            activations.append(entry(name, 16, [1 / 65536], 0))
        elif node.op_type in ("Add", "Concat", "Gather", "MatMul", "Mul", "RMSNormalization", "Sub"):
            activations.append(entry(name, 16, [largest / 20000], -32768))
    matrices = [it for it in model.graph.initializer if it.name.endswith(".transposed")]
    weights = [entry(it.name, 8, np.abs(numpy_helper.to_array(it)).max(0) / 127, -128) for it in matrices]
    return json.dumps({"version": "1.0.0", "activation_encodings": activations, "param_encodings": weights})


(folder / "model.safetensors").unlink()
text = encodings()
for rows in (8, 1):
    model = onnx.shape_inference.infer_shapes(build(rows))
    if form == "whole":
        onnx.save(model, folder / f"model_seqlen{rows}_cl{CONTEXT}.onnx")
        (folder / "model.encodings").write_text(text)
        continue
    for index, (first, last) in enumerate([("input_ids", "embedded"), ("embedded", "after_0"), ("after_0", "logits")]):
        caches = [f"past_{kind}_{index - 1}" for kind in ("key", "value") if index]
        others = ["attention_mask", "position_ids_cos", "position_ids_sin"] if index else []
        ins, outs = [first, *others, *(f"{it}_in" for it in caches)], [last, *(f"{it}_out" for it in caches)]
        part = folder / f"{'cba'[index]}_{rows}.aimet"
        part.mkdir()
        onnx.save(onnx.utils.Extractor(model).extract_model(ins, outs), part / "model.onnx")
        (part / "model.encodings").write_text(text)
