"""The floor of a graph: the time that QCS9100's simulation needs for its data or its arithmetic, whichever is more."""

import json
import math
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort
from numpy.typing import NDArray


@dataclass(frozen=True)
class Precision:
    weight_bytes: int
    activation_bytes: int
    macs_per_us: float


# The rates are those that measure_limits.rs reaches.
BYTES_PER_US = 45.7e3
PRECISIONS = {"fp16": Precision(2, 2, 3.3e6), "w8a16": Precision(1, 2, 9.3e6), "w8a8": Precision(1, 1, 18.6e6)}


@dataclass
class Work:
    """The numbers of weights, of multiply-accumulates, and of elements in the inputs and outputs."""

    weights: int = 0
    macs: int = 0
    io_elements: int = 0

    def floor_us(self, precision: str, io_bytes: int) -> float:
        rates = PRECISIONS[precision]
        moved = self.weights * rates.weight_bytes + io_bytes
        return max(moved / BYTES_PER_US, self.macs / rates.macs_per_us)

    def add_node(self, node: dict[str, Any]) -> None:
        """Count a node of ONNX Runtime's profile. Operators other than layers and lookups count as free."""
        inputs, outputs = (
            [shape for tensor in node[key] for shape in tensor.values()]
            for key in ("input_type_shape", "output_type_shape")
        )
        constants = int(node["parameter_size"]) // 4
        match node["op_name"]:
            case "Conv":
                self.macs += math.prod(outputs[0]) * math.prod(inputs[1][1:])
            case "ConvTranspose":
                self.macs += math.prod(inputs[0]) * math.prod(inputs[1][1:])
            case "MatMul":
                self.macs += math.prod(outputs[0]) * inputs[0][-1]
            case "Gemm":
                self.macs += math.prod(inputs[0]) * outputs[0][-1]
            case "LSTM" | "GRU" | "RNN":
                self.macs += math.prod(inputs[0][:-1]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
            case "Gather":
                # Of a table, only the rows that are looked up are read.
                constants = min(constants, math.prod(outputs[0]))
            case _:
                return
        self.weights += constants


def count_work(model: Path | bytes, sample: Mapping[str, NDArray[Any]]) -> Work:
    """Run the model once on the CPU, whose profile has every shape, also those that the model computes."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.enable_profiling = True
    # The profile would leave out a weight that is packed.
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = f"{folder}/profile"
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        outputs = session.run(None, dict(sample))
        events = json.loads(Path(session.end_profiling()).read_text())
    work = Work(io_elements=sum(array.size for array in [*sample.values(), *outputs]))
    for event in events:
        if event["name"].endswith("_kernel_time"):
            work.add_node(event["args"])
    return work
