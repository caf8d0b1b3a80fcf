"""Checks of arguments and of extras, whose errors name what is wrong and what would do."""

import math
from collections.abc import Collection
from importlib import import_module
from numbers import Integral, Real
from typing import Any


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return ``value`` if it is a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` is {value!r}. Give a whole number of at least {minimum}.")
    return int(value)


def check_range(name: str, value: Any, low: float = 0, high: float = math.inf, ends: str = "[)") -> float:
    """Return ``value`` if it lies between ``low`` and ``high``; ``ends`` says which ends are allowed."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (number == low and ends[0] == "[") or (number == high and ends[1] == "]"):
            return number
    if high == math.inf:
        wanted = f"of at least {low:g}" if ends[0] == "[" else f"above {low:g}"
    else:
        wanted = f"in {ends[0]}{low:g}, {high:g}{ends[1]}"
    raise ValueError(f"`{name}` is {value!r}. Give a number {wanted}.")


def check_positive(name: str, value: Any) -> float:
    """Return ``value`` if it is a finite number above zero."""
    return check_range(name, value, ends="()")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Return ``value`` if it is one of ``choices``."""
    if value not in choices:
        raise ValueError(f"`{name}` is {value!r}. Choose one of: {', '.join(map(str, choices))}.")
    return value


def import_extra(library: str, extra: str, user: str = "This model") -> Any:
    """The module ``library``, which the ``extra`` installs and ``user`` needs."""
    try:
        return import_module(library)
    except ImportError as error:
        raise ImportError(f'{user} needs the {library} library. Install the extra: pip install ".[{extra}]"') from error


def check_instance(name: str, value: Any, kind: type, example: str) -> Any:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"`{name}` is {value!r}. Pass an instance from `plfed.{name}`, such as `{example}`.")
    return value


def check_optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else check_count(name, value)
