"""Judge a YOLOv8n and an SSDlite with seeded weights by `--metric boxes`, with and without NMS in the graph.

Each is built as it is, which must pass, and with lower logits, which must fail against the model as it is. It
needs `pip install ultralytics`, and exits with 1 if a verdict is wrong.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from check_detector import CALIBRATION_SAMPLES, CANDIDATES, CONFIDENCE, SIDE, crops, seeded_detector
from compare import PROGRAM
from torch import Tensor
from torchvision.models.detection import ssdlite320_mobilenet_v3_large
from torchvision.models.detection.image_list import ImageList

TEST_SAMPLES = 12
SSD_CLASSES = 6
# It takes a score of 0.5 to 0.38.
SPOILING_LOGIT = 0.5


class Yolo(torch.nn.Module):
    """Gives `[1, 84, anchors]`, or after NMS a row for each detection with its corners, score and class."""

    def __init__(self, images: Tensor, has_nms: bool) -> None:
        super().__init__()
        self.model = seeded_detector(images)
        self.has_nms = has_nms
        self.outputs = ["output0"]

    def lower_logits(self, amount: float) -> None:
        for scores in self.model.model[-1].cv3:
            scores[-1].bias -= amount

    def forward(self, image: Tensor) -> Tensor:
        anchors = self.model(image)
        if not self.has_nms:
            return anchors
        boxes = torchvision.ops.box_convert(anchors[0, :4].T, "cxcywh", "xyxy")
        scores, classes = anchors[0, 4:].max(0)
        rows = torch.cat([boxes, scores[:, None], classes[:, None].float()], 1)[scores > CONFIDENCE]
        return rows[torchvision.ops.nms(rows[:, :4] + 4 * SIDE * rows[:, 5:], rows[:, 4], 0.7)]


class Ssd(torch.nn.Module):
    """Gives each anchor's box and scores, or the boxes, scores and labels that torchvision's own NMS keeps."""

    def __init__(self, images: Tensor, has_nms: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=SSD_CLASSES, score_thresh=0.2)
        self.has_nms = has_nms
        self.outputs = ["boxes", "scores", "labels"] if has_nms else ["boxes", "scores"]
        for norm in self.model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
                norm.weight.uniform_(0.3, 0.6)
                norm.bias.normal_(0.3, 0.3)
        self.heads(images)
        self.eval()
        for scores in self.model.head.classification_head.module_list:
            scores[-1].weight *= 4
        logits = self.heads(images)["cls_logits"]
        odds = logits[..., 1:].amax(-1) - logits[..., 0]
        self.lower_logits(float(odds.quantile(1 - CANDIDATES / odds.shape[1]) - torch.tensor(CONFIDENCE).logit()))
        features = list(self.model.backbone(images[:1]).values())
        self.anchors = self.model.anchor_generator(ImageList(images[:1], [(SIDE, SIDE)]), features)

    def heads(self, images: Tensor) -> Any:
        return self.model.head(list(self.model.backbone(2 * images - 1).values()))

    def lower_logits(self, amount: float) -> None:
        for scores in self.model.head.classification_head.module_list:
            scores[-1].bias[::SSD_CLASSES] += amount

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        heads = self.heads(image)
        if self.has_nms:
            (found,) = self.model.postprocess_detections(heads, self.anchors, [(SIDE, SIDE)])
            return found["boxes"], found["scores"], found["labels"]
        boxes = self.model.box_coder.decode_single(heads["bbox_regression"][0], self.anchors[0])
        return boxes[None], heads["cls_logits"].softmax(-1)


DETECTORS: dict[str, Callable[[Tensor], Yolo | Ssd]] = {
    "yolo": lambda images: Yolo(images, has_nms=False),
    "yolo-nms": lambda images: Yolo(images, has_nms=True),
    "ssd": lambda images: Ssd(images, has_nms=False),
    "ssd-nms": lambda images: Ssd(images, has_nms=True),
}


def export(folder: Path, names: list[str]) -> None:
    calibration, test = crops(CALIBRATION_SAMPLES + TEST_SAMPLES).split(CALIBRATION_SAMPLES)
    np.save(folder / "calibration.npy", calibration.numpy())
    np.save(folder / "test.npy", test.numpy())
    for name in names:
        model = DETECTORS[name](calibration).eval()
        spoiled = copy.deepcopy(model)
        spoiled.lower_logits(SPOILING_LOGIT)
        for module, file in [(model, f"{name}.onnx"), (spoiled, f"{name}-spoiled.onnx")]:
            sizes = {output: {0: "found"} for output in model.outputs} if model.has_nms else None
            options = {"input_names": ["image"], "output_names": model.outputs, "dynamic_axes": sizes}
            torch.onnx.export(module, (test[:1],), folder / file, dynamo=False, **options)


def is_judged_rightly(program: Path, folder: Path, name: str, soc: str, precision: str) -> bool:
    def run(*arguments: str) -> Any:
        ended = subprocess.run([program, *arguments, "-q", "--json"], cwd=folder, stdout=subprocess.PIPE, check=False)
        return json.loads(ended.stdout)

    build = ["--soc", soc, "--precision", precision, "--input", "test.npy", "--allow-cpu", "-o", "npu.onnx"]
    build += [] if precision == "fp16" else ["--calibration", "calibration.npy"]
    sound = run("compile", f"{name}.onnx", *build, "--metric", "boxes")
    run("compile", f"{name}-spoiled.onnx", *build, "--no-verify")
    spoiled = run("verify", "npu.onnx", "--against", f"{name}.onnx", "--input", "test.npy", "--metric", "boxes")
    verdicts = []
    for label, report in [(name, sound), (f"{name}, spoiled", spoiled)]:
        if not report.get("verification"):
            print(f"{label}: {report['findings'][0]['message']}")
            return False
        score = report["verification"]["metrics"][0]
        verdicts.append(report["verification"]["passed"])
        print(f"{label}: {score['value']:.3f} on the {score['scored_on']}, {'passed' if verdicts[-1] else 'failed'}")
    return verdicts == [True, False]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(DETECTORS), help=", ".join(DETECTORS))
    parser.add_argument("--soc", default="SM8650")
    parser.add_argument("--precision", default="w8a16")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        export(Path(folder), args.names)
        are_right = [
            is_judged_rightly(args.program, Path(folder), name, args.soc, args.precision) for name in args.names
        ]
    sys.exit(not all(are_right))


if __name__ == "__main__":
    main()
