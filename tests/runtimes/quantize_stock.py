"""Quantize model.onnx on the samples in data/ with ONNX Runtime's quantizer, in each of its forms."""

import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static


class Samples(CalibrationDataReader):
    def __init__(self):
        self.files = iter(sorted(Path("data").iterdir()))

    def get_next(self):
        return next((dict(np.load(file)) for file in self.files), None)


FORMS = {
    "signed": {},
    "unsigned": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    "sixteen": {"activation_type": QuantType.QUInt16, "per_channel": True},
    "contrib": {
        "activation_type": QuantType.QInt16,
        "extra_options": {"UseQDQContribOps": True, "AddQDQPairToWeight": True},
    },
    "four": {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt4, "per_channel": True},
    "operators": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8, "per_channel": True},
    "signed_operators": {"quant_format": QuantFormat.QOperator, "per_channel": True},
    "partly": {"op_types_to_quantize": ["Conv"], "per_channel": True},
}

onnx.save(onnx.shape_inference.infer_shapes(onnx.load("model.onnx")), "typed.onnx")
for name, settings in FORMS.items():
    quantize_static("typed.onnx", f"{name}.onnx", Samples(), **settings)
