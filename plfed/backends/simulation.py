"""A simulated federation: the server and one site, on each rank."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, TypedDict

from torch import Tensor

from plfed.backends.ranks import RanksBackend
from plfed.backends.remote import Relay
from plfed.client import Fallback
from plfed.core.packing import pack, unpack
from plfed.core.weights import Weights
from plfed.server.server import Sampler, Server
from plfed.site.preparation import Setup
from plfed.site.site import Site
from plfed.site.store import ClientStore, Record


class SimulationState(TypedDict):
    """All that changes from round to round. ``clients`` is a store, or this rank's records to fill one with."""

    round: int
    server: Mapping[str, Tensor]
    owners: dict[int, int]
    clients: ClientStore | Iterable[tuple[int, Record]]


class Simulation:
    """Puts both ends together, and saves them as one. Every rank's server has the same state.

    Attributes:
        members: Where the clients' models differ, a simulation of each member's clients, by its name.
    """

    members: Mapping[str, "Simulation"] = {}
    member: Any = None

    def __init__(self, setup: Setup) -> None:
        self.module, self.data, self.clients, self.algorithm, self.options, self.ranks, *_ = setup
        algorithm, options, seat = setup.algorithm, setup.options, setup.options.seat or {}
        self.site = Site(setup, seat.get("rate") or Sampler(options, len(self.clients.train)).rate)
        self.model, self.runtime = self.site.model, self.site.runtime
        self.ids, self.sizes = self.site.ids, self.site.sizes
        if "shared" in seat:
            self.algorithm, options = copy(algorithm), replace(options, clients_per_round=None)
            self.algorithm.aggregator = Relay(algorithm.aggregator, seat["shared"])
        with self.model.attached():
            self.server = Server(self.algorithm, RanksBackend(self.site), options)
            self.channels = self.server.channels
            if options.privacy is not None:  # It comes last, so that it bounds whatever the server decodes.
                self.channels.append(privacy := options.privacy.open(self))
                self.site.channels.append(privacy)

    @property
    def round(self) -> int:
        """The number of completed rounds."""
        return self.server.round - self.model.rounds.running

    @property
    def each(self) -> list["Simulation"]:
        """The members' simulations, or else this one."""
        return list(self.members.values()) or [self]

    @property
    def global_model(self) -> Weights | None:
        return self.site.in_own_terms({"model": self.server.global_model})["model"]

    def member_names(self) -> dict[str, str]:
        """Each client's member, if there are any."""
        return {client: name for name, own in self.members.items() for client in own.member.ids}

    def initial_values(self) -> dict[str, Tensor]:
        """The tensors that the run started from; a member's under ``<member>/``."""
        found = {f"{name}/{key}": t for name, own in self.members.items() for key, t in own.initial_values().items()}
        return found or self.model.layout.values()

    def go_to(self, completed: int, running: bool = False) -> None:
        self.server.round = completed + running
        for own in self.each:
            own.model.rounds.current, own.model.rounds.running = completed + running, running

    def plan(self, rounds: int) -> list[str]:
        """Get the channels ready for a run of ``rounds`` in all. Returns what they have to tell the user."""
        for own in self.each:
            own.model.trainer.max_rounds = rounds
        return [note for channel in self.channels if (note := channel.plan(rounds))]

    def close(self) -> None:
        """End the workers that read data."""
        for own in self.each:
            own.runtime.loader.close()

    def state_dict(self) -> SimulationState:
        """The state after the last round. The server's is a copy; the clients' store is the one in use."""
        visits, server = self.site.visits, pack(self.server.state, "server")
        for channel in self.channels:
            server |= pack(channel.state, channel.name) if channel.state else {}
        for name, own in (self.members or {"": self}).items():
            stopped, plain = sorted(self.server.stopped), own.runtime.selector.given_up
            others = {"pool": own.site.visits.pool, "stopped": stopped, "plain": plain}
            server |= pack(others, f"modules {name}".strip()) if any(others.values()) else {}
        return {"round": self.round, "server": server, "owners": dict(visits.store.owners), "clients": visits.store}

    def load_state_dict(self, state: SimulationState, history: Sequence[Mapping[str, Any]]) -> None:
        """Take up ``state``. The learning rate's schedule is replayed from ``history``, which has a row a round."""
        self.go_to(state["round"])
        self.server.state = unpack(state["server"], "server", self.model.layout.whole, self.ranks.device)
        for channel in self.channels:
            if channel.name in state["server"]:
                channel.state = unpack(state["server"], channel.name)
        if not isinstance(store := state["clients"], ClientStore):
            self.site.visits.store.load(state["owners"], store)
            store = self.site.visits.store
        for name, own in (self.members or {"": self}).items():
            visits, selector = own.site.visits, own.runtime.selector
            if (key := f"modules {name}".strip()) in state["server"]:
                others = unpack(state["server"], key)
                visits.pool, self.server.stopped = others["pool"], set(others["stopped"])
                for path in others["plain"].keys() - selector.given_up.keys():
                    selector.give_up(Fallback(others["plain"][path], path))
            visits.store = store
            own.site.advance(history[:-1])
