"""Passes arrays to the program and back, as `.npz` files."""

import os
import pathlib
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.lib.format import write_array
from numpy.typing import NDArray

from ._flags import Path
from ._program import usage_error


@runtime_checkable
class Array(Protocol):
    """A NumPy array or scalar, or a PyTorch tensor."""

    def __array__(self) -> NDArray[Any]: ...


Sample = Array | tuple[Array, ...] | Mapping[str, Array]
"""A value for each input of a model: the only one, all in order, or all by name."""

Data = Path | Sample | Iterable[Sample]
"""Anything that `--input` takes, one sample, or a list or iterator of samples."""


def is_several(data: Data) -> bool:
    return not isinstance(data, str | os.PathLike | Array | tuple | Mapping)


def as_numpy(value: Any) -> NDArray[Any]:
    if not isinstance(value, Array):
        fix = "Pass an array, a tuple or a dict of arrays, or a list of such samples."
        raise usage_error(f"the data has a value of type {type(value).__name__} in place of an array", fix)
    tensor: Any = value
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        # NumPy has no bfloat16.
        tensor = (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    return np.asarray(tensor)


def write_sample(path: pathlib.Path, sample: Any) -> None:
    """`numpy.savez` would take an input called `file` or `allow_pickle` for its own argument."""
    if not isinstance(sample, Mapping):
        in_order = sample if isinstance(sample, tuple) else (sample,)
        sample = {f"arr_{index}": value for index, value in enumerate(in_order)}
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in sample.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array(member, as_numpy(value), allow_pickle=False)


def on_disk(data: Any, folder: pathlib.Path) -> Path:
    """The path of the data. Samples in memory are written to `folder`, under names that keep their order."""
    if isinstance(data, str | os.PathLike):
        return data
    folder.mkdir()
    for index, sample in enumerate(data if is_several(data) and isinstance(data, Iterable) else [data]):
        write_sample(folder / f"{index:09}.npz", sample)
    return folder


def on_disk_by_model(data: Data | list[Data] | None, folder: pathlib.Path) -> list[Path]:
    """One path for all models, or one for each if the data is a list of paths and lists."""
    if data is None:
        return []
    if isinstance(data, list) and data and all(isinstance(item, str | os.PathLike | list) for item in data):
        folder.mkdir()
        return [on_disk(item, folder / str(index)) for index, item in enumerate(data)]
    return [on_disk(data, folder)]
