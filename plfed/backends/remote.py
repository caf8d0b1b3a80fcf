"""The backend for sites that share no object with the server: all that passes is bytes, of JSON and safetensors."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from types import FunctionType
from typing import Any, Protocol

import safetensors.torch
import torch

from plfed.core.algorithm import Algorithm
from plfed.core.messages import Reply, Request
from plfed.core.packing import pack, unpack
from plfed.core.spec import Spec, Task
from plfed.core.weights import Part, map_state
from plfed.site.site import Site

SIMULATED = ("head_grad", "fit_pooled")


class Link(Protocol):
    """The way to one site, which passes each message to :func:`respond`."""

    def send(self, message: bytes) -> None: ...

    def receive(self) -> bytes: ...


def to_bytes(value: Any) -> bytes:
    return safetensors.torch.save(pack(value, "message"))


def from_bytes(data: bytes, whole: Part | None = None, device: torch.device | str = "cpu") -> Any:
    return unpack(safetensors.torch.load(data), "message", whole, device)


def respond(site: Site, algorithm: Algorithm, message: bytes) -> bytes:
    """A site's answer to one of the server's messages."""
    kind, *arguments = from_bytes(message, site.model.layout.whole, site.model.device)
    if kind == "describe":
        return to_bytes((site.ids, site.sizes, Spec(site.model.layout.initial).describe()))
    if kind == "request":
        request = Request(**arguments[0])
        return to_bytes(vars(site.handle(request, request.clients)))
    if kind in ("start", "begin", "commit", "abort"):
        return to_bytes(getattr(site, kind)(*arguments))
    if kind == "layers":
        return to_bytes(sorted(site.model.layout.whole.resolve(_layer_tests(algorithm)[arguments[0]]).names))
    if kind in SIMULATED:
        raise ValueError(f"A site does not answer `{kind}`.")
    answer = site.answer(kind, *arguments)
    return to_bytes(vars(answer) if isinstance(answer, Task) else answer)


class RemoteBackend:
    """The clients of the sites at ``links``, in that order. Each site has an ``algorithm`` like the server's."""

    def __init__(self, links: Sequence[Link], algorithm: Algorithm) -> None:
        self._links, self._algorithm, self._whole = links, algorithm, None
        ids, sizes, specs = zip(*self._tell_all(lambda _: ("describe",)), strict=True)
        self.ids, self.sizes = [client for own in ids for client in own], [size for own in sizes for size in own]
        ends = list(accumulate(map(len, ids)))
        self._spans = list(map(range, [0, *ends], ends))
        for own, spec in zip(ids, specs, strict=True):
            if to_bytes(spec) != to_bytes(specs[0]):
                raise ValueError(f"The model of {own[0]!r} differs from that of {ids[0][0]!r}, or starts elsewhere.")
        self.spec = Spec.from_description(specs[0], self._test_layers)
        self._whole, self._waiting = self.spec.initial.part, list[int]()

    def ask(self, question: str, *arguments: Any) -> Any:
        if question in SIMULATED:
            raise ValueError(
                f"{type(self._algorithm).__name__} uses `server.{question}`, which needs a module or data on the "
                "server. It runs in a simulation alone."
            )
        if question == "batches":
            return sum(self._tell_all(lambda _: (question,)))
        self._links[0].send(to_bytes((question, *arguments)))
        answer = from_bytes(self._links[0].receive(), self._whole)
        return Task(**answer) if question == "task" else answer

    def start(self, shared: list[str] | None) -> None:
        self._tell_all(lambda _: ("start", shared))

    def begin(self, round: int, history: list[dict[str, Any]]) -> None:
        self._tell_all(lambda _: ("begin", round, history))

    def submit(self, request: Request) -> None:
        """Each site gets its own clients alone, by their positions there."""
        for site, span in enumerate(self._spans):
            if rows := [row for row, client in enumerate(request.clients) if client in span]:
                own = replace(
                    request,
                    clients=[request.clients[row] - span.start for row in rows],
                    visits={client - span.start: n for client, n in request.visits.items() if client in span},
                    personal=map_state(request.personal, lambda tensor: tensor[rows]),
                )
                self._links[site].send(to_bytes(("request", vars(own))))
                self._waiting.append(site)

    def collect(self) -> list[Reply]:
        waiting, self._waiting, replies = self._waiting, [], []
        for site in waiting:
            replies.append(reply := Reply(**from_bytes(self._links[site].receive())))
            for clients in (reply.clients, reply.diverged, reply.stopped):
                clients[:] = [self._spans[site][client] for client in clients]
        return replies

    def commit(self, clients: list[int]) -> None:
        self._tell_all(
            lambda site: ("commit", [c - self._spans[site].start for c in clients if c in self._spans[site]])
        )

    def abort(self) -> None:
        self._waiting = []
        self._tell_all(lambda _: ("abort",))

    def _tell_all(self, message: Callable[[int], tuple[Any, ...]]) -> list[Any]:
        for site, link in enumerate(self._links):
            link.send(to_bytes(message(site)))
        return [from_bytes(link.receive(), self._whole) for link in self._links]

    def _test_layers(self, test: Callable[..., bool]) -> list[str]:
        if not (names := [name for name, own in _layer_tests(self._algorithm).items() if own is test]):
            raise ValueError("The sites cannot find this test on layers. Keep it as an attribute of the aggregator.")
        return self.ask("layers", names[0])


def _layer_tests(algorithm: Algorithm) -> dict[str, Any]:
    """The functions that a site's own algorithm holds or defines, by name. The server can name no other."""
    found: dict[str, Any] = {}
    for role, half in {"algorithm": algorithm, "aggregator": algorithm.aggregator}.items():
        defined = vars(sys.modules[where := type(half).__module__]).items()
        found |= {f"{where}.{name}": own for name, own in defined if getattr(own, "__module__", None) == where}
        found |= {f"{role}.{name}": own for name, own in vars(half).items()}
    return {name: own for name, own in found.items() if isinstance(own, FunctionType)}
