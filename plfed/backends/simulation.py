"""One algorithm on one federation: its rounds, and the state that they lead to."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from plfed.backends.exchange import DivergenceError, Exchange, RoundStats
from plfed.client import ClientModule, Fallback
from plfed.cluster.interruption import Interruption
from plfed.cluster.ranks import Ranks
from plfed.core.algorithm import Aggregator, Algorithm, check_fit
from plfed.core.channels import Channel, DropOuts
from plfed.core.options import Options
from plfed.core.packing import pack, unpack
from plfed.core.weights import Weights, finite_rows
from plfed.data import Clients, FederatedDataModule
from plfed.server.sampling import make_sampler
from plfed.server.server import Server
from plfed.site.corruption import Attackers
from plfed.site.population import Population
from plfed.site.store import ClientStore, Record
from plfed.training.module.binding import BoundModule
from plfed.training.module.stand_in import TrainerStandIn
from plfed.training.optimization.optimizers import OptimizerFactory
from plfed.training.runtime import Runtime
from plfed.utils.checks import check_choice
from plfed.utils.frozen_base import check_same_base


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
        channels: What an upload passes through on its way to the server, in order.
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
        self.sampler = make_sampler(options, len(clients.train))
        self._check_settings()
        clip_norm = options.clip_norm
        if clip_norm is None and not (options.privacy and options.privacy.covers_new_clients):  # DP-SGD has its own.
            clip_norm = getattr(module, "_default_clip", None)
        trainer = TrainerStandIn(
            module, data, options.max_rounds, self.sampler.rate, clip_norm, options.accumulate_grad_batches
        )
        self.model = BoundModule(trainer, ranks.device, options.precision, algorithm.moves_frozen, options.callbacks)
        if options.privacy and options.privacy.hides_clients:
            trainer.steps_an_epoch = 1  # A public number, in place of the average client's.
        self.stopped: set[int] = set()
        layout = self.model.layout
        for base in ranks.gather(layout.base_description) if ranks.size > 1 else ():  # Each rank loads its own.
            check_same_base(base, layout.base_description)
        if initial is not None and layout.fits(initial):  # The caller is the one to say how a misfit differs.
            layout.start_from(initial)
        elif ranks.size > 1:
            layout.start_from(ranks.broadcast(layout.values()))
        self.attackers = None
        if options.corruption is not None:
            self.attackers = Attackers(options.corruption, data, options.seed, layout.initial)

        with self.model.attached():
            example = max(clients.train.values(), key=len)
            self.model.prepare(lambda: self.model.hooks("setup", "fit"))
            optimizers = OptimizerFactory(
                self.model,
                algorithm.callback.plain_steps,
                options.keep_optimizer_state,
                algorithm._refuses_idle_settings,
            )
            self.runtime = Runtime(self.model, data, example, options.executor, clip_norm, optimizers)
            check_fit(algorithm, self.runtime)
            template = algorithm.callback.initial_state(layout.initial.clone())
            self.population = Population(
                clients.train, template, self.runtime, ranks, self.interruption, options, self.attackers, folder
            )
            self.ids, self.sizes = self.population.ids, self.population.sizes
            self._exchange = Exchange(algorithm, self.population, self.sampler)
            self.server = Server(self.population, self._exchange)
            self.server.state = algorithm.aggregator.initial_state(self.server)
            self.population.trains_alone = self.global_model is None
            self.model.shared = frozenset(() if self.global_model is None else self.global_model.part.names)
            if self.global_model is None and any(isinstance(own, ReduceLROnPlateau) for own in optimizers.schedulers):
                self.runtime.selector.give_up(Fallback("its scheduler follows each client's own scores"))
            self.population.set_up_clients()
            self.channels = self._exchange.channels = self._open_channels()
        is_personal = bool(template) or type(algorithm.aggregator).scoring_message is not Aggregator.scoring_message
        self.adapts_unvisited = algorithm._adapts_unvisited and is_personal
        if self.adapts_unvisited:
            self.population.reserve(0)  # So that the store knows who has been visited.

    def _check_settings(self) -> None:
        options, aggregator = self.options, self.algorithm.aggregator
        check_choice("weighting", aggregator.weighting, ("samples", "uniform"))
        if aggregator.needs_everyone and (
            self.sampler.rate < 1 or options.dropout_rate or options.on_divergence == "skip"
        ):
            raise ValueError(
                f"{type(self.algorithm).__name__} is valid only if every client takes part in every round. Use "
                "`participation=1`, `dropout_rate=0` and `on_divergence='stop'`."
            )

    def _open_channels(self) -> list[Channel]:
        """Privacy comes last, so that it bounds whatever the server decodes."""
        options, channels = self.options, list[Channel]()
        if options.dropout_rate:
            channels.append(DropOuts(options.dropout_rate, options.seed, self.ids, self.model.rounds))
        if self.attackers is not None:
            channels.append(self.attackers)
        return channels + [setting.open(self) for setting in (options.compression, options.privacy) if setting]

    def plan(self, rounds: int) -> list[str]:
        """Get the channels ready for a run of ``rounds`` in all. Returns what they have to tell the user."""
        self.model.trainer.max_rounds = rounds
        return [note for channel in self.channels if (note := channel.plan(rounds))]

    def run_round(self) -> dict[str, Any]:
        """Run the next round and return its figures. Clients' changes are committed together, or not at all."""
        stats = self._exchange.stats = RoundStats()
        before, self.server.logged = dict(self.server.state), {}
        kept = [dict(channel.state) for channel in self.channels]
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
            for channel, state in zip(self.channels, kept, strict=True):
                channel.state = state
            raise
        finally:
            self.model.rounds.running = self.interruption.deferred = False
        self.population.store.commit(stats.visits if self.population.has_state else ())
        self.model.rounds.completed += 1
        self.stopped = self.stopped | set(stats.stopped)
        figures: dict[str, Any] = {"bytes_up": stats.bytes_up, "bytes_down": stats.bytes_down}
        figures |= {f"train/{name}": stats.sums[name] / count for name, count in stats.counts.items() if count}
        figures["trained_samples"] = stats.counts["loss"]
        if self.options.dropout_rate:
            figures["dropped_clients"] = stats.dropped
        if self._exchange.skips_divergence:
            figures["skipped_clients"] = len(stats.diverged)
        return figures | self.server.logged

    def channel_figures(self) -> dict[str, float]:
        """What the channels add to the last round's figures, such as ε. Like a score, it may take a while."""
        return {name: value for channel in self.channels for name, value in channel.figures().items()}

    def state_dict(self) -> SimulationState:
        """The state after the last round. The server's is a copy; the clients' store is the one in use."""
        store, server = self.population.store, pack(self.server.state, "server")
        for channel in self.channels:
            server |= pack(channel.state, channel.name) if channel.state else {}
        others = {
            "pool": self.population.pool,
            "stopped": sorted(self.stopped),
            "plain": self.runtime.selector.given_up,
        }
        server |= pack(others, "modules") if any(others.values()) else {}
        return {"round": self.round, "server": server, "owners": dict(store.owners), "clients": store}

    def load_state_dict(self, state: SimulationState, history: Sequence[Mapping[str, Any]]) -> None:
        """Take up ``state``. The learning rate's schedule is replayed from ``history``, which has a row a round."""
        self.model.rounds.completed = state["round"]
        self.server.state = unpack(state["server"], "server", self.model.layout.whole, self.ranks.device)
        for channel in self.channels:
            if channel.name in state["server"]:
                channel.state = unpack(state["server"], channel.name)
        if "modules" in state["server"]:
            others = unpack(state["server"], "modules")
            self.population.pool, self.stopped = others["pool"], set(others["stopped"])
            for path in others["plain"].keys() - self.runtime.selector.given_up.keys():
                self.runtime.selector.give_up(Fallback(others["plain"][path], path))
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
