"""Turns keyword arguments into flags."""

import os
from collections.abc import Iterable, Mapping
from numbers import Number

Path = str | os.PathLike[str]
Flag = Path | bool | float | Mapping[str, object] | Iterable[object] | None

# The flags that take a list of words, and cannot be repeated.
WORD_LISTS = {"exact"}


def flag_name(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def is_unset(value: Flag) -> bool:
    return value is None or value is False


def arguments(keyword: str, value: Flag) -> list[str]:
    """Each value is joined to its flag, so none can be taken for a flag itself."""
    if is_unset(value):
        return []
    if value is True:
        return [flag_name(keyword)]
    return [f"{flag_name(keyword)}={text}" for text in repetitions(keyword, value)]


def repetitions(keyword: str, value: Flag) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{name}={as_text(item)}" for name, item in value.items()]
    if isinstance(value, str) or not isinstance(value, Iterable) or keyword in WORD_LISTS:
        return [as_text(value)]
    items = list(value)
    return [as_text(items)] if items and isinstance(items[0], Number) else [as_text(item) for item in items]


def as_text(value: object) -> str:
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    return ",".join(map(as_text, value)) if isinstance(value, Iterable) else str(value)
