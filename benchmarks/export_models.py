"""Export the benchmark models from PyTorch, as NAME.onnx, NAME.input.npz and NAME.expected.npz.

resnet18 and distilbert-sst2 have their published weights, from Hugging Face. The others have the real architecture
and seeded weights, so they test arithmetic and not the task. The last four have blocks that are hard to make fast in
fixed point, and only compare_npu.py uses them.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

SEQUENCE = 128
IMAGE = (3, 224, 224)


@dataclass
class Example:
    model: nn.Module
    inputs: dict[str, Tensor]
    output: str


class Logits(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.m = inner

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.m(input_ids=input_ids, attention_mask=attention_mask).logits


class Segmentation(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.m = inner

    def forward(self, image: Tensor) -> Tensor:
        return self.m(image)["out"]


class HiddenStates(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.m = inner

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.m(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def batch_norms(model: nn.Module) -> list[nn.BatchNorm2d]:
    return [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]


def seed_batch_norms(model: nn.Module) -> None:
    for layer in batch_norms(model):
        nn.init.uniform_(layer.weight, 0.5, 1.0)
        nn.init.normal_(layer.bias, 0.0, 0.1)


def measure_batch_norms(model: nn.Module, batch: int, image: tuple[int, ...] = IMAGE) -> None:
    """Give each BatchNorm the statistics that the random weights before it produce."""
    for layer in batch_norms(model):
        layer.momentum = None
        layer.reset_running_stats()
    model.train()(torch.randn(batch, *image))


def tokens() -> dict[str, Tensor]:
    ids, mask = torch.randint(1000, 30522, (1, SEQUENCE)), torch.ones(1, SEQUENCE, dtype=torch.int64)
    ids[:, 100:] = mask[:, 100:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def resnet18() -> Example:
    return Example(timm.create_model("resnet18.a1_in1k", pretrained=True), {"input": torch.randn(1, *IMAGE)}, "logits")


def mobilenet_v2() -> Example:
    model = torchvision.models.mobilenet_v2()
    seed_batch_norms(model)
    measure_batch_norms(model, 4)
    return Example(model, {"input": torch.randn(1, *IMAGE)}, "logits")


def wav2letter() -> Example:
    convolutions = [(1, 250, 250, 160, 45), (250, 250, 48, 2, 23), *[(250, 250, 7, 1, 3)] * 7]
    convolutions += [(250, 2000, 32, 1, 16), (2000, 2000, 1, 1, 0), (2000, 40, 1, 1, 0)]
    layers: list[nn.Module] = []
    for sizes in convolutions:
        convolution = nn.Conv1d(*sizes)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        layers += [convolution, nn.ReLU()]
    return Example(nn.Sequential(*layers, nn.LogSoftmax(1)), {"waveform": torch.randn(1, 1, 16000)}, "log_probs")


def distilbert() -> Example:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "A warm, funny and thoroughly enjoyable film."
    encoded = tokenizer(text, padding="max_length", max_length=SEQUENCE, return_tensors="pt")
    model = Logits(transformers.AutoModelForSequenceClassification.from_pretrained(name))
    return Example(model, {key: encoded[key] for key in ("input_ids", "attention_mask")}, "logits")


def deeplabv3() -> Example:
    model = torchvision.models.segmentation.deeplabv3_resnet101(weights=None, weights_backbone=None)
    seed_batch_norms(model)
    measure_batch_norms(model, 2)
    # Training damps the residual branches.
    for name, layer in model.named_modules():
        if name.endswith("bn3"):
            layer.weight.mul_(0.2)
    measure_batch_norms(model, 2)
    # The pooled branch has no usable variance over two nearly equal samples.
    model.classifier[0].convs[-1][2].running_var.fill_(1.0)
    return Example(Segmentation(model), {"input": torch.randn(1, *IMAGE)}, "out")


def mobilebert() -> Example:
    """It has no real normalization, so its activations are brought to unit scale. Otherwise the logits are 0.002."""
    model = transformers.MobileBertForSequenceClassification(transformers.MobileBertConfig()).eval()

    def to_unit_scale(layer: nn.LayerNorm, inputs: tuple[Tensor, ...]) -> None:
        layer.weight.copy_(torch.empty_like(layer.weight).uniform_(0.8, 1.2) / inputs[0].std())
        layer.bias.normal_(0, 0.02)

    hooks = []
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            gain = 0.3 if name.endswith(("output.dense", "output.bottleneck.dense")) else 1.0
            nn.init.normal_(layer.weight, 0, gain * layer.in_features**-0.5)
            nn.init.normal_(layer.bias, 0, 0.01)
        elif type(layer).__name__ == "NoNorm":
            hooks.append(layer.register_forward_pre_hook(to_unit_scale))
    model(**tokens())
    for hook in hooks:
        hook.remove()
    return Example(Logits(model), tokens(), "logits")


def upscaler() -> Example:
    layers = [nn.Conv2d(3, 32, 5, padding=2), nn.PReLU(32)]
    for _ in range(6):
        layers += [nn.Conv2d(32, 32, 3, padding=1), nn.PReLU(32)]
    model = nn.Sequential(*layers, nn.Conv2d(32, 48, 3, padding=1), nn.PixelShuffle(4))
    return Example(model, {"input": torch.rand(1, 3, 180, 320)}, "out")


def deberta() -> Example:
    config = transformers.DebertaV2Config(
        hidden_size=384,
        num_hidden_layers=4,
        num_attention_heads=6,
        intermediate_size=1536,
        vocab_size=30522,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
    )
    return Example(HiddenStates(transformers.DebertaV2Model(config)), tokens(), "out")


def seeded_timm(name: str) -> Example:
    model = timm.create_model(name)
    image = (3, 256, 256)
    seed_batch_norms(model)
    measure_batch_norms(model, 4, image)
    return Example(model, {"input": torch.randn(1, *image)}, "out")


MODELS: dict[str, Callable[[], Example]] = {
    "resnet18": resnet18,
    "mobilenet_v2": mobilenet_v2,
    "wav2letter": wav2letter,
    "distilbert-sst2": distilbert,
    "mobilebert": mobilebert,
    "deeplabv3": deeplabv3,
    "upscaler": upscaler,
    "deberta": deberta,
    "fastvit": lambda: seeded_timm("fastvit_t8"),
    "mobilevit": lambda: seeded_timm("mobilevit_xs"),
}


def export(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        example = MODELS[name]()
        model, inputs = example.model.eval(), tuple(example.inputs.values())
        expected = model(*inputs)
    np.savez(folder / f"{name}.input.npz", allow_pickle=False, **{k: v.numpy() for k, v in example.inputs.items()})
    np.savez(folder / f"{name}.expected.npz", allow_pickle=False, **{example.output: expected.numpy()})
    names = {"input_names": list(example.inputs), "output_names": [example.output]}
    torch.onnx.export(model, inputs, folder / f"{name}.onnx", external_data=False, verbose=False, **names)


def main(description: str | None, names: list[str], export: Callable[[str, Path], None]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=names, help=f"of {', '.join(names)}")
    args = parser.parse_args()
    # With one thread the sums, and so the seeded statistics, are the same on every machine.
    torch.set_num_threads(1)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        export(name, args.folder)
        print(name, flush=True)


if __name__ == "__main__":
    main(__doc__, list(MODELS), export)
