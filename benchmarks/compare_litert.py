"""Compile MediaPipe's .tflite models with hexlift and with Google's Qualcomm plugin, and check the targets.

Each model is verified against LiteRT on photographs, for SM8650. Both tools then compile it for QCS9100, where
Qualcomm's compiler simulates the graph, with the same libraries. Three models are also quantized to int8 by LiteRT's
own quantizer. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ai_edge_litert
import numpy as np
import onnxruntime_qnn
import skimage.data
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import quantizer, recipe
from compare import HERE, PROGRAM, Estimate, Failed, run
from numpy.typing import NDArray
from PIL import Image, ImageOps

MEDIAPIPE = "mediapipe==0.10.21"
QUANTIZED = ["face_detection_short_range", "face_landmark", "iris_landmark"]
# These are shown for a model that is over the default limit. They count for no target.
TASKS = {
    "palm_detection_lite": ["Identity:cosine"],
    "pose_landmark_full": ["Identity_1:psnr", "Identity_2:masks", "Identity_4:cosine"],
    "selfie_segmentation": ["masks"],
    "selfie_segmentation_landscape": ["masks"],
}
FEWEST_VERIFIED = 13
MOST_MEAN_RATIO, MOST_RATIO = 0.8, 1.0

OPENCV = {
    "hand": "opencv4/html/handSrc.jpg",
    "basketball": "examples/data/basketball2.png",
    "footballer": "examples/data/messi5.jpg",
}
# Squares in those photographs and in scikit-image's, as their centre and side. A model gets the first set that has a
# word of its name.
HANDS = [("hand", 290, 240, 620), ("basketball", 455, 225, 110), ("footballer", 355, 165, 60)]
SUBJECTS = {
    "iris": [("astronaut", 203, 101, 44), ("astronaut", 246, 103, 44), ("chelsea", 172, 114, 110)],
    "face": [("astronaut", 225, 120, 170), ("camera", 215, 145, 160), ("chelsea", 240, 150, 290)],
    "hand": HANDS,
    "palm": HANDS,
    "": [("astronaut", 256, 256, 500), ("camera", 256, 256, 500), ("footballer", 240, 190, 340)],
}
# These take pixels from -1 to 1, and the others from 0 to 1.
CENTRED = ("face_detection", "pose_detection")

Array = NDArray[np.float32]


@dataclass
class PluginEstimate(Estimate):
    """The sum over its partitions. The operators that it leaves to the CPU count as free."""

    on_cpu: int


def fetch_models(folder: Path) -> list[Path]:
    platform = ["--python-version=3.12", "--platform=manylinux_2_28_x86_64"]
    if not list(folder.glob("mediapipe-*.whl")):
        run([sys.executable, "-m", "pip", "download", "--no-deps", *platform, f"--dest={folder}", MEDIAPIPE])
    models = []
    with zipfile.ZipFile(next(folder.glob("mediapipe-*.whl"))) as wheel:
        for member in wheel.namelist():
            if member.endswith(".tflite"):
                models.append(folder / Path(member).name)
                models[-1].write_bytes(wheel.read(member))
    return sorted(models)


def open_model(model: Path) -> Interpreter:
    return Interpreter(str(model), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)


def photograph(name: str, opencv: Path) -> Image.Image:
    return Image.open(opencv / OPENCV[name]) if name in OPENCV else Image.fromarray(getattr(skimage.data, name)())


def photographs(model: Path, opencv: Path, *, for_calibration: bool) -> list[Array]:
    """Calibration gets mirrored views of other sizes, so that no picture serves both purposes."""
    [port] = open_model(model).get_input_details()
    _, height, width, _ = port["shape"]
    samples = []
    for name, x, y, side in next(squares for word, squares in SUBJECTS.items() if word in model.name):
        whole = photograph(name, opencv).convert("RGB")
        for zoom in [0.7, 0.8, 0.9, 1.02] if for_calibration else [1.0]:
            half = zoom * side / 2
            view = whole.crop((x - half, y - half, x + half, y + half)).resize((width, height))
            pixels = np.asarray(ImageOps.mirror(view) if for_calibration else view, np.float32)[None] / 255
            samples.append(np.asarray(2 * pixels - 1 if model.name.startswith(CENTRED) else pixels, np.float32))
    return samples


def with_float32_weights(model: Path) -> bytes:
    """The quantizer takes no float16 weights, so their DEQUANTIZE operators are folded. It needs a signature too."""
    parsed = flatbuffer_utils.read_model(str(model))
    [graph] = parsed.subgraphs
    # Old files have only the narrow code, and the quantizer would take every operator for an ADD.
    for code in parsed.operatorCodes:
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    for operator in list(graph.operators):
        if parsed.operatorCodes[operator.opcodeIndex].builtinCode == schema.BuiltinOperator.DEQUANTIZE:
            stored, result = graph.tensors[operator.inputs[0]], graph.tensors[operator.outputs[0]]
            buffer = parsed.buffers[stored.buffer]
            buffer.data = np.frombuffer(bytes(buffer.data), np.float16).astype(np.float32).view(np.uint8)
            result.buffer = stored.buffer
            graph.operators.remove(operator)

    used = sorted({tensor for operator in graph.operators for tensor in [*operator.inputs, *operator.outputs]})
    graph.tensors = [graph.tensors[tensor] for tensor in used]
    for owner in [graph, *graph.operators]:
        owner.inputs = [used.index(tensor) for tensor in owner.inputs]
        owner.outputs = [used.index(tensor) for tensor in owner.outputs]

    def named(ports: list[int]) -> list[object]:
        return [schema.TensorMapT(name=graph.tensors[port].name, tensorIndex=port) for port in ports]

    parsed.signatureDefs = [
        schema.SignatureDefT(inputs=named(graph.inputs), outputs=named(graph.outputs), signatureKey="serving_default")
    ]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(parsed))


def quantize(model: Path, opencv: Path) -> Path:
    output = model.with_suffix(".int8.tflite")
    if not output.exists():
        tool = quantizer.Quantizer(bytearray(with_float32_weights(model)), recipe.static_wi8_ai8())
        [port] = open_model(model).get_input_details()
        samples = [{port["name"]: pixels} for pixels in photographs(model, opencv, for_calibration=True)]
        ranges = tool.calibrate({"serving_default": samples}, num_threads=1)
        output.write_bytes(tool.quantize(ranges).quantized_model)
    return output


def verify(hexlift: Path, model: Path, opencv: Path, metrics: Sequence[str] = ()) -> tuple[bool, str]:
    """Whether it passes with the default limits, and the worst output's figure or the metrics."""
    data = model.with_suffix(".npy")
    np.save(data, np.stack(photographs(model, opencv, for_calibration=False)))
    flags = ["--soc=SM8650", f"--input={data}", f"--output={model.with_suffix('.npu.tflite')}", "--json"]
    flags += [f"--metric={metric}" for metric in metrics]
    done = subprocess.run([hexlift, "compile", model, *flags], capture_output=True, text=True, check=False)
    report = json.loads(done.stdout)
    if not report.get("verification"):
        return False, f"refused: {report['findings'][0]['code']}"
    outputs = report["verification"]["outputs"]
    figure = f"{100 * max(output['error'] for output in outputs):.2f}%"
    if metrics:
        scores = [score for score in report["verification"]["metrics"] if score["limit"] is not None]
        figure = ", ".join(f"{score['name']} {score['value']:.4g}" for score in scores)
    elif ".int8" in model.name:
        figure = f"{min(output['snr_db'] for output in outputs if output['snr_db'] is not None):.1f} dB"
    return done.returncode == 0, figure if done.returncode == 0 else f"{figure}, fails"


def our_estimate(hexlift: Path, model: Path) -> Estimate:
    flags = ["--soc=QCS9100", "--no-verify", f"--output={model.with_suffix('.bin')}", "--json"]
    [output] = json.loads(run([hexlift, "compile", model, *flags]))["outputs"]
    return Estimate(output["estimated_us"], output["uncosted_ops"])


def plugin_estimate(model: Path, libraries: Path) -> PluginEstimate:
    """Its defaults are hexlift's: optimization level 3, and all of the VTCM."""
    package, qnn = Path(ai_edge_litert.__file__).parent, Path(onnxruntime_qnn.__file__).parent
    flags = [
        "--cmd=apply",
        f"--model={model}",
        f"--o={model.with_suffix('.google.tflite')}",
        f"--libs={package}/vendors/qualcomm/compiler",
        "--soc_manufacturer=Qualcomm",
        "--soc_model=QCS9100",
        "--qualcomm_profiling=basic",
    ]
    variables = {"LD_LIBRARY_PATH": f"{libraries}:{qnn}:{package}", "REAL_BACKEND": f"{qnn}/libQnnHtp.so"}
    command = [str(package / "tools/apply_plugin_main"), *flags]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, errors="replace", check=False)
    times = [int(us) for us in re.findall(r"^simulated_us=(\d+)", done.stdout, re.MULTILINE)]
    if done.returncode or len(times) != done.stdout.count("\nfinalized\n"):
        raise Failed(done.stderr[-2000:])
    [(taken, whole)] = re.findall(r"selected (\d+) ops, from a total of (\d+)", done.stdout + done.stderr)
    uncosted = sum(int(count) for count in re.findall(r"^uncosted_ops=(\d+)", done.stdout, re.MULTILINE))
    return PluginEstimate(sum(times), uncosted, int(whole) - int(taken))


def build_plugin_libraries(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    shared = ["cc", "-std=gnu17", "-shared", "-fPIC", "-o"]
    run([*shared, folder / "libQnnHtp.so", HERE / "simulated_time.c"])
    # The plugin names this library, which the QNN wheel lacks, and uses nothing of it.
    run([*shared, folder / "libQnnLpai.so", "-xc", os.devnull])
    return folder.resolve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models and the builds are kept")
    parser.add_argument("--hexlift", type=Path, default=PROGRAM)
    parser.add_argument("--opencv", type=Path, default=Path("/usr/share/doc/opencv-doc"), help="Debian's opencv-doc")
    parser.add_argument("--only", default="", help="a regular expression for the models' names; no target is checked")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    models = fetch_models(options.folder)
    models += [quantize(model, options.opencv) for model in models if model.stem in QUANTIZED]
    libraries = build_plugin_libraries(options.folder / "libraries")

    print("| Model | Verification | hexlift, µs | Plugin, µs | Ratio | Plugin's operators on the CPU |")
    print("|---|---|---|---|---|---|")
    verified, ratios = [], []
    for model in (model for model in models if re.search(options.only, model.name)):
        passed, figure = verify(options.hexlift, model, options.opencv)
        if figure.startswith("refused"):
            print(f"| {model.stem} | {figure} | | | | |", flush=True)
            continue
        if not passed and model.stem in TASKS:
            figure += f"; by its task: {verify(options.hexlift, model, options.opencv, TASKS[model.stem])[1]}"
        verified += [model.stem] * passed
        ours, theirs = our_estimate(options.hexlift, model), plugin_estimate(model, libraries)
        ratios.append(ours.us / theirs.us)
        times = " | ".join(f"{it.us:,}" + f" [{it.uncosted}]" * (it.uncosted > 0) for it in (ours, theirs))
        print(f"| {model.stem} | {figure} | {times} | {ratios[-1]:.2f} | {theirs.on_cpu} |", flush=True)

    mean, quantized = statistics.geometric_mean(ratios), sum(name.endswith(".int8") for name in verified)
    print(f"\nVerified: {len(verified) - quantized} from float files, and {quantized} in int8")
    print(f"Ratio: {mean:.2f} as a geometric mean, and at most {max(ratios):.2f}")
    are_verified = len(verified) - quantized >= FEWEST_VERIFIED and quantized == len(QUANTIZED)
    if not options.only and not (are_verified and mean <= MOST_MEAN_RATIO and max(ratios) <= MOST_RATIO):
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
