"""Watches what a module keeps outside its tensors: counters, lists, generators and the like."""

import operator
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from plfed.utils.internals import has_hooks, is_stacked, version_of

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_BOOKKEEPING = frozenset(vars(LightningModule())) | {"_context", "_hparams", "_hparams_initial"}
_STATELESS = ("torch", "torchvision", "plfed")
_NOT_STATE = (nn.Module, type, ModuleType, FunctionType, MethodType)
_DEPTH = 3
_LARGEST_SEARCHED = 256  # Entries of a container. A longer one is data, and only its length is watched.

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]


class Attributes:
    """The plain attributes of the layers that run the user's own code, and of the objects that those hold.

    A step that changes any has to run once for each client, as by hand, and a trial must leave no trace in them.

    Attributes:
        generators: The random generators among them.
        were_changed: Whether a rehearsal had anything to undo.
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        own = [layer for layer in layers if has_hooks(layer) or _package(layer) not in _STATELESS]
        self.has_own_code, self.were_changed = bool(own), False
        self._containers: dict[int, Any] = {}
        self._tensors: list[Tensor] = []
        self.generators: list[Any] = []
        for layer in own:
            self._containers[id(layer)] = vars(layer)
            for name, value in vars(layer).items():
                if name not in _BOOKKEEPING and not isinstance(layer, Metric):  # It counts its updates.
                    self._search(value, _DEPTH)

    def _search(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors += [] if is_stacked(value) or value.is_inference() else [value]
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, dict | list | set | deque):
            if depth and id(value) not in self._containers:
                self._containers[id(value)] = value
                for item in _items(value) if len(value) <= _LARGEST_SEARCHED else ():
                    self._search(item, depth - 1)
        elif hasattr(value, "__dict__") and not isinstance(value, _NOT_STATE) and _package(value) not in _STATELESS:
            self._search(vars(value), depth)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo any change that the block makes to the containers, and raise if there was one."""
        saved = [(own, own.copy() if len(own) <= _LARGEST_SEARCHED else len(own)) for own in self._containers.values()]
        versions = list(map(version_of, self._tensors))
        try:
            yield
        finally:
            for own, before in saved:
                if isinstance(before, dict) and "_modules" in before:
                    before["training"] = own["training"]  # The engine's own doing.
            changed = [(own, before) for own, before in saved if _differs(own, before)]
            for own, before in changed:
                _restore(own, before)
        if changed or versions != list(map(version_of, self._tensors)):
            raise KeepsState("its step keeps state outside its buffers")

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Undo whatever the block changes, the values of tensors and generators included."""
        values, generators = [tensor.detach().clone() for tensor in self._tensors], deepcopy(self.generators)
        versions = list(map(version_of, self._tensors))
        try:
            with self.unchanged():
                yield
        except KeepsState:
            self.were_changed = True
        finally:
            for tensor, value, version in zip(self._tensors, values, versions, strict=True):
                if version_of(tensor) != version:
                    tensor.data.copy_(value)
            for generator, before in zip(self.generators, generators, strict=True):
                _rewind(generator, before)


class KeepsState(RuntimeError):
    """A step changed the module's plain attributes."""


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _items(container: Container) -> Any:
    return container.values() if isinstance(container, dict) else container


def _differs(container: Container, before: Any) -> bool:
    if isinstance(before, int):
        return len(container) != before
    return len(container) != len(before) or not all(map(operator.is_, _items(container), _items(before)))


def _restore(container: Any, before: Any) -> None:
    if isinstance(before, int):
        while len(container) > before:
            container.popitem() if isinstance(container, dict) else container.pop()
        return
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(before)


def _rewind(generator: Any, before: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = before.bit_generator.state
    elif isinstance(generator, random.Random):
        generator.setstate(before.getstate())
    else:
        generator.set_state(before.get_state())
