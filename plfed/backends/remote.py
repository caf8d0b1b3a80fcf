"""What stands for the server at a real site, so that the site's folder is a whole run of one client."""

from collections.abc import Collection, Sequence

from plfed.core.algorithm import Aggregator
from plfed.core.uploads import Uploads
from plfed.core.weights import State
from plfed.server.server import Server


class Relay(Aggregator):
    """Repeats what the server last told the site, which is its state: the ``model``, and each kind of message."""

    privacy_levels: Collection[str] = ()

    def __init__(self, real: Aggregator, shared: list[str] | None) -> None:
        self._shared, self.privacy_levels = shared, real.privacy_levels if "privacy_levels" in vars(type(real)) else ()

    def initial_state(self, server: Server) -> State:
        return {} if self._shared is None else {"model": server.initial.select(server.initial.part.of(self._shared))}

    def message(self, server: Server) -> State:
        return server.state["message"]

    def personal_message(self, server: Server, clients: Sequence[int]) -> State:
        return server.state["personal"]

    def scoring_message(self, server: Server, clients: Sequence[int]) -> State:
        return server.state["scoring"]

    def newcomer_message(self, server: Server) -> State:
        if "newcomer" not in server.state:
            raise ValueError("This algorithm adapts new clients from the server's state, which a site does not hold.")
        return server.state["newcomer"]

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        raise ValueError("A site's run trains with its server alone. Continue it with `plfed join`.")
