"""Exports a PyTorch module to ONNX, with PyTorch's own exporter."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from ._data import Array, Sample
from ._program import usage_error

Paths = TypeVar("Paths")
ExampleInputs = Array | tuple[Any, ...] | Mapping[str, Any]
"""The arguments of a module's `forward`: the only one, all in order, or all by name."""


@runtime_checkable
class Module(Protocol):
    """A `torch.nn.Module`, known without importing PyTorch."""

    def eval(self) -> object: ...

    def modules(self) -> Iterator[Any]: ...


def as_onnx(model: Paths | Module, examples: ExampleInputs | None, path: Path) -> tuple[Paths | Path, Sample | None]:
    """Files as they are, or a module exported to `path`, with its examples as a sample."""
    if isinstance(model, Module) and examples is not None:
        return path, export(model, examples, path)
    if isinstance(model, Module):
        raise usage_error("a PyTorch module has no shapes without example inputs", "Pass example_inputs=(tensor, ...).")
    if examples is not None:
        raise usage_error("example_inputs are for a PyTorch module", "Pass data to verify on as input=.")
    return model, None


def export(module: Module, example_inputs: ExampleInputs, path: Path) -> Sample:
    """Writes the module as it is in evaluation mode, and leaves it in the mode that it had."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import torch

    if isinstance(example_inputs, Mapping):
        args, kwargs = (), dict(example_inputs)
    else:
        args, kwargs = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {}
    modes = [(inner, inner.training) for inner in module.modules()]
    try:
        module.eval()
        torch.onnx.export(module, args, path, kwargs=kwargs, dynamo=True, external_data=True, verbose=False)
    finally:
        for inner, training in modes:
            inner.train(training)
    return tuple(tensors_in((args, kwargs)))


def tensors_in(value: object) -> Iterator[Array]:
    """In the order of the model's inputs. Any other argument becomes a constant."""
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif isinstance(value, Array):
        yield value
