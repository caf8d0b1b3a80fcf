"""How much local work a client does, and the order in which a cohort does it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from plfed.checks import check_count
from plfed.internals import tree_map
from plfed.seeding import derive_seed


@dataclass(frozen=True)
class Work:
    """An amount of local training: passes over a client's data, or a number of updates.

    An epoch uses every sample once, so its last batch may be short. Steps always take full batches, and reshuffle when
    too few samples remain for one.
    """

    epochs: int | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("Work is `epochs` or `steps`. Give exactly one.")

    @classmethod
    def of(cls, epochs: int | None, steps: int | None, default: Work | None = None, prefix: str = "") -> Work:
        """Check an algorithm's ``<prefix>epochs`` and ``<prefix>steps``. With neither, ``default`` or one epoch."""
        if epochs is not None and steps is not None:
            raise ValueError(f"Both `{prefix}epochs` and `{prefix}steps` are set. Give one, and leave the other null.")
        if steps is not None:
            return cls(steps=check_count(f"{prefix}steps", steps, 0))
        if epochs is not None:
            return cls(epochs=check_count(f"{prefix}epochs", epochs, 0))
        return default or cls(epochs=1)

    def count(self, samples: int, batch_size: int | None) -> int:
        """The updates that this comes to for a client with ``samples``."""
        return (
            self.steps if self.steps is not None else (self.epochs or 0) * math.ceil(samples / (batch_size or samples))
        )


@dataclass
class Batch:
    """One batch of equal size for each of some consecutive clients of a cohort.

    Attributes:
        rows: The clients that have this batch. Index the cohort's weights and state with it.
        size: The samples of each client.
        epoch: The epoch, from 0; always 0 when work is counted in steps.
        index: The batch's position in its epoch.
        data: The batches stacked along a new first dimension, or ``None`` where their shapes differ.
        extras: Tensors with a row a client, which a custom loss gets as keyword arguments.
        outputs: What a custom loss returned beside its value, a row a client, once the step is taken.
    """

    rows: slice
    size: int
    epoch: int
    index: int
    seeds: Sequence[int]
    data: Any = None
    pieces: list[Any] | None = None
    holds_features: bool = False
    extras: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start

    def seed(self, position: int, purpose: str) -> int:
        """A seed of this batch and ``purpose`` alone, for the client at ``position`` among its rows."""
        return derive_seed(self.seeds[self.rows.start + position], self.epoch, self.index, purpose)

    def piece(self, position: int) -> Any:
        """One client's batch."""
        return self.pieces[position] if self.pieces is not None else _row(self.data, position)

    def singles(self) -> Iterator[Batch]:
        """The same batch, one client at a time."""
        for position, row in enumerate(range(self.rows.start, self.rows.stop)):
            extras = {name: value[position : position + 1] for name, value in self.extras.items()}
            yield replace(self, rows=slice(row, row + 1), data=None, pieces=[self.piece(position)], extras=extras)


def _row(data: Any, position: int) -> Any:
    if type(data) is tuple and all(isinstance(leaf, Tensor) for leaf in data):  # The usual case, without the tree walk.
        return tuple(leaf[position] for leaf in data)
    return tree_map(lambda leaf: leaf[position], data)


def schedule(
    sizes: Sequence[int], seeds: Sequence[int], batch_size: int | None, work: Work
) -> Iterator[tuple[Batch, Tensor]]:
    """Yield empty batches, each with the ``[clients, size]`` positions of its samples in their clients' data.

    ``sizes`` must not increase, so that clients whose batches are equally long are neighbours and nothing is padded.
    A client's batches depend on its own seed and size alone.
    """
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    batch_size = min(batch_size or sizes[0], sizes[0])
    if work.steps:
        for rows, size in _runs([min(samples, batch_size) for samples in sizes]):
            plans = torch.stack(
                [_steps(sizes[r], size, work.steps, generators[r]) for r in range(rows.start, rows.stop)]
            )
            for index in range(work.steps):
                yield Batch(rows, size, 0, index, seeds), plans[:, index]
    for epoch in range(work.epochs or 0):
        order = torch.empty(len(sizes), sizes[0], dtype=torch.long)
        for row, (samples, generator) in enumerate(zip(sizes, generators, strict=True)):
            order[row, :samples] = torch.randperm(samples, generator=generator)
        for index, start in enumerate(range(0, sizes[0], batch_size)):
            for rows, size in _runs([min(samples - start, batch_size) for samples in sizes if samples > start]):
                yield Batch(rows, size, epoch, index, seeds), order[rows, start : start + size]


def one_by_one(
    sizes: Sequence[int], seeds: Sequence[int], batch_size: int | None, work: Work
) -> Iterator[tuple[Batch, Tensor]]:
    """The batches of :func:`schedule` a client at a time, so that each client's weights stay in the cache."""
    for row, (size, seed) in enumerate(zip(sizes, seeds, strict=True)):
        for batch, positions in schedule([size], [seed], batch_size, work):
            batch.rows, batch.seeds = slice(row, row + 1), seeds
            yield batch, positions


def _runs(values: list[int]) -> Iterator[tuple[slice, int]]:
    start = 0
    for value, run in groupby(values):
        stop = start + len(list(run))
        yield slice(start, stop), value
        start = stop


def _steps(samples: int, size: int, steps: int, generator: torch.Generator) -> Tensor:
    if size == samples:  # The order within a batch means nothing, and samples are read fastest as they lie.
        return torch.arange(samples).expand(steps, size)
    per_pass = samples // size
    passes = [
        torch.randperm(samples, generator=generator)[: per_pass * size] for _ in range(math.ceil(steps / per_pass))
    ]
    return torch.cat(passes)[: steps * size].view(steps, size)
