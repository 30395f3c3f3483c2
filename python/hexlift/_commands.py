"""One function for each command."""

import os
import pathlib
from collections.abc import Mapping, Sequence
from tempfile import TemporaryDirectory

from ._data import Data, is_several, on_disk, on_disk_by_model
from ._flags import Flag, Path
from ._metrics import Metrics, read_arrays
from ._program import ask, demand, error_for, usage_error
from ._results import Outputs, Report
from ._torch import ExampleInputs, Module, as_onnx, is_saved_program


def compile(
    model: Path | Sequence[Path] | Module,
    example_inputs: ExampleInputs | None = None,
    *,
    soc: str | Sequence[str] = (),
    output: Path | None = None,
    input: Data | list[Data] | None = None,
    calibration: Data | list[Data] | None = None,
    metric: Metrics | None = None,
    **flags: Flag,
) -> Report:
    """Compiles ONNX files, a `.pt2` file, or a PyTorch module with its example inputs, and verifies the result.

    The extension of `output` picks the format: `.bin`, `.pte`, `.onnx` or `.tflite`. A module is verified on its
    examples and a `.pt2` on those saved in it, unless there is other data. `metric` may map your own functions to their
    limits, as in `{same_words: 0.95}`.
    """
    if isinstance(model, Module) and output is None:
        raise usage_error("a PyTorch module gives no name to the output", 'Pass output="model.pte".')
    return build("compile", model, example_inputs, soc, output, input, calibration, metric, flags)


def profile(
    model: Path | Module,
    example_inputs: ExampleInputs | None = None,
    *,
    soc: str | None = None,
    output: Path | None = None,
    input: Data | None = None,
    calibration: Data | None = None,
    metric: Metrics | None = None,
    **flags: Flag,
) -> Report:
    """Forecasts a model's latency on a chip, and gives the time of each layer. With a `device`, it measures both.

    It takes the flags of `compile`, and keeps the artifact only if `output` names it.
    """
    return build(
        "profile", model, example_inputs, () if soc is None else soc, output, input, calibration, metric, flags
    )


def build(
    command: str,
    model: Path | Sequence[Path] | Module,
    example_inputs: ExampleInputs | None,
    soc: str | Sequence[str],
    output: Path | None,
    input: Data | list[Data] | None,
    calibration: Data | list[Data] | None,
    metric: Metrics | None,
    flags: dict[str, Flag],
) -> Report:
    """Runs a command that takes the flags of `compile`."""
    with TemporaryDirectory(prefix="hexlift-") as folder:
        scratch = pathlib.Path(folder)
        # A graph is named after its model's file.
        name = pathlib.Path(model if is_saved_program(model) else output or "module").stem
        models, examples = as_onnx(model, example_inputs, scratch / f"{name}.onnx")
        input = examples if input is None and calibration is None else input
        flags |= {
            "soc": soc,
            "output": [] if output is None else output,
            "input": on_disk_by_model(input, scratch / "input"),
            "calibration": on_disk_by_model(calibration, scratch / "calibration"),
        }
        return demand(
            command, [models] if isinstance(models, str | os.PathLike) else models, flags, depth=2, metric=metric
        )


def run(artifact: Path, input: Data, *, output: Path | None = None, **flags: Flag) -> Outputs:
    """Runs an artifact on the emulator, or on a `device`. The outputs are saved too if `output` names an `.npz` file.

    The outputs for a list of samples are stacked along a new first axis.
    """
    with TemporaryDirectory(prefix="hexlift-") as folder:
        scratch = pathlib.Path(folder)
        output = scratch / "outputs.npz" if output is None else output
        report = demand("run", [artifact], flags | {"input": on_disk(input, scratch / "input"), "output": output})
        arrays = read_arrays(output)
    return Outputs.of(arrays, report, is_several(input))


def verify(
    artifact: Path,
    against: Path | Module,
    example_inputs: ExampleInputs | None = None,
    *,
    input: Data | None = None,
    metric: Metrics | None = None,
    **flags: Flag,
) -> Report:
    """Compares an artifact with its ONNX model on the CPU, or with the export of a PyTorch module or a `.pt2`."""
    with TemporaryDirectory(prefix="hexlift-") as folder:
        scratch = pathlib.Path(folder)
        needs_same_file = (isinstance(against, Module) or is_saved_program(against)) and flags.get("layers")
        name = exported_name(artifact, flags) if needs_same_file else "module.onnx"
        model, examples = as_onnx(against, example_inputs, scratch / name)
        input = examples if input is None else input
        flags |= {"against": model, "input": [] if input is None else on_disk(input, scratch / "input")}
        return demand("verify", [artifact], flags, metric=metric)


def exported_name(artifact: Path, flags: Mapping[str, Flag]) -> str:
    """The name under which `compile` exported the module. An export names its weights' file after itself."""
    shared = {keyword: flags[keyword] for keyword in ("sdk", "offline") if keyword in flags}
    manifest = ask("inspect", [artifact], shared | {"quiet": True}).get("manifest")
    return pathlib.Path(manifest["graphs"][0]["source"]["file"]).name if manifest else "module.onnx"


def inspect(path: Path, **flags: Flag) -> Report:
    """Tells what a file is, which SDK and chip it is for, and its inputs and outputs."""
    return demand("inspect", [path], flags)


def check(artifact: Path, **flags: Flag) -> Report:
    """Raises `RefusedError` if an artifact will not load on the `device` or the `soc`."""
    return demand("check", [artifact], flags)


def explain(log: Path | int | None = None, *, text: str | bytes | None = None, **flags: Flag) -> Report:
    """Finds the cause of a failure in a log file or in a log's `text`, or looks up a code.

    A failure in the log is what was asked for, so it is returned and not raised. The report is then false.
    """
    if (log is None) == (text is None):
        raise usage_error("`explain` takes either a file or a code, or else text=", "Pass one of them.")
    names = [] if log is None else [str(log) if isinstance(log, int) else os.fspath(log)]
    contents = text.encode(errors="replace") if isinstance(text, str) else text or b""
    # To the program, `-` is standard input.
    report = ask("explain", ["./-"] if names == ["-"] else names, flags, contents)
    if report.status not in (0, 1):
        raise error_for(report)
    return report
