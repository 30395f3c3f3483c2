"""Compile one model with the peer, ONNX Runtime's QNN execution provider.

It uses optimization level 3 and 8 MB of VTCM, as hexlift does on these chips. Time it from outside, without
--estimate. With --estimate it compiles for QCS9100, where Qualcomm's compiler simulates the graph, and prints one
line of JSON: the simulated microseconds, the operators that have no cost, the partitions, and the nodes left on
the CPU.

With --precision it first quantizes the model by the provider's own recipe, and leaves the QDQ model beside
the output.
"""

import argparse
import csv
import json
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort
import onnxruntime_qnn as qnn

SM8650, QCS9100 = "57", "77"
TIME_EVENT = "Simulated (Accelerator exec time us)"
UNCOSTED_EVENT = "Missing Ops (Number of Ops with no Costs associated)"


def quantize_model(model: Path, output: Path, precision: str, calibration: Path) -> Path:
    # Imported here, so that a timed fp16 run does not pay for them.
    import numpy as np
    import onnx
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config, qnn_preprocess_model

    class Samples(CalibrationDataReader):
        files = iter(sorted(calibration.glob("*.npz")) if calibration.is_dir() else [calibration])

        def get_next(self) -> dict[str, object] | None:
            return next((dict(np.load(file)) for file in self.files), None)

    prepared, quantized = output.with_suffix(".prepared.onnx"), output.with_suffix(".qdq.onnx")
    source = prepared if qnn_preprocess_model(model, prepared) else model
    activations = QuantType.QUInt8 if precision == "w8a8" else QuantType.QUInt16
    # The recipe gives only convolutions a scale for each channel, which needs signed weights. Elsewhere those would
    # just send every LayerNorm to the CPU.
    loaded = onnx.load(source)
    per_channel = any(node.op_type == "Conv" for node in loaded.graph.node)
    types = {"activation_type": activations, "weight_type": QuantType.QInt8 if per_channel else QuantType.QUInt8}
    quantize(loaded, quantized, get_qnn_qdq_config(loaded, Samples(), per_channel=per_channel, **types))
    return quantized


def open_session(model: Path, settings: dict[str, str], output: Path | None = None) -> ort.InferenceSession:
    backend = {
        "backend_path": qnn.get_qnn_htp_path(),
        "vtcm_mb": "8",
        "htp_graph_finalization_optimization_mode": "3",
        "enable_htp_fp16_precision": "1",
        # By default the CPU would quantize the inputs and outputs, and the simulated time would leave that out.
        "offload_graph_io_quantization": "0",
    }
    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    if output:
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", str(output))
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == qnn.EP_NAME], backend | settings)
    return ort.InferenceSession(str(model), options)


def summarize(output: Path, profile: Path) -> dict[str, object]:
    # Imported here, so that a timed run does not pay for it.
    import onnx

    ops = [node.op_type for node in onnx.load(output).graph.node]
    on_cpu = [op for op in ops if op != "EPContext"]
    partitions = len(ops) - len(on_cpu)
    with profile.open() as file:
        rows = list(csv.DictReader(file))

    def total(event: str) -> int:
        values = [int(row["Time"]) for row in rows if row["Event Identifier"] == event]
        if not 0 < partitions <= len(values):
            raise SystemExit(f"the profile has {len(values)} of {event!r} for {partitions} partitions")
        # Each partition's report repeats those before it, so the last ones are the whole set.
        return sum(values[-partitions:])

    return {"us": total(TIME_EVENT), "uncosted": total(UNCOSTED_EVENT), "partitions": partitions, "on_cpu": on_cpu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("output", type=Path, help="the EPContext .onnx file to write, in an empty folder")
    parser.add_argument("--estimate", action="store_true")
    parser.add_argument("--precision", choices=["w8a8", "w8a16"])
    parser.add_argument("--calibration", type=Path, help="an .npz file, or a folder of them")
    args = parser.parse_args()
    if args.precision:
        args.model = quantize_model(args.model, args.output, args.precision, args.calibration)
    if args.estimate:
        profile = args.output.with_suffix(".csv")
        settings = {"soc_model": QCS9100, "profiling_level": "basic", "profiling_file_path": str(profile)}
        open_session(args.model, settings, args.output)
        print(json.dumps(summarize(args.output, profile)))
    else:
        open_session(args.model, {"soc_model": SM8650}, args.output)


if __name__ == "__main__":
    main()
