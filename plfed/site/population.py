"""All the clients of a run: who they are, where their state is, and how they become cohorts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plfed.cluster.interruption import Interruption
from plfed.cluster.ranks import Ranks
from plfed.core.options import Options
from plfed.core.packing import pack, to_host, unpack
from plfed.core.weights import State, count_bytes, flatten_state, parts_of, unflatten_state
from plfed.site.cohort import Cohort
from plfed.site.corruption import Attackers
from plfed.site.store import ClientStore, Record
from plfed.training.learners import LocalTraining
from plfed.training.runtime import Runtime
from plfed.utils.devices import HOST, download, has_own_memory, is_host, total_memory, upload
from plfed.utils.internals import tree_flatten, tree_map_only

OPTIMIZERS, MEMORY = "_optimizers", "_channel/"
WORKING_COPIES = 6  # Of a client's weights: the model, its gradient, momentum, state and an algorithm's temporaries.
CACHE_BYTES = 8 * 2**20  # A CPU is fastest while a cohort's weights stay in its last cache.
HOST_COHORT_BYTES = 256 * 2**20
LARGEST_COHORT = 1024
LEAST_STATE_BYTES = 64 * 2**20


@dataclass
class Visit:
    """A cohort at work, with what the engine takes from it afterwards. ``memory`` is what channels keep on each."""

    members: list[int]
    cohort: Cohort
    training: LocalTraining
    memory: list[Record]


class Population:
    """Builds cohorts from stored records, and stages what they changed. Clients are known by their index."""

    def __init__(
        self,
        datasets: Mapping[str, Any],
        template: State,
        runtime: Runtime,
        ranks: Ranks,
        interruption: Interruption,
        options: Options,
        attackers: Attackers | None,
        folder: Path | None,
    ) -> None:
        self.ids, self._datasets = list(datasets), list(datasets.values())
        self.sizes = [len(dataset) for dataset in self._datasets]
        self.attackers = attackers
        self.make_cohort: Callable[..., Cohort] = Cohort
        self.runtime, self.ranks, self.interruption, self.options = runtime, ranks, interruption, options
        self._template = {name: to_host(tensor) for name, tensor in flatten_state(template).items()}
        self._parts = parts_of(template)
        if self._parts.keys() - self._template.keys():
            raise TypeError("A client's initial state holds a plain value. Keep tensors and weights alone.")
        self._typical_bytes = (
            count_bytes(template) + options.keep_optimizer_state * 2 * self.runtime.layout.initial.nbytes
        )
        self.has_state = bool(template) or runtime.optimizers.has_client_state
        budget = options.state_memory
        if budget is None:
            budget = total_memory(HOST) // (4 * getattr(ranks.fabric.strategy, "num_processes", 1))
            if base := sum(tensor.nbytes for tensor in runtime.layout.base.values()):
                budget = min(budget, max(base // 4, LEAST_STATE_BYTES))  # Beside its passes, the disk costs nothing.
        self.state_memory = budget
        self.store = ClientStore(ranks, budget, folder)

    def reserve(self, nbytes: int) -> None:
        """Let a channel keep about ``nbytes`` on each client, in a visit's ``memory``."""
        self.has_state, self._typical_bytes = True, self._typical_bytes + nbytes

    def share_training(self, clients: Sequence[int]) -> list[int]:
        """This rank's share of ``clients``, balanced by size. Their state is brought here."""
        assigned = self.ranks.balance(clients, self.sizes.__getitem__)
        if self.has_state:
            self.store.move(assigned, self._typical_bytes)
        return [client for client in clients if assigned[client] == self.ranks.rank]

    def share_scoring(self, clients: Sequence[int]) -> list[int]:
        """This rank's share of ``clients``: those whose state is here, and a balanced share of those without any."""
        owners = self.store.owners
        assigned = self.ranks.balance([client for client in clients if client not in owners], self.sizes.__getitem__)
        return [client for client in clients if owners.get(client, assigned.get(client)) == self.ranks.rank]

    def cohorts(self, clients: Sequence[int], visits: Mapping[int, int] | None) -> Iterator[Visit]:
        """``clients`` in cohorts. ``visits`` counts their earlier exchanges this round; ``None`` means scoring."""
        runtime, seed = self.runtime, self.options.seed
        for members in split_into_cohorts(clients, self.sizes, runtime, self.options.cohort_memory):
            ids = [self.ids[client] for client in members]
            occasions = ["score" if visits is None else visits.get(client, 0) for client in members]
            keys = [(seed, runtime.model.rounds.current, *key) for key in zip(ids, occasions, strict=True)]
            records = [self.store.get(client) or self._template for client in members]
            optimizers: list[dict[str, Any]] | None = None
            if runtime.optimizers.has_client_state and visits is not None:
                optimizers = [self._optimizer_state(record) for record in records]
            datasets = [self._training_data(client) for client in members]
            training = LocalTraining(runtime, ids, datasets, optimizers)
            state, check = self._stack(records), self.interruption.check
            memory = [{k.removeprefix(MEMORY): t for k, t in own.items() if k.startswith(MEMORY)} for own in records]
            cohort = self.make_cohort(runtime, ids, datasets, keys, state, training, check)
            yield Visit(members, cohort, training, memory)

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
        flat, optimizers, memory = _download_all((flat, visit.training.optimizer_states, visit.memory))
        for row, client in enumerate(members):
            if kept[row]:
                record = {name: to_host(tensor[row]) for name, tensor in flat.items()}
                record |= {MEMORY + name: to_host(tensor) for name, tensor in memory[row].items()}
                if optimizers is not None:
                    record |= pack(optimizers[row], OPTIMIZERS)
                self.store.put(client, record)

    def _stack(self, records: list[Record]) -> State:
        device = self.runtime.model.device
        flat = {name: upload(torch.stack([record[name] for record in records]), device) for name in self._template}
        return unflatten_state(flat, self._parts)

    def _optimizer_state(self, record: Record) -> dict[str, Any]:
        """On the device, but for scalars such as Adam's count of steps, which torch keeps on the host."""
        state = unpack(record, OPTIMIZERS, self.runtime.layout.whole) if OPTIMIZERS in record else {}
        return tree_map_only(Tensor, lambda t: upload(t, self.runtime.model.device) if t.dim() else t, state)

    def _training_data(self, client: int) -> Any:
        if self.attackers is not None and client in self.attackers.clients:
            return self.attackers.poison(self.ids[client], self._datasets[client])
        return self._datasets[client]


def _download_all(tree: Any) -> Any:
    """``tree`` with its tensors on the host, for one wait."""
    leaves, structure = tree_flatten(tree)
    copies = iter(download([leaf for leaf in leaves if isinstance(leaf, Tensor)]))
    return structure.unflatten([next(copies) if isinstance(leaf, Tensor) else leaf for leaf in leaves])


def split_into_cohorts(
    clients: Sequence[int], sizes: Sequence[int], runtime: Runtime, budget: int | None
) -> Iterator[list[int]]:
    """``clients`` by decreasing size, in runs whose weights, samples and activations fit in ``budget``."""
    device, weights, selector = runtime.model.device, runtime.layout.initial.nbytes, runtime.selector
    batched = not selector.loops
    most = 1 if selector.requested == "loop" or selector.one_at_a_time else LARGEST_COHORT
    if budget is None:
        if runtime.layout.adapted and not batched:
            most = 1
        budget = total_memory(device) // 4 if has_own_memory(device) else HOST_COHORT_BYTES
        if batched and is_host(device):
            most = min(most, max(2, CACHE_BYTES // weights))
    sample, activations = selector.sample_bytes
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
