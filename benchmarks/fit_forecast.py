"""Fit Qualcomm's published latencies to the peer's simulated times, and write the fits that `hexlift profile` uses.

The table of latencies has the columns model, precision, device, chipset, runtime, ms, npu_layers, total_layers and
qairt, with the measurements of qai-hub-models. The peer's times are kept in peer_times.json; those that it lacks are
simulated.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
PEER_TIMES = HERE / "peer_times.json"
FITS = HERE.parent / "crates/target/data/latency.toml"

# The Hub's models that are torchvision's own, at 224 x 224 pixels.
MODELS = {
    "convnext_tiny": "convnext_tiny",
    "densenet121": "densenet121",
    "efficientnet_b0": "efficientnet_b0",
    "googlenet": "googlenet",
    "mnasnet05": "mnasnet0_5",
    "mobilenet_v2": "mobilenet_v2",
    "mobilenet_v3_large": "mobilenet_v3_large",
    "mobilenet_v3_small": "mobilenet_v3_small",
    "regnet_y_800mf": "regnet_y_800mf",
    "resnet101": "resnet101",
    "resnet18": "resnet18",
    "resnet50": "resnet50",
    "resnext50": "resnext50_32x4d",
    "shufflenet_v2": "shufflenet_v2_x0_5",
    "squeezenet1_1": "squeezenet1_1",
    "vit": "vit_b_16",
}
# The peer's quantizer gives these a LayerNorm that it then leaves on the CPU.
FLOAT_ONLY = {"convnext_tiny", "vit"}
# The Hub's chipsets for each part, the best match first. For SM8550 and QCS8550 there is only a proxy.
CHIPSETS = {
    "SM8450": ["snapdragon-8gen1"],
    "SM8550": ["qcs8550-proxy"],
    "SM8650": ["snapdragon-8gen3"],
    "SM8750": ["snapdragon-8-elite-for-galaxy"],
    "SM8850": ["snapdragon-8-elite-gen5-for-galaxy", "snapdragon-8-elite-gen5"],
    "SM7750": ["snapdragon-7gen4"],
    "QCS6490": ["qcs6490"],
    "QCS6690": ["qcm6690"],
    "QCS8300": ["qcs8275"],
    "QCS8550": ["qcs8550-proxy"],
    "QCS9100": ["qcs9075"],
    "CQ7790M": ["qcs7790"],
    "CQ8750S": ["qcs8750"],
    "SA8295P": ["sa8295p"],
    "SA8775P": ["sa8775p", "sa8255p"],
    "SC8380XP": ["snapdragon-x-elite"],
    "SC8480XP": ["snapdragon-x2-elite"],
}
PRECISIONS = {"float": "fp16", "w8a16": "w8a16", "w8a8": "w8a8"}
# `onnx` is the peer itself. `qnn_dlc` is another lowering of the model, and serves where the peer was not measured.
RUNTIMES = ["onnx", "qnn_dlc"]
FEWEST_MODELS = 5
# A fit with a larger median error is no basis for a forecast. It still counts in the errors that are printed.
MOST_ERROR = 0.5
# No range is narrower than this factor either way: a few small errors prove little.
LEAST_SPREAD = 1.2

HEADER = """\
# Written by benchmarks/fit_forecast.py: measured time = slope * simulated time + fixed_us, for each chip and precision.
# The measurements are Qualcomm's, from qai-hub-models (BSD-3-Clause), 0.65.0 and commit b61a0090.
# The simulated times are those of onnxruntime-qnn 2.7.0 for QCS9100.
# `median_error`, `low` and `high` come from leaving each model out of the fit in turn.
"""


@dataclass(frozen=True)
class Series:
    chipset: str
    precision: str
    runtime: str


@dataclass
class Measurement:
    device: str
    qairt: str
    microseconds: float


@dataclass
class Point:
    simulated: float
    measured: float


@dataclass
class Line:
    slope: float
    fixed: float

    def ratio(self, point: Point) -> float:
        """The measured time over the forecast."""
        return point.measured / (self.slope * point.simulated + self.fixed)


def read_published(table: Path) -> dict[Series, dict[str, Measurement]]:
    """The newest measurement of each model that ran wholly on the NPU."""
    published: dict[Series, dict[str, Measurement]] = defaultdict(dict)
    with table.open() as file:
        for row in sorted(csv.DictReader(file, delimiter="\t"), key=lambda row: row["qairt"]):
            is_comparable = row["model"] in MODELS and (row["precision"] == "float" or row["model"] not in FLOAT_ONLY)
            if is_comparable and row["npu_layers"] == row["total_layers"] and row["runtime"] in RUNTIMES:
                series = Series(row["chipset"].removeprefix("qualcomm-"), PRECISIONS[row["precision"]], row["runtime"])
                published[series][row["model"]] = Measurement(row["device"], row["qairt"], 1000 * float(row["ms"]))
    return published


def export(name: str, folder: Path) -> None:
    # Imported here, so that a fit from the kept times needs neither.
    import torch
    import torchvision

    torch.manual_seed(0)
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    model = torchvision.models.get_model(MODELS[name], **options)
    pixels = torch.rand(2, 3, 224, 224)
    with torch.no_grad():
        # The exporter merges equal constants, and ViT's head begins as zeros.
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
        # Batch norms need the statistics of these weights, or the activations vanish.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model(pixels)
    torch.onnx.export(
        model.eval(), (pixels[:1],), folder / "model.onnx", input_names=["x"], opset_version=20, dynamo=False
    )
    np.savez(folder / "sample.npz", x=pixels[:1].numpy())


def simulate(folder: Path, precision: str) -> int | None:
    """The peer's simulated time, unless it leaves a part of the model on the CPU."""
    output = Path(tempfile.mkdtemp(dir=folder)) / "peer.onnx"
    command: list[str | Path] = [sys.executable, HERE / "peer_compile.py", folder / "model.onnx", output, "--estimate"]
    if precision != "fp16":
        command += ["--precision", precision, "--calibration", folder]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
    return None if result["on_cpu"] else int(result["estimated_us"])


def peer_times(published: dict[Series, dict[str, Measurement]]) -> dict[str, dict[str, int | None]]:
    times: dict[str, dict[str, int | None]] = json.loads(PEER_TIMES.read_text()) if PEER_TIMES.exists() else {}
    for name in MODELS:
        known = times.setdefault(name, {})
        missing = {series.precision for series, models in published.items() if name in models} - known.keys()
        if missing:
            with tempfile.TemporaryDirectory() as folder:
                export(name, Path(folder))
                known |= {precision: simulate(Path(folder), precision) for precision in missing}
            PEER_TIMES.write_text(json.dumps(times, indent=1, sort_keys=True) + "\n")
    return times


def fit(points: list[Point]) -> Line:
    """The line with the least sum of absolute log ratios, which one odd model cannot pull far."""
    simulated = np.array([point.simulated for point in points])
    measured = np.array([point.measured for point in points])
    # The line is slope * (simulated + offset). For each offset, the best slope is a median.
    offsets = np.arange(0.0, 3000.0, 5.0)
    logs = np.log(measured / (simulated + offsets[:, None]))
    middles = np.median(logs, axis=1)
    best = np.abs(logs - middles[:, None]).sum(axis=1).argmin()
    slope = float(np.exp(middles[best]))
    return Line(slope, slope * float(offsets[best]))


def left_out_ratios(points: list[Point]) -> list[float]:
    return [fit(points[:index] + points[index + 1 :]).ratio(point) for index, point in enumerate(points)]


def errors_of(ratios: list[float]) -> list[float]:
    """Each forecast's error, as a share of the measured time."""
    return [abs(1 / ratio - 1) for ratio in ratios]


def entry(part: str, series: Series, device: str, points: list[Point], ratios: list[float]) -> str:
    line = fit(points)
    simulated = [round(point.simulated) for point in points]
    fields = {
        "soc": part,
        "precision": series.precision,
        "device": device,
        "runtime": series.runtime,
        "models": len(points),
        "simulated_us": [min(simulated), max(simulated)],
        "slope": round(line.slope, 3),
        "fixed_us": round(line.fixed),
        "median_error": round(float(np.median(errors_of(ratios))), 3),
        "low": round(min(float(np.quantile(ratios, 0.1)), 1 / LEAST_SPREAD), 2),
        "high": round(max(float(np.quantile(ratios, 0.9)), LEAST_SPREAD), 2),
    }
    return "  { " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in fields.items()) + " },\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the published latencies, separated by tabs")
    published = read_published(parser.parse_args().table)
    times = peer_times(published)

    entries = []
    # Some devices have the same published figures, and count once.
    errors: dict[str, set[tuple[float, ...]]] = defaultdict(set)
    for part, chipsets in CHIPSETS.items():
        for precision in PRECISIONS.values():
            for series in (Series(chipset, precision, runtime) for runtime in RUNTIMES for chipset in chipsets):
                measurements = published.get(series, {})
                points = [
                    Point(simulated, measurement.microseconds)
                    for name, measurement in measurements.items()
                    if (simulated := times[name][precision])
                ]
                if len(points) >= FEWEST_MODELS:
                    ratios = left_out_ratios(points)
                    errors[precision].add(tuple(sorted(errors_of(ratios))))
                    if np.median(errors_of(ratios)) <= MOST_ERROR:
                        entries.append(entry(part, series, next(iter(measurements.values())).device, points, ratios))
                    break
    FITS.write_text(f"{HEADER}\nfit = [\n{''.join(entries)}]\n")

    print("| Precision | Forecasts | Median error | Nine in ten are within |\n|---|---|---|---|")
    for precision, by_device in errors.items():
        pooled = np.concatenate(list(by_device))
        print(f"| {precision} | {len(pooled)} | {np.median(pooled):.0%} | {np.quantile(pooled, 0.9):.0%} |")


if __name__ == "__main__":
    main()
