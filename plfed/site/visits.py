"""How a site's clients become cohorts, and how what they change returns to their records.

A client's record is a dict of flat tensors: the algorithm's state, and a group of fields under each prefix below.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from plfed.client import Fallback
from plfed.cluster.interruption import Interruption
from plfed.core.options import Options
from plfed.core.packing import pack, to_host, unpack
from plfed.core.weights import State, count_bytes, flatten_state, parts_of, unflatten_state
from plfed.site.cohort import Cohort
from plfed.site.corruption import Attackers
from plfed.site.store import ClientStore, Record, fields, with_fields
from plfed.training.module.snapshot import Snapshot, label
from plfed.training.module.storable import encode, without
from plfed.training.runtime import Runtime
from plfed.utils.devices import download, has_own_memory, is_host, total_memory, upload
from plfed.utils.internals import tree_flatten, tree_map_only

T = TypeVar("T")

OPTIMIZERS, STEPS, MEMORY = "_optimizers", "_steps/", "_channel/"
UNVISITED = "_unvisited"  # The client has been scored, and has not trained yet.
MODULE, TRAINED, PERSONAL, GLOBAL = "_module:", "_module:trained:", "_module:personal:", "_module:global:"
"""What the client has changed in its module, in layers that each lie on those before: ``trained``; what validation left
with the ``personal`` or the ``global`` model; what the hooks that end training did; and what a test left."""

WORKING_COPIES = 6  # Of a client's weights: the model, its gradient, momentum, state and an algorithm's temporaries.
CACHE_BYTES = 8 * 2**20  # A CPU is fastest while a cohort's weights stay in its last cache.
HOST_COHORT_BYTES = 256 * 2**20


@dataclass
class Visit:
    """A cohort at work, with what the engine takes from it afterwards.

    Attributes:
        memory: What channels keep on each client.
        changes: What the client has changed in its module, if it is alone.
        stopped: Whether it has ended its own training.
    """

    members: list[int]
    cohort: Cohort
    optimizers: list[dict[str, Any]] | None
    steps: list[dict[str, int]]
    memory: list[Record]
    records: list[Record]
    changes: Record = field(default_factory=dict)
    stopped: bool = False

    def totals(self, kept: Sequence[bool] | None = None) -> dict[str, tuple[float, int]]:
        """For each name that the steps logged, its sum over the samples of the ``kept`` members, and their number."""
        return self.cohort._differentiate.totals(kept or [True] * len(self.members))

    def figures(self) -> dict[str, float]:
        return {f"train/{name}": total / count for name, (total, count) in self.totals().items() if count}


class Visits:
    """Builds cohorts from stored records, and stages what they changed. Clients are known by their index."""

    def __init__(
        self, datasets: Mapping[str, Any], template: State, runtime: Runtime, options: Options, store: ClientStore
    ) -> None:
        self.ids, self._datasets, self.sizes = list(datasets), list(datasets.values()), [*map(len, datasets.values())]
        self.runtime, self.options, self.store, self.ranks = runtime, options, store, store.ranks
        self.attackers: Attackers | None = None
        self.interruption = Interruption(store.ranks)
        self.make_cohort: Callable[..., Cohort] = Cohort
        self._template = {name: to_host(tensor) for name, tensor in flatten_state(template).items()}
        self._parts = parts_of(template)
        if self._parts.keys() - self._template.keys():
            raise TypeError("A client's initial state holds a plain value. Keep tensors and weights alone.")
        self._typical_bytes = count_bytes(template) + options.keep_optimizer_state * 2 * runtime.layout.initial.nbytes
        self._has_state = bool(template) or options.keep_optimizer_state or bool(runtime.optimizers.hooks)
        self.trains_alone, self.check_changes = False, lambda what: None
        self.pool: dict[str, Record] = {}
        self._starts: dict[int, Record] = {}
        self._touched: set[int] = set()

    @property
    def has_state(self) -> bool:
        return self._has_state or self.runtime.model.may_change or self._keeps_scores

    @property
    def _keeps_scores(self) -> bool:
        return self.trains_alone and self.runtime.selector.one_at_a_time

    def set_up_clients(self, set_up_for: Callable[[str], Any]) -> None:
        """Where ``setup`` asks for a client's data, start each client from what it makes of its own."""
        model = self.runtime.model
        for client in filter(self.sizes.__getitem__, range(len(self.ids))):
            theirs = Snapshot({"self": set_up_for(self.ids[client])})
            with model.carrying(), model.evaluating(model.layout.initial):
                with model.keeping_changes(refuse="`setup`"):
                    (ours := Snapshot({"self": model.module})).apply(ours.changes_to(theirs))
                self._starts[client] = with_fields(self._template, TRAINED, self._changes())

    def was_visited(self, client: int) -> bool:
        """Whether a client of this rank has taken part in a round. Known only if clients have state."""
        marks = self.runtime.model.may_change or self._keeps_scores
        return client in self.store.owners and not (marks and UNVISITED in (self.store.get(client) or {}))

    def _record(self, client: int) -> Record:
        return self.store.get(client) or self._starts.get(client, self._template)

    def _changes(self) -> Record:
        if changes := self.runtime.model.last_changes():
            self.check_changes(f"it changes `{label(*next(iter(changes)))}`")
        return encode(changes, self.runtime.model.given)

    def reserve(self, nbytes: int) -> None:
        """Let a channel keep about ``nbytes`` on each client, in a visit's ``memory``."""
        self._has_state, self._typical_bytes = True, self._typical_bytes + nbytes

    def share_training(self, clients: Sequence[int]) -> list[int]:
        """This rank's share of ``clients``, balanced by size. Their state is brought here."""
        assigned = self._balance(clients)
        if self.has_state:
            self.store.move(assigned, self._typical_bytes)
        return [client for client in clients if assigned[client] == self.ranks.rank]

    def share_scoring(self, clients: Sequence[int]) -> list[int]:
        """This rank's share of ``clients``: those whose state is here, and a balanced share of those without any."""
        owners, clients = self.store.owners, list(filter(self.sizes.__getitem__, clients))
        assigned = self._balance([client for client in clients if client not in owners])
        return [client for client in clients if owners.get(client, assigned.get(client)) == self.ranks.rank]

    def _balance(self, clients: Sequence[int]) -> dict[int, int]:
        """A rank for each client: the largest first, each to the rank with the fewest samples so far."""
        assigned, loads = dict.fromkeys(clients, 0), [(0, rank) for rank in range(self.ranks.size)]
        for client in sorted(clients, key=lambda client: (-self.sizes[client], client)) if len(loads) > 1 else ():
            load, assigned[client] = loads[0]
            heapq.heapreplace(loads, (load + self.sizes[client], assigned[client]))
        return assigned

    def each(
        self, clients: Sequence[int], visits: Mapping[int, int] | None, work: Callable[[Visit], T]
    ) -> Iterator[tuple[Visit, T]]:
        """Do ``work`` for ``clients``, a cohort at a time. Where that falls back, it is repeated in a plainer way.

        ``visits`` counts their earlier exchanges this round; ``None`` means scoring.
        """
        runtime, budget = self.runtime, self.options.cohort_memory
        waiting = deque(split_into_cohorts(clients, self.sizes, runtime, budget))
        looks_ahead = visits is not None and runtime.loader.workers is not None
        while waiting:
            try:
                done = self._work(waiting[0], visits, work, list(waiting)[1:] if looks_ahead else [])
            except (Fallback, torch.OutOfMemoryError) as fallback:
                runtime.selector.give_up(fallback, len(waiting[0]))
                waiting = deque(split_into_cohorts([c for own in waiting for c in own], self.sizes, runtime, budget))
            else:
                waiting.popleft()
                looks_ahead &= done[0].cohort._streams == 1  # The next cohort will then ask for the same.
                yield done

    def _work(
        self, members: list[int], visits: Mapping[int, int] | None, work: Callable[[Visit], T], later: list[list[int]]
    ) -> tuple[Visit, T]:
        model, is_alone = self.runtime.model, self.runtime.selector.one_at_a_time
        visit = self._open(members, visits)
        visit.cohort._later = (self._identify(own, visits) for own in later) if later else None
        if model.may_change and MODULE in "".join(map("".join, visit.records)):
            model.keeps_state = True
            if not is_alone:
                raise Fallback("its clients keep state of their own")
        layers = (TRAINED,) if visits is None else (TRAINED, PERSONAL)
        model.keeps_scores = self._keeps_scores
        with model.carrying(*(fields(visit.records[0], layer) for layer in layers), shared=not is_alone):
            model.context.scores = self._last_scores(visit.records[0])
            scored = fields(visit.records[0], GLOBAL) if is_alone and visits is not None else {}
            start = model.snapshot() if scored else None
            result = work(visit)
            if is_alone:
                visit.changes, visit.stopped = self._changes(), model.trainer.should_stop
            if start:  # What the global model's validation left must not hide what training has done since.
                visit.records[0] = with_fields(visit.records[0], GLOBAL, without(scored, start.changes()))
        return visit, result

    def _identify(self, members: list[int], visits: Mapping[int, int] | None) -> tuple[list[str], list[Any], list[Any]]:
        """A cohort's ids, datasets and the keys of its seeds."""
        round = self.options.seed, self.runtime.model.rounds.current
        keys = [(*round, self.ids[client], "score" if visits is None else visits.get(client, 0)) for client in members]
        return [self.ids[client] for client in members], [self.training_data(client) for client in members], keys

    def _open(self, members: list[int], visits: Mapping[int, int] | None) -> Visit:
        runtime, device, records = self.runtime, self.runtime.model.device, [self._record(client) for client in members]
        ids, datasets, keys = self._identify(members, visits)
        lasts = visits is not None and self.has_state
        optimizers = [self._optimizer_state(record) for record in records] if lasts else None
        steps = [{slot: int(n) for slot, n in fields(record, STEPS).items()} if lasts else {} for record in records]
        flat = {name: upload(torch.stack([own[name] for own in records]), device) for name in self._template}
        state, memory = unflatten_state(flat, self._parts), [fields(own, MEMORY) if lasts else {} for own in records]
        cohort = self.make_cohort(runtime, ids, datasets, keys, state, optimizers, steps, self.interruption.check)
        return Visit(members, cohort, optimizers, steps, memory, records)

    @contextmanager
    def scoring(
        self, client: int | None, kind: str, occasion: str, changes: Record | None = None, keep: bool = False
    ) -> Iterator[None]:
        """The module as ``client``, or the pool of all, has left it with its ``kind`` of model.

        ``changes`` stand for those of its training. With ``keep``, the block's own are kept under their ``occasion``,
        which is ``val``, ``end`` or ``test``, until :meth:`commit_scoring`.
        """
        model = self.runtime.model
        if not model.may_change:
            yield
            return
        record = self.pool.get(kind, {}) if client is None else self._record(client)
        layers, ended = [f"{MODULE}{kind}:"], f"{MODULE}{kind} after round {model.rounds.current}:"
        layers += [ended] if occasion == "end" or fields(record, ended) else []
        layers += [f"{MODULE}{kind} test:"] if occasion == "test" else []
        trained = fields(record, TRAINED) if changes is None else changes
        *below, top = [trained, *(fields(record, layer) for layer in layers)]
        with model.carrying(*below):
            start = model.snapshot() if any(below) else model.given
            if top:
                model.apply(top, start)
            if client is not None:
                model.context.steps = max(map(int, fields(record, STEPS).values()), default=0)
                model.context.scores = self._last_scores(record)
            yield
            if keep and ((own := encode(start.changes(), start)) or top):
                self._keep(client, kind, with_fields(record, layers[-1], own))

    def _keep(self, client: int | None, kind: str, record: Record) -> None:
        if client is None:
            self.pool = self.pool | {kind: record}
        else:
            if not self.was_visited(client):
                record = {name: tensor.clone() for name, tensor in record.items()} | {UNVISITED: torch.ones(())}
            self.store.put(client, record)
            self._touched.add(client)

    def keep_scores(self, scores: Callable[[int], Mapping[str, float]], clients: Sequence[int]) -> None:
        """Where clients share no model, let each one's schedulers and hooks see its own ``scores`` of this round."""
        for client in clients if self._keeps_scores else ():
            kept, round = self._optimizer_state(record := self._record(client)), self.runtime.model.rounds.current
            kept.setdefault("scores", {}).setdefault(round, {}).update(scores(client))
            self._keep(client, "", with_fields(record, OPTIMIZERS, {}) | pack(kept, OPTIMIZERS))

    def _last_scores(self, record: Record) -> Mapping[str, float] | None:
        if not self._keeps_scores:
            return None
        rows = self._optimizer_state(record).get("scores", {})
        return rows[max(rows)] if rows else {}

    def commit_scoring(self) -> None:
        """Make what was kept while scoring last. Every rank calls it."""
        touched, self._touched = self._touched, set()
        for rank, clients in enumerate(self.ranks.gather(sorted(touched)) if self.has_state else ()):
            self.store.owners.update(dict.fromkeys(clients, rank))
            self.store.commit(clients)

    def stage(self, visit: Visit, kept: Sequence[bool]) -> None:
        """Keep the state of the ``kept`` members until the round is committed."""
        members, flat = visit.members, flatten_state(visit.cohort.state)
        expected = {name: (len(members), *tensor.shape) for name, tensor in self._template.items()}
        if expected != (found := {name: tuple(tensor.shape) for name, tensor in flat.items()}):
            raise ValueError(
                f"`cohort.state` holds {found}, not {expected}. Declare everything in `initial_state`, and keep a row "
                "for each client."
            )
        if not self.has_state:
            return
        if self._keeps_scores and visit.optimizers:
            visit.optimizers[0]["scores"] = {self.runtime.model.rounds.current: visit.figures()}
        optimizers, memory, runtime = visit.optimizers, visit.memory, self.runtime
        if not is_host(runtime.model.device):
            leaves, structure = tree_flatten((flat, optimizers, memory))
            copies = iter(download([leaf for leaf in leaves if isinstance(leaf, Tensor)]))  # For one wait.
            flat, optimizers, memory = structure.unflatten([next(copies) if torch.is_tensor(x) else x for x in leaves])
        is_alone = runtime.selector.one_at_a_time
        for row, client in enumerate(members):
            if kept[row]:
                record = {name: to_host(tensor[row]) for name, tensor in flat.items()}
                record |= {MEMORY + name: to_host(tensor) for name, tensor in memory[row].items()}
                if runtime.model.has_own_code or is_alone:
                    record |= {STEPS + slot: torch.full((), n) for slot, n in visit.steps[row].items()}
                if optimizers and optimizers[row]:
                    record |= pack(optimizers[row], OPTIMIZERS)
                if is_alone:
                    record |= {name: tensor for name, tensor in visit.records[0].items() if name.startswith(GLOBAL)}
                    record |= with_fields({}, TRAINED, visit.changes)
                self.store.put(client, record)

    def _optimizer_state(self, record: Record) -> dict[str, Any]:
        """On the device, but for scalars such as Adam's count of steps, which torch keeps on the host."""
        if OPTIMIZERS not in record:
            return {}
        state, device = unpack(record, OPTIMIZERS, self.runtime.layout.whole), self.runtime.model.device
        return state if is_host(device) else tree_map_only(Tensor, lambda t: upload(t, device) if t.dim() else t, state)

    def training_data(self, client: int) -> Any:
        if self.attackers is not None and client in self.attackers.clients:
            return self.attackers.poison(self.ids[client], self._datasets[client])
        return self._datasets[client]


def split_into_cohorts(
    clients: Sequence[int], sizes: Sequence[int], runtime: Runtime, budget: int | None
) -> Iterator[list[int]]:
    """``clients`` by decreasing size, in runs whose weights, samples and activations fit in ``budget``."""
    device, weights, selector = runtime.model.device, runtime.layout.initial.nbytes, runtime.selector
    batched = not selector.loops
    most = 1 if selector.one_at_a_time else selector.largest_cohort
    if budget is None:
        if runtime.layout.adapted and not batched:
            most = 1
        budget = total_memory(device) // 4 if has_own_memory(device) else HOST_COHORT_BYTES
        if batched and is_host(device):
            most = min(most, max(2, CACHE_BYTES // weights))
    sample, activations = selector.batched_bytes
    cohort: list[int] = []
    used = 0
    for client in sorted(clients, key=lambda client: (-sizes[client], client)):
        batch = min(runtime.loader.data.batch_size or sizes[client], sizes[client])
        cost = WORKING_COPIES * weights + sizes[client] * sample + batched * batch * activations
        if cohort and (used + cost > budget or len(cohort) == most):
            yield cohort
            cohort, used = [], 0
        cohort.append(client)
        used += cost
    if cohort:
        yield cohort
