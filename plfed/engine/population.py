"""All the clients of a run: who they are, where their state is, and how they become cohorts."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from plfed.engine.cohort import Cohort, Workshop
from plfed.engine.faults import Attackers
from plfed.engine.memory import split_into_cohorts, total_memory
from plfed.engine.options import Options
from plfed.engine.ranks import Ranks
from plfed.engine.store import ClientStore, Record
from plfed.engine.trees import pack, to_host, unpack
from plfed.engine.weights import State, count_bytes, flatten_state, parts_of, unflatten_state

OPTIMIZERS = "_optimizers"


class Population:
    """Builds cohorts from stored records, and stages what they changed. Clients are known by their index."""

    def __init__(
        self,
        datasets: Mapping[str, Any],
        template: State,
        workshop: Workshop,
        ranks: Ranks,
        options: Options,
        attackers: Attackers | None,
        folder: Path | None,
    ) -> None:
        self.ids, self._datasets = list(datasets), list(datasets.values())
        self.sizes = [len(dataset) for dataset in self._datasets]
        self.attackers = attackers
        self._workshop, self._ranks, self._options = workshop, ranks, options
        self._layout = workshop.plan.model.layout
        self._template, self._parts = flatten_state(template), parts_of(template)
        if self._parts.keys() - self._template.keys():
            raise TypeError("A client's initial state holds a plain value. Keep tensors and weights alone.")
        self._typical_bytes = count_bytes(template) + options.keep_optimizer_state * 2 * self._layout.initial.nbytes
        self.has_state = bool(template) or options.keep_optimizer_state
        budget = options.state_memory
        if budget is None:
            budget = total_memory(torch.device("cpu")) // (4 * getattr(ranks.fabric.strategy, "num_processes", 1))
        self.store = ClientStore(ranks, budget, folder)

    def share_training(self, clients: Sequence[int]) -> list[int]:
        """This rank's share of ``clients``, balanced by size. Their state is brought here."""
        assigned = self._ranks.balance(clients, self.sizes.__getitem__)
        if self.has_state:
            self.store.move(assigned, self._typical_bytes)
        return [client for client in clients if assigned[client] == self._ranks.rank]

    def share_scoring(self, clients: Sequence[int]) -> list[int]:
        """This rank's share of ``clients``: those whose state is here, and a balanced share of those without any."""
        owners = self.store.owners
        assigned = self._ranks.balance([client for client in clients if client not in owners], self.sizes.__getitem__)
        return [client for client in clients if owners.get(client, assigned.get(client)) == self._ranks.rank]

    def cohorts(self, clients: Sequence[int], visits: Mapping[int, int] | None) -> Iterator[tuple[list[int], Cohort]]:
        """``clients`` in cohorts. ``visits`` counts their earlier exchanges this round; ``None`` means scoring."""
        plan, seed = self._workshop.plan, self._options.seed
        for members in split_into_cohorts(clients, self.sizes, plan, self._options.cohort_memory):
            ids = [self.ids[client] for client in members]
            occasions = ["score" if visits is None else visits.get(client, 0) for client in members]
            keys = [(seed, plan.model.context.round, *key) for key in zip(ids, occasions, strict=True)]
            records = [self.store.get(client) or self._template for client in members]
            optimizers: list[dict[str, Any]] | None = None
            if self._options.keep_optimizer_state and visits is not None:
                optimizers = [unpack(r, OPTIMIZERS, self._layout.whole) if OPTIMIZERS in r else {} for r in records]
            datasets = [self._training_data(client) for client in members]
            yield members, Cohort(self._workshop, ids, datasets, keys, self._stack(records), optimizers)

    def stage(self, members: Sequence[int], cohort: Cohort, kept: Sequence[bool]) -> None:
        """Keep the state of the ``kept`` members until the round is committed."""
        flat = flatten_state(cohort.state)
        expected = {name: (len(members), *tensor.shape) for name, tensor in self._template.items()}
        if expected != (found := {name: tuple(tensor.shape) for name, tensor in flat.items()}):
            raise ValueError(
                f"`cohort.state` holds {found}, not {expected}. Declare everything in `initial_state`, and keep a row "
                "for each client."
            )
        for row, client in enumerate(members):
            if kept[row] and self.has_state:
                record = {name: to_host(tensor[row]) for name, tensor in flat.items()}
                if cohort._optimizer_states is not None:
                    record |= pack(cohort._optimizer_states[row], OPTIMIZERS)
                self.store.put(client, record)

    def _stack(self, records: list[Record]) -> State:
        upload = self._workshop.plan.feed.upload
        flat = {name: torch.stack([upload(record[name]) for record in records]) for name in self._template}
        return unflatten_state(flat, self._parts)

    def _training_data(self, client: int) -> Any:
        if self.attackers is not None and client in self.attackers.clients:
            return self.attackers.poison(self.ids[client], self._datasets[client])
        return self._datasets[client]
