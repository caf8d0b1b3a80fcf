"""Remembers the arguments that an object was made with, so that a resumed run can be checked against them."""

import inspect
from collections.abc import Mapping
from functools import partial
from itertools import zip_longest
from typing import Any, Self

import torch


class Configured:
    """An object that knows its constructor's arguments, defaults included."""

    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._arguments = {}
        if cls.__init__ is not object.__init__:
            signature = inspect.signature(cls.__init__)
            try:
                bound = signature.bind_partial(self, *args, **kwargs)
            except TypeError:
                return self  # `__init__` is about to say what is wrong.
            bound.apply_defaults()
            for name, value in list(bound.arguments.items())[1:]:
                many = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
                self._arguments.update(value if many else {name: value})
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._arguments.items())})"


def describe(value: Any) -> Any:
    """``value`` as JSON that is the same in every process. What cannot be described is known by its type."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Configured):
        return {"class": type(value).__name__, **describe(value._arguments)}
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, torch.optim.Optimizer):
        return {"class": type(value).__name__, **describe(value.defaults)}
    if isinstance(value, partial):
        made = next((item for item in (value.func, *value.args) if isinstance(item, type)), value.func)
        return {"class": describe(made), **describe(value.keywords)}
    return getattr(value, "__name__", type(value).__name__)


def differences(saved: Any, current: Any, path: str = "") -> list[str]:
    """How two descriptions differ. A setting that only one of them has comes from another release, and is ignored."""
    if isinstance(saved, dict) and isinstance(current, dict):
        keys = ["class"] if saved.get("class") != current.get("class") else [key for key in saved if key in current]
        return [line for key in keys for line in differences(saved.get(key), current.get(key), f"{path}.{key}")]
    if isinstance(saved, list) and isinstance(current, list) and saved != current:
        saved, current = next(pair for pair in zip_longest(saved, current, fillvalue="absent") if pair[0] != pair[1])
    return [] if saved == current else [f"{path.lstrip('.')} was {saved!r} and is now {current!r}"]
