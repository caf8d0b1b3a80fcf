"""Hands out the clients' models, and their predictions."""

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from plfed.backends.simulation import Simulation
from plfed.core.weights import State, Weights
from plfed.site.cohort import Cohort
from plfed.site.forward import predict
from plfed.training.module.rules import PredictionRule, predicting_by, rule_of
from plfed.utils.seeding import derive_seed


class ClientModels:
    """The model that each client of ``simulation`` would use: by its algorithm's ``personalize``, or by ``rule``."""

    def __init__(self, simulation: Simulation, rule: Callable[[Cohort, State], Weights] | None = None) -> None:
        self.simulation, self.ids = simulation, simulation.ids
        self._rule = rule or simulation.algorithm.callback.personalize

    def indices(self, clients: Sequence[str]) -> list[int]:
        index = {client: position for position, client in enumerate(self.ids)}
        if unknown := [client for client in clients if client not in index]:
            close = difflib.get_close_matches(str(unknown[0]), self.ids, n=1, cutoff=0.8)
            hint = f"Did you mean {close[0]!r}?" if close else f"The ids are text, and begin {self.ids[:5]}."
            raise KeyError(f"There is no client {unknown[0]!r}. {hint} A new client needs `adapt`.")
        return [index[client] for client in clients]

    def cohorts(self, clients: Sequence[int]) -> Iterator[tuple[list[int], Weights]]:
        """The models of this rank's share of ``clients``, a cohort at a time. The module must be attached.

        Where they are ``RuledWeights``, a row must be run within ``predicting_by(rule_of(weights, row), module)``.
        """
        simulation, aggregator = self.simulation, self.simulation.algorithm.aggregator
        message = aggregator.message(simulation.server)
        for visit in simulation.population.cohorts(simulation.population.share_scoring(clients), None):
            simulation.interruption.check()
            own = aggregator.scoring_message(simulation.server, visit.members)
            yield visit.members, self._rule(visit.cohort, message | own)

    def each(self, clients: Sequence[str]) -> Iterator[tuple[str, Weights, PredictionRule | None]]:
        """As :meth:`cohorts`, a client at a time. The module is the user's own again whenever one is yielded."""
        cohorts = self.cohorts(self.indices(clients))
        while True:
            with self.simulation.model.attached():
                members, weights = next(cohorts, ([], None))
            if weights is None:
                return
            yield from ((self.ids[client], weights[row], rule_of(weights, row)) for row, client in enumerate(members))

    def state_dicts(self, clients: Sequence[str]) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """As :meth:`each`, under the module's own keys, with the tensors of the client's rule if it has one."""
        for client, weights, rule in self.each(clients):
            yield client, self.simulation.model.layout.state_dict(weights) | (rule.state_dict() if rule else {})

    def state_dict(self, client: str) -> dict[str, Tensor]:
        """One client's model, on every rank."""
        return self._gather(self.state_dicts([client]))[client]

    def shared_state_dict(self) -> dict[str, Tensor]:
        """What no client needs a copy of: the server's tensors and the frozen ones, under the model's own keys."""
        layout = self.simulation.model.layout
        held = self.simulation.global_model or layout.initial.select(layout.whole.of(()))
        part = layout.whole.of(held.part.names | layout.constants.keys())
        return layout.state_dict(Weights(part, held.params, held.buffers))

    def predict(self, datasets: Mapping[str, Any]) -> dict[str, Any]:
        """Each client's outputs of ``predict_step`` on its own dataset, joined on the CPU, on every rank."""
        outputs = self._gather((c, self._predict(c, w, rule, datasets[c])) for c, w, rule in self.each(list(datasets)))
        return {client: outputs[client] for client in datasets}

    def begin_client(self, client: str, step: str) -> None:
        """Tell the module whose ``step`` follows, and seed whatever that draws."""
        model = self.simulation.model
        model.seed(derive_seed(self.simulation.options.seed, model.rounds.current, client, step))
        model.context.client = client

    def _predict(self, client: str, weights: Weights, rule: PredictionRule | None, dataset: Any) -> Any:
        runtime = self.simulation.runtime
        if not len(dataset):
            raise ValueError("There is nothing to predict. Give at least one input.")
        with runtime.model.attached(), predicting_by(rule, runtime.model.module):
            self.begin_client(client, "test_step")
            return predict(runtime, weights, dataset)

    def _gather(self, own: Iterator[tuple[str, Any]]) -> dict[str, Any]:
        return {client: value for share in self.simulation.ranks.on_each(lambda: list(own)) for client, value in share}
