"""One algorithm on one federation: its rounds, and the models that they lead to."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from plfed.checks import check_choice
from plfed.client import ClientModule
from plfed.data import Clients, FederatedDataModule
from plfed.engine.binding import BoundModule
from plfed.engine.cohort import Cohort, Workshop
from plfed.engine.faults import Attackers, DivergenceError, finite_rows
from plfed.engine.feed import Feed
from plfed.engine.optimizers import Schedule
from plfed.engine.options import Options
from plfed.engine.plan import Plan
from plfed.engine.population import Population
from plfed.engine.protocol import Algorithm
from plfed.engine.ranks import Ranks
from plfed.engine.server import Server
from plfed.engine.uploads import Collector, Uploads
from plfed.engine.weights import State, Weights, count_bytes, flatten_state, map_state
from plfed.seeding import derive_seed


class Interrupted(BaseException):
    """A stop was asked for, and every rank has given up the same piece of work."""


@dataclass
class Ledger:
    """What the exchanges of the current round came to, over all ranks."""

    bytes_up: int = 0
    bytes_down: int = 0
    dropped: int = 0
    exchanges: int = 0
    visits: Counter[int] = field(default_factory=Counter)
    diverged: list[int] = field(default_factory=list)
    sums: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)


class Simulation:
    """Runs an algorithm's rounds. Every rank holds one, with the same server state and its own share of the clients.

    Attributes:
        round: The number of completed rounds.
        intact: Whether the state is that of a completed round. A round that fails late cannot be undone.
        should_stop: Asked between steps; a round or a scoring pass is given up once it is true on any rank.
    """

    def __init__(
        self,
        module: ClientModule,
        data: FederatedDataModule,
        clients: Clients,
        algorithm: Algorithm,
        options: Options,
        ranks: Ranks,
        folder: Path | None = None,
        initial: dict[str, Tensor] | None = None,
    ) -> None:
        self.data, self.clients, self.algorithm, self.options, self.ranks = data, clients, algorithm, options, ranks
        self.round, self.intact, self._ledger = 0, True, Ledger()
        self.should_stop: Callable[[], bool] = lambda: False
        self._check_settings()
        self.model = BoundModule(module, ranks.device, options.precision)
        self.model.context.round = 0
        layout = self.model.layout
        if initial is not None and layout.fits(initial):  # The caller is the one to say how a misfit differs.
            layout.start_from(initial)
        elif ranks.size > 1:
            layout.start_from(ranks.broadcast(layout.values()))
        self.attackers = None if options.corruption is None else Attackers(options.corruption, data, options.seed)

        with self.model.attached():
            self.schedule = Schedule(self.model)
            obstacle = "its optimizer evaluates the loss by itself" if self.schedule.needs_closure else None
            feed = Feed(data, ranks.device, layout.dtype)
            self.plan = Plan(self.model, feed, max(clients.train.values(), key=len), options.executor, obstacle)
            workshop = Workshop(self.plan, self.schedule, options.clip_norm, algorithm.callback.plain_steps, self._poll)
            template = algorithm.callback.initial_state(layout.initial.clone())
            self.population = Population(clients.train, template, workshop, ranks, options, self.attackers, folder)
            self.ids, self.sizes = self.population.ids, self.population.sizes
            self.server = Server(self)
            self.server.state = algorithm.aggregator.initial_state(self.server)
        if algorithm.callback.plain_steps and not self.schedule.is_plain:
            warnings.warn(
                f"{type(algorithm).__name__} takes plain gradient steps: it uses the optimizer's learning rate "
                "alone, and ignores momentum, weight decay and adaptive scaling.",
                stacklevel=1,
            )

    def _check_settings(self) -> None:
        options, aggregator = self.options, self.algorithm.aggregator
        check_choice("weighting", aggregator.weighting, ("samples", "uniform"))
        if aggregator.needs_everyone and (
            options.participation < 1 or options.dropout_rate or options.on_divergence == "skip"
        ):
            raise ValueError(
                f"{type(self.algorithm).__name__} is valid only if every client takes part in every round. Use "
                "`participation=1`, `dropout_rate=0` and `on_divergence='stop'`."
            )

    def run_round(self) -> dict[str, Any]:
        """Run the next round and return its figures. Clients' changes are committed together, or not at all."""
        ledger = self._ledger = Ledger()
        before, self.server.logged = dict(self.server.state), {}
        self.model.context.round = self.round + 1
        try:
            with self.model.attached():
                self.algorithm.aggregator.run_round(self.server)
            if not finite_rows({key: value for key, value in self.server.state.items() if key == "model"}, 1)[0]:
                raise DivergenceError(
                    f"The global model is not finite after round {self.round + 1}. Lower its step size."
                )
        except BaseException:
            self.population.store.roll_back()
            self.server.state, self.intact, self.model.context.round = before, not ledger.exchanges, self.round
            raise
        self.population.store.commit(ledger.visits if self.population.has_state else ())
        self.round += 1
        figures: dict[str, Any] = {"bytes_up": ledger.bytes_up, "bytes_down": ledger.bytes_down}
        figures |= {f"train/{name}": ledger.sums[name] / count for name, count in ledger.counts.items() if count}
        if self.options.dropout_rate:
            figures["dropped_clients"] = ledger.dropped
        if self.options.on_divergence == "skip":
            figures["skipped_clients"] = len(ledger.diverged)
        return figures | self.server.logged

    @property
    def diverged(self) -> list[str]:
        """The clients that were skipped in the last round."""
        return [self.ids[client] for client in self._ledger.diverged]

    def exchange(self, clients: list[int], message: State, personal: State, task: str) -> Uploads:
        ledger, aggregator = self._ledger, self.algorithm.aggregator
        if len(set(clients)) < len(clients) or not all(0 <= client < len(self.ids) for client in clients):
            raise ValueError(f"An exchange needs distinct client indices below {len(self.ids)}, not {clients[:10]}.")
        ledger.bytes_down += len(clients) * count_bytes(message) + count_bytes(personal)
        present = [client for client in clients if not self._drops_out(client)]
        ledger.dropped += len(clients) - len(present)
        mine = self.population.share_training(present)
        collector = Collector(clients, self.sizes, aggregator.weighting, aggregator.stacked)
        rows = {client: row for row, client in enumerate(clients)}
        reports = self.together(lambda: self._work(mine, message, personal, rows, task, collector))

        diverged = sorted(client for report in reports for client in report["diverged"])
        if diverged and self.options.on_divergence == "stop":
            names = ", ".join(repr(self.ids[client]) for client in diverged[:5])
            raise DivergenceError(
                f"In round {self.round + 1}, the update of client {names} is not finite. Lower the learning rate, set "
                "`gradient_clip_val`, check that client's data, or set `on_divergence='skip'`."
            )
        answered = set(present) - set(diverged)
        ledger.exchanges += 1
        ledger.visits.update(answered)
        ledger.diverged += diverged
        for report in reports:
            ledger.bytes_up += report["bytes"]
            ledger.sums.update(report["sums"])
            ledger.counts.update(report["counts"])
        return collector.finish(self.ranks, [report["header"] for report in reports], answered, self.server.initial)

    def _work(
        self, mine: list[int], message: State, personal: State, rows: dict[int, int], task: str, collector: Collector
    ) -> dict[str, Any]:
        """This rank's share of an exchange."""
        report: dict[str, Any] = {"bytes": 0, "diverged": [], "sums": Counter(), "counts": Counter()}
        for members, cohort in self.population.cohorts(mine, self._ledger.visits):
            sent = message | _take_rows(personal, [rows[client] for client in members])
            upload = _checked_upload(getattr(self.algorithm.callback, task)(cohort, sent), len(members))
            if self.attackers is not None:
                upload = self.attackers.forge(cohort, members, upload, sent, self.server.initial, len(rows))
            kept = finite_rows(upload | {f"state {key}": value for key, value in cohort.state.items()}, len(members))
            self.population.stage(members, cohort, kept)
            report["bytes"] += count_bytes(upload)
            report["diverged"] += [client for client, keep in zip(members, kept, strict=True) if not keep]
            if good := [row for row, keep in enumerate(kept) if keep]:
                collector.add([members[row] for row in good], upload if all(kept) else _take_rows(upload, good))
            for name, (total, count) in cohort._logged(kept).items():
                report["sums"][name] += total
                report["counts"][name] += count
        return report | {"header": collector.header()}

    def together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result of ``work``. If any rank is interrupted in it, all are."""

        def attempt() -> Any:
            try:
                self._poll()
                return work()
            except Interrupted:
                return None

        results = self.ranks.on_each(attempt)
        if any(result is None for result in results):
            raise Interrupted
        return results

    def _poll(self) -> None:
        """Give up if asked to, unless the server has already acted on an exchange of the round in progress."""
        if self.should_stop() and (self.model.context.round == self.round or not self._ledger.exchanges):
            raise Interrupted

    def _drops_out(self, client: int) -> bool:
        rate = self.options.dropout_rate
        return bool(rate) and derive_seed(self.options.seed, self.round + 1, self.ids[client], "drop") < rate * 2**63

    def personal_models(
        self, clients: Sequence[int], rule: Callable[[Cohort, State], Weights] | None = None
    ) -> Iterator[tuple[list[int], Weights]]:
        """The models that this rank's ``clients`` would use, a cohort at a time. The module must be attached."""
        aggregator, rule = self.algorithm.aggregator, rule or self.algorithm.callback.personalize
        self.model.context.round = self.round
        message = aggregator.message(self.server)
        for members, cohort in self.population.cohorts(clients, None):
            self._poll()
            yield members, rule(cohort, message | aggregator.scoring_message(self.server, members))

    @property
    def global_model(self) -> Weights | None:
        model = self.server.state.get("model")
        return model if isinstance(model, Weights) else None


def _take_rows(state: State, rows: list[int]) -> State:
    return map_state(state, lambda tensor: tensor[rows])


def _checked_upload(upload: Any, clients: int) -> State:
    if upload is None:
        return {}
    if not isinstance(upload, dict) or not all(isinstance(value, Tensor | Weights) for value in upload.values()):
        raise TypeError('An upload is a dict of tensors and weights, such as `{"model": w}`.')
    for name, tensor in flatten_state(upload).items():
        if tensor.shape[:1] != (clients,):
            raise ValueError(
                f"The upload {name!r} has shape {list(tensor.shape)}. Give it a row for each of {clients} clients."
            )
    return upload
