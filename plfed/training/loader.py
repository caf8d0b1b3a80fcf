"""Plans a cohort's batches and fills them: with slices where samples are tensors, and through ``collate_fn`` if not."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, groupby, islice, takewhile
from numbers import Real
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate
from torch.utils.weak import WeakTensorKeyDictionary

from plfed.client import overrides
from plfed.core.batches import Batch, Work, one_by_one, schedule
from plfed.data import FederatedDataModule
from plfed.data.clients import INPUT_KEYS, TARGET_KEYS, TensorRows, tensor_rows
from plfed.data.samples.contents import generators_of, reseed
from plfed.data.samples.loaders import TRANSFER_HOOKS, Batching, is_own
from plfed.data.transforms import CropAndFlip, Normalize
from plfed.training.module.binding import BoundModule
from plfed.training.reading import Order, Reader, Workers
from plfed.utils.devices import HOST, free_memory, has_float64, is_host, seed_device, total_memory, upload
from plfed.utils.internals import tree_flatten, tree_leaves, tree_map
from plfed.utils.seeding import derive_seed

COLLATED_BYTES = 2**20
RESIDENT_SHARE = 0.25  # Of an accelerator's free memory, for data that stays there.


def map_inputs(batch: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply ``function`` to the input tensor of a batch: a tuple's first item, or a dict's input."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        key = next((k for k in (*INPUT_KEYS, *batch) if k in batch and k not in TARGET_KEYS), None)
        return {**batch, key: function(batch[key])} if isinstance(batch.get(key), Tensor) else batch
    if isinstance(batch, tuple | list) and isinstance(batch[0], Tensor):
        items = [function(batch[0]), *batch[1:]]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def _map_tensors(batch: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply ``function`` to every tensor but a packed sequence's ``batch_sizes``, which must stay on the host."""

    def apply(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        data, sizes, *orders = leaf
        return PackedSequence(function(data), sizes, *(order if order is None else function(order) for order in orders))

    if type(batch) is list and all(type(leaf) is Tensor for leaf in batch):  # The usual case, without the walk.
        return list(map(function, batch))
    return apply_to_collection(batch, (Tensor, PackedSequence), apply)


class BatchLoader:
    """Turns samples into batches that are ready for the model: on its device, augmented, transformed and cast."""

    def __init__(self, data: FederatedDataModule, model: BoundModule) -> None:
        self.data, self.device, self.dtype, self._model = data, model.device, model.layout.dtype, model
        self.trainer, self._is_host = model.trainer, is_host(model.device)
        self._resident = WeakTensorKeyDictionary()
        self._room = RESIDENT_SHARE * free_memory(self.device)
        self.workers = Workers(data, self.device) if data.workers[0] else None
        owners = [data, *getattr(data, "datamodules", {}).values()]
        self.has_hooks = any(self._hook(owner, name) for owner in owners for name in TRANSFER_HOOKS)
        ours = {type(data.augment), type(data.transform)} <= {CropAndFlip, Normalize, type(None)}
        self.is_plain = ours and not self.has_hooks and not hasattr(data.collate_fn, "sources")

    def to_score(self, split: str, ids: Sequence[str], datasets: Sequence[Any]) -> "Samples":
        """As :meth:`samples`, but a client that was given a loader for ``split`` gets that loader's batches."""
        found = [self.data.scoring_batchings.get((split, client)) for client in ids]
        if split in self.trainer.limits:
            found = [b or Batching(d, self.data.eval_batch_size, False) for b, d in zip(found, datasets, strict=True)]
        if not any(found):
            return self.samples(datasets)
        epoch = self.trainer.current_epoch
        own = [b and next(b.passes(d, self.data.seed, epoch)) for b, d in zip(found, datasets, strict=True)]
        return LazySamples(datasets, self, [b and b[: self.trainer.limited(split, len(b))] for b in own])

    def plan(
        self, ids: Sequence[str], datasets: Sequence[Any], seeds: list[int], works: list[Work] | None, together: bool
    ) -> Iterator[tuple[Batch, Tensor]]:
        """A cohort's empty batches with their samples' positions: ``together``, or one client after another.

        Without ``works``, each client has one batch, of all its data.
        """
        if works is None or not any(map(self._has_own_plan, ids)):
            order, sizes = schedule if together else one_by_one, list(map(len, datasets))
            yield from order(sizes, seeds, self.data.batch_size if works else None, works or Work(steps=1))
            return
        plans = map(self._own_plan, ids, datasets, seeds, works)
        steps = [(key, row, positions) for row, plan in enumerate(plans) for key, positions in plan.items()]
        if together:
            steps.sort(key=lambda step: step[:2])
        # Along a run of neighbouring clients, the row less the position in `steps` stays the same.
        runs = [((key, len(positions), row - i), row, positions) for i, (key, row, positions) in enumerate(steps)]
        for ((epoch, index), size, _), run in groupby(runs, lambda step: step[0]):
            _, rows, positions = zip(*run, strict=True)
            yield Batch(slice(rows[0], rows[-1] + 1), size, epoch, index, seeds), torch.tensor(positions)

    def count_steps(self, client: str, dataset: Any, work: Work) -> int:
        """The batches that ``work`` comes to for one client."""
        if self._has_own_plan(client):
            return len(self._own_plan(client, dataset, 0, work))
        return work.count(len(dataset), self.data.batch_size)

    def count_updates(self, client: str, dataset: Any, work: Work) -> int:
        """The optimizer's steps, which gradients are accumulated for until the end of an epoch at most."""
        if (every := self.trainer.accumulate_grad_batches) == 1 or work.epochs is None:
            return self.count_steps(client, dataset, work)
        return work.epochs * -(-self.count_steps(client, dataset, Work(epochs=1)) // every)

    def _has_own_plan(self, client: str) -> bool:
        return client in self.data.batchings or "train" in self.trainer.limits

    def _own_plan(self, client: str, dataset: Any, seed: int, work: Work) -> dict[tuple[int, int], list[int]]:
        """The batches of a client that came as a ``DataLoader``, or whose epochs are limited, by epoch and index."""
        batching = self.data.batchings.get(client) or Batching(dataset, self.data.batch_size or len(dataset))
        passes = batching.passes(dataset, seed, self.trainer.current_epoch)
        if work.steps is None:
            passes = (own[: self.trainer.limited("train", len(own))] for own in passes)
            return {(e, i): batch for e, own in enumerate(islice(passes, work.epochs)) for i, batch in enumerate(own)}
        is_sampled = batching.sampler is not None
        full = (batch for own in takewhile(bool, passes) for batch in own if is_sampled or len(batch) == len(own[0]))
        return {(0, index): batch for index, batch in enumerate(islice(full, work.steps))}

    def close(self) -> None:
        """End the workers, until they are next needed."""
        if self.workers:
            self.workers.close()

    def samples(self, datasets: Sequence[Any]) -> "Samples":
        described = [None if self.data.collate_fn or self.has_hooks else self._rows(dataset) for dataset in datasets]
        tensors = [rows for rows in described if rows is not None]
        forms = {(rows.keys, *((c.shape[1:], c.dtype) for c in rows.columns)) for rows in tensors}
        if len(tensors) < len(datasets) or len(forms) > 1:
            return LazySamples(datasets, self)
        columns, index = self._joined(tensors, sizes := [len(dataset) for dataset in datasets])
        arrange = tensors[0].sample if tensors[0].keys else list  # As a DataLoader gives them.
        return TensorSamples(columns, index, sizes, arrange, self, datasets)

    def _rows(self, dataset: Any) -> TensorRows | None:
        """A short list of samples is collated whole, which takes little longer than for one batch."""
        if type(dataset) is not list or self.workers or not self.is_plain or not dataset:
            return tensor_rows(dataset)
        sizes = (getattr(own, "nbytes", 8 if isinstance(own, Real) else math.inf) for own in tree_leaves(dataset[0]))
        if len(dataset) * sum(sizes) > COLLATED_BYTES:
            return None
        with suppress(RuntimeError, TypeError, KeyError):  # The samples differ in form.
            keys = tuple(whole) if type(whole := default_collate(dataset)) is dict else None
            columns: tuple[Any, ...] = tuple(whole.values() if keys else whole if type(whole) is list else [None])
            return TensorRows(columns, None, keys) if all(type(own) is Tensor for own in columns) else None
        return None

    def _joined(self, tensors: list[TensorRows], sizes: list[int]) -> tuple[list[Tensor], Tensor | None]:
        """The columns of several clients, and the index of their rows if they share the columns already."""
        first = tensors[0]
        if all(a is b for rows in tensors for a, b in zip(rows.columns, first.columns, strict=True)):
            index = [torch.arange(n) if r.index is None else r.index for r, n in zip(tensors, sizes, strict=True)]
            return [self._keep(c) for c in first.columns], torch.cat(index) if len(index) > 1 else first.index
        if self._is_host and all(r.index is None and r.columns[0].is_cpu for r in tensors):
            return [torch.cat(pieces) for pieces in zip(*(rows.columns for rows in tensors), strict=True)], None
        owned = [[self._keep(c) if r.index is None else c[r.index] for c in r.columns] for r in tensors]
        return [torch.cat([self.upload(piece) for piece in pieces]) for pieces in zip(*owned, strict=True)], None

    def _keep(self, column: Tensor) -> Tensor:
        """``column`` on the accelerator, where it stays, if there is room for it."""
        is_new = self._room and is_host(column.device) and column not in self._resident
        if is_new and sum(kept.nbytes for kept in self._resident.values()) + column.nbytes < self._room:
            self._resident[column] = self.upload(column)
        return self._resident.get(column, column) if self._resident else column

    def upload(self, tensor: Tensor) -> Tensor:
        """Move a tensor to the device, without waiting for it."""
        if self._is_host and tensor.is_cpu:
            return tensor
        return upload(tensor if has_float64(self.device) else self.cast(tensor), self.device)

    def transfer(self, samples: Any, batch: Batch | None, datamodule: Any = None) -> Any:
        """Collated samples as the model takes them, by way of Lightning's three hooks where they are defined."""
        if not self.has_hooks:
            return _map_tensors(self.prepare(self._move(samples), batch), self.cast)
        context, owner = self._model.context, self.data if datamodule is None else datamodule
        before, move, after = (self._hook(owner, name) for name in TRANSFER_HOOKS)
        trainer, owner.trainer = owner.trainer, self.trainer
        stage, context.stage = context.stage, context.stage if batch is None else "train"
        samples = before(samples, 0) if before else samples
        samples = move(samples, self.device, 0) if move else self._move(samples)
        samples = _map_tensors(self.prepare(samples, batch), self.cast)
        samples = _map_tensors(after(samples, 0), self.cast) if after else samples
        context.stage, owner.trainer = stage, trainer
        return samples

    def _hook(self, datamodule: Any, name: str) -> Any:
        """The data module's hook comes first, as in Lightning."""
        if is_own(datamodule, name):
            return getattr(datamodule, name)
        return getattr(self._model.module, name) if overrides(self._model.module, name) else None

    def _move(self, samples: Any) -> Any:
        return samples if self._is_host else move_data_to_device(_map_tensors(samples, self.upload), self.device)

    def prepare(self, samples: Any, batch: Batch | None = None) -> Any:
        """Finish collated samples. With ``batch``, they are its clients' in turn, and are augmented."""
        augment, transform = self.data.augment, self.data.transform
        if augment is not None and batch is not None:
            generators = (torch.Generator().manual_seed(batch.seed(i, "augment")) for i in range(len(batch)))
            if type(augment) is CropAndFlip:
                samples = map_inputs(samples, lambda x: augment(x, *generators))
            else:
                samples = map_inputs(samples, lambda x: torch.cat(list(map(augment, x.chunk(len(batch)), generators))))
        return samples if transform is None else map_inputs(samples, transform)

    def cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.dtype != self.dtype and tensor.is_floating_point() else tensor


@dataclass(eq=False)
class TensorSamples:
    """The samples of several clients as rows of shared columns. Without a ``loader`` they are cached features."""

    columns: list[Tensor]
    index: Tensor | None
    sizes: list[int]
    arrange: Callable[[list[Tensor]], Any]
    loader: BatchLoader | None = None
    datasets: Sequence[Any] = ()
    own_batches: Sequence[Any] = ()

    def __post_init__(self) -> None:
        self.holds_features, self._starts = self.loader is None, [0, *accumulate(self.sizes)]

    @cached_property
    def _offsets(self) -> Tensor:
        return torch.tensor(self._starts).unsqueeze(1)

    def fill(self, batch: Batch, positions: Tensor, alone: bool = False) -> None:
        """Give ``batch`` the samples at ``positions``, a row a client. A client that is ``alone`` needs no stack."""
        if alone:
            start = self._starts[batch.rows.start]
            batch.pieces = [self.arrange(self._take(positions[0] + start if start else positions[0], batch))]
            return
        leaves = self._take((positions + self._offsets[batch.rows]).flatten(), batch)
        batch.data = self.arrange([leaf.unflatten(0, positions.shape) for leaf in leaves])

    def in_order(self, rows: slice, batch_size: int) -> Iterator[tuple[int, Any]]:
        """The un-augmented samples of ``rows``, in batches that may span clients, each with its size."""
        for positions in torch.arange(self._starts[rows.start], self._starts[rows.stop]).split(batch_size):
            yield len(positions), self.arrange(self._take(positions))

    def stacked(self, rows: Sequence[int], start: int, size: int) -> Any:
        """The un-augmented samples ``start`` to ``start + size`` of each of ``rows``, a row a client."""
        positions = self._offsets[torch.tensor(rows)] + torch.arange(start, start + size)
        return self.arrange([leaf.unflatten(0, positions.shape) for leaf in self._take(positions.flatten())])

    def _take(self, positions: Tensor, batch: Batch | None = None) -> list[Tensor]:
        index = positions if self.index is None else self.index[positions]
        leaves = [c.index_select(0, index if c.is_cpu else upload(index, c.device)) for c in self.columns]
        if (loader := self.loader) is None:
            return leaves
        samples = loader.prepare(self.arrange([loader.upload(leaf) for leaf in leaves]), batch)
        return [loader.cast(leaf) for leaf in (samples.values() if isinstance(samples, dict) else samples)]


class LazySamples:
    """Clients' datasets, read a batch at a time under a seed of that batch, in case they draw random numbers."""

    holds_features = False

    def __init__(self, datasets: Sequence[Any], loader: BatchLoader, own_batches: Sequence[Any] = ()) -> None:
        self.datasets, self.loader, self.own_batches = datasets, loader, own_batches
        self.sizes = [len(dataset) for dataset in datasets]
        self._reader = Reader(datasets, loader.data.collate_fn)
        self._generators: dict[int | None, list[Any]] = {}

    def read_once(self) -> None:
        """From now on, keep in memory the samples whose reading draws no random number, as far as they fit."""
        self._reader.room = total_memory(HOST) // 16

    def orders(self, plan: Iterable[tuple[Batch, Tensor]]) -> Iterator[Order]:
        """What :meth:`fill` reads for these batches."""
        for batch, positions in plan:
            for position, rows in enumerate(positions.tolist()):
                yield self._reader.order(self.datasets[batch.rows.start + position], rows, batch.seed(position, "read"))

    def fill(self, batch: Batch, positions: Tensor, alone: bool = False) -> None:
        loader, orders = self.loader, self.orders([(batch, positions)])
        if alone:
            batch.pieces = [self._ready(next(orders), batch)]
            return
        batch.pieces = [None] * len(batch)
        if not loader.is_plain or len(batch) == 1:
            batch.pieces = [self._ready(*own) for own in zip(orders, batch.singles(), strict=True)]
            batch.data = _stacked(batch.pieces)
        elif (data := _stacked(pieces := [self._read(order)[0] for order in orders])) is None:
            batch.pieces = [loader.transfer(*own) for own in zip(pieces, batch.singles(), strict=True)]
        else:  # The clients' samples cross to the device, and are augmented, all at once.
            data = tree_map(loader.upload, data)
            if loader.data.augment or loader.data.transform:
                data = map_inputs(data, lambda x: loader.prepare(x.flatten(0, 1), batch).unflatten(0, x.shape[:2]))
            batch.data, batch.pieces = tree_map(loader.cast, data), None

    def in_order(self, rows: slice, batch_size: int) -> Iterator[tuple[int, Any]]:
        if self.loader.workers:
            self.loader.workers.expect(self._in_order(range(rows.start, len(self.sizes)), batch_size))
        for order in self._in_order(range(rows.start, rows.stop), batch_size):
            yield len(order.rows), self._ready(order)

    def _in_order(self, rows: range, size: int) -> Iterator[Order]:
        for row in rows:
            count, own = self.sizes[row], self.own_batches[row] if self.own_batches else None
            for index, batch in enumerate(own or (range(s, min(s + size, count)) for s in range(0, count, size))):
                seed = derive_seed(self.loader.data.seed, index * size)
                yield self._reader.order(self.datasets[row], list(batch), seed)

    def _read(self, order: Order) -> tuple[Any, int | None]:
        return self.loader.workers.read(self._reader, order) if self.loader.workers else self._reader.read(order)

    def _ready(self, order: Order, batch: Batch | None = None) -> Any:
        """A batch that is read, and has been through all that must run in the training process."""
        data: Any = self.loader.data
        seed_device(self.loader.device, order.seed)
        samples, key = self._read(order)
        source = None if key is None else data.collate_fn.sources[key]
        finish, owner = (source.finish, source.datamodule) if source else (None, None)
        if key not in self._generators:
            self._generators[key] = generators_of(finish, owner, data.transform)
        reseed(self._generators[key], order.seed + 1)
        return self.loader.transfer(finish(samples) if finish else samples, batch, owner)


def _stacked(pieces: list[Any]) -> Any:
    """Clients' batches along a new first dimension, or ``None`` if they are not tensors of the same shapes."""
    flat = [tree_flatten(piece, lambda node: isinstance(node, PackedSequence)) for piece in pieces]
    columns, structure = list(zip(*(leaves for leaves, _ in flat), strict=False)), flat[0][1]
    are_alike = all(isinstance(leaf, Tensor) and leaf.shape == same[0].shape for same in columns for leaf in same)
    if are_alike and all(form == structure for _, form in flat):
        return structure.unflatten(list(map(torch.stack, columns)))
    return None


Samples = TensorSamples | LazySamples


@dataclass(eq=False)
class BatchStream(Iterator[Batch]):
    """Fills the empty batches of ``plan`` with the samples at their positions.

    Nothing of an algorithm's runs between two batches of a stream, so the engine may look ahead in it. Workers
    go on into the streams that are expected ``later``.
    """

    samples: Samples
    plan: Iterator[tuple[Batch, Tensor]]
    check_interrupt: Callable[[], None]
    later: Iterable["BatchStream"] | None
    alone: bool = False
    _ahead: deque[tuple[Batch, Tensor]] = field(default_factory=deque)

    def __next__(self) -> Batch:
        if self.later is not None and isinstance(self.samples, LazySamples) and self.samples.loader.workers:
            later = (order for stream in self.later for order in stream._orders())
            self.samples.loader.workers.expect(chain(self._orders(), later), max(map(len, self.remaining()), default=1))
        self.later = None
        batch, positions = self._ahead.popleft() if self._ahead else next(self.plan)
        self.check_interrupt()
        self.samples.fill(batch, positions, self.alone)
        batch.holds_features, batch.positions = self.samples.holds_features, positions
        return batch

    def _orders(self) -> Iterator[Order]:
        self.remaining()
        return self.samples.orders(list(self._ahead))  # type: ignore[union-attr]

    def remaining(self) -> list[Batch]:
        """The batches that are yet to come, still empty."""
        self._ahead.extend(self.plan)
        return [batch for batch, _ in self._ahead]
