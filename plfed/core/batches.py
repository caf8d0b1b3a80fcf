"""How much local work a client does, and the order in which a cohort does it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from plfed.utils.checks import check_count
from plfed.utils.devices import upload
from plfed.utils.internals import tree_map
from plfed.utils.seeding import derive_seed

Amount = int | tuple[int, int] | dict[str | int, int]
"""A number of epochs or steps: for everyone, a range ``(least, most)`` to draw from, or one for each client id."""


@dataclass(frozen=True)
class Work:
    """An amount of local training: passes over a client's data, or a number of updates.

    An epoch uses every sample once, so its last batch may be short. Steps always take full batches, and reshuffle when
    too few samples remain for one. The number may differ by client: a range includes both its ends, and a client draws
    from it anew at each visit. ``cohort.resolve(work)`` gives each client's own.
    """

    epochs: Any = None
    steps: Any = None

    def __post_init__(self) -> None:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("Work is `epochs` or `steps`. Give exactly one.")

    @classmethod
    def of(cls, epochs: Amount | None, steps: Amount | None, default: Work | None = None, prefix: str = "") -> Work:
        """Check an algorithm's ``<prefix>epochs`` and ``<prefix>steps``. With neither, ``default`` or one epoch."""
        if epochs is not None and steps is not None:
            raise ValueError(f"Both `{prefix}epochs` and `{prefix}steps` are set. Give one, and leave the other null.")
        if steps is not None:
            return cls(steps=_checked(f"{prefix}steps", steps))
        if epochs is not None:
            return cls(epochs=_checked(f"{prefix}epochs", epochs))
        return default or cls(epochs=1)

    @property
    def varies(self) -> bool:
        """Whether the amount is a range or a mapping."""
        return isinstance(self.epochs if self.steps is None else self.steps, tuple | list | range | Mapping)

    def for_client(self, client: str, seed: int) -> Work:
        """One client's amount, where ``seed`` draws from a range."""
        if not self.varies:
            return self
        unit = "epochs" if self.steps is None else "steps"
        if isinstance(amount := getattr(self, unit), tuple | list | range):
            return Work(**{unit: amount[0] + seed % (amount[-1] - amount[0] + 1)})
        if client not in amount:
            raise ValueError(
                f"`{unit}` has no entry for client {client!r}; its keys begin {list(amount)[:5]}. Give every client's "
                "id a number, or give one number for all."
            )
        return Work(**{unit: amount[client]})

    def count(self, samples: int, batch_size: int | None) -> int:
        """The updates that one client's amount comes to, if it has ``samples``."""
        return self.steps if self.epochs is None else self.epochs * math.ceil(samples / (batch_size or samples))


def _checked(name: str, amount: Any) -> Amount:
    if isinstance(amount, Mapping):
        return {str(client): check_count(f"{name}[{client!r}]", count, 0) for client, count in amount.items()}
    if isinstance(amount, range) and amount and amount.step == 1:
        amount = amount[0], amount[-1]
    if not isinstance(amount, tuple | list):
        return check_count(name, amount, 0)
    if len(amount) != 2:
        raise ValueError(f"`{name}` is {amount!r}. Give a number, a range as [least, most], or a number by client id.")
    return (least := check_count(f"{name}[0]", amount[0], 0)), check_count(f"{name}[1]", amount[1], least)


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
        positions: Where the samples lie in their clients' training data, ``[clients, size]``, on the host.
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
    positions: Tensor | None = None

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start

    def seed(self, position: int, purpose: str) -> int:
        """A seed of this batch and ``purpose`` alone, for the client at ``position`` among its rows."""
        return derive_seed(self.seeds[self.rows.start + position], self.epoch, self.index, purpose)

    def piece(self, position: int) -> Any:
        """One client's batch."""
        if self.pieces is not None:
            return self.pieces[position]
        if type(data := self.data) in (tuple, list) and all(isinstance(leaf, Tensor) for leaf in data):  # A quick way.
            return type(data)(leaf[position] for leaf in data)
        return tree_map(lambda leaf: leaf[position], data)

    def with_extras(self, **extras: Tensor) -> Batch:
        """The same samples, with these :attr:`extras` and no outputs yet."""
        return replace(self, extras=extras, outputs={})

    def take(self, values: Tensor) -> Tensor:
        """Of ``[C, samples, ...]`` values for the cohort's training samples, those of this batch."""
        assert self.positions is not None
        rows = torch.arange(self.rows.start, self.rows.stop, device=values.device).unsqueeze(1)
        return values[rows, upload(self.positions, values.device)]

    def singles(self) -> Iterator[Batch]:
        """The same batch, one client at a time."""
        for position, row in enumerate(range(self.rows.start, self.rows.stop)):
            extras = {name: value[position : position + 1] for name, value in self.extras.items()}
            positions = None if self.positions is None else self.positions[position : position + 1]
            own = {"pieces": [self.piece(position)], "extras": extras, "positions": positions}
            yield replace(self, rows=slice(row, row + 1), data=None, **own)  # type: ignore[arg-type]

    def in_turn(self) -> Iterator[Batch]:
        """As :meth:`singles`. What they have been given as ``outputs`` then becomes this batch's."""
        yield from (singles := list(self.singles()))
        self.outputs = {name: torch.cat([own.outputs[name] for own in singles]) for name in singles[0].outputs}


def schedule(
    sizes: Sequence[int], seeds: Sequence[int], batch_size: int | None, work: Work | Sequence[Work]
) -> Iterator[tuple[Batch, Tensor]]:
    """Yield empty batches, each with the ``[clients, size]`` positions of its samples in their clients' data.

    ``sizes`` must not increase, so that clients whose batches are equally long are neighbours and nothing is padded.
    A client's batches depend on its own seed, size and work alone.
    """
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    batch_size = min(batch_size or sizes[0], sizes[0])
    works = [work] * len(sizes) if isinstance(work, Work) else work
    steps, epochs = [own.steps or 0 for own in works], [own.epochs or 0 for own in works]
    for rows, size in _runs([min(samples, batch_size) for samples in sizes]) if any(steps) else ():
        counts = steps[rows]
        plans = torch.empty(len(counts), max(counts), size, dtype=torch.long)
        for plan, samples, count, generator in zip(plans, sizes[rows], counts, generators[rows], strict=True):
            if count:
                plan[:count] = _steps(samples, size, count, generator)
        for index in range(max(counts)):
            if index == 0 or index in counts:
                active = [span for span, _ in _runs([int(count > index) for count in counts])]
            for span in active:
                own = slice(rows.start + span.start, rows.start + span.stop)
                yield Batch(own, size, 0, index, seeds), plans[span, index]
    for epoch in range(max(epochs)):
        left = [samples if count > epoch else 0 for samples, count in zip(sizes, epochs, strict=True)]
        orders = [torch.randperm(samples, generator=own) for samples, own in zip(left, generators, strict=True)]
        order = torch.stack(orders) if min(left) == max(left) else pad_sequence(orders, batch_first=True)
        for index, start in enumerate(range(0, max(left), batch_size)):
            for rows, size in _runs([max(min(samples - start, batch_size), 0) for samples in left]):
                yield Batch(rows, size, epoch, index, seeds), order[rows, start : start + size]


def one_by_one(
    sizes: Sequence[int], seeds: Sequence[int], batch_size: int | None, work: Work | Sequence[Work]
) -> Iterator[tuple[Batch, Tensor]]:
    """The batches of :func:`schedule` a client at a time, so that each client's weights stay in the cache."""
    for row, (size, seed) in enumerate(zip(sizes, seeds, strict=True)):
        for batch, positions in schedule([size], [seed], batch_size, work if isinstance(work, Work) else work[row]):
            batch.rows, batch.seeds = slice(row, row + 1), seeds
            yield batch, positions


def _runs(values: list[int]) -> Iterator[tuple[slice, int]]:
    """The runs of equal values above zero."""
    start = 0
    for value, run in groupby(values):
        stop = start + len(list(run))
        if value > 0:
            yield slice(start, stop), value
        start = stop


def _steps(samples: int, size: int, steps: int, generator: torch.Generator) -> Tensor:
    if size == samples:  # The order within a batch means nothing, and samples are read fastest as they lie.
        return torch.arange(samples).expand(steps, size)
    used = samples // size * size  # In each pass.
    passes = [torch.randperm(samples, generator=generator)[:used] for _ in range(math.ceil(steps * size / used))]
    return torch.cat(passes)[: steps * size].view(steps, size)
