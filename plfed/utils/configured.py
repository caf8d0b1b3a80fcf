"""Remembers the arguments that an object was made with, so that a resumed run can be checked against them."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from itertools import zip_longest
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch

LARGEST_DESCRIBED = 1000  # Values in an array.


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
    if (arguments := arguments_of(value)) is not None:
        return {"class": type(value).__name__, **describe(arguments)}
    if isinstance(value, Integral | Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=repr)
    if isinstance(value, np.ndarray | torch.Tensor) and math.prod(value.shape) <= LARGEST_DESCRIBED:
        return describe(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, range) and value:
        return [value[0], value[-1]]
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, torch.optim.Optimizer):
        return {"class": type(value).__name__, **describe(value.defaults)}
    if isinstance(value, partial):
        made = next((item for item in (value.func, *value.args) if isinstance(item, type)), value.func)
        return {"class": describe(made), **describe(value.keywords)}
    return getattr(value, "__name__", type(value).__name__)


def arguments_of(value: Any) -> dict[str, Any] | None:
    """What a :class:`Configured` object or a dataclass was made with."""
    if isinstance(value, Configured):
        return value._arguments
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.init and field.compare}
    return None


def defaults_of(cls: type) -> dict[str, Any]:
    """The defaults of a constructor's arguments, with those of its bases, to which it may pass ``**kwargs``."""
    constructors = [vars(base)["__init__"] for base in reversed(cls.__mro__) if "__init__" in vars(base)]
    parameters = [p for constructor in constructors for p in inspect.signature(constructor).parameters.values()]
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def differences(saved: Any, current: Any, path: str = "") -> list[str]:
    """How two descriptions differ in the settings that both have. Give ``saved`` its defaults first."""
    if isinstance(saved, dict) and isinstance(current, dict):
        keys = ["class"] if saved.get("class") != current.get("class") else [key for key in saved if key in current]
        return [line for key in keys for line in differences(saved.get(key), current.get(key), f"{path}.{key}")]
    if isinstance(saved, list) and isinstance(current, list) and saved != current:
        saved, current = next(pair for pair in zip_longest(saved, current, fillvalue="absent") if pair[0] != pair[1])
    return [] if saved == current else [f"{path.lstrip('.')} was {saved!r} and is now {current!r}"]
