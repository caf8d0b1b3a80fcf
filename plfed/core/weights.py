"""Model weights as flat rows, and the parts that they divide into."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Slot:
    """One tensor of a model.

    Attributes:
        kind: ``"param"`` if it is trainable, ``"buffer"`` if it changes with training, or ``"constant"``.
        side: ``"body"``, ``"head"`` or neither.
        traits: Plain facts about the layer that holds it, such as the name of its ``class``.
    """

    name: str
    kind: str
    side: str | None
    shape: torch.Size
    traits: dict[str, Any]


LayerTester = Callable[[Callable[[nn.Module], bool]], Iterable[str]]
"""Gives the names of the tensors whose layers pass a test."""


class Part:
    """A set of a model's tensors, such as its body. ``~part`` is the rest, and ``|`` and ``-`` combine parts.

    Attributes:
        params: The names of its trainable tensors, in the order of their columns.
        buffers: The names of its buffers.
        size: The number of trainable values.
    """

    def __init__(
        self, names: Iterable[str], slots: Mapping[str, Slot], family: dict[frozenset[str], Part], tester: LayerTester
    ) -> None:
        self.names = frozenset(names)
        self.slots, self._family, self._tester = slots, family, tester
        self.params = tuple(name for name, slot in slots.items() if name in self.names and slot.kind == "param")
        self.buffers = tuple(name for name, slot in slots.items() if name in self.names and slot.kind == "buffer")
        self.shapes = [slots[name].shape for name in self.params]
        self.widths = [math.prod(shape) for shape in self.shapes]
        self.size = sum(self.widths)
        self._columns: dict[Part, slice | Tensor] = {}
        self._named: dict[str, Part] = {}
        family[self.names] = self

    @classmethod
    def whole(cls, slots: Mapping[str, Slot], tester: LayerTester) -> Part:
        return cls(slots, slots, {}, tester)

    def of(self, names: Iterable[str]) -> Part:
        """The part of the same model that has exactly these tensors."""
        names = frozenset(names)
        return self._family[names] if names in self._family else Part(names, self.slots, self._family, self._tester)

    def resolve(self, part: PartLike) -> Part:
        """The part meant by ``"body"``, ``"head"``, ``"all"``, a test on each layer, or a pattern of tensors' names.

        A pattern, such as ``"*.lora_B.*"``, has the shell's wildcards and must match a whole name.
        """
        if isinstance(part, Part):
            return part
        if callable(part):
            return self.of(self._tester(part))
        if part not in self._named:
            if part in ("body", "head", "all"):
                names = [name for name, slot in self.slots.items() if part in ("all", slot.side)]
            elif not (names := [name for name in self.slots if fnmatchcase(name, str(part))]):
                raise ValueError(
                    f"There is no part {part!r}. Choose one of: body, head, all; or give a pattern that matches the "
                    f"names of tensors, such as {list(self.slots)[-1]!r}."
                )
            self._named[part] = self.of(names)
        return self._named[part]

    def __invert__(self) -> Part:
        return self.of(self.slots.keys() - self.names)

    def __or__(self, other: Part) -> Part:
        return self.of(self.names | other.names)

    def __sub__(self, other: Part) -> Part:
        return self.of(self.names - other.names)

    def __bool__(self) -> bool:
        return bool(self.params or self.buffers)

    def columns(self, inner: Part) -> slice | Tensor:
        """Where the values of ``inner`` lie in a row of this part."""
        if inner not in self._columns:
            if missing := [name for name in inner.params if name not in self.names]:
                raise ValueError(f"These weights do not hold {missing[:3]}. Join parts with `cohort.model(...)` first.")
            ends = zip(self.params, self.widths, accumulate(self.widths), strict=True)
            spans = [(end - width, end) for name, width, end in ends if name in inner.names]
            first, last = (spans[0][0], spans[-1][1]) if spans else (0, 0)
            has_gaps = last - first != inner.size
            self._columns[inner] = torch.cat([torch.arange(*s) for s in spans]) if has_gaps else slice(first, last)
        return self._columns[inner]

    def split(self, values: Tensor) -> dict[str, Tensor]:
        """View ``[..., size]`` values as this part's trainable tensors, by name."""
        lead = values.shape[:-1]
        pieces = values.split_with_sizes(self.widths, -1)
        return {name: p.view(lead + shape) for name, p, shape in zip(self.params, pieces, self.shapes, strict=True)}


PartLike = Part | str | Callable[[nn.Module], bool]


class Weights:
    """One model's weights (``params`` is ``[P]``), or a cohort's (``[C, P]``), with the buffers that go with them.

    Weights are points and tensors are steps between them: ``w - v`` is a tensor, and ``w + tensor`` is weights with a
    copy of ``w``'s buffers. So no formula can touch a buffer.
    """

    __slots__ = ("buffers", "params", "part")

    def __init__(self, part: Part, params: Tensor, buffers: dict[str, Tensor]) -> None:
        self.part, self.params, self.buffers = part, params, buffers

    def select(self, part: PartLike) -> Weights:
        """These weights' ``"body"``, ``"head"`` or another part. To change that part, use :meth:`load`."""
        part = self.part.resolve(part)
        if part is self.part:
            return self
        return Weights(part, self.params[..., self.part.columns(part)], {n: self.buffers[n] for n in part.buffers})

    def load(self, other: Weights) -> Weights:
        """Overwrite the part that ``other`` holds, buffers too, and return these weights."""
        self.params[..., self.part.columns(other.part)] = other.params
        for name, buffer in other.buffers.items():
            self.buffers[name].copy_(buffer)
        return self

    def named(self) -> dict[str, Tensor]:
        """Views of the tensors under the model's own keys."""
        return self.part.split(self.params) | self.buffers

    def map(self, function: Callable[[Tensor], Tensor]) -> Weights:
        """Apply ``function`` to the parameters and to each buffer."""
        return Weights(self.part, function(self.params), {name: function(b) for name, b in self.buffers.items()})

    def clone(self) -> Weights:
        return self.map(torch.clone)

    def with_params(self, params: Tensor) -> Weights:
        """Weights with other trainable values and a copy of these buffers."""
        lead, own = params.shape[:-1], self.params.dim() - 1
        return Weights(self.part, params, {n: b.expand(lead + b.shape[own:]).clone() for n, b in self.buffers.items()})

    @property
    def nbytes(self) -> int:
        return self.params.nbytes + sum(buffer.nbytes for buffer in self.buffers.values())

    def __getitem__(self, rows: Any) -> Weights:
        return self.map(lambda tensor: tensor[rows])

    def __add__(self, step: Tensor) -> Weights:
        return self.with_params(self.params + step)

    def __sub__(self, other: Weights | Tensor) -> Any:
        return self.params - other.params if isinstance(other, Weights) else self.with_params(self.params - other)

    def __iadd__(self, step: Tensor) -> Weights:
        self.params.add_(step)
        return self

    def __isub__(self, step: Tensor) -> Weights:  # type: ignore[misc]
        self.params.sub_(step)
        return self

    def __repr__(self) -> str:
        return f"Weights(params={list(self.params.shape)}, buffers={len(self.buffers)})"


State = dict[str, Any]
"""Named tensors and :class:`Weights`: a message, an upload, or what a client or the server keeps."""


def map_state(state: State, function: Callable[[Tensor], Tensor]) -> State:
    """Apply ``function`` to every tensor of ``state``."""
    return {key: value.map(function) if isinstance(value, Weights) else function(value) for key, value in state.items()}


def take_rows(state: State, rows: list[int]) -> State:
    return map_state(state, lambda tensor: tensor[rows])


def flatten_state(state: State) -> dict[str, Tensor]:
    """The tensors of ``state``; a buffer is under ``key/name``. Plain numbers are left out."""
    flat = {}
    for key, value in state.items():
        if isinstance(value, Weights):
            flat[key] = value.params
            flat.update({f"{key}/{name}": buffer for name, buffer in value.buffers.items()})
        elif isinstance(value, Tensor):
            flat[key] = value
    return flat


def parts_of(state: State) -> dict[str, Part | None]:
    """What :func:`unflatten_state` needs to undo :func:`flatten_state`."""
    return {key: value.part if isinstance(value, Weights) else None for key, value in state.items()}


def unflatten_state(flat: Mapping[str, Tensor], parts: Mapping[str, Part | None]) -> State:
    return {
        key: flat[key] if part is None else Weights(part, flat[key], {n: flat[f"{key}/{n}"] for n in part.buffers})
        for key, part in parts.items()
    }


def count_bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in flatten_state(state).values())


def rows_equal(weights: Weights, other: Weights) -> bool:
    """Whether every row of ``weights`` equals the one model ``other``."""
    pairs = [(weights.params, other.params), *((weights.buffers[name], b) for name, b in other.buffers.items())]
    return all(torch.equal(rows, one.expand_as(rows)) for rows, one in pairs)


def finite_rows(state: State, rows: int) -> list[bool]:
    """Whether each client's row of ``state`` is finite, with one pass over it and one wait for the device."""
    sums = [t.reshape(rows, -1).sum(1) for t in flatten_state(state).values() if t.is_floating_point() and t.numel()]
    return torch.stack(sums).isfinite().all(0).tolist() if sums else [True] * rows
