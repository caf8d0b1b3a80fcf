"""The simulated backend: every rank has the same server, and a site with its share of each request's clients."""

from dataclasses import replace
from typing import Any

from plfed.core.messages import Reply, Request, Spec
from plfed.site.site import Site


class RanksBackend:
    """Shares the clients out by size, and sums the ranks' replies in one flat reduction."""

    def __init__(self, *sites: Site) -> None:
        self._sites, self._site, self._requests = sites, sites[0], list[Request]()
        self.ids, self.sizes = self._site.ids, list(map(sum, zip(*(site.sizes for site in sites), strict=True)))
        self.specs = [Spec(site.model.layout.initial) for site in sites]

    def ask(self, question: str, *arguments: Any) -> Any:
        return self._site.answer(question, *arguments)

    def start(self, shared: list[str] | None) -> None:
        for site in self._sites:
            site.start(shared)

    def begin(self, round: int, history: list[dict[str, Any]]) -> None:
        for site in self._sites:
            site.begin(round, history, attach=len(self._sites) == 1)

    def submit(self, request: Request) -> None:
        self._requests.append(request)

    def collect(self) -> list[Reply]:
        requests, self._requests = self._requests, []
        return [reply for request in requests for site in self._sites for reply in self._replies(site, request)]

    def commit(self, clients: list[int]) -> None:
        for site in self._sites:
            site.commit([client for client in clients if site.sizes[client]])

    def abort(self) -> None:
        for site in self._sites:
            site.abort()

    def _replies(self, site: Site, request: Request) -> list[Reply]:
        """The uploads of all ranks in one reply, and then each rank's figures."""
        mine, totals = site.visits.share_training(request.clients), dict[str, Any]()
        if site.ranks.world.size == 1:
            site.interruption.check()
            reply, site.interruption.deferred = site.handle(request, mine), True
            return [reply]

        def work() -> tuple[Reply, dict[str, Any]]:
            """Integers travel with the reply, where they stay exact. An idle rank learns the others' shapes."""
            reply = site.handle(request, mine)
            totals.update({name: total for name, total in reply.totals.items() if "float" in reply.dtypes[name]})
            integers = {name: total for name, total in reply.totals.items() if name not in totals}
            return replace(reply, totals=integers), {name: (own.shape, own.dtype) for name, own in totals.items()}

        replies, forms = zip(*site.interruption.on_each(work), strict=True)
        site.interruption.deferred = True  # The server is about to act.
        zeros, fullest = site.model.layout.initial.params.new_zeros, max(replies, key=lambda reply: len(reply.dtypes))
        floats = {
            name: totals[name] if name in totals else zeros(shape, dtype=dtype)
            for name, (shape, dtype) in sorted(max(forms, key=len).items())
        }
        integers: dict[str, Any] = {name: sum(own.totals.get(name, 0) for own in replies) for name in fullest.totals}
        diverged = [client for reply in replies for client in reply.diverged]
        summed = Reply(request.clients, site.ranks.sum(floats) | integers, fullest.dtypes, fullest.parts, diverged)
        return [summed, *(replace(reply, clients=[], diverged=[]) for reply in replies)]
