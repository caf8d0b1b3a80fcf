"""A cohort's batches, planned ahead and loaded as they are asked for."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, takewhile
from typing import Any

import torch
from torch import Tensor

from plfed.core.batches import Batch, Work, one_by_one, schedule
from plfed.data.samples.loaders import Batching
from plfed.training.loader import BatchLoader, LazySamples, Samples
from plfed.training.reading import Order


class BatchStream(Iterator[Batch]):
    """Fills the empty batches of ``plan`` with the samples at their positions.

    Nothing of an algorithm's runs between two batches of a stream, so the engine may look ahead in it. Workers
    go on into the streams that are expected ``later``.
    """

    def __init__(
        self,
        samples: Samples,
        plan: Iterable[tuple[Batch, Tensor]],
        check_interrupt: Callable[[], None],
        later: Iterable["BatchStream"] = (),
    ) -> None:
        self.samples, self._plan, self._check_interrupt = samples, iter(plan), check_interrupt
        self._ahead: deque[tuple[Batch, Tensor]] = deque()
        self._later: Iterable[BatchStream] | None = later

    def __next__(self) -> Batch:
        if self._later is not None and isinstance(self.samples, LazySamples) and self.samples.loader.workers:
            later = (order for stream in self._later for order in stream._orders())
            self.samples.loader.workers.expect(chain(self._orders(), later), max(map(len, self.remaining()), default=1))
        self._later = None
        batch, positions = self._ahead.popleft() if self._ahead else next(self._plan)
        self._check_interrupt()
        self.samples.fill(batch, positions)
        batch.holds_features, batch.positions = self.samples.holds_features, positions
        return batch

    def _orders(self) -> Iterator[Order]:
        self.remaining()
        return self.samples.orders(list(self._ahead))  # type: ignore[union-attr]

    def remaining(self) -> list[Batch]:
        """The batches that are yet to come, still empty."""
        self._ahead.extend(self._plan)
        return [batch for batch, _ in self._ahead]


def plan_batches(
    loader: BatchLoader,
    ids: Sequence[str],
    datasets: Sequence[Any],
    seeds: Sequence[int],
    works: Sequence[Work],
    together: bool,
    whole: bool,
    round: int,
) -> Iterator[tuple[Batch, Tensor]]:
    """A cohort's empty batches with their samples' positions: ``together``, or one client after another.

    With ``whole``, a batch is all of a client's data.
    """
    data = loader.data
    if whole or not ("train" in loader.trainer.limits or any(client in data.batchings for client in ids)):
        order = schedule if together else one_by_one
        yield from order(list(map(len, datasets)), seeds, None if whole else data.batch_size, works)
        return
    plans = [_own_plan(loader, *own, round) for own in zip(ids, datasets, seeds, works, strict=True)]
    steps = [(key, row, positions) for row, plan in enumerate(plans) for key, positions in plan.items()]
    if together:
        steps.sort(key=lambda step: step[:2])
    # Along a run of neighbouring clients, the row less the position in `steps` stays the same.
    for (key, size, _), run in groupby(enumerate(steps), lambda pair: _run_of(*pair)):
        rows, positions = zip(*(step[1:] for _, step in run), strict=True)
        yield Batch(slice(rows[0], rows[-1] + 1), size, *key, seeds), torch.tensor(positions)


def count_steps(loader: BatchLoader, client: str, dataset: Any, work: Work, round: int) -> int:
    """The batches that ``work`` comes to for one client."""
    if client in loader.data.batchings or "train" in loader.trainer.limits:
        return len(_own_plan(loader, client, dataset, 0, work, round))
    return work.count(len(dataset), loader.data.batch_size)


def count_updates(loader: BatchLoader, client: str, dataset: Any, work: Work, round: int, every: int) -> int:
    """The optimizer's steps, if it takes one for ``every`` so many batches and at the end of an epoch."""
    if every == 1 or work.epochs is None:
        return count_steps(loader, client, dataset, work, round)
    return work.epochs * -(-count_steps(loader, client, dataset, Work(epochs=1), round) // every)


def _run_of(position: int, step: tuple[tuple[int, int], int, list[int]]) -> tuple[tuple[int, int], int, int]:
    key, row, positions = step
    return key, len(positions), row - position


def _own_plan(
    loader: BatchLoader, client: str, dataset: Any, seed: int, work: Work, round: int
) -> dict[tuple[int, int], list[int]]:
    """The batches of a client that was given as a ``DataLoader``, or whose epochs are limited, by epoch and index."""
    batching = loader.data.batchings.get(client) or Batching(dataset, loader.data.batch_size or len(dataset))
    passes = batching.passes(dataset, seed, max(round - 1, 0))
    if work.steps is None:
        passes = (own[: loader.trainer.limited("train", len(own))] for own in passes)
        return {(e, i): batch for e, own in enumerate(islice(passes, work.epochs)) for i, batch in enumerate(own)}
    full = (
        own if batching.sampler is not None else [b for b in own if len(b) == len(own[0])]
        for own in takewhile(bool, passes)
    )
    return {(0, index): batch for index, batch in enumerate(islice(chain.from_iterable(full), work.steps))}
