"""Notes all that a module holds, to tell afterwards what a client has changed, and to undo it."""

import operator
import random
from collections import UserDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, cached_property, partial
from itertools import chain
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection

from plfed.utils.internals import BOOKKEEPING, has_hooks, version_of

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
GONE = object()  # The value of an entry that was deleted.
WHOLE = ...  # The key of a change to an object that has no keys.

Changes = dict[tuple[str, Any], Any]
"""New values, each under the path of the object that has changed and the key within it."""

_STATELESS = ("torch", "torchvision", "torchmetrics", "plfed")
_LIBRARIES = ("plfed", "transformers", "tokenizers", "peft", "logging", "threading", "pandas", "tqdm", "wandb")
_CODE = (type, ModuleType, FunctionType, MethodType, partial)
_OPAQUE = (*_CODE, Dataset, DataLoader, Optimizer, Metric, MetricCollection, torch.jit.ScriptModule)
_MOST_ITEMS = 10_000  # A longer container is data: its items are watched, but not what they hold.


def package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def has_own_code(module: nn.Module) -> bool:
    """Whether running ``module`` may do anything that the layers of torch and plfed do not."""
    return any(has_hooks(layer) or package_of(layer) not in _STATELESS for layer in module.modules())


class Snapshot:
    """Everything that can be reached from ``roots``, by its path, with a copy of whatever can change.

    The values of the tensors whose identities are in ``unwatched`` are someone else's concern.

    Attributes:
        objects: Each object, by the shortest path to it.
        paths: The path of each object, by its identity.
        aliases: The attributes through which an unwatched parameter is held outside its layer.
    """

    def __init__(self, roots: Mapping[str, Any], unwatched: Collection[int] = ()) -> None:
        self.objects: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self.aliases: list[str] = []
        self._dicts: dict[str, tuple[dict[Any, Any], dict[Any, Any], Collection[str]]] = {}
        self._containers: dict[str, tuple[Any, list[Any]]] = {}
        self._values: dict[str, tuple[Any, Any]] = {}
        self._memory: dict[str, Tensor] = {}
        self._applied: set[tuple[str, Any]] = set()
        waiting = deque(roots.items())
        while waiting:
            path, value = waiting.popleft()
            if value is None or isinstance(value, Number | str | bytes):
                continue
            if id(value) in unwatched and isinstance(value, nn.Parameter) and "._parameters." not in path:
                self.aliases.append(path)
            if id(value) not in self.paths:
                self.objects[path], self.paths[id(value)] = value, path
                if id(value) not in unwatched:
                    waiting.extend((f"{path}.{key}", item) for key, item in self._note(path, value))

    def _note(self, path: str, value: Any) -> Iterable[tuple[Any, Any]]:
        """Copy what can change in ``value`` itself. Returns what it holds."""
        if isinstance(value, Tensor):
            if value.layout is torch.strided and not (value.is_inference() or value.is_meta or value.is_quantized):
                self._values[path], self._memory[path] = (value, value.detach().clone()), value.data
        elif isinstance(value, GENERATORS) or (isinstance(value, np.ndarray) and _is_writable(value)):
            self._values[path] = value, _copy(value)
        elif isinstance(value, list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._containers[path] = value, list(value)
            return enumerate(value) if len(value) <= _MOST_ITEMS and not isinstance(value, set) else ()
        elif (entries := _entries(value)) is not None:
            kind: Any = type(value)
            skipped = _not_state(kind) if isinstance(value, nn.Module) else ()
            self._dicts[path] = entries, dict(entries), skipped
            named = ((k if isinstance(k, str | int) else f"#{i}", v) for i, (k, v) in enumerate(entries.items()))
            return [pair for pair in named if pair[0] not in skipped] if len(entries) <= _MOST_ITEMS else ()
        return ()

    def changes(self) -> Changes:
        """What differs now, and whatever :meth:`apply` has set."""
        found: Changes = {}
        for path, (entries, before, skipped) in self._dicts.items():
            if (entries or before) and not (_same(entries.values(), before.values()) and _same(entries, before)):
                for key in dict.fromkeys(chain(entries, before)):
                    if key not in skipped and not _equal(value := entries.get(key, GONE), before.get(key, GONE)):
                        found[path, key] = value
        found |= {(path, WHOLE): list(own) for path, (own, was) in self._containers.items() if not _same(own, was)}
        for path, (own, was) in self._values.items():
            if (path, WHOLE) not in self._applied and not _holds(own, was):
                found[path, WHOLE] = _copy(own)
        for path, key in sorted(self._applied - found.keys(), key=str):
            found[path, key] = _copy(self.objects[path]) if key is WHOLE else self._dicts[path][0].get(key, GONE)
        return found

    def changes_to(self, other: "Snapshot") -> Changes:
        """What would give these objects the values that another copy of them had, when ``other`` was taken."""
        compared = {*self._dicts, *self._containers, *self._values}

        def differs(theirs: Any, ours: Any) -> bool:
            is_compared = other.paths.get(id(theirs)) in compared
            return not (is_compared or isinstance(theirs, (*_CODE, nn.Module)) or _equal(theirs, ours))

        found: Changes = {}
        for path in self._dicts.keys() & other._dicts.keys():
            (_, ours, skipped), theirs = self._dicts[path], other._dicts[path][1]
            found |= {(path, k): v for k, v in theirs.items() if k not in skipped and differs(v, ours.get(k, GONE))}
        for path in self._containers.keys() & other._containers.keys():
            first, second = other._containers[path][1], self._containers[path][1]
            if len(first) != len(second) or any(map(differs, first, second)):
                found[path, WHOLE] = first
        for path in self._values.keys() & other._values.keys():
            value, own = other._values[path][1], self.objects[path]
            if not _holds(own, value := value.to(own) if isinstance(value, Tensor) else value):
                found[path, WHOLE] = value
        return dict(sorted(found.items(), key=lambda pair: str(pair[0])))

    def apply(self, changes: Changes) -> None:
        """Make these changes, to those of their objects that are here."""
        for (path, key), value in changes.items():
            if key is not WHOLE and path in self._dicts:
                entries = self._dicts[path][0]
                entries.pop(key, None) if value is GONE else entries.__setitem__(key, value)
            elif key is WHOLE and (path in self._containers or path in self._values):
                _fill(self.objects[path], value)
            else:
                continue
            self._applied.add((path, key))

    def earlier(self, changes: Changes) -> Changes:
        """The changes that undo these."""
        whole = self._containers | self._values
        return {(p, key): whole[p][1] if key is WHOLE else self._dicts[p][1].get(key, GONE) for p, key in changes}

    def restore(self, known: Changes | None = None) -> None:
        """Undo every change. They need not be looked for again if they are ``known``."""
        for path, memory in self._memory.items():
            if (tensor := self.objects[path]).data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
                tensor.data = memory
        known, self._applied = self.changes() if known is None else known, set()
        for path, key in known:
            if key is WHOLE:
                _fill(*(self._containers.get(path) or self._values[path]))
            else:
                entries, before, skipped = self._dicts[path]
                kept = {name: entries[name] for name in skipped if name in entries}
                entries.clear()
                entries.update(before | kept)

    def appended(self) -> Changes | None:
        """The items that lists have gained, or ``None`` if anything else has changed too."""
        gained: Changes = {}
        for (path, key), value in self.changes().items():
            earlier = self._containers[path][1] if isinstance(self.objects[path], list) else []
            is_list = isinstance(self.objects[path], list) if key is WHOLE else key not in self._dicts[path][1]
            if not (is_list and isinstance(value, list) and _same(value[: len(earlier)], earlier)):
                return None
            gained[path, key] = value[len(earlier) :]
        return gained

    def extend(self, gained: Changes) -> None:
        for (path, key), items in gained.items():
            (self.objects[path] if key is WHOLE else self._dicts[path][0].setdefault(key, [])).extend(items)

    @cached_property
    def glance(self) -> Callable[[], tuple[list[int], list[Any]]]:
        """Gives counts that stay equal, and objects that stay identical, for as long as nothing changes.

        It is quick enough for every step, as it reads no tensor. So it misses a write to ``data``.
        """
        layers = [(own, [key for key in own if key not in skip]) for own, _, skip in self._dicts.values() if skip]
        others = [own.values() for own, _, skipped in self._dicts.values() if not skipped]
        others += [own for own, _ in self._containers.values()]
        sized, small = [own for own, _ in layers] + others, [own for own in others if len(own) <= _MOST_ITEMS]
        tensors = [self.objects[path] for path in self._memory]
        return lambda: (
            [*map(len, sized), *map(version_of, tensors)],
            list(chain(*(map(own.get, keys) for own, keys in layers), *small)),
        )


def names_of(path: str, key: Any = WHOLE) -> list[str]:
    """The way to a change, as the module's code would take it."""
    names = [name for name in path.split(".") if name not in ("_modules", "_parameters", "_buffers")]
    return names + ([] if key is WHOLE else [str(key)])


def is_same_glance(first: tuple[list[int], list[Any]], second: tuple[list[int], list[Any]]) -> bool:
    return first[0] == second[0] and all(map(operator.is_, first[1], second[1]))


def label(path: str, key: Any = WHOLE) -> str:
    return ".".join(names_of(path, key)).replace("self.network.", "self.", 1)


@cache
def _not_state(kind: type) -> frozenset[str]:
    """A layer's bookkeeping, and what plfed's own models work out once for everyone, such as a tokenizer."""
    own = (vars(base) for base in kind.__mro__ if base.__module__.startswith("plfed."))
    return BOOKKEEPING | {name for members in own for name, it in members.items() if isinstance(it, cached_property)}


def _entries(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    is_library = package_of(value) in _LIBRARIES and not (isinstance(value, nn.Module) and package_of(value) == "plfed")
    is_data = hasattr(type(value), "train_dataloader") and not isinstance(value, nn.Module)
    if isinstance(value, (*_OPAQUE, PurePath)) or is_library or is_data:
        return None
    return _Slots(value) if getattr(value, "__slots__", ()) else getattr(value, "__dict__", None)


class _Slots(UserDict[str, Any]):
    """The attributes of an object with ``__slots__``, as its ``__dict__`` would give them."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        state: Any = object.__getstate__(self._owner)
        return (state[0] or {}) | state[1] if isinstance(state, tuple) else state or {}

    def __setitem__(self, key: str, value: Any) -> None:
        object.__setattr__(self._owner, key, value)

    def __delitem__(self, key: str) -> None:
        object.__delattr__(self._owner, key)


def _is_writable(array: np.ndarray) -> bool:
    return array.flags.writeable and not array.dtype.hasobject and not isinstance(array, np.memmap)


def _same(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _equal(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return isinstance(first, Number | str | torch.device | PurePath) and bool(first == second)


def _holds(value: Any, before: Any) -> bool:
    if isinstance(value, Tensor):
        return same_values(value, before)
    if isinstance(value, np.ndarray):
        return value.tobytes() == before.tobytes()
    return repr(state_of(value)) == repr(before)


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal, where NaN equals NaN."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _copy(value: Any) -> Any:
    if isinstance(value, GENERATORS):
        return state_of(value)
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else list(value)


def _fill(target: Any, value: Any) -> None:
    if isinstance(target, Tensor) and (target.shape, target.dtype) == (value.shape, value.dtype):
        target.detach().copy_(value)
    elif isinstance(target, Tensor):
        target.data = value.clone()
    elif isinstance(target, np.ndarray):
        target[...] = value
    elif isinstance(target, GENERATORS):
        set_state(target, value)
    else:
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(value)


def state_of(generator: Any) -> Any:
    """A random generator's state, as lists, dicts and numbers."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.get_state()
    return bytes(state.tolist()) if isinstance(state, Tensor) else (state[0], state[1].tolist(), *state[2:])


def set_state(generator: Any, state: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8) if isinstance(state, bytes) else state)
    return generator
