"""Takes clients' ``DataLoader`` objects apart into datasets, and rules for batches that follow the seed and round."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, Subset, default_collate
from torch.utils.data.sampler import RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from plfed.data.clients import Clients, Collate, check_clients
from plfed.data.samples.contents import contents, fingerprint, generators_of, reseed, state_of
from plfed.utils.seeding import derive_seed, preserved_rng, seed_globals

LATE_EPOCH = 1000  # By which a curriculum shows whether it keeps to its first rows.
LOADER_METHODS = ("train_dataloader", "val_dataloader", "test_dataloader")
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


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

    def is_plain(self, size: int, shuffles: bool) -> bool:
        return self.size == size and self.shuffles == shuffles and not self.drop_last and self.sampler is None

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
    sampler: Any = batches.sampler if type(batches) is BatchSampler else None
    if type(batches) is BatchSampler:
        size, drop_last = batches.batch_size, batches.drop_last
        plain = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
        if plain and len(sampler) == len(everything):
            return Batching(dataset, size, type(sampler) is RandomSampler, drop_last, rows=everything)
        shuffles = type(sampler) is SubsetRandomSampler
        if shuffles or isinstance(sampler, Sequence):
            listed = [int(row) for row in getattr(sampler, "indices", sampler)]
            return Batching(Subset(dataset, listed), size, shuffles, drop_last, rows=listed)
    unused = None
    with suppress(TypeError):  # It holds something like an open file.
        unused = _copied(batches)
    first, state = _draw(batches, 0, 0), state_of(batches)
    remembers = _draw(batches, 0, 0) != first or state_of(batches) != state
    if remembers and unused is None:
        raise TypeError(f"The sampler of {client!r} changes with each pass, and cannot be copied. Make it picklable.")
    later = [_draw(batches, 1, 1)]
    with suppress(LookupError):  # A curriculum may list its epochs.
        later.append(_draw(batches, 1, LATE_EPOCH))
    if not first:
        raise ValueError(f"The DataLoader of client {client!r} gives no batch. Leave it out, or lower its batch size.")
    rows: Sequence[int] = sorted({row for batch in first for row in batch})
    if isinstance(sampler, WeightedRandomSampler):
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


class OwnSample(NamedTuple):
    """A sample of a loader that has a ``collate_fn``, an ``__iter__`` or a data module with hooks of its own."""

    sample: Any
    source: "OwnSamples"


@dataclass
class OwnSamples:
    """A loader's dataset, with what is done to its batches. ``key`` is its position among all such."""

    dataset: Any
    collate_fn: Collate
    finish: Callable[[Any], Any] | None
    datamodule: Any
    key: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> OwnSample:
        return OwnSample(self.dataset[row], self)

    @property
    def fingerprint(self) -> str:
        return fingerprint({"": self.dataset})


@dataclass
class _CollateOwn:
    """Collates samples as their client does. Any others, such as new inputs to predict on, go the last one's way."""

    sources: list[OwnSamples]
    default: Collate

    def __call__(self, samples: list[Any]) -> Any:
        source = self.sources[-1]
        if isinstance(samples[0], OwnSample):
            source, samples = samples[0].source, [own.sample for own in samples]
        return source.finish(source.collate_fn(samples)) if source.finish else source.collate_fn(samples)


@dataclass
class _OwnIteration:
    """Does to one collated batch what the ``__iter__`` of a subclass of ``DataLoader`` does to each of its batches."""

    loader: DataLoader[Any]
    client: str

    def __call__(self, batch: Any) -> Any:
        if len(given := list(islice(self._twin([[]], lambda _: batch), 2))) != 1:
            raise self._refusal()
        return given[0]

    def check(self, batching: Batching) -> None:
        """Refuse a loader that gives other batches at a stretch than one by one, or another number of them."""
        loader, whole = self.loader, next(batching.passes(batching.dataset, 0, 0))
        rows = [[batching.rows[position] for position in batch] for batch in whole[:3]]

        def read(own: list[int]) -> Any:
            return loader.collate_fn([loader.dataset[row] for row in own])

        def digest(batches: Iterable[Any]) -> str:
            reseed(generators_of(loader), 0)
            seed_globals(0)
            return fingerprint({"": list(islice(batches, 4))})

        with preserved_rng():
            try:
                alike = digest(self(read(own)) for own in rows) == digest(self._twin(rows, loader.collate_fn))
                batch = read(rows[0])
                counted = sum(1 for _ in islice(self._twin([[]] * len(whole), lambda _: batch), len(whole) + 1))
            except Exception as error:
                raise self._refusal() from error
        if not alike or counted != len(whole):
            raise self._refusal()

    def _twin(self, batches: list[list[int]], collate_fn: Collate) -> Iterator[Any]:
        twin = copy(self.loader)
        vars(twin).update(batch_sampler=batches, collate_fn=collate_fn, num_workers=0, persistent_workers=False)
        vars(twin).update(generator=torch.Generator(), pin_memory=False, timeout=0)
        yield from twin

    def _refusal(self) -> TypeError:
        loader = f"The {type(self.loader).__name__} of client {self.client!r}"
        advice = "Choose the samples in a `batch_sampler`, and change them in `collate_fn`."
        return TypeError(f"{loader} does more in `__iter__` than change each batch by itself. {advice}")


def adopt_loaders(data: Any, clients: Clients) -> Clients:
    """``clients`` with datasets in place of loaders, whose other settings are given to the data module ``data``.

    Its ``batchings`` are empty if all simply shuffle alike. ``scoring_batchings`` are those that do not go in order.
    """
    splits = {"train": clients.train, "val": clients.val, "test": clients.test}
    mappings = {name: split for name, split in splits.items() if isinstance(split, Mapping)}
    for client, own in chain.from_iterable(split.items() for split in mappings.values()):
        if isinstance(own.dataset if isinstance(own, DataLoader) else own, IterableDataset):
            raise TypeError(f"Client {client!r} has an IterableDataset. Give a map-style dataset, such as `list(it)`.")
    if not any(isinstance(own, DataLoader) for split in mappings.values() for own in split.values()):
        return check_clients(Clients(**splits))

    given = {(name, client): own for name, split in mappings.items() for client, own in split.items()}
    loaders = {place: own for place, own in given.items() if isinstance(own, DataLoader)}
    uses = Counter(id(own.dataset) for own in loaders.values())
    batchings = {place: batching_of(place[1], own, uses[id(own.dataset)] > 1) for place, own in loaders.items()}
    finishes = {p: _OwnIteration(own, p[1]) for p, own in loaders.items() if type(own).__iter__ != DataLoader.__iter__}
    for place, finish in finishes.items():
        finish.check(batchings[place])
    hooked = {c: own for c, own in data.datamodules.items() if any(is_own(own, hook) for hook in TRANSFER_HOOKS)}
    default = (data.collate_fn.default if type(data.collate_fn) is _CollateOwn else data.collate_fn) or default_collate
    collates = dict.fromkeys(given, default)
    collates |= {place: own.collate_fn for place, own in loaders.items() if own.collate_fn is not default_collate}
    last, sources = list(collates.values())[-1], list[OwnSamples]()
    differ = bool(hooked or finishes) or any(own != last for own in collates.values())
    data.collate_fn = _CollateOwn(sources, default) if differ else None if last is default_collate else last
    found = {name: dict(split) for name, split in splits.items()}
    for place, own in given.items():
        split, client = place
        dataset = batchings[place].dataset if place in batchings else own
        if differ:
            dataset = OwnSamples(dataset, collates[place], finishes.get(place), hooked.get(client), len(sources))
            sources.append(dataset)
        found[split][client] = dataset
        if place in batchings:
            batchings[place].dataset = dataset

    training = {client: own for (split, client), own in batchings.items() if split == "train"}
    scoring = {place: own for place, own in batchings.items() if place[0] != "train"}
    data._loaders_workers = max((own.num_workers, own.prefetch_factor or 2) for own in loaders.values())
    data.batch_size = max((own.size for own in training.values()), default=data.batch_size)
    data.eval_batch_size = min((own.size for own in scoring.values()), default=data.eval_batch_size)
    data.batchings = {} if all(own.is_plain(data.batch_size, True) for own in training.values()) else training
    data.scoring_batchings = {p: own for p, own in scoring.items() if not own.is_plain(data.eval_batch_size, False)}
    return check_clients(Clients(**found))


def loaders_of(datamodules: Mapping[str, Any], seed: int) -> Clients:
    """Set up each client's ``LightningDataModule``, and collect the loaders that it defines."""
    splits: list[dict[str, Any]] = [{}, {}, {}]
    for client, datamodule in datamodules.items():
        for split, stage, method in zip(splits, ("fit", None, "test"), LOADER_METHODS, strict=True):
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
                raise TypeError(f"`{method}` of {client!r} gave a {type(loader).__name__}. Return one DataLoader.")
    return Clients(*splits)


def is_own(datamodule: Any, method: str) -> bool:
    """Whether ``method`` of a data module is not Lightning's default."""
    return not getattr(getattr(datamodule, method), "__module__", "").endswith("core.hooks")
