"""Run a model in LiteRT's older API, which has variables: interpret_litert.py MODEL INPUTS.npz OUTPUTS.npz."""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter

model, inputs_path, outputs_path = sys.argv[1:]
interpreter, inputs = Interpreter(model), np.load(inputs_path)
interpreter.allocate_tensors()
for port in interpreter.get_input_details():
    interpreter.set_tensor(port["index"], inputs[port["name"]])
interpreter.invoke()
outputs = {port["name"]: interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()}
np.savez(outputs_path, **outputs)
