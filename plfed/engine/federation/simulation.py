"""One algorithm on one federation: its rounds, and the state that they lead to."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor

from plfed.checks import check_choice
from plfed.client import ClientModule
from plfed.cluster.ranks import Ranks
from plfed.data import Clients, FederatedDataModule
from plfed.engine.execution.optimizers import OptimizerFactory
from plfed.engine.execution.runtime import Runtime
from plfed.engine.federation.algorithm import Algorithm
from plfed.engine.federation.corruption import Attackers
from plfed.engine.federation.exchange import DivergenceError, Exchange, RoundStats
from plfed.engine.federation.interruption import Interruption
from plfed.engine.federation.options import Options
from plfed.engine.federation.population import Population
from plfed.engine.federation.server import Server
from plfed.engine.federation.store import ClientStore, Record
from plfed.engine.model.binding import BoundModule
from plfed.engine.model.packing import pack, unpack
from plfed.engine.model.weights import Weights, finite_rows


class SimulationState(TypedDict):
    """All that changes from round to round. ``clients`` is a store, or this rank's records to fill one with."""

    round: int
    server: Mapping[str, Tensor]
    owners: dict[int, int]
    clients: ClientStore | Iterable[tuple[int, Record]]


class Simulation:
    """Runs an algorithm's rounds. Every rank holds one, with the same server state and its own share of the clients.

    Attributes:
        intact: Whether the state is that of a completed round. A round that fails late cannot be undone.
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
        self.intact, self.interruption = True, Interruption(ranks)
        self._check_settings()
        self.model = BoundModule(module, ranks.device, options.precision)
        layout = self.model.layout
        if initial is not None and layout.fits(initial):  # The caller is the one to say how a misfit differs.
            layout.start_from(initial)
        elif ranks.size > 1:
            layout.start_from(ranks.broadcast(layout.values()))
        self.attackers = None if options.corruption is None else Attackers(options.corruption, data, options.seed)

        with self.model.attached():
            example = max(clients.train.values(), key=len)
            optimizers = OptimizerFactory(self.model, algorithm.callback.plain_steps, options.keep_optimizer_state)
            self.runtime = Runtime(self.model, data, example, options.executor, options.clip_norm, optimizers)
            template = algorithm.callback.initial_state(layout.initial.clone())
            self.population = Population(
                clients.train, template, self.runtime, ranks, self.interruption, options, self.attackers, folder
            )
            self.ids, self.sizes = self.population.ids, self.population.sizes
            self._exchange = Exchange(algorithm, self.population)
            self.server = Server(self.population, self._exchange)
            self.server.state = algorithm.aggregator.initial_state(self.server)
        if algorithm.callback.plain_steps and not optimizers.is_plain:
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
        stats = self._exchange.stats = RoundStats()
        before, self.server.logged = dict(self.server.state), {}
        self.model.rounds.running = True
        try:
            with self.model.attached():
                self.algorithm.aggregator.run_round(self.server)
            if not finite_rows({key: value for key, value in self.server.state.items() if key == "model"}, 1)[0]:
                raise DivergenceError(
                    f"The global model is not finite after round {self.round + 1}. Lower its step size."
                )
        except BaseException:
            self.population.store.roll_back()
            self.server.state, self.intact = before, not stats.exchanges
            raise
        finally:
            self.model.rounds.running = self.interruption.deferred = False
        self.population.store.commit(stats.visits if self.population.has_state else ())
        self.model.rounds.completed += 1
        figures: dict[str, Any] = {"bytes_up": stats.bytes_up, "bytes_down": stats.bytes_down}
        figures |= {f"train/{name}": stats.sums[name] / count for name, count in stats.counts.items() if count}
        if self.options.dropout_rate:
            figures["dropped_clients"] = stats.dropped
        if self.options.on_divergence == "skip":
            figures["skipped_clients"] = len(stats.diverged)
        return figures | self.server.logged

    def state_dict(self) -> SimulationState:
        """The state after the last round. The server's is a copy; the clients' store is the one in use."""
        store, server = self.population.store, pack(self.server.state, "server")
        return {"round": self.round, "server": server, "owners": dict(store.owners), "clients": store}

    def load_state_dict(self, state: SimulationState, history: Sequence[Mapping[str, Any]]) -> None:
        """Take up ``state``. The learning rate's schedule is replayed from ``history``, which has a row a round."""
        self.model.rounds.completed = state["round"]
        self.server.state = unpack(state["server"], "server", self.model.layout.whole, self.ranks.device)
        if isinstance(clients := state["clients"], ClientStore):
            self.population.store = clients
        else:
            self.population.store.load(state["owners"], clients)
        for row in history[:-1]:
            self.runtime.optimizers.advance(row)

    @property
    def round(self) -> int:
        """The number of completed rounds."""
        return self.model.rounds.completed

    @property
    def diverged(self) -> list[str]:
        """The clients that were skipped in the last round."""
        return [self.ids[client] for client in self._exchange.stats.diverged]

    @property
    def global_model(self) -> Weights | None:
        model = self.server.state.get("model")
        return model if isinstance(model, Weights) else None
