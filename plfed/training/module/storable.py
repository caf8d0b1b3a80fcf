"""A module's changes as tensors and JSON. Reading them imports nothing, and calls no constructor of the user's."""

import random
import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from datetime import datetime, timedelta
from enum import Enum
from functools import cached_property, reduce
from pathlib import Path
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from plfed.core.packing import pack, unpack
from plfed.training.module.snapshot import (
    GONE,
    WHOLE,
    Changes,
    Snapshot,
    label,
    names_of,
    package_of,
    set_state,
    state_of,
)

# What may be made anew, beside the classes of the user's own code and of the packages that its layers come from.
_HARMLESS = (
    *("torch.nn.modules.", "torch.nn.utils.", "torch.nn.functional.", "torch.distributions.", "torchmetrics."),
    *("types.SimpleNamespace", "argparse.Namespace"),
)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_BUILT_IN = {kind.__name__: kind for kind in (list, tuple, set, dict, int, float, OrderedDict, Counter, defaultdict)}
_VALUES: dict[str, tuple[Any, Any, Any]] = {  # A type, how to describe one of its values, and how to make it again.
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "size": (torch.Size, list, torch.Size),
    "dtype": (torch.dtype, lambda dtype: str(dtype).removeprefix("torch."), lambda name: vars(torch)[name]),
    "device": (torch.device, str, torch.device),
    "path": (Path, str, Path),
    "time": (datetime, datetime.isoformat, datetime.fromisoformat),
    "duration": (timedelta, timedelta.total_seconds, lambda seconds: timedelta(seconds=seconds)),
    "number": (np.generic, np.asarray, lambda array: array[()]),
    "deque": (deque, lambda own: (list(own), own.maxlen), lambda pair: deque(*pair)),
    "torch": (torch.Generator, state_of, lambda state: set_state(torch.Generator(), state)),
    "numpy": (np.random.Generator, state_of, lambda state: set_state(np.random.default_rng(), state)),
    "legacy": (np.random.RandomState, state_of, lambda state: set_state(np.random.RandomState(), state)),
    "python": (random.Random, state_of, lambda state: set_state(random.Random(), state)),
}
_MARKS = {"gone": GONE, "whole": WHOLE}


class Unstorable(TypeError):
    """A client's module holds something new that only a pickle could store."""


def encode(changes: Changes, snapshot: Snapshot) -> dict[str, Tensor]:
    """The ``changes`` since ``snapshot``. Whatever was there already is stored as its path."""
    codec, entries = _Codec(snapshot), []
    for (path, key), value in changes.items():
        if isinstance(value, type) and not is_storable(value, snapshot):
            continue  # A class that is made on first use, and so will be made again.
        try:
            entries.append((path, codec.write(key), codec.write(value)))
        except Unstorable as error:
            raise Unstorable(
                f"A client sets `{label(path, key)}`, which holds a {error}. Each client keeps its own attributes, in "
                "checkpoints too, and that cannot be stored without pickle. Make it in `__init__` or `setup`, or keep "
                "it in a local variable."
            ) from None
    return pack(entries, "") if entries else {}


def decode(stored: dict[str, Tensor], snapshot: Snapshot, device: torch.device, plain: bool = False) -> Changes:
    """With ``plain``, the changes may name no class or function."""
    codec, changes = _Codec(snapshot, device, plain), Changes()
    for path, key, value in unpack(stored, "") if stored else ():
        key = codec.read(key)
        changes[path, key] = codec.read(value)
        if path.endswith("_hooks"):  # No later hook may take the place of one that is stored.
            RemovableHandle.next_id = max(RemovableHandle.next_id, key + 1)
    return changes


def without(stored: dict[str, Tensor], later: Changes) -> dict[str, Tensor]:
    """``stored``, where a change no longer applies if a ``later`` one is to the same place, around it or within it."""
    ways, entries = [names_of(*place) for place in later], unpack(stored, "")
    for position, (path, key, value) in enumerate(entries):
        own = names_of(path, WHOLE if key == ("mark", "whole") else key)
        if any(own[: len(way)] == way[: len(own)] for way in ways):
            entries[position] = "", key, value  # Other entries may refer to its value.
    return pack(entries, "")


def is_storable(value: Any, snapshot: Snapshot) -> bool:
    try:
        _Codec(snapshot).write(value)
    except Unstorable:
        return False
    return True


class _Codec:
    """Values as ``(tag, *contents)``. An object that is met twice is stored once, so it stays one object."""

    def __init__(self, snapshot: Snapshot, device: torch.device | None = None, plain: bool = False) -> None:
        self._snapshot, self._device, self._plain = snapshot, device, plain
        self._numbers: dict[int, int] = {}
        self._seen: list[Any] = []

    def write(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if value is GONE or value is WHOLE:
            return "mark", "gone" if value is GONE else "whole"
        if id(value) in self._snapshot.paths and not isinstance(value, tuple):
            return "at", self._snapshot.paths[id(value)]
        if id(value) in self._numbers:
            return "again", self._numbers[id(value)]
        self._numbers[id(value)] = len(self._seen)
        self._seen.append(value)
        return self._describe(value)

    def _describe(self, value: Any) -> tuple[Any, ...]:
        if type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided:
            return "tensor", value, value.is_cpu, type(value) is nn.Parameter, value.is_leaf and value.requires_grad
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return "array", raw, value.dtype.str, value.shape
        if isinstance(value, MethodType):
            return "method", self.write(value.__self__), value.__name__
        if isinstance(value, type | FunctionType):
            return "name", self._name(value)
        if isinstance(value, Enum):
            return "member", self._name(type(value)), value.name
        for tag, (kind, describe, _) in _VALUES.items():
            if isinstance(value, kind):
                return tag, self.write(describe(value))
        if isinstance(value, dict):
            items = [(self.write(key), self.write(item)) for key, item in value.items()]
            return "dict", self._name(type(value)), items, self.write(getattr(value, "default_factory", None))
        if isinstance(value, list | tuple | set):
            return "items", self._name(type(value)), [self.write(item) for item in value]
        if isinstance(value, Optimizer) or not isinstance(getattr(value, "__dict__", None), dict):
            raise Unstorable(type(value).__name__)
        state = value.__getstate__() if hasattr(value, "__setstate__") else vars(value)
        return "object", self._name(type(value)), self.write(state)

    def read(self, node: Any) -> Any:
        if not isinstance(node, tuple):
            return node
        tag, first, *rest = node
        if tag in ("mark", "at", "again"):
            return {"mark": _MARKS, "at": self._snapshot.objects, "again": self._seen}[tag][first]  # type: ignore[index]
        number = len(self._seen)
        self._seen.append(None)
        if tag == "object":
            base: Any = SimpleNamespace if issubclass(kind := self._find(first), SimpleNamespace) else object
            self._seen[number] = made = base.__new__(kind)
            state = self.read(rest[0])
            made.__setstate__(state) if hasattr(made, "__setstate__") else vars(made).update(state)
        else:
            self._seen[number] = self._make(tag, first, rest)
        return self._seen[number]

    def _make(self, tag: str, first: Any, rest: list[Any]) -> Any:
        if tag == "tensor":
            tensor = first if rest[0] else first.to(self._device)
            return nn.Parameter(tensor, rest[2]) if rest[1] else tensor.requires_grad_(rest[2])
        if tag == "array":
            return np.frombuffer(first.numpy().tobytes(), rest[0]).reshape(rest[1]).copy()
        if tag == "method":
            if not isinstance(method := getattr(self.read(first), rest[0]), MethodType):
                raise Unstorable(f"The stored run names {rest[0]!r}, which is no method.")
            return method
        if tag in _VALUES:
            return _VALUES[tag][2](self.read(first))
        kind = self._find(first)
        if tag in ("name", "member"):
            return kind[rest[0]] if rest else kind
        if tag == "dict":
            made = dict.__new__(kind)
            for key, item in rest[0]:
                key = self.read(key)
                made[key] = self.read(item)
            if (factory := self.read(rest[1])) is not None:
                made.default_factory = factory
            return made
        items = [self.read(item) for item in rest[0]]
        if issubclass(kind, tuple):
            return tuple.__new__(kind, items)
        made = (base := list if issubclass(kind, list) else set).__new__(kind)
        base.__init__(made, items)
        return made

    def _name(self, code: Any) -> str:
        """Where a class or a function is found again: among what the module holds, or by its name."""
        if code in _BUILT_IN.values():
            return code.__name__
        with suppress(Unstorable):
            if self._find(name := f"{code.__module__}:{code.__qualname__}") is code:
                return name
        raise Unstorable("function" if isinstance(code, FunctionType) else code.__name__)

    def _find(self, name: str) -> Any:
        if name in _BUILT_IN:
            return _BUILT_IN[name]
        if self._plain:
            raise Unstorable(f"An export's attributes are plain data, and these name {name}. Keep tensors and numbers.")
        if name in self._held:
            return self._held[name]
        where, _, inner = name.partition(":")
        found: Any = reduce(lambda outer, key: getattr(outer, key, None), inner.split("."), sys.modules.get(where))
        if isinstance(found, type | FunctionType) and (found.__module__, found.__qualname__) == (where, inner):
            file = getattr(sys.modules[where], "__file__", None)
            is_own = where == "__main__" or (file is not None and not file.startswith(_INSTALLED))
            is_own |= isinstance(found, type) and where.partition(".")[0] in self._packages
            if (is_own and not where.startswith("plfed.")) or f"{where}.{inner}".startswith(_HARMLESS):
                return found
        raise Unstorable(f"The stored run names {name}, which is not part of the module's code. Import it first.")

    @cached_property
    def _packages(self) -> set[str]:
        """Those that the module's layers come from, such as torchvision."""
        layers = (value for value in self._snapshot.objects.values() if isinstance(value, nn.Module))
        return set(map(package_of, layers)) - {"torch", "lightning", "pytorch_lightning"}

    @cached_property
    def _held(self) -> dict[str, type]:
        kinds = {type(value) for value in self._snapshot.objects.values() if isinstance(value, nn.Module | dict)}
        return {f"{kind.__module__}:{kind.__qualname__}": kind for kind in kinds}
