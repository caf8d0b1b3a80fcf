"""Training on every client's data in one place, as a baseline does that is free to move the data."""

from functools import cached_property
from typing import Any

from plfed.core.batches import Work
from plfed.core.weights import State, Weights
from plfed.data.samples.folds import join
from plfed.site.population import Population, Visit

EVERYONE = "everyone"


class CentralTraining:
    """A single client, named ``everyone``, who holds all training samples. Nothing is sampled, sent or dropped."""

    def __init__(self, population: Population) -> None:
        self._clients = population

    @cached_property
    def _population(self) -> Population:
        population = self._clients
        if population.options.privacy is not None:
            raise ValueError("Training on the pooled data has neither clipping nor noise. Remove `privacy`.")
        runtime, attackers = population.runtime, population.attackers
        datasets = dict(runtime.loader.data.clients.train)
        if attackers is not None:
            corrupt = (population.ids[client] for client in attackers.clients)
            datasets |= {client: attackers.poison(client, datasets[client]) for client in corrupt}
        union = {EVERYONE: join(list(datasets.values()))}
        return Population(union, {}, runtime, population.ranks, population.interruption, population.options, None, None)

    def fit(self, start: Weights, work: Work, state: State) -> tuple[Weights, dict[str, Any]]:
        """The trained copy of ``start``, and the figures of its steps. The client's record lives in ``state``."""
        population = self._population
        if "pooled_record" in state:
            population.store.put(0, {name: own.cpu() for name, own in state["pooled_record"].items()})

        def work_on(visit: Visit) -> Weights:
            return visit.cohort.fit(visit.cohort.model(start), visit.cohort.batches(work))[0]

        ((visit, trained),) = population.visit([0], {}, work_on)
        population.stage(visit, [True])
        if record := population.store.get(0):
            state["pooled_record"] = record
        population.store.roll_back()
        if (ranks := self._population.ranks).size > 1:  # Each rank has done the same work, up to rounding.
            buffers = ranks.broadcast({"": trained.params, **trained.buffers})
            trained = Weights(trained.part, buffers.pop(""), buffers)
        totals = visit.training.differentiate.totals([True])
        figures = {f"train/{name}": total / count for name, (total, count) in totals.items() if count}
        return trained, figures | {"trained_samples": totals.get("loss", (0, 0))[1]}
