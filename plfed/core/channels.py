"""What happens between the clients and the server, out of the algorithm's sight."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from plfed.core.uploads import Uploads
from plfed.core.weights import State, Weights
from plfed.utils.configured import Configured


@dataclass
class Transfer:
    """One cohort's uploads on their way to the server. A channel changes it in place.

    Attributes:
        members: The clients' indices.
        asked: The number of clients in the whole exchange; under Poisson sampling, which hides that, its mean.
        exchange: The exchange's position in its round, from 0.
        sent: What the server sent them.
        upload: What the server will get, with a row a client.
        nbytes: The size of all the rows on the wire.
        memory: What the channels keep on each client between its visits.
    """

    cohort: Any
    members: list[int]
    asked: int
    exchange: int
    sent: State
    upload: State
    nbytes: int
    memory: list[dict[str, Tensor]]

    def start_of(self, key: str) -> Weights | None:
        """The weights that both ends can measure the upload ``key`` from: those that were sent under that name."""
        start, weights = self.sent.get(key), self.upload[key]
        if isinstance(start, Weights) and isinstance(weights, Weights) and weights.part.names <= start.part.names:
            return start.select(weights.part)
        return None


class SiteChannel(Protocol):
    """A site's half of a stage between the clients and the server."""

    def send(self, transfer: Transfer) -> None:
        """Act on a cohort's uploads, before they leave."""


class SiteSetting(Protocol):
    def at_site(self, site: Any) -> SiteChannel: ...


class Channel:
    """The server's half of a stage between it and the clients. The base class lets everything through.

    Attributes:
        name: The key of its state in a checkpoint.
        state: What it keeps between rounds, the same on every rank. Replace its values; do not change them in place.
        weighting: How uploads are summed, in place of the aggregator's choice.
        skips_divergence: Whether an update that is not finite is left out, whatever ``on_divergence`` says.
    """

    name = "channel"
    weighting: str | None = None
    skips_divergence = False

    def __init__(self) -> None:
        self.state: State = {}

    def plan(self, rounds: int) -> str | None:
        """Get ready for a run of ``rounds`` in all, or refuse it. Returns what to tell the user, if anything."""
        return None

    def plan_adaptation(self, rule: Callable[..., Any], trained: Any) -> None:
        """Get ready for new clients that adapt by ``rule(cohort, message)``. ``trained`` is the run's own channel."""

    def branch(self, changes: list[str]) -> None:
        """The run continues from a checkpoint with these ``changes`` to its settings."""

    def deliver(self, clients: list[int], message: State, personal: State, task: str) -> list[int]:
        """Those of ``clients`` that get the server's message and answer it."""
        return clients

    def receive(self, uploads: Uploads, message: State) -> Uploads:
        """What the aggregator gets. Every rank calls this once an exchange, after the sum over ranks."""
        return uploads

    def figures(self) -> dict[str, float]:
        """The figures to add to the round's row of ``metrics.csv``."""
        return {}

    def depends_on(self) -> dict[str, Any]:
        """The other settings of the run that must not change on a resume, by name."""
        return {}

    def summary(self) -> dict[str, Any]:
        """The entries to add to ``summary.json``."""
        return {}

    def describe_clients(self) -> dict[str, Sequence[Any]]:
        """The columns to add to ``clients.csv``."""
        return {}


class ChannelSetting(Configured, ABC):
    """An argument of the trainer that puts a channel into each run.

    Attributes:
        poisson_sampling: Whether each client must join a round independently of the others.
        hides_clients: Whether one client's work must not depend on the others' sizes.
        covers_new_clients: Whether it also acts on the clients of ``adapt``.
    """

    poisson_sampling = hides_clients = covers_new_clients = False

    @abstractmethod
    def open(self, simulation: Any) -> Any:
        """Both halves of the channel, for a ``Simulation``. The place to refuse what cannot work."""
