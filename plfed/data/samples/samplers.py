"""How a ``DataLoader`` chooses its batches, as a function of the run's seed and round."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, Subset

from plfed.data.samples.contents import contents, generators_of, reseed, state_of
from plfed.utils.seeding import derive_seed, preserved_rng, seed_globals

LATE_EPOCH = 1000  # By which a curriculum shows whether it keeps to its first rows.


@dataclass
class Batching:
    """How one client's loader goes through its ``dataset``: shuffled, in order, or by a ``sampler`` of batches.

    ``rows`` are the sampler's indices of the dataset's samples. A sampler that ``remembers`` its earlier passes is a
    copy from before its first, and is taken through one for each earlier round, so that a resumed run finds it alike.
    """

    dataset: Any
    size: int
    shuffles: bool = True
    drop_last: bool = False
    sampler: Any = None
    rows: Sequence[int] = ()
    remembers: bool = False
    _reached: tuple[int, Any] = (0, None)

    def passes(self, dataset: Any, seed: int, epoch: int) -> Iterator[list[list[int]]]:
        """Passes in the round ``epoch``, from 0, as positions in ``dataset``: the loader's, or a ``Subset`` of that."""
        seeds, size = (derive_seed(seed, number) for number in count()), len(dataset)
        while self.sampler is None:
            generator = torch.Generator().manual_seed(next(seeds))
            order = torch.randperm(size, generator=generator).tolist() if self.shuffles else range(size)
            batches = [list(order[start : start + self.size]) for start in range(0, size, self.size)]
            yield batches[:-1] if self.drop_last and size % self.size and size > self.size else batches
        kept: Sequence[int] = range(size)
        while dataset is not self.dataset and isinstance(dataset, Subset):
            kept, dataset = [int(dataset.indices[row]) for row in kept], dataset.dataset
        if len(dataset) != len(self.rows):
            raise ValueError("`folds` deals the samples anew, which a loader's own sampler cannot follow. Drop one.")
        positions, known = {self.rows[row]: position for position, row in enumerate(kept)}, set(self.rows)
        sampler = self._as_in(epoch) if self.remembers else self.sampler
        for own in seeds:
            batches = _draw(sampler, own, epoch)
            if strays := {row for batch in batches for row in batch} - known:
                raise ValueError(
                    f"In round {epoch + 1} a sampler draws row {min(strays)}, which it left out at first, so that it "
                    "did not count as the client's. Let the first two passes draw different rows, or all."
                )
            yield list(filter(None, ([positions[row] for row in batch if row in positions] for batch in batches)))

    def _as_in(self, epoch: int) -> Any:
        done, sampler = self._reached if 0 < self._reached[0] <= epoch else (0, _copied(self.sampler))
        for earlier in range(done, epoch):
            _draw(sampler, earlier, earlier)
        self._reached = epoch, sampler
        return _copied(sampler)


def batching_of(client: str, loader: DataLoader[Any], is_shared: bool) -> Batching:
    """A sampler that keeps to some rows of a dataset makes those the client's samples, and no others are ever read."""
    batches, dataset = loader.batch_sampler, loader.dataset
    if batches is None:
        raise ValueError(f"The DataLoader of client {client!r} has `batch_size=None`. Let the loader make the batches.")
    everything = range(len(dataset))  # type: ignore[arg-type]
    sampler = batches.sampler if type(batches) is BatchSampler else None
    if type(batches) is BatchSampler:
        size, drop_last = batches.batch_size, batches.drop_last
        if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(everything):
            return Batching(dataset, size, True, drop_last, rows=everything)
        if type(sampler) is torch_data.SequentialSampler and len(sampler) == len(everything):
            return Batching(dataset, size, False, drop_last, rows=everything)
        shuffles = type(sampler) is torch_data.SubsetRandomSampler
        if shuffles or isinstance(sampler, Sequence):
            listed = [int(row) for row in getattr(sampler, "indices", sampler)]  # type: ignore[union-attr]
            return Batching(Subset(dataset, listed), size, shuffles, drop_last, rows=listed)
    unused = None
    with suppress(TypeError):  # It holds something like an open file.
        unused = _copied(batches)
    first, state = _draw(batches, 0, 0), state_of(batches)
    remembers = _draw(batches, 0, 0) != first or state_of(batches) != state
    if remembers and unused is None:
        raise TypeError(
            f"The sampler of client {client!r} changes with each pass, and cannot be copied. Make it picklable."
        )
    later = [_draw(batches, 1, 1)]
    with suppress(LookupError):  # A curriculum may list its epochs.
        later.append(_draw(batches, 1, LATE_EPOCH))
    if not first:
        raise ValueError(f"The DataLoader of client {client!r} gives no batch. Leave it out, or lower its batch size.")
    rows: Sequence[int] = sorted({row for batch in first for row in batch})
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        rows = sampler.weights.nonzero().flatten().tolist()
    elif any(set(rows) != {row for batch in own for row in batch} for own in later):
        if is_shared:
            raise ValueError(
                f"The sampler of client {client!r} draws other samples each time from a dataset that another loader "
                "shares, so it is unclear which are the client's. Give the loader a `Subset` of them."
            )
        rows = everything
    own = dataset if len(rows) == len(everything) else Subset(dataset, rows)
    return Batching(own, max(map(len, first)), sampler=unused if remembers else batches, rows=rows, remembers=remembers)


def _copied(sampler: Any) -> Any:
    return deepcopy(sampler, {id(own): own for own in contents(sampler) if isinstance(own, Dataset | Tensor)})


def _draw(batches: Any, seed: int, epoch: int) -> list[list[int]]:
    """One pass of a batch sampler, which follows ``seed`` rather than any generator of its own."""
    samplers: list[Any] = [batches, getattr(batches, "sampler", None)]
    generators = [own.generator for own in samplers if isinstance(getattr(own, "generator", None), torch.Generator)]
    reseed(generators_of(batches), seed)
    for generator in generators:
        generator.manual_seed(seed)
    for sampler in samplers:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    with preserved_rng():
        seed_globals(seed)
        return [[int(row) for row in batch] for batch in batches]
