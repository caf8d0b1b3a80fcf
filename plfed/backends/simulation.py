"""A simulated federation: the server and one site, on each rank."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor

from plfed.backends.ranks import RanksBackend
from plfed.client import ClientModule, Fallback
from plfed.cluster.ranks import Ranks
from plfed.core.algorithm import Algorithm
from plfed.core.options import Options
from plfed.core.packing import pack, unpack
from plfed.data import Clients, FederatedDataModule
from plfed.server.sampling import make_sampler
from plfed.server.server import Server
from plfed.site.site import Site
from plfed.site.store import ClientStore, Record


class SimulationState(TypedDict):
    """All that changes from round to round. ``clients`` is a store, or this rank's records to fill one with."""

    round: int
    server: Mapping[str, Tensor]
    owners: dict[int, int]
    clients: ClientStore | Iterable[tuple[int, Record]]


class Simulation:
    """Puts both ends together, and saves them as one. Every rank's server has the same state."""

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
        rate = make_sampler(options, len(clients.train)).rate
        self.site = Site(module, data, clients, algorithm, options, ranks, rate, folder, initial)
        self.model, self.runtime, self.ids, self.sizes = (
            self.site.model,
            self.site.runtime,
            self.site.ids,
            self.site.sizes,
        )
        with self.model.attached():
            self.server = Server(algorithm, RanksBackend(self.site), options)
            self.channels = self.server.channels
            if options.privacy is not None:  # It comes last, so that it bounds whatever the server decodes.
                self.channels.append(privacy := options.privacy.open(self))
                self.site.channels.append(privacy)

    @property
    def round(self) -> int:
        """The number of completed rounds."""
        return self.server.rounds.completed

    def go_to(self, completed: int, running: bool = False) -> None:
        for rounds in (self.server.rounds, self.model.rounds):
            rounds.completed, rounds.running = completed, running

    def plan(self, rounds: int) -> list[str]:
        """Get the channels ready for a run of ``rounds`` in all. Returns what they have to tell the user."""
        self.model.trainer.max_rounds = rounds
        return [note for channel in self.channels if (note := channel.plan(rounds))]

    def channel_figures(self) -> dict[str, float]:
        """What the channels add to the last round's figures, such as ε. Like a score, it may take a while."""
        return {name: value for channel in self.channels for name, value in channel.figures().items()}

    def state_dict(self) -> SimulationState:
        """The state after the last round. The server's is a copy; the clients' store is the one in use."""
        visits, server = self.site.visits, pack(self.server.state, "server")
        for channel in self.channels:
            server |= pack(channel.state, channel.name) if channel.state else {}
        others = {"pool": visits.pool, "stopped": sorted(self.server.stopped), "plain": self.runtime.selector.given_up}
        server |= pack(others, "modules") if any(others.values()) else {}
        return {"round": self.round, "server": server, "owners": dict(visits.store.owners), "clients": visits.store}

    def load_state_dict(self, state: SimulationState, history: Sequence[Mapping[str, Any]]) -> None:
        """Take up ``state``. The learning rate's schedule is replayed from ``history``, which has a row a round."""
        visits, selector = self.site.visits, self.runtime.selector
        self.go_to(state["round"])
        self.server.state = unpack(state["server"], "server", self.model.layout.whole, self.ranks.device)
        for channel in self.channels:
            if channel.name in state["server"]:
                channel.state = unpack(state["server"], channel.name)
        if "modules" in state["server"]:
            others = unpack(state["server"], "modules")
            visits.pool, self.server.stopped = others["pool"], set(others["stopped"])
            for path in others["plain"].keys() - selector.given_up.keys():
                selector.give_up(Fallback(others["plain"][path], path))
        if isinstance(clients := state["clients"], ClientStore):
            visits.store = clients
        else:
            visits.store.load(state["owners"], clients)
        self.site.advance(history[:-1])
