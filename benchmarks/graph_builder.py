"""Write small ONNX graphs as formulas, with seeded weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

OPSET = 20
IR_VERSION = 9

Shape = tuple[int, ...]


class Graph:
    def __init__(self, shape: Shape) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}
        self.types = {"x": helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)}
        self.input = Value(self, "x")
        self.sample: dict[str, NDArray[Any]] = {"x": self.normal(*shape)}

    def normal(self, *shape: int, deviation: float = 1.0) -> NDArray[np.float32]:
        return self.rng.standard_normal(shape, np.float32) * np.float32(deviation)

    def take_words(self, vocabulary: int) -> "Value":
        """Make the input one of integers."""
        self.sample["x"] = self.rng.integers(vocabulary, size=self.input.shape)
        self.types["x"].tensor_type.elem_type = onnx.TensorProto.INT64
        return self.input

    def name_of(self, operand: Any) -> str:
        """The name of a value, of an omitted input for None, or of a new constant for anything else."""
        if isinstance(operand, Value):
            return operand.name
        if operand is None:
            return ""
        array = np.asarray(operand)
        name = f"c{len(self.constants)}"
        tensor = numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array, name)
        self.constants[name] = tensor
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, array.shape)
        return name

    def add(self, op: str, operands: list[Any], output_count: int = 1, **attributes: Any) -> list["Value"]:
        inputs = [self.name_of(operand) for operand in operands]
        outputs = [f"{op}{len(self.nodes)}_{index}" for index in range(output_count)]
        node = helper.make_node(op, inputs, outputs, outputs[0], **attributes)
        self.nodes.append(node)
        types = {name: self.types.get(name, onnx.TypeProto()) for name in inputs}
        constants = {name: self.constants[name] for name in inputs if name in self.constants}
        inferred = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(op, OPSET), node, types, constants)
        # An operator that ONNX defines as a function has no rule of its own. Those used here keep the shape.
        self.types |= {name: inferred.get(name, self.types[inputs[0]]) for name in outputs}
        return [Value(self, name) for name in outputs]

    def serialize(self, output: "Value") -> bytes:
        inputs, outputs = ([helper.make_value_info(name, self.types[name])] for name in ("x", output.name))
        graph = helper.make_graph(self.nodes, "block", inputs, outputs, self.constants.values())
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()


@dataclass
class Value:
    graph: Graph
    name: str

    @property
    def shape(self) -> Shape:
        return tuple(dim.dim_value for dim in self.graph.types[self.name].tensor_type.shape.dim)

    def op(self, op: str, *operands: Any, **attributes: Any) -> "Value":
        return self.graph.add(op, [self, *operands], **attributes)[0]

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: Any) -> "Value":
        return self.op("MatMul", other)

    def reshape(self, *shape: int) -> "Value":
        return self.op("Reshape", shape)

    def transpose(self, *perm: int) -> "Value":
        return self.op("Transpose", perm=perm)

    def slice(self, axis: int, start: int, end: int = 2**31, step: int = 1) -> "Value":
        return self.op("Slice", [start], [end], [axis], [step])

    def split(self, axis: int, parts: int) -> list["Value"]:
        return self.graph.add("Split", [self], parts, axis=axis, num_outputs=parts)

    def concat(self, axis: int, *others: "Value") -> "Value":
        return self.op("Concat", *others, axis=axis)

    def mean(self, *axes: int) -> "Value":
        return self.op("ReduceMean", axes)

    def linear(self, outputs: int) -> "Value":
        inputs = self.shape[-1]
        weights = self.graph.normal(inputs, outputs, deviation=inputs**-0.5)
        return self @ weights + self.graph.normal(outputs, deviation=0.1)

    def conv(
        self, outputs: int, kernel: int | Shape = 1, stride: int = 1, group: int = 1, dilation: int = 1
    ) -> "Value":
        """A convolution that is padded to keep the size, unless its windows are patches that do not overlap."""
        rank = len(self.shape) - 2
        sizes = (kernel,) * rank if isinstance(kernel, int) else kernel
        taps = (self.shape[1] // group, *sizes)
        weights = self.graph.normal(outputs, *taps, deviation=math.prod(taps) ** -0.5)
        bias = self.graph.normal(outputs, deviation=0.1)
        pads = [0 if size == stride else (size - 1) * dilation // 2 for size in sizes] * 2
        return self.op(
            "Conv", weights, bias, strides=[stride] * rank, dilations=[dilation] * rank, pads=pads, group=group
        )

    def conv_transpose(self, outputs: int, kernel: int, stride: int, group: int = 1) -> "Value":
        rank = len(self.shape) - 2
        channels = self.shape[1]
        weights = self.graph.normal(channels, outputs // group, *[kernel] * rank, deviation=channels**-0.5)
        pads = [(kernel - stride) // 2] * 2 * rank
        return self.op("ConvTranspose", weights, strides=[stride] * rank, pads=pads, group=group)
