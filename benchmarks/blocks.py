"""The cases of sweep_cliffs.py: operators, and common blocks as exporters write them, at the shapes of real models."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
from graph_builder import Shape, Value
from onnx import TensorProto

Block = Callable[[Value], Value]

IMAGE: Shape = (1, 64, 56, 56)
DEEP_IMAGE: Shape = (1, 256, 14, 14)
LARGE_IMAGE: Shape = (1, 32, 128, 128)
PIXELS: Shape = (1, 56, 56, 96)
TOKENS: Shape = (1, 128, 384)
PATCHES: Shape = (1, 197, 384)
SIGNAL: Shape = (1, 256, 500)


class Border(Enum):
    """What a block reads, or what reads it."""

    CONV = auto()  # A 1x1 convolution, with the channels on axis 1.
    LINEAR = auto()  # A linear layer, with the channels last.
    APP = auto()  # Nothing: it is the model's input or output.


CONV, LINEAR, APP = Border.CONV, Border.LINEAR, Border.APP


@dataclass
class Case:
    name: str
    shape: Shape
    block: Block
    before: Border = CONV
    after: Border = CONV


def op(name: str, *operands: Any, **attributes: Any) -> Block:
    return lambda x: x.op(name, *operands, **attributes)


def on_tokens(name: str, block: Block, shape: Shape = TOKENS) -> Case:
    return Case(name, shape, block, LINEAR, LINEAR)


def size(shape: Shape) -> str:
    return "x".join(map(str, shape[1:]))


def convolutions() -> Iterator[Case]:
    def conv(name: str, shape: Shape, outputs: int, before: Border = CONV, **options: Any) -> Case:
        return Case(f"{name}-{size(shape)}", shape, partial(Value.conv, outputs=outputs, **options), before)

    for kernel in (1, 3, 5, 7, 9, 13, 31):
        yield conv(f"conv-k{kernel}", (1, 64, 28, 28), 64, kernel=kernel)
    for shape in (IMAGE, DEEP_IMAGE):
        for kernel in (3, 5, 7, 9, 13, 31):
            yield conv(f"depthwise-k{kernel}", shape, shape[1], kernel=kernel, group=shape[1])
    for kernel in (3, 5, 7):
        yield conv(f"conv-k{kernel}-s2", IMAGE, 128, kernel=kernel, stride=2)
        yield conv(f"depthwise-k{kernel}-s2", IMAGE, 64, kernel=kernel, stride=2, group=64)
    for kernel, stride in [(3, 1), (7, 2)]:
        yield conv(f"depthwise-doubling-k{kernel}-s{stride}", IMAGE, 128, kernel=kernel, stride=stride, group=64)
    for rows, columns in [(1, 21), (21, 1)]:
        yield conv(f"depthwise-k{rows}x{columns}", IMAGE, 64, kernel=(rows, columns), group=64)
    for dilation in (2, 12):
        yield conv(f"conv-dilation{dilation}", IMAGE, 64, kernel=3, dilation=dilation)
    yield conv("depthwise-k7-dilation3", IMAGE, 64, kernel=7, dilation=3, group=64)
    for group in (2, 8, 32):
        yield conv(f"conv-groups{group}", (1, 128, 28, 28), 128, kernel=3, group=group)
    yield conv("conv-to-rgb-k9", LARGE_IMAGE, 3, kernel=9)
    for kernel, stride, outputs in [(3, 2, 32), (7, 2, 64), (7, 4, 64), (9, 1, 32), (11, 4, 64)]:
        yield conv(f"stem-k{kernel}-s{stride}", (1, 3, 224, 224), outputs, APP, kernel=kernel, stride=stride)
    yield conv("conv3d", (1, 32, 8, 28, 28), 32, kernel=3)
    yield conv("depthwise3d", (1, 32, 8, 28, 28), 32, kernel=3, group=32)

    for kernel, stride in [(3, 1), (3, 2), (7, 1), (11, 1), (8, 4), (32, 1), (48, 2)]:
        yield conv(f"conv1d-k{kernel}-s{stride}", SIGNAL, 256, kernel=kernel, stride=stride)
    yield conv("conv1d-k32-wide", (1, 250, 50), 2000, kernel=32)
    yield conv("conv1d-k48-s2", (1, 250, 100), 250, kernel=48, stride=2)
    yield conv("conv1d-k7", (1, 250, 50), 250, kernel=7)
    yield conv("conv1d-k7-narrow", (1, 16, 16000), 16, kernel=7)
    yield conv("conv1d-k4-s2-narrow", (1, 32, 16000), 64, kernel=4, stride=2)
    yield conv("conv1d-k3-dilation9", (1, 64, 4000), 64, kernel=3, dilation=9)
    yield conv("conv1d-k128-groups16", (1, 768, 50), 768, kernel=128, group=16)
    for kernel in (3, 15, 31):
        yield conv(f"depthwise1d-k{kernel}", SIGNAL, 256, kernel=kernel, group=256)
    for kernel, stride, outputs in [(7, 1, 32), (10, 5, 512), (400, 160, 402)]:
        yield conv(f"waveform-k{kernel}-s{stride}", (1, 1, 16000), outputs, APP, kernel=kernel, stride=stride)

    for shape, outputs, kernel, stride, group in [
        (IMAGE, 32, 2, 2, 1),
        (IMAGE, 32, 3, 2, 1),
        (IMAGE, 32, 4, 2, 1),
        (IMAGE, 64, 4, 2, 64),
        (IMAGE, 3, 9, 3, 1),
        (DEEP_IMAGE, 21, 16, 8, 1),
        (SIGNAL, 128, 4, 2, 1),
        (SIGNAL, 128, 16, 8, 1),
    ]:
        block = partial(Value.conv_transpose, outputs=outputs, kernel=kernel, stride=stride, group=group)
        yield Case(f"conv-transpose-k{kernel}-s{stride}-groups{group}-{size(shape)}", shape, block)


def activations() -> Iterator[Case]:
    def after_conv(x: Value, activation: Block) -> Value:
        return activation(x.conv(64, 3))

    def positive(x: Value) -> Value:
        return x.op("Abs") + 0.5

    names = "Relu LeakyRelu Sigmoid Tanh HardSigmoid HardSwish Gelu Elu Selu Celu Softplus Softsign Mish Erf Exp"
    names += " Abs Neg Sin Cos Atan Sign Floor Round"
    blocks = {name.lower(): op(name) for name in names.split()}
    blocks |= {
        "relu6": op("Clip", 0.0, 6.0),
        "prelu": op("PRelu", np.linspace(0.1, 0.3, 64).reshape(64, 1, 1)),
        "silu": lambda x: x * x.op("Sigmoid"),
        "gelu-tanh": op("Gelu", approximate="tanh"),
        "quick-gelu": lambda x: x * (x * 1.702).op("Sigmoid"),
        "squared-relu": lambda x: x.op("Relu").op("Pow", 2.0),
        "snake": lambda x: x + x.op("Sin").op("Pow", 2.0),
        "cube": op("Pow", 3.0),
        "power": lambda x: positive(x).op("Pow", 0.3),
        "log": lambda x: positive(x).op("Log"),
        "sqrt": lambda x: positive(x).op("Sqrt"),
        "reciprocal": lambda x: positive(x).op("Reciprocal"),
        "div": lambda x: x / positive(x),
        "max": lambda x: x.op("Max", x.conv(64)),
        "where": lambda x: x.op("Greater", 0.0).op("Where", x, x.conv(64)),
        "threshold": lambda x: x * x.op("Greater", 0.5).op("Cast", to=TensorProto.FLOAT),
        "relu-affine": lambda x: x.op("Relu") * x.graph.normal(64, 1, 1) + x.graph.normal(64, 1, 1),
    }
    for name, activation in blocks.items():
        yield Case(f"activation-{name}", IMAGE, partial(after_conv, activation=activation))


def layer_norm(x: Value) -> Value:
    return x.op("LayerNormalization", x.graph.normal(x.shape[-1]), x.graph.normal(x.shape[-1]))


def channel_norm(x: Value) -> Value:
    centred = x - x.mean(1)
    normalized = centred / (centred.op("Pow", 2.0).mean(1) + 1e-6).op("Sqrt")
    return normalized * x.graph.normal(x.shape[1], 1, 1) + x.graph.normal(x.shape[1], 1, 1)


def instance_norm(x: Value) -> Value:
    return x.op("InstanceNormalization", np.ones(x.shape[1]), np.zeros(x.shape[1]))


def group_norm(x: Value, groups: int) -> Value:
    channels = (x.shape[1], *[1] * (len(x.shape) - 2))
    normalized = instance_norm(x.reshape(1, groups, -1)).reshape(*x.shape)
    return normalized * x.graph.normal(*channels) + x.graph.normal(*channels)


def rms_norm(x: Value) -> Value:
    return x * (x.op("Pow", 2.0).mean(-1) + 1e-6).op("Sqrt").op("Reciprocal") * x.graph.normal(x.shape[-1])


def response_norm(x: Value) -> Value:
    norms = x.op("ReduceL2", [1, 2])
    return x * (norms / (norms.mean(-1) + 1e-6)) * x.graph.normal(x.shape[-1]) + x


def norms() -> Iterator[Case]:
    yield on_tokens("layer-norm", layer_norm)
    yield on_tokens("layer-norm-pixels", layer_norm, PIXELS)
    yield on_tokens("rms-norm", rms_norm)
    yield on_tokens("affine-norm", lambda x: (x + x.linear(384)) * x.graph.normal(384) + x.graph.normal(384))
    yield on_tokens("l2-norm", lambda x: x / x.op("ReduceL2", [-1]).op("Clip", 1e-12))
    yield on_tokens("response-norm", response_norm, PIXELS)
    yield Case("channel-norm-written-out", IMAGE, channel_norm)
    yield Case("channel-norm-transposed", IMAGE, lambda x: layer_norm(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2))
    yield Case("lrn", IMAGE, op("LRN", size=5))
    for shape in (LARGE_IMAGE, DEEP_IMAGE, SIGNAL):
        yield Case(f"instance-norm-{size(shape)}", shape, instance_norm)
        for groups in (1, 8):
            yield Case(f"group-norm{groups}-{size(shape)}", shape, partial(group_norm, groups=groups))


def squeeze_excite(x: Value) -> Value:
    return x * x.op("GlobalAveragePool").conv(x.shape[1] // 4).op("Relu").conv(x.shape[1]).op("Sigmoid")


def reductions() -> Iterator[Case]:
    def subtract_reduced(x: Value, name: str, axes: Shape) -> Value:
        return x - x.op(name, axes)

    for name in ("ReduceMean", "ReduceSum", "ReduceMax"):
        for axes in [(1,), (2,), (3,), (2, 3)]:
            yield Case(f"{name.lower()}-axes{''.join(map(str, axes))}", IMAGE, op(name, axes))
        for axis in (1, 2):
            yield on_tokens(f"{name.lower()}-tokens-axis{axis}", op(name, [axis]))
    for axes in [(1,), (2,), (3,)]:
        yield Case(f"broadcast-axis{axes[0]}", IMAGE, partial(subtract_reduced, name="ReduceMean", axes=axes))
    for axis in (1, 2, 3):
        yield Case(f"softmax-axis{axis}", IMAGE, op("Softmax", axis=axis))
    yield Case("softmax-2-classes", (1, 2, 256, 256), op("Softmax", axis=1), after=APP)
    yield Case("argmax-classes", (1, 21, 128, 128), op("ArgMax", axis=1), after=APP)
    yield Case("argmax-vocabulary", (1, 32, 8000), op("ArgMax", axis=2), LINEAR, APP)
    yield Case("log-softmax-vocabulary", (1, 128, 5000), op("LogSoftmax"), LINEAR, APP)
    yield Case("top-100", (1, 8400), lambda x: x.graph.add("TopK", [x, [100]], 2)[0], LINEAR, APP)
    yield on_tokens("log-sum-exp", op("ReduceLogSumExp", [2]))
    for axis in (1, 2):
        yield on_tokens(f"cumsum-axis{axis}", op("CumSum", axis))
    for name in ("MaxPool", "AveragePool"):
        for kernel, stride in [(2, 2), (3, 1), (3, 2), (5, 1), (13, 1), (8, 8)]:
            pads = [0 if kernel == stride else kernel // 2] * 4
            block = op(name, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=pads)
            yield Case(f"{name.lower()}-k{kernel}-s{stride}", IMAGE, block)
        yield Case(f"{name.lower()}1d-k4-s4", (1, 64, 4000), op(name, kernel_shape=[4], strides=[4]))
    yield Case("global-max-pool", IMAGE, op("GlobalMaxPool"))
    for shape in (LARGE_IMAGE, DEEP_IMAGE, SIGNAL):
        yield Case(f"squeeze-excite-{size(shape)}", shape, squeeze_excite)


def pixel_shuffle(x: Value, factor: int) -> Value:
    _, channels, height, width = x.shape
    blocks = x.reshape(1, channels // factor**2, factor, factor, height, width)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(1, -1, height * factor, width * factor)


def pixel_unshuffle(x: Value) -> Value:
    _, channels, height, width = x.shape
    blocks = x.reshape(1, channels, height // 2, 2, width // 2, 2)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(1, -1, height // 2, width // 2)


def focus(x: Value, row_axis: int, channel_axis: int) -> Value:
    phases = [x.slice(row_axis, row, step=2).slice(row_axis + 1, column, step=2) for column in (0, 1) for row in (0, 1)]
    return phases[0].concat(channel_axis, *phases[1:])


def roll(x: Value, axis: int) -> Value:
    return x.slice(axis, 3).concat(axis, x.slice(axis, 0, 3))


def unfold_patches(x: Value) -> Value:
    """MobileViT's sequences, one for each place in a patch of 2 by 2."""
    _, channels, height, width = x.shape
    patches = x.reshape(channels * height // 2, 2, width // 2, 2).transpose(0, 2, 1, 3)
    return patches.reshape(1, channels, -1, 4).transpose(0, 3, 2, 1).reshape(4, -1, channels)


def fold_patches(x: Value) -> Value:
    _, count, channels = x.shape
    side = math.isqrt(count)
    patches = x.reshape(1, 4, count, channels).transpose(0, 3, 2, 1).reshape(channels * side, side, 2, 2)
    return patches.transpose(0, 2, 1, 3).reshape(1, channels, 2 * side, 2 * side)


def embed_patches(x: Value, patch: int) -> Value:
    return x.conv(24 * patch, patch, patch).reshape(1, 24 * patch, -1).transpose(0, 2, 1)


def rearrangements() -> Iterator[Case]:
    for mode in ("CRD", "DCR"):
        yield Case(f"depth-to-space-{mode.lower()}2", (1, 128, 56, 56), op("DepthToSpace", blocksize=2, mode=mode))
        for factor in (2, 3, 4):
            block = op("DepthToSpace", blocksize=factor, mode=mode)
            yield Case(f"depth-to-space-{mode.lower()}{factor}-rgb", (1, 3 * factor**2, 64, 96), block, after=APP)
    yield Case("pixel-shuffle2", (1, 128, 56, 56), partial(pixel_shuffle, factor=2))
    yield Case("pixel-shuffle4-rgb", (1, 48, 64, 96), partial(pixel_shuffle, factor=4), after=APP)
    yield Case("space-to-depth", IMAGE, op("SpaceToDepth", blocksize=2))
    yield Case("pixel-unshuffle", IMAGE, pixel_unshuffle)
    yield Case("pixel-unshuffle-rgb", (1, 3, 224, 224), pixel_unshuffle, APP)
    yield Case("focus-rgb", (1, 3, 320, 320), partial(focus, row_axis=2, channel_axis=1), APP)
    yield on_tokens("patch-merging", partial(focus, row_axis=1, channel_axis=3), PIXELS)
    for patch in (4, 14, 16):
        yield Case(f"patch-embedding{patch}", (1, 3, 224, 224), partial(embed_patches, patch=patch), APP, LINEAR)
    yield Case(
        "patch-flattening",
        (1, 3, 224, 224),
        lambda x: x.reshape(1, 3, 14, 16, 14, 16).transpose(0, 2, 4, 3, 5, 1).reshape(1, 196, 768),
        APP,
        LINEAR,
    )
    yield on_tokens(
        "window-partition",
        lambda x: x.reshape(1, 8, 7, 8, 7, 96).transpose(0, 1, 3, 2, 4, 5).reshape(64, 49, 96),
        PIXELS,
    )
    yield on_tokens(
        "window-merge",
        lambda x: x.reshape(1, 8, 8, 7, 7, 96).transpose(0, 1, 3, 2, 4, 5).reshape(*PIXELS),
        (64, 49, 96),
    )
    yield Case(
        "grid-partition",
        IMAGE,
        lambda x: x.reshape(1, 64, 7, 8, 7, 8).transpose(0, 3, 5, 2, 4, 1).reshape(64, 49, 64),
        after=LINEAR,
    )
    yield on_tokens("roll", lambda x: roll(roll(x, 1), 2), PIXELS)
    yield Case("unfold-patches", (1, 96, 32, 32), unfold_patches, after=LINEAR)
    yield Case("fold-patches", (4, 256, 96), fold_patches, LINEAR)
    yield Case("image-to-tokens", IMAGE, lambda x: x.reshape(1, 64, -1).transpose(0, 2, 1), after=LINEAR)
    yield Case("tokens-to-image", (1, 3136, 64), lambda x: x.transpose(0, 2, 1).reshape(*IMAGE), LINEAR)
    yield Case(
        "flatten-spectrogram", (1, 64, 250, 20), lambda x: x.transpose(0, 2, 1, 3).reshape(1, 250, -1), after=LINEAR
    )
    yield Case("flatten", (1, 256, 7, 7), op("Flatten"), after=LINEAR)
    yield Case(
        "channel-shuffle",
        (1, 116, 28, 28),
        lambda x: x.reshape(1, 2, 58, 28, 28).transpose(0, 2, 1, 3, 4).reshape(*x.shape),
    )
    yield Case("transpose-image", IMAGE, op("Transpose", perm=[0, 1, 3, 2]))
    yield on_tokens("token-mixing", lambda x: x.transpose(0, 2, 1).linear(197).transpose(0, 2, 1), PATCHES)
    yield Case("concat-uneven-channels", (1, 24, 56, 56), lambda x: x.concat(1, x.conv(12), x.conv(20)))
    yield Case("tile", DEEP_IMAGE, op("Tile", [1, 1, 4, 4]))
    for axis in (1, 2, 3):
        yield Case(f"flip-axis{axis}", IMAGE, partial(Value.slice, axis=axis, start=-1, end=-(2**31), step=-1))
        yield Case(f"slice-step2-axis{axis}", IMAGE, partial(Value.slice, axis=axis, start=1, step=2))
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield Case(f"pad-{mode}", LARGE_IMAGE, op("Pad", [0, 0, 3, 3] * 2, mode=mode))
    yield Case("pad1d-reflect", (1, 32, 16000), op("Pad", [0, 0, 6, 0, 0, 0], mode="reflect"))
    yield Case("pad-channels", IMAGE, op("Pad", [0, 0, 0, 0, 0, 24, 0, 0]))


def resizes() -> Iterator[Case]:
    modes = {
        "nearest": {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        "linear": {"mode": "linear"},
        "linear-corners": {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        "cubic": {"mode": "cubic"},
    }
    for name, attributes in modes.items():
        for side in (28, 80, 112):
            yield Case(
                f"resize-{name}-56-to-{side}", IMAGE, op("Resize", None, None, [1, 64, side, side], **attributes)
            )
        block = op("Resize", None, None, [1, 21, 224, 224], **attributes)
        yield Case(f"resize-{name}-output", (1, 21, 28, 28), block, after=APP)
    for name in ("nearest", "linear"):
        yield Case(f"resize1d-{name}", SIGNAL, op("Resize", None, None, [1, 256, 2000], **modes[name]))
    yield Case("grid-sample", (1, 32, 32, 32), lambda x: x.op("GridSample", x.conv(2).op("Tanh").transpose(0, 2, 3, 1)))


def gathers() -> Iterator[Case]:
    def permute(x: Value, axis: int) -> Value:
        return x.op("Gather", x.graph.rng.permutation(x.shape[axis]), axis=axis)

    def embed(x: Value) -> Value:
        words = x.graph.take_words(8000)
        return x.graph.add("Gather", [x.graph.normal(8000, 384), words])[0]

    for axis in (1, 2, 3):
        yield Case(f"gather-axis{axis}", IMAGE, partial(permute, axis=axis))
    for axis in (1, 2):
        yield on_tokens(f"gather-tokens-axis{axis}", partial(permute, axis=axis))
    yield Case("embedding", (1, 128), embed, APP, LINEAR)
    distances = np.subtract.outer(np.arange(128), np.arange(128)) + 256
    block = op("GatherElements", np.tile(distances, (6, 1, 1)), axis=2)
    yield on_tokens("gather-relative-positions", block, (6, 128, 512))
    yield on_tokens(
        "scatter-rows", lambda x: x.op("ScatterND", [[[0, row] for row in range(0, 128, 2)]], x.slice(1, 64))
    )
    yield on_tokens("trilu", op("Trilu", upper=0), (6, 128, 128))


def rotate_halves(x: Value) -> Value:
    first, second = x.split(3, 2)
    angles = x.graph.normal(*x.shape[2:])
    return x * np.cos(angles) + second.op("Neg").concat(3, first) * np.sin(angles)


def rotate_pairs(x: Value) -> Value:
    even, odd = (x.slice(3, start, step=2).op("Unsqueeze", [4]) for start in (0, 1))
    angles = x.graph.normal(*x.shape[2:])
    return x * np.cos(angles) + odd.op("Neg").concat(4, even).reshape(*x.shape) * np.sin(angles)


def causal_mask(scores: Value) -> Value:
    return scores + np.triu(np.full(scores.shape[2:], np.finfo(np.float32).min), 1)


def relative_shift(scores: Value) -> Value:
    batch, heads, length, _ = scores.shape
    padded = scores.op("Pad", [0, 0, 0, 1, 0, 0, 0, 0]).reshape(batch, heads, length + 1, length)
    return padded.slice(2, 1)


def attention(x: Value, heads: int, rotate: Block | None = None, adjust: Block | None = None) -> Value:
    batch, length, width = x.shape
    query, key, value = (x.linear(width).reshape(batch, length, heads, -1).transpose(0, 2, 1, 3) for _ in range(3))
    if rotate:
        query, key = rotate(query), rotate(key)
    scores = query @ key.transpose(0, 1, 3, 2) * (width // heads) ** -0.5
    if adjust:
        scores = adjust(scores)
    return (scores.op("Softmax") @ value).transpose(0, 2, 1, 3).reshape(*x.shape)


def packed_attention(x: Value) -> Value:
    batch, length, width = x.shape
    packed = x.linear(3 * width).reshape(batch, length, 3, 6, -1).transpose(2, 0, 3, 1, 4)
    query, key, value = (part.op("Squeeze", [0]) for part in packed.split(0, 3))
    return ((query * 0.125 @ key.transpose(0, 1, 3, 2)).op("Softmax") @ value).transpose(0, 2, 1, 3).reshape(*x.shape)


def channel_attention(x: Value) -> Value:
    query, key, value = (part.reshape(1, 2, x.shape[1] // 2, -1) for part in x.conv(3 * x.shape[1]).split(1, 3))
    return ((query @ key.transpose(0, 1, 3, 2) * 0.02).op("Softmax") @ value).reshape(*x.shape)


def gate(x: Value, axis: int) -> Value:
    values, gates = x.split(axis, 2)
    return values * gates.op("Sigmoid")


def swiglu(x: Value) -> Value:
    gates = x.linear(1024)
    return (gates * gates.op("Sigmoid") * x.linear(1024)).linear(384)


def recurrent(x: Value, name: str, gates: int) -> Value:
    width = x.shape[-1]
    weights = [x.graph.normal(1, gates * width, width, deviation=width**-0.5) for _ in range(2)]
    return x.transpose(1, 0, 2).op(name, *weights, hidden_size=width).reshape(*x.shape)


def sequences() -> Iterator[Case]:
    for shape, heads in [(TOKENS, 6), (PATCHES, 6), ((1, 1024, 256), 4), ((64, 49, 96), 3), ((4, 256, 96), 4)]:
        yield on_tokens(f"attention-{shape[0]}x{size(shape)}", partial(attention, heads=heads), shape)
    yield on_tokens("attention-packed", packed_attention, PATCHES)
    yield on_tokens("attention-causal", partial(attention, heads=6, adjust=causal_mask))
    yield on_tokens("attention-relative-shift", partial(attention, heads=6, adjust=relative_shift))
    yield on_tokens("attention-rope-halves", partial(attention, heads=6, rotate=rotate_halves))
    yield on_tokens("attention-rope-pairs", partial(attention, heads=6, rotate=rotate_pairs))
    yield Case("attention-channels", IMAGE, channel_attention)
    for shape in [(1, 1, 1024), TOKENS, PATCHES, (1, 1500, 384), PIXELS, (64, 49, 96)]:
        name = f"mlp-{shape[0]}x{size(shape)}"
        yield on_tokens(name, lambda x: x + x.linear(4 * x.shape[-1]).op("Gelu").linear(x.shape[-1]), shape)
    for name in ("Relu", "Gelu", "Sigmoid"):
        yield on_tokens(f"linear-{name.lower()}", op(name), (1, 1024, 256))
    yield on_tokens("mlp-relu", lambda x: x + x.linear(1536).op("Relu").linear(384))
    yield on_tokens("swiglu", swiglu)
    yield on_tokens("glu-tokens", partial(gate, axis=2))
    yield Case("glu-signal", SIGNAL, partial(gate, axis=1))
    yield on_tokens("lstm", partial(recurrent, name="LSTM", gates=4), (1, 32, 256))
    yield on_tokens("gru", partial(recurrent, name="GRU", gates=3), (1, 32, 256))


def yolo_head(x: Value) -> Value:
    """The anchor-free head, with a distribution over 16 bins for each side of a box."""
    rows = x.reshape(1, 144, -1)
    bins = rows.slice(1, 0, 64).reshape(1, 4, 16, -1).transpose(0, 2, 1, 3).op("Softmax", axis=1)
    near, far = bins.op("Conv", np.arange(16.0).reshape(1, 16, 1, 1)).reshape(1, 4, -1).split(1, 2)
    anchors = np.indices(x.shape[2:]).reshape(1, 2, -1) + 0.5
    low = x.graph.add("Sub", [anchors, near])[0]
    high = far + anchors
    return (((low + high) / 2.0).concat(1, high - low) * 8.0).concat(1, rows.slice(1, 64).op("Sigmoid"))


def yolo_anchor_head(x: Value) -> Value:
    side = x.shape[2]
    rows = x.reshape(1, 3, 85, side, side).transpose(0, 1, 3, 4, 2).op("Sigmoid")
    centres = (rows.slice(4, 0, 2) * 2.0 + x.graph.normal(1, 3, side, side, 2)) * 8.0
    sizes = (rows.slice(4, 2, 4) * 2.0).op("Pow", 2.0) * x.graph.normal(1, 3, 1, 1, 2)
    return centres.concat(4, sizes, rows.slice(4, 4)).reshape(1, -1, 85)


def detection_heads() -> Iterator[Case]:
    yield Case("yolo-head", (1, 144, 80, 80), yolo_head, after=APP)
    yield Case("yolo-anchor-head", (1, 255, 40, 40), yolo_anchor_head, after=APP)
    yield Case(
        "ssd-head", (1, 126, 40, 40), lambda x: x.transpose(0, 2, 3, 1).reshape(1, -1, 21).op("Softmax"), after=APP
    )


GROUPS = [rearrangements, sequences, detection_heads, gathers, convolutions, norms, resizes, reductions, activations]
CASES = [case for group in GROUPS for case in group()]
