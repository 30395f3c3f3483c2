"""A user's own function as the metric. The program asks for each sample's score, and waits for the answer."""

import inspect
import json
import pathlib
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from numpy.lib.format import read_array
from numpy.typing import NDArray

from ._flags import Flag, Path

MetricFunction = Callable[..., Any]
"""`function(expected, actual)` scores one sample, from dicts of the float model's outputs and the build's. More is
better. It also gets `inputs` if it has a parameter of that name."""

Metrics = str | Mapping[Any, float] | Iterable[str]
"""What `--metric` takes, a list of that, or a dict from names and functions to their limits."""

# The program's report begins with a brace on a line of its own.
QUESTION = b'{"metric":'


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy"): read_array(archive.open(name)) for name in archive.namelist()}


def name_of(function: MetricFunction) -> str:
    name: str = getattr(function, "__name__", "custom")
    return name if name.isidentifier() else "custom"


def as_flags(metric: Metrics | None) -> tuple[dict[str, Flag], list[MetricFunction]]:
    """The flags that ask for the metrics, and the functions in the order in which the program numbers them."""
    if not isinstance(metric, Mapping):
        return {"metric": [] if metric is None else metric}, []
    functions = [key for key in metric if callable(key)]
    flags: dict[str, Flag] = {
        "metric": {name: limit for name, limit in metric.items() if not callable(name)},
        "metric_pipe": [f"{name_of(function)}={metric[function]}" for function in functions],
    }
    return flags, functions


def lacks_limit(metric: object) -> bool:
    return callable(metric) or (isinstance(metric, list | tuple) and any(map(callable, metric)))


def takes_inputs(function: MetricFunction) -> bool:
    try:
        return "inputs" in inspect.signature(function).parameters
    except ValueError:
        return False


def answer(question: bytes, functions: Sequence[MetricFunction]) -> bytes:
    asked = json.loads(question)
    function = functions[asked["metric"]]
    folder = pathlib.Path(asked["folder"])
    extra = {"inputs": read_arrays(folder / "inputs.npz")} if takes_inputs(function) else {}
    score = function(read_arrays(folder / "expected.npz"), read_arrays(folder / "actual.npz"), **extra)
    return f"{float(score)!r}\n".encode()
