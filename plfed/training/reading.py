"""Reads and collates batches of lazy datasets: here, or ahead of time in worker processes, with the same result."""

import math
import os
import pickle
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import tee
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Subset, default_collate

from plfed.data import FederatedDataModule
from plfed.data.samples.contents import generators_of, reseed, state_of
from plfed.data.samples.loaders import OwnSample
from plfed.utils.devices import HOST, has_own_memory
from plfed.utils.internals import stop_workers, tree_leaves, tree_map_only
from plfed.utils.seeding import global_states, restore_globals, rng_state, seed_globals

MOST_AHEAD = 32  # Clients of one step whose batches wait in shared memory.


class Order(NamedTuple):
    """A batch to read: these ``rows`` of the dataset whose ``id`` is ``source``."""

    source: int
    rows: list[int]
    seed: int


class Reader:
    """Gives the batch that an order asks for, and the key of the loader that it is of, if that has ways of its own."""

    def __init__(self, datasets: Iterable[Any], collate_fn: Any) -> None:
        self.sources = {id(source): source for source in (_source(dataset, [])[0] for dataset in datasets)}
        self.collate_fn = collate_fn or default_collate
        self._generators: dict[int, list[Any]] = {}
        self.room, self._kept = 0, dict[tuple[int, int], Any]()  # The bytes for samples that are read only once.

    def order(self, dataset: Any, rows: list[int], seed: int) -> Order:
        source, rows = _source(dataset, rows)
        return Order(id(source), rows, seed)

    def read(self, order: Order) -> tuple[Any, int | None]:
        dataset = self.sources[order.source]
        if order.source not in self._generators:
            shared = None if hasattr(self.collate_fn, "sources") else self.collate_fn
            is_inert = type(dataset) is list and shared is default_collate
            self._generators[order.source] = [] if is_inert else generators_of(dataset, shared)
        reseed(self._generators[order.source], order.seed)
        seed_globals(order.seed)
        if self._kept and all((order.source, row) in self._kept for row in order.rows):
            return default_collate([self._kept[order.source, row] for row in order.rows]), None
        before = self.room > 0 and self.collate_fn is default_collate and rng_state(HOST)
        read_many = getattr(dataset, "__getitems__", None)
        samples = read_many(order.rows) if read_many else [dataset[row] for row in order.rows]
        if before and before == rng_state(HOST) and not self._generators[order.source]:
            self._kept |= {(order.source, row): own for row, own in zip(order.rows, samples, strict=True)}
            self.room -= sum(getattr(leaf, "nbytes", 64) for leaf in tree_leaves(samples))
        if isinstance(samples, list) and isinstance(samples[0], OwnSample):
            return samples[0].source.collate_fn([own.sample for own in samples]), samples[0].source.key
        return self.collate_fn(samples), None

    def __getitem__(self, order: Order) -> Any:
        """A worker's answer. Hooks go on drawing where it stopped. A failure is repeated by the training process."""
        with suppress(Exception):
            return self.read(order), pickle.dumps(global_states())
        return None


def _source(dataset: Any, rows: list[int]) -> tuple[Any, list[int]]:
    while type(dataset) is Subset:
        dataset, rows = dataset.dataset, [int(dataset.indices[row]) for row in rows]
    return dataset, rows


class Workers:
    """A rank's worker processes. They last from client to client and from round to round, until a dataset changes."""

    def __init__(self, data: FederatedDataModule, device: torch.device) -> None:
        self._data, self._pins = data, has_own_memory(device)
        self._feed, self._states = _Feed(), dict[int, list[Any]]()
        self._unchanged, self._depth = set[int](), 0
        self._loader: DataLoader[Any] | None = None
        self.close()

    def close(self) -> None:
        """End the processes. They start again when they are next needed."""
        self._stop()
        self._answers: Iterator[Any] | None = None
        self._orders: Iterator[Order] = iter(())
        self._next: Order | None = None

    def expect(self, orders: Iterator[Order], clients: int = 1) -> None:
        """Read these ``orders`` next, unless they are in hand already. A step takes one for each of its ``clients``."""
        count, ahead = self._data.workers
        if (depth := ahead * math.ceil(min(clients, MOST_AHEAD) / count)) > self._depth:
            self._depth = depth
            self._stop()
        self._unchanged.clear()
        if (first := next(orders, None)) != self._next:
            self._next, self._orders, self._answers = first, orders, None

    def read(self, reader: Reader, order: Order) -> tuple[Any, int | None]:
        """As ``reader.read``, which serves any order that was not expected."""
        if order != self._next:
            return reader.read(order)
        if order.source not in self._unchanged:
            source = reader.sources[order.source]
            if self._loader is None or self._states.get(order.source) != state_of(source):
                self._start(reader)
            self._unchanged.add(order.source)
        if self._answers is None:
            self._feed.first, (self._feed.rest, self._orders) = order, tee(self._orders)
            self._answers = iter(self._loader)  # type: ignore[arg-type]
        try:
            answer, self._next = next(self._answers), next(self._orders, None)
        except (OSError, EOFError) as error:  # It was handing a batch over.
            self.close()
            raise RuntimeError("A DataLoader worker has died. Check the memory, or lower `num_workers`.") from error
        if answer is None:
            return reader.read(order)
        restore_globals(pickle.loads(answer[1]))
        # A tensor in shared memory keeps a file open, and a cohort or a metric may hold thousands.
        return answer[0] if self._pins else tree_map_only(torch.Tensor, torch.Tensor.clone, answer[0])

    def _stop(self) -> None:
        loader, self._loader = self._loader, None
        with suppress(RuntimeError):  # torch reports a dead worker whenever it notices.
            stop_workers(loader)

    def _start(self, reader: Reader) -> None:
        self._stop()
        data, self._answers = self._data, None
        everything = Reader([own for split in vars(data.clients).values() for own in split.values()], data.collate_fn)
        everything.sources |= reader.sources
        self._states = {key: state_of(source) for key, source in everything.sources.items()}
        self._loader = DataLoader(
            everything,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._feed,
            collate_fn=_as_it_is,
            num_workers=data.workers[0],
            prefetch_factor=self._depth,
            persistent_workers=True,
            pin_memory=self._pins,
            worker_init_fn=_leave_signals_to_the_rank,
            generator=torch.Generator(),
        )


class _Feed:
    first: Order
    rest: Iterator[Order]

    def __iter__(self) -> Iterator[Order]:
        yield self.first
        yield from self.rest


def _as_it_is(answer: Any) -> Any:
    return answer


def _leave_signals_to_the_rank(_: int) -> None:
    """A scheduler signals every process of a job, and the rank must live to save. A worker ends with its rank."""

    def watch(rank: int) -> None:
        while os.getppid() == rank and getattr(signal.sigtimedwait(stops, 0.2), "si_pid", None) != rank:
            pass
        os._exit(0)

    if hasattr(signal, "sigtimedwait"):
        signal.set_wakeup_fd(-1)
        signal.pthread_sigmask(signal.SIG_BLOCK, stops := {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
        threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()
