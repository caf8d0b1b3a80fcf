"""Hands out the clients' models, and their predictions."""

import difflib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from plfed.backends.simulation import Simulation
from plfed.client import overrides
from plfed.core.messages import DivergenceError
from plfed.core.weights import State, Weights, finite_rows
from plfed.data.clients import outside_sites
from plfed.scoring.outside_sites import outside_model
from plfed.site.cohort import Cohort
from plfed.site.inference import predict
from plfed.site.store import Record
from plfed.site.visits import Visit
from plfed.training.module.rules import PredictionRule, predicting_by, rule_of
from plfed.training.module.stand_in import END_HOOKS
from plfed.utils.seeding import derive_seed

T = TypeVar("T")

DIVERGED_GROWTH = 100
_SOUND_LOSSES: WeakKeyDictionary[Simulation, float] = WeakKeyDictionary()  # Up to these, a loss needs no second look.


class ClientModels:
    """The model that each client of ``simulation`` would use: by ``rule``, or else by its algorithm's ``personalize``.

    A client that has had no visit holds nothing but initial weights, so it gets its model as a new client does. The
    sites that only test, ``outside``, come last among the ``ids``.
    """

    def __init__(self, simulation: Simulation, rule: Callable[[Cohort, State], Weights] | None = None) -> None:
        self.simulation, self._rule = simulation, rule
        self.outside = [] if rule else outside_sites(simulation.clients)
        self.ids = [*simulation.ids, *self.outside] if self.outside else simulation.ids
        self._changes: Record = {}  # Of the last cohort's module.

    @property
    def members(self) -> dict[str, "ClientModels"]:
        """The models of each member of a group, by its name; or else these, without one."""
        return {name: ClientModels(own, self._rule) for name, own in self.simulation.members.items()} or {"": self}

    def indices(self, clients: Sequence[str]) -> list[int]:
        check_clients(clients, self.ids)
        index = {client: position for position, client in enumerate(self.ids)}
        return [index[client] for client in clients]

    def cohorts(self, clients: Sequence[int]) -> Iterator[tuple[list[int], Weights]]:
        """The models of this rank's share of ``clients``, a cohort at a time. The module must be attached.

        A row must be run within :meth:`module_of`, before the next cohort is asked for.
        """
        outside = [client for client in clients if client >= len(self.simulation.ids)]
        model = self.outside_model if outside else None
        for visit, weights in self._visits(clients, lambda _, weights: weights):
            self._changes = visit.changes
            yield visit.members, weights
        for client in outside if model is not None and self.simulation.ranks.rank == 0 else ():
            self._changes = {}
            yield [client], model.map(lambda tensor: tensor.unsqueeze(0))  # type: ignore[union-attr]

    @cached_property
    def outside_model(self) -> Weights:
        """The model of the sites that only test. Every rank must ask for it, with the module attached."""
        return outside_model(self.simulation, self.outside[0], lambda: self.cohorts(range(len(self.simulation.ids))))

    def module_of(
        self, client: int, kind: str = "personal", occasion: str = "val", keep: bool = False
    ) -> AbstractContextManager[None]:
        """Make the module the client's own. See ``Visits.scoring``."""
        changes = None if kind == "global" else self._changes
        return self.simulation.site.visits.scoring(
            client, kind, occasion, changes, keep and client < len(self.simulation.ids)
        )

    def _visits(self, clients: Sequence[int], read: Callable[[Cohort, Weights], T]) -> Iterator[tuple[Visit, T]]:
        simulation, server, visits = self.simulation, self.simulation.server, self.simulation.site.visits
        callback, aggregator = simulation.algorithm.callback, simulation.algorithm.aggregator
        mine = visits.share_scoring([client for client in clients if client < len(simulation.ids)])
        convert = simulation.site.in_own_terms
        message = convert(aggregator.message(server))
        adapts = simulation.site.adapts_unvisited and simulation.round and self._rule is None
        unvisited = {client for client in mine if adapts and not visits.was_visited(client)}

        def work(visit: Visit) -> T:
            simulation.site.interruption.check()
            if visit.members[0] in unvisited:
                sent = convert(aggregator.newcomer_message(server))
                return read(visit.cohort, callback.adapt(visit.cohort, sent, None))
            own = convert(aggregator.scoring_message(server, visit.members))
            return read(visit.cohort, (self._rule or callback.personalize)(visit.cohort, message | own))

        yield from visits.each([client for client in mine if client not in unvisited], None, work)
        yield from visits.each(sorted(unvisited), None, work)

    def end_training(self) -> None:
        """Call the hooks that end a fit on each client's model. What they change holds until the run is extended."""
        for own in self.members.values():
            own._end_training()

    def _end_training(self) -> None:
        simulation, model = self.simulation, self.simulation.model

        def end() -> None:
            for members, weights in self.cohorts(range(len(simulation.ids))):
                for row, client in enumerate(members):
                    with self.module_of(client, occasion="end", keep=True), model.evaluating(weights[row]):
                        self.begin_client(self.ids[client], "end")
                        with model.keeping_changes(shared_too=True):
                            for hook in hooks:
                                model.hooks(hook)

        if hooks := model.hooks.among(END_HOOKS):
            with model.attached():
                simulation.ranks.on_each(end)
            simulation.site.visits.commit_scoring()

    def check_for_divergence(self, figures: Mapping[str, float]) -> None:
        """If a loss among ``figures`` is suspect, raise for any model that is far worse than the untrained one.

        Both are measured on the client's training data. Simulated attacks and privacy's noise are no divergence.
        """
        for own in self.members.values():
            own._check_for_divergence(figures)

    def _check_for_divergence(self, figures: Mapping[str, float]) -> None:
        simulation, sound = self.simulation, _SOUND_LOSSES.get(self.simulation, DIVERGED_GROWTH)
        suspect = [x for name, x in figures.items() if name.endswith("/loss") and not x <= sound]
        if not suspect or simulation.options.corruption or simulation.options.privacy:
            return
        has_own_step = overrides(simulation.model.module, "training_step")
        largest = simulation.model.layout.initial.params.abs().max()

        def diverged(cohort: Cohort, weights: Weights) -> list[tuple[str, tuple[float, float]]]:
            shared = simulation.global_model
            models = [weights] if shared is None or ~shared.part else [weights, shared]
            if has_own_step and all(model.params.abs().max() <= 10 * largest for model in models):
                return []  # The user's step may count its calls, so it is run only on this further evidence.
            losses = torch.stack([cohort.losses(model) for model in models]).amax(0).tolist()
            return [
                (client, (start, loss))
                for client, loss, start in zip(cohort.ids, losses, cohort.losses(cohort.model()).tolist(), strict=True)
                if math.isfinite(start) and not loss <= DIVERGED_GROWTH * max(start, 1)
            ]

        with simulation.model.attached():
            found = self._gather(pair for _, own in self._visits(range(len(self.ids)), diverged) for pair in own)
        if found:
            start, loss = found[client := min(found)]
            raise _divergence(client, f"its training loss has gone from {start:.3g} to {loss:.3g}")
        _SOUND_LOSSES[simulation] = max([sound, *(10 * x for x in suspect if math.isfinite(x))])

    def each(self, clients: Sequence[str], read: Callable[[str, PredictionRule | None], T]) -> Iterator[tuple[str, T]]:
        """What ``read(client, rule)`` finds while the module is that client's. It is the user's own in between."""
        model, cohorts = self.simulation.model, self.cohorts(self.indices(clients))
        while True:
            found = []
            with model.attached():
                members, weights = next(cohorts, ([], None))
                if weights is None:
                    return
                for row, finite in enumerate(finite_rows({"model": weights}, len(members))):
                    if not finite:
                        raise _divergence(self.ids[members[row]], "its weights are not finite")
                    with self.module_of(members[row]):
                        model.load(weights[row].named())
                        found.append((client := self.ids[members[row]], read(client, rule_of(weights, row))))
            yield from () if self.simulation.ranks.replica else found

    def state_dicts(self, clients: Sequence[str]) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """This rank's share of the models, under the module's own keys, with the tensors of a client's rule."""
        return chain(*(own.each(clients, own._state_dict) for own in self.members.values()))

    def _state_dict(self, client: str, rule: PredictionRule | None) -> dict[str, Tensor]:
        return self.simulation.model.state_dict() | (rule.state_dict() if rule else {})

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
        found = (own.each(list(datasets), partial(own._predict, datasets)) for own in self.members.values())
        outputs = self._gather(chain(*found))
        return {client: outputs[client] for client in datasets}

    def begin_client(self, client: str, step: str) -> None:
        """Tell the module whose ``step`` follows, and seed whatever that draws."""
        model = self.simulation.model
        model.seed(derive_seed(self.simulation.options.seed, model.rounds.current, client, step))
        model.context.client = client

    def _predict(self, datasets: Mapping[str, Any], client: str, rule: PredictionRule | None) -> Any:
        runtime, dataset = self.simulation.runtime, datasets[client]
        if not len(dataset):
            raise ValueError("There is nothing to predict. Give at least one input.")
        with predicting_by(rule, runtime.model.module):
            self.begin_client(client, "test_step")
            return predict(runtime, dataset)

    def _gather(self, own: Iterator[tuple[str, Any]]) -> dict[str, Any]:
        return {client: value for share in self.simulation.ranks.on_each(lambda: list(own)) for client, value in share}


def check_clients(clients: Sequence[str], known: Sequence[str], advice: str = "") -> None:
    """Refuse a client that there is no model for."""
    if unknown := sorted(set(clients).difference(known), key=str):
        close = difflib.get_close_matches(str(unknown[0]), known, n=1, cutoff=0.8)
        hint = f"Did you mean {close[0]!r}?" if close else f"The ids are text, and begin {list(known[:5])}."
        raise KeyError(f"There is no client {unknown[0]!r}. {hint} A new client needs `adapt`{advice}.")


def _divergence(client: str, symptom: str) -> DivergenceError:
    return DivergenceError(
        f"The model of client {client!r} has diverged: {symptom}. Lower the learning rate, set `gradient_clip_val`, "
        "or check the scale of that client's data."
    )
