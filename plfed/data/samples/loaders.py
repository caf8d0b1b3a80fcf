"""Takes clients' ``DataLoader`` objects apart into datasets, and the rules by which those are batched."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Subset, default_collate

from plfed.data.samples.batches import Collate
from plfed.data.samples.fingerprint import fingerprint
from plfed.utils.seeding import derive_seed, preserved_rng, seed_globals

_METHODS = ("train_dataloader", "val_dataloader", "test_dataloader")
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


@dataclass
class Batching:
    """How one client's loader goes through its ``dataset``: shuffled, in order, or by a ``sampler`` of batches.

    ``rows`` are the sampler's indices of the dataset's samples.
    """

    dataset: Any
    size: int
    shuffles: bool = True
    drop_last: bool = False
    sampler: Any = None
    rows: Sequence[int] = ()

    def epoch(self, dataset: Any, seed: int) -> list[list[int]]:
        """One pass, as positions in ``dataset``, which is the loader's or a ``Subset`` of that."""
        if self.sampler is None:
            count, generator = len(dataset), torch.Generator().manual_seed(seed)
            order = torch.randperm(count, generator=generator).tolist() if self.shuffles else range(count)
            batches = [list(order[start : start + self.size]) for start in range(0, count, self.size)]
            return batches[:-1] if self.drop_last and count % self.size and count > self.size else batches
        kept: Sequence[int] = range(len(dataset))
        while dataset is not self.dataset and isinstance(dataset, Subset):
            kept, dataset = [int(dataset.indices[row]) for row in kept], dataset.dataset
        positions = {self.rows[row]: position for position, row in enumerate(kept)}
        batches = [[positions[row] for row in batch if row in positions] for batch in _draw(self.sampler, seed)]
        return [batch for batch in batches if batch]


@dataclass
class Unpacked:
    """Datasets by split and client, with what their loaders add. ``batchings`` is empty if all simply shuffle alike."""

    splits: list[dict[str, Any]]
    batchings: dict[str, Batching] = field(default_factory=dict)
    batch_size: int | None = None
    eval_batch_size: int | None = None
    collate_fn: Collate | None = None


class OwnSample(NamedTuple):
    """A sample of a client that has a ``collate_fn``, or a data module with hooks, of its own."""

    sample: Any
    collate_fn: Collate
    datamodule: Any


@dataclass
class _OwnSamples:
    dataset: Any
    collate_fn: Collate
    datamodule: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> OwnSample:
        return OwnSample(self.dataset[row], self.collate_fn, self.datamodule)

    @property
    def fingerprint(self) -> str:
        return fingerprint({"": self.dataset})


@dataclass
class _CollateOwn:
    """Collates samples as their client does. Any others, such as new inputs to predict on, go to ``default``."""

    default: Collate

    def __call__(self, samples: list[Any]) -> Any:
        if not isinstance(samples[0], OwnSample):
            return self.default(samples)
        return samples[0].collate_fn([own.sample for own in samples])


def unpack_loaders(splits: Sequence[Any], collate_fn: Collate | None, hooked: Mapping[str, Any]) -> Unpacked:
    """Read the training, validation and test data of the clients. Each may be a dataset or a ``DataLoader``.

    ``hooked`` holds the clients' data modules, if those have hooks for their batches.
    """
    given = [(s, c, own) for s, split in enumerate(splits) if isinstance(split, Mapping) for c, own in split.items()]
    for _, client, own in given:
        if isinstance(own.dataset if isinstance(own, DataLoader) else own, IterableDataset):
            raise TypeError(f"Client {client!r} has an IterableDataset. Give a map-style dataset, such as `list(it)`.")
    loaders = [(split, client, own) for split, client, own in given if isinstance(own, DataLoader)]
    if not loaders:
        return Unpacked(list(splits), collate_fn=collate_fn)

    found, uses = Unpacked([dict(split) for split in splits]), Counter(id(own.dataset) for *_, own in loaders)
    collates: dict[tuple[int, str], Collate] = {
        (split, client): own.collate_fn
        if isinstance(own, DataLoader) and own.collate_fn is not default_collate
        else collate_fn or default_collate
        for split, client, own in given
    }
    last = list(collates.values())[-1]
    differ = bool(hooked) or any(own != last for own in collates.values())
    found.collate_fn = _CollateOwn(last) if differ else None if last is default_collate else last
    batchings = {(s, c): _batching(c, own, uses[id(own.dataset)] > 1) for s, c, own in loaders}
    for split, client, own in given:
        dataset = batchings[split, client].dataset if isinstance(own, DataLoader) else own
        dataset = _OwnSamples(dataset, collates[split, client], hooked.get(client)) if differ else dataset
        found.splits[split][client] = dataset
        if isinstance(own, DataLoader):
            batchings[split, client].dataset = dataset

    training = {client: own for (split, client), own in batchings.items() if split == 0}
    found.batch_size = max((own.size for own in training.values()), default=None)
    found.eval_batch_size = min((own.size for (split, _), own in batchings.items() if split), default=None)
    usual = all(
        b.shuffles and not b.drop_last and b.sampler is None and b.size == found.batch_size for b in training.values()
    )
    found.batchings = {} if usual else training
    return found


def _batching(client: str, loader: DataLoader[Any], is_shared: bool) -> Batching:
    """A sampler that keeps to some rows of a dataset makes those the client's samples, and no others are ever read."""
    batches, dataset = loader.batch_sampler, loader.dataset
    if batches is None:
        raise ValueError(f"The DataLoader of client {client!r} has `batch_size=None`. Let the loader make the batches.")
    everything = range(len(dataset))  # type: ignore[arg-type]
    sampler = batches.sampler if type(batches) is BatchSampler else None
    if type(batches) is BatchSampler:
        size, drop_last = batches.batch_size, batches.drop_last
        if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(everything):
            return Batching(dataset, size, True, drop_last)
        if type(sampler) is torch_data.SequentialSampler and len(sampler) == len(everything):
            return Batching(dataset, size, False, drop_last)
        if type(sampler) is torch_data.SubsetRandomSampler:
            return Batching(Subset(dataset, [int(row) for row in sampler.indices]), size, True, drop_last)
        if isinstance(sampler, Sequence):
            return Batching(Subset(dataset, [int(row) for row in sampler]), size, False, drop_last)
    first, second = _draw(batches, 0), _draw(batches, 1)
    if not first:
        raise ValueError(f"The DataLoader of client {client!r} gives no batch. Leave it out, or lower its batch size.")
    rows: Sequence[int] = sorted({row for batch in first for row in batch})
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        rows = sampler.weights.nonzero().flatten().tolist()
    elif set(rows) != {row for batch in second for row in batch}:
        if is_shared:
            raise ValueError(
                f"The sampler of client {client!r} draws other samples each time from a dataset that another loader "
                "shares, so it is unclear which are the client's. Give the loader a `Subset` of them."
            )
        rows = everything
    own = dataset if len(rows) == len(everything) else Subset(dataset, rows)
    return Batching(own, max(map(len, first)), sampler=batches, rows=rows)


def _draw(batches: Any, seed: int) -> list[list[int]]:
    """One pass of a batch sampler, which follows ``seed`` rather than any generator of its own."""
    samplers: list[Any] = [batches, getattr(batches, "sampler", None)]
    generators = [own.generator for own in samplers if isinstance(getattr(own, "generator", None), torch.Generator)]
    for generator in generators:
        generator.manual_seed(seed)
    for sampler in samplers:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(seed % 2**31)
    with preserved_rng():
        seed_globals(seed)
        return [[int(row) for row in batch] for batch in batches]


def check_datamodules(datamodules: Any) -> dict[str, Any]:
    if not isinstance(datamodules, Mapping) or not datamodules:
        raise ValueError("There are no clients. Give a dict from client id to LightningDataModule.")
    for client, datamodule in datamodules.items():
        if not hasattr(datamodule, "train_dataloader") or not is_own(datamodule, "train_dataloader"):
            raise TypeError(f"Client {client!r} has a {type(datamodule).__name__}, which has no `train_dataloader`.")
    return dict(datamodules)


def unpack_datamodules(datamodules: Mapping[str, Any], seed: int) -> Unpacked:
    """Set up each client's ``LightningDataModule``, and read the loaders that it defines."""
    splits: list[dict[str, Any]] = [{}, {}, {}]
    for client, datamodule in datamodules.items():
        for split, stage, method in zip(splits, ("fit", None, "test"), _METHODS, strict=True):
            if not is_own(datamodule, method):
                continue
            with preserved_rng():  # The same seed for each stage, in case `setup` draws its splits anew every time.
                seed_globals(derive_seed(seed, "datamodule", client))
                if stage:
                    datamodule.setup(stage)
                loader = getattr(datamodule, method)()
            if isinstance(loader, list | tuple) and len(loader) == 1:
                loader = loader[0]
            if isinstance(loader, DataLoader):
                split[client] = loader
            elif loader is not None:
                raise TypeError(
                    f"`{method}` of client {client!r} gave a {type(loader).__name__}. Return one DataLoader."
                )
    hooked = {c: own for c, own in datamodules.items() if any(is_own(own, hook) for hook in TRANSFER_HOOKS)}
    return unpack_loaders(splits, None, hooked)


def is_own(datamodule: Any, method: str) -> bool:
    """Whether ``method`` of a data module is not Lightning's default."""
    return not getattr(getattr(datamodule, method), "__module__", "").endswith("core.hooks")
