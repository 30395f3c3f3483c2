"""Export one model of each of many families with both of PyTorch's exporters, for check_families.py and compare_npu.py.

It writes NAME.dynamo.onnx, NAME.legacy.onnx, NAME.input.npz and NAME.expected.npz. Those from Hugging Face have their
published weights; torchvision's and the two defined here have seeded ones.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
import numpy as np
import torch
import torchvision
import transformers
from export_models import IMAGE, Example, main, measure_batch_norms, seed_batch_norms
from make_samples import crops
from torch import Tensor, nn

TEXT = "The ferry leaves at dawn, and whoever misses it has to wait on the island until Thursday."
SEQUENCE = 32
# Its ONNX file is taken as it is published, and compared with the PyTorch model that it was made from.
PUBLISHED = {"minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")}


class Called(nn.Module):
    """A transformers model with positional inputs and one output."""

    def __init__(self, inner: nn.Module, names: list[str], output: str, options: dict[str, bool]) -> None:
        super().__init__()
        self.m, self.names, self.output, self.options = inner, names, output, options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.m(**dict(zip(self.names, inputs, strict=True)), **self.options)[self.output]


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()
        self.down = nn.ModuleList(self.block(a, b) for a, b in zip((3, *widths), widths, strict=False))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(self.block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        first, second = (nn.Conv2d(size, outputs, 3, padding=1, padding_mode="reflect") for size in (inputs, outputs))
        return nn.Sequential(first, nn.GroupNorm(4, outputs), nn.SiLU(), second, nn.BatchNorm2d(outputs), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([grow(x), skip], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(1000, 64), nn.Linear(128, 9)
        self.lstm = nn.LSTM(64, 128, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(256, 128, batch_first=True)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.gru(self.lstm(self.words(words))[0])[0])


def photograph() -> Tensor:
    return torch.from_numpy(next(crops(np.random.default_rng(0), "test"))["input"])


def chirp(seconds: int) -> Tensor:
    time = torch.arange(16000 * seconds) / 16000
    return torch.sin(900 * time + 60 * torch.sin(5 * time)) * torch.sin(4 * time) + 0.05 * torch.randn(len(time))


def text(name: str) -> dict[str, Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXT, padding="max_length", max_length=SEQUENCE, return_tensors="pt"))


def called(model: nn.Module, inputs: dict[str, Tensor], output: str, **options: bool) -> Example:
    return Example(Called(model, list(inputs), output, options), inputs, output)


def hub(task: str, name: str, inputs: dict[str, Tensor], output: str = "logits", **options: bool) -> Example:
    return called(getattr(transformers, f"AutoModel{task}").from_pretrained(name), inputs, output, **options)


def encoder(name: str) -> Example:
    return hub("", name, text(name), "last_hidden_state")


def t5(name: str) -> Example:
    inputs = text(name)
    inputs["decoder_input_ids"] = nn.functional.pad(inputs["input_ids"][:, :7], (1, 0))
    # With its default attention, PyTorch's newer exporter fails on it.
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="eager")
    return called(model, inputs, "logits", use_cache=False)


def whisper(name: str) -> Example:
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(chirp(8).numpy(), sampling_rate=16000)
    inputs = {"input_features": torch.from_numpy(np.stack(features["input_features"]))}
    return called(transformers.AutoModel.from_pretrained(name).encoder, inputs, "last_hidden_state")


def seeded(model: nn.Module) -> Example:
    seed_batch_norms(model)
    measure_batch_norms(model, 4)
    return Example(model, {"image": torch.randn(1, *IMAGE)}, "out")


MODELS: dict[str, Callable[[], Example]] = {
    "vit": lambda: hub("ForImageClassification", "google/vit-base-patch16-224", {"pixel_values": photograph()}),
    "dinov2": lambda: hub("", "facebook/dinov2-small", {"pixel_values": photograph()}, "last_hidden_state"),
    "detr": lambda: hub("ForObjectDetection", "facebook/detr-resnet-50", {"pixel_values": photograph()}),
    "bert": lambda: encoder("google-bert/bert-base-uncased"),
    "roberta": lambda: encoder("FacebookAI/roberta-base"),
    "minilm": lambda: encoder("sentence-transformers/all-MiniLM-L6-v2"),
    "gpt2": lambda: hub("ForCausalLM", "openai-community/gpt2", text("openai-community/gpt2"), use_cache=False),
    "t5": lambda: t5("google-t5/t5-small"),
    "flan-t5": lambda: t5("google/flan-t5-small"),
    "wav2vec2": lambda: hub("ForCTC", "facebook/wav2vec2-base-960h", {"input_values": chirp(1)[None]}),
    "whisper": lambda: whisper("openai/whisper-tiny"),
    "efficientnet": lambda: seeded(torchvision.models.efficientnet_b0()),
    "convnext": lambda: seeded(torchvision.models.convnext_tiny(layer_scale=0.5)),
    "swin": lambda: seeded(torchvision.models.swin_t()),
    "resnet50": lambda: hub("ForImageClassification", "microsoft/resnet-50", {"pixel_values": photograph()}),
    "mobilenet_v3": lambda: seeded(torchvision.models.mobilenet_v3_large()),
    "shufflenet": lambda: seeded(torchvision.models.shufflenet_v2_x1_0()),
    "squeezenet": lambda: seeded(torchvision.models.squeezenet1_1()),
    "regnet": lambda: seeded(torchvision.models.regnet_y_800mf()),
    "densenet": lambda: seeded(torchvision.models.densenet121()),
    "googlenet": lambda: seeded(torchvision.models.googlenet(aux_logits=False, init_weights=False)),
    "unet": lambda: seeded(UNet()),
    "lstm": lambda: Example(Tagger(), {"words": torch.randint(1000, (1, SEQUENCE))}, "tags"),
}


def export(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        example = MODELS[name]()
        model, inputs = example.model.eval(), tuple(example.inputs.values())
        expected = model(*inputs)
    np.savez(folder / f"{name}.input.npz", allow_pickle=False, **{k: v.numpy() for k, v in example.inputs.items()})
    np.savez(folder / f"{name}.expected.npz", allow_pickle=False, **{example.output: expected.numpy()})
    if name in PUBLISHED:
        shutil.copy(huggingface_hub.hf_hub_download(*PUBLISHED[name]), folder / f"{name}.published.onnx")
        return
    names = {"input_names": list(example.inputs), "output_names": [example.output]}
    torch.onnx.export(model, inputs, folder / f"{name}.dynamo.onnx", external_data=False, verbose=False, **names)
    torch.onnx.export(model, inputs, folder / f"{name}.legacy.onnx", dynamo=False, opset_version=17, **names)


if __name__ == "__main__":
    main(__doc__, list(MODELS), export)
