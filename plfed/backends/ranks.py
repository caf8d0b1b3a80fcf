"""The simulated backend: every rank has the same server, and a site with its share of each request's clients."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from plfed.core.messages import Reply, Request, Spec
from plfed.site.site import Site


class RanksBackend:
    """Shares the clients out by size, and sums the ranks' replies in one flat reduction."""

    def __init__(self, site: Site) -> None:
        self._site, self._ranks, self._requests = site, site.ranks, list[Request]()
        self.ids, self.sizes, self.specs = site.ids, site.sizes, [Spec(site.model.layout.initial)]
        self.start, self.commit, self.abort = site.start, site.commit, site.abort
        self.begin = partial(site.begin, attach=True)

    def ask(self, question: str, *arguments: Any) -> Any:
        return self._site.answer(question, *arguments)

    def submit(self, request: Request) -> None:
        self._requests.append(request)

    def collect(self) -> list[Reply]:
        requests, self._requests = self._requests, []
        return list(map(self._reply, requests))

    def _reply(self, request: Request) -> Reply:
        site, totals = self._site, dict[str, Any]()
        mine = site.visits.share_training(request.clients)
        if self._ranks.size == 1:
            site.interruption.check()
            reply, site.interruption.deferred = site.handle(request, mine), True
            return reply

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
        sums, counts = Counter[str](), Counter[str]()
        for reply in replies:
            sums.update(reply.sums)
            counts.update(reply.counts)
        return replace(
            fullest,
            totals=self._ranks.sum(floats) | integers,
            diverged=[client for reply in replies for client in reply.diverged],
            stopped=[client for reply in replies for client in reply.stopped],
            nbytes=sum(reply.nbytes for reply in replies),
            sums=dict(sums),
            counts=counts,
        )
