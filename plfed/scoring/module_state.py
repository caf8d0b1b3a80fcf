"""What a module's steps and hooks keep in plain attributes: lists of outputs, counters, the best score so far."""

import operator
from collections import deque
from collections.abc import Iterator, Mapping
from copy import copy
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from plfed.client import is_lightning_module
from plfed.utils.internals import version_of

_BOOKKEEPING = frozenset(vars(LightningModule())) | {"_context", "_hparams", "_hparams_initial"}
_LIBRARIES = ("plfed", "torch", "lightning", "pytorch_lightning", "transformers", "logging", "functools")
_CODE = (nn.Module, type, ModuleType, FunctionType, MethodType)
_DEPTH, _MOST_KEYS, _MOST_ITEMS = 4, 256, 32  # What is deeper or longer is watched as a whole.

Path = tuple[Any, ...]
"""The index of a ``LightningModule`` among the layers, the name of its attribute, and any keys within that."""


class Entry(NamedTuple):
    """An object, with a copy of its contents if they can be changed in place."""

    value: Any
    contents: Any = None
    version: int = 0


State = dict[Path, Entry]


class ModuleState:
    """Reads and writes the plain attributes of a module and of the ``LightningModule`` objects inside it."""

    def __init__(self, module: nn.Module) -> None:
        self._roots = [vars(layer) for layer in module.modules() if is_lightning_module(layer)]

    def read(self) -> State:
        state: State = {}
        for index, attributes in enumerate(self._roots):
            for name, value in attributes.items():
                if name not in _BOOKKEEPING and not isinstance(value, MethodType):
                    state.update(_entries((index, name), value))
        return state

    def write(self, state: Mapping[Path, Entry]) -> None:
        """Put these entries in place, and leave all others."""
        for path, (value, contents, _) in state.items():
            self._parent(path)[path[-1]] = value
            if isinstance(contents, Tensor):
                value.data.copy_(contents)
            elif isinstance(contents, np.ndarray):
                value[...] = contents
            elif contents is not None:
                value.clear()
                (value.update if isinstance(value, dict | set) else value.extend)(contents)

    def restore(self, state: State) -> None:
        """Go back to what :meth:`read` gave."""
        self.write(state)
        for path in reversed(self.read()):
            if path not in state and isinstance(parent := self._parent(path), dict):
                del parent[path[-1]]

    def extend(self, path: Path, items: list[Any]) -> None:
        """Append to the list at ``path``, which is made if need be."""
        parent = self._parent(path)
        (parent.setdefault(path[-1], []) if isinstance(parent, dict) else parent[path[-1]]).extend(items)

    def _parent(self, path: Path) -> Any:
        node: Any = self._roots[path[0]]
        for key in path[1:-1]:
            node = node[key] if isinstance(node[key], dict | list) else vars(node[key])
        return node


def changes(before: State, after: State) -> State:
    """The entries of ``after`` that are new or different."""
    return {path: entry for path, entry in after.items() if path not in before or not is_same(before[path], entry)}


def appended(before: State, after: State) -> dict[Path, list[Any]] | None:
    """The items that lists have gained, or ``None`` if anything else has changed too."""
    gained: dict[Path, list[Any]] = {}
    for path, (value, contents, _) in changes(before, after).items():
        if path not in before and any(path[:length] in gained for length in range(2, len(path))):
            continue
        earlier = before[path].contents if path in before else []
        if (
            not isinstance(value, list)
            or not isinstance(earlier, list)
            or not _same_items(contents[: len(earlier)], earlier)
        ):
            return None
        gained[path] = contents[len(earlier) :]
    return gained


def is_same(first: Entry, second: Entry) -> bool:
    if type(first.value) is not type(second.value) or type(first.contents) is not type(second.contents):
        return False
    if isinstance(first.value, Number | str):
        return bool(first.value == second.value)
    if isinstance(first.contents, np.ndarray):
        return np.array_equal(first.contents, second.contents)
    if isinstance(first.contents, dict):
        return _same_items(first.contents.values(), second.contents.values())
    if isinstance(first.contents, list | set | deque):
        return _same_items(first.contents, second.contents)
    return first.value is second.value and first.version == second.version


def _same_items(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _entries(path: Path, value: Any) -> Iterator[tuple[Path, Entry]]:
    inner: Any = ()
    if isinstance(value, Tensor):
        yield path, Entry(value) if value.is_inference() else Entry(value, value.detach().clone(), version_of(value))
    elif isinstance(value, dict) and len(value) <= _MOST_KEYS and len(path) <= _DEPTH:
        yield path, Entry(value)
        inner = value.items()
    elif isinstance(value, dict | list | set | deque) or (isinstance(value, np.ndarray) and value.flags.writeable):
        yield path, Entry(value, dict(value) if isinstance(value, dict) else copy(value))
        if isinstance(value, list) and len(value) <= _MOST_ITEMS:
            inner = [(i, item) for i, item in enumerate(value) if isinstance(item, list) or _is_plain_object(item)]
    else:
        yield path, Entry(value)
        inner = vars(value).items() if _is_plain_object(value) else ()
    for key, item in inner if len(path) <= _DEPTH else ():
        yield from _entries((*path, key), item)


def _is_plain_object(value: Any) -> bool:
    """An instance of one of the user's classes, such as a meter."""
    is_own = type(value).__module__.partition(".")[0] not in _LIBRARIES and not isinstance(value, _CODE)
    return is_own and isinstance(getattr(value, "__dict__", None), dict)
