"""Run compiled .tflite files in the stock LiteRT, which finds a dispatch library in the current folder.

Each argument is FILE,SIGNATURE,INPUTS.npz,OUTPUTS.npz. The signature is a position. The inputs are passed by position,
and the outputs are saved in their order, under the names that LiteRT gives them.
"""

import os
import sys

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.environment import Environment, EnvironmentOptions
from ai_edge_litert.hardware_accelerator import HardwareAccelerator

here = os.getcwd()
environment = Environment.create(options=EnvironmentOptions(dispatch_library_path=here, compiler_plugin_path=here))
for argument in sys.argv[1:]:
    path, position, inputs_path, outputs_path = argument.split(",")
    model = CompiledModel.from_file(path, HardwareAccelerator.NPU, environment)
    assert model.is_fully_accelerated()
    index = int(position)
    signature = model.get_signature_by_index(index)
    given = np.load(inputs_path)
    assert signature["inputs"] == list(given), signature
    inputs, outputs = model.create_input_buffers(index), model.create_output_buffers(index)
    for buffer, array in zip(inputs, given.values(), strict=True):
        buffer.write(array)
    model.run_by_index(index, inputs, outputs)
    results = {}
    for name, buffer in zip(signature["outputs"], outputs, strict=True):
        details = buffer.get_tensor_details()
        results[name] = buffer.read(int(np.prod(details["shape"])), np.dtype(details["dtype"])).reshape(
            details["shape"]
        )
    np.savez(outputs_path, **results)
    print(signature["key"])
