"""Hands out the clients' models, and their predictions."""

import difflib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from plfed.backends.simulation import Simulation
from plfed.client import overrides
from plfed.core.algorithm import ClientCallback
from plfed.core.messages import DivergenceError
from plfed.core.weights import State, Weights, finite_rows
from plfed.data.clients import outside_sites
from plfed.server.server import DIVERGED_GROWTH
from plfed.site.cohort import Cohort
from plfed.site.inference import predict
from plfed.site.store import Record
from plfed.site.visits import Visit
from plfed.training.module.rules import PredictionRule, RuledWeights, predicting_by, rule_of
from plfed.training.module.stand_in import END_HOOKS
from plfed.utils.devices import HOST
from plfed.utils.seeding import derive_seed

T = TypeVar("T")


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
        outside = {client: self.outside_model for client in clients if client >= len(self.simulation.ids)}
        for visit, weights in self._visits(clients, lambda _, weights: weights):
            self._changes = visit.changes
            yield visit.members, weights
        for client, model in outside.items() if self.simulation.ranks.rank == 0 else ():
            self._changes = {}
            yield [client], model.map(lambda tensor: tensor.unsqueeze(0))

    @cached_property
    def outside_model(self) -> Weights:
        """The model of the sites that only test: the server's, and for what it lacks, the others' mean by samples.

        Every rank must ask for it, with the module attached.
        """
        simulation = self.simulation
        shared, initial = simulation.server.global_model, simulation.model.layout.initial
        if shared is not None and not ~shared.part:
            return shared
        refusal = f"Client {self.outside[0]!r} only tests, so it needs the mean of the others' personal parts, and "
        advice = "Give it training data, or use an algorithm with a whole global model, such as FedAvgFT or Ditto."
        if simulation.options.privacy:
            raise ValueError(f"{refusal}privacy keeps those from it. {advice}")

        def add_up() -> dict[str, Tensor]:
            sums = {key: torch.zeros(own.shape, dtype=torch.float64) for key, own in initial.named().items()}
            for members, weights in self.cohorts(range(len(simulation.ids))):
                if isinstance(weights, RuledWeights):
                    raise ValueError(f"{refusal}{type(simulation.algorithm).__name__}'s have none. {advice}")
                sizes = torch.tensor([simulation.sizes[client] for client in members], dtype=torch.float64)
                for key, rows in weights.named().items():
                    sums[key] += torch.tensordot(sizes, rows.to(HOST, torch.float64), 1)
            return sums

        mean, shares, total = initial.clone(), simulation.ranks.on_each(add_up), sum(simulation.sizes)
        for key, tensor in mean.named().items():
            value = torch.stack([share[key] for share in shares]).sum(0) / total
            tensor.copy_(value if tensor.is_floating_point() else value.round())
        return mean if shared is None else mean.load(shared)

    def module_of(
        self, client: int, kind: str = "personal", occasion: str = "val", keep: bool = False
    ) -> AbstractContextManager[None]:
        """Make the module the client's own. See ``Visits.scoring``."""
        changes, keep = None if kind == "global" else self._changes, keep and client < len(self.simulation.ids)
        return self.simulation.site.visits.scoring(client, kind, occasion, changes, keep)

    def _visits(self, clients: Sequence[int], read: Callable[[Cohort, Weights], T]) -> Iterator[tuple[Visit, T]]:
        site, server, visits = self.simulation.site, self.simulation.server, self.simulation.site.visits
        callback, aggregator = self.simulation.algorithm.callback, self.simulation.algorithm.aggregator
        message, trained = site.in_own_terms(aggregator.message(server)), len(self.simulation.ids)
        mine = visits.share_scoring([client for client in clients if client < trained])
        adapts = site.adapts_unvisited and self.simulation.round and self._rule is None
        is_default = self._rule is None and type(callback).personalize is ClientCallback.personalize

        def work(visit: Visit) -> T:
            site.interruption.check()
            if adapts and not visits.was_visited(visit.members[0]):
                sent = site.in_own_terms(aggregator.newcomer_message(server))
                return read(visit.cohort, callback.adapt(visit.cohort, sent, None))
            if is_default and (kept := visit.cohort.state.get("model")) is not None and not ~kept.part:
                return read(visit.cohort, kept)  # The default would only copy these whole models.
            own = site.in_own_terms(aggregator.scoring_message(server, visit.members))
            return read(visit.cohort, (self._rule or callback.personalize)(visit.cohort, message | own))

        # An unvisited client has a record only where its scoring keeps state, and then it is a cohort by itself.
        unrecorded = set(mine).difference(visits.store.owners) if adapts else set()
        yield from visits.each([client for client in mine if client not in unrecorded], None, work)
        yield from visits.each(sorted(unrecorded), None, work)

    def personalization_cost(self) -> tuple[float, int]:
        """The seconds that it takes to make every client's model, and the samples that a gradient is taken on."""
        callback, seconds, samples = self.simulation.algorithm.callback, 0.0, 0
        for own in () if type(callback).personalize is ClientCallback.personalize else self.simulation.each:
            with own.model.attached():
                times, counts = zip(*own.ranks.on_each(ClientModels(own, callback.personalize)._cost), strict=True)
            seconds, samples = seconds + max(times), samples + sum(counts)
        return seconds, samples

    def _cost(self) -> tuple[float, int]:
        start, samples = time.perf_counter(), 0
        for visit, _ in self._visits(range(len(self.ids)), lambda *_: None):
            samples += visit.totals().get("loss", (0, 0))[1]
        return time.perf_counter() - start, samples

    def end_training(self) -> None:
        """Call the hooks that end a fit on each client's model. What they change holds until the run is extended."""
        for own in self.members.values():
            if hooks := own.simulation.model.hooks.among(END_HOOKS):
                with own.simulation.model.attached():
                    own.simulation.ranks.on_each(partial(own._end, hooks))
                own.simulation.site.visits.commit_scoring()

    def _end(self, hooks: Sequence[str]) -> None:
        model = self.simulation.model
        for members, weights in self.cohorts(range(len(self.simulation.ids))):
            for row, client in enumerate(members):
                with self.module_of(client, occasion="end", keep=True), model.evaluating(weights[row]):
                    self.begin_client(self.ids[client], "end")
                    with model.keeping_changes(shared_too=True):
                        for hook in hooks:
                            model.hooks(hook)

    def check_for_divergence(self, figures: Mapping[str, float]) -> None:
        """If a loss among ``figures`` is suspect, raise for any model that is far worse than the untrained one."""
        suspect = self.simulation.server.suspect_losses(figures)
        for own in self.members.values() if suspect else ():
            with own.simulation.model.attached():
                found = own._gather(chain.from_iterable(d for _, d in own._visits(range(len(own.ids)), own._diverged)))
            if found:
                raise _divergence(*min(found.items()))
        server = self.simulation.server
        server.sound_loss = max([server.sound_loss, *(10 * x for x in suspect if math.isfinite(x))])

    def _diverged(self, cohort: Cohort, weights: Weights) -> list[tuple[str, str]]:
        """The clients whose loss on their training data has grown too much, each with that symptom."""
        model, shared = self.simulation.model, self.simulation.global_model
        models = [weights] if shared is None or ~shared.part else [weights, shared]
        limit = 10 * model.layout.initial.params.abs().max()
        if overrides(model.module, "training_step") and all(own.params.abs().max() <= limit for own in models):
            return []  # The user's step may count its calls, so it is run only on this further evidence.
        losses = torch.stack([cohort.losses(own) for own in models]).amax(0).tolist()
        return [
            (client, f"its training loss has gone from {start:.3g} to {loss:.3g}")
            for client, loss, start in zip(cohort.ids, losses, cohort.losses(cohort.model()).tolist(), strict=True)
            if math.isfinite(start) and not loss <= DIVERGED_GROWTH * max(start, 1)
        ]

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
        if not len(datasets[client]):
            raise ValueError("There is nothing to predict. Give at least one input.")
        with predicting_by(rule, self.simulation.model.module):
            self.begin_client(client, "test_step")
            return predict(self.simulation.runtime, datasets[client])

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
