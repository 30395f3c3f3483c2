"""Compile a YOLOv8n with seeded weights at w8a16, and count the float model's detections that the emulator keeps.

It needs `pip install ultralytics`, and exits with 1 if a build fails or keeps too few.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

os.environ["YOLO_OFFLINE"] = "true"
import numpy as np
import torch
import torchvision
from compare import PROGRAM
from PIL import Image
from torch import Tensor
from ultralytics.nn.tasks import DetectionModel

SIDE = 320
CALIBRATION_SAMPLES = 16
CONFIDENCE = 0.25
# The seeded scores are shifted until this many anchors of a sample are over the confidence.
CANDIDATES = 60
# A score this close to the confidence may fall on either side.
MARGIN = 0.02
MIN_IOU = 0.9
MIN_RECALL = 0.95
PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"]


def crops(count: int) -> Tensor:
    rng = np.random.default_rng(0)
    images = []
    for index in range(count):
        image = Image.open(str(files("skimage") / "data" / PHOTOGRAPHS[index % len(PHOTOGRAPHS)])).convert("RGB")
        side = int(min(image.size) * rng.uniform(0.6, 1.0))
        left, top = (int(rng.integers(size - side + 1)) for size in image.size)
        images.append(np.asarray(image.resize((SIDE, SIDE), box=(left, top, left + side, top + side))))
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2).float() / 255


def seeded_detector(images: Tensor) -> DetectionModel:
    """Its batch norms are measured on the images, with the weights below 1 that keep a trained network stable."""
    torch.manual_seed(0)
    model = DetectionModel("yolov8n.yaml", verbose=False).train()
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            norm.weight.uniform_(0.3, 0.6)
            norm.bias.normal_(0.3, 0.3)
    model(images)
    head = model.eval().model[-1]
    head.export, head.format = True, "onnx"
    for scores in head.cv3:
        scores[-1].weight *= 8
    logits = model(images)[:, 4:].amax(1).logit()
    shift = torch.tensor(CONFIDENCE).logit() - logits.quantile(1 - CANDIDATES / logits.shape[1])
    for scores in head.cv3:
        scores[-1].bias += shift
    return model


def kept_detections(expected: Tensor, actual: Tensor) -> tuple[int, int]:
    """How many of the float model's detections the NPU has too, in the same class and place, and how many there are."""
    wanted, found = (torchvision.ops.box_convert(output[:4].T, "cxcywh", "xyxy") for output in (expected, actual))
    scores, classes = expected[4:].max(0)
    anchors = torchvision.ops.batched_nms(wanted, scores, classes, 0.7)
    anchors = anchors[scores[anchors] > CONFIDENCE + MARGIN]
    overlaps = torchvision.ops.box_iou(wanted[anchors], found[anchors]).diagonal()
    is_kept = (overlaps >= MIN_IOU) & (actual[4:][classes[anchors], anchors] > CONFIDENCE)
    return int(is_kept.sum()), len(anchors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("socs", nargs="*", default=["SM8650", "QCS6490"])
    parser.add_argument("--program", type=Path, default=PROGRAM)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    calibration, test = crops(CALIBRATION_SAMPLES + 2).split(CALIBRATION_SAMPLES)
    model = seeded_detector(calibration)
    passed = True
    expected = model(test)
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, (test[:1],), Path(folder, "yolo.onnx"), output_names=["y"], dynamo=False)
        np.save(Path(folder, "calibration.npy"), calibration.numpy())
        np.save(Path(folder, "test.npy"), test.numpy())
        for soc in args.socs:
            build = ["compile", "yolo.onnx", "--soc", soc, "--precision", "w8a16", "--calibration", "calibration.npy"]
            run = ["run", "yolo.bin", "--input", "test.npy", "-o", "out.npz"]
            results = (subprocess.run([args.program, *step, "-q"], cwd=folder, check=False) for step in (build, run))
            if any(result.returncode for result in results):
                passed = False
                continue
            actual = torch.tensor(np.load(Path(folder, "out.npz"))["y"]).reshape(expected.shape)
            kept, total = np.sum([kept_detections(*pair) for pair in zip(expected, actual, strict=True)], axis=0)
            print(f"{soc}: {kept} of {total} detections")
            passed &= bool(kept >= MIN_RECALL * total)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
