"""A server and its sites in one process. They share no object, and all that passes between them is bytes."""

from collections import deque
from pathlib import Path
from types import SimpleNamespace

import torch

from plfed import FederatedTrainer
from plfed.sites.joining import Member
from plfed.sites.protocol import JOINED, from_bytes
from plfed.sites.serving import Roster, serve

EVERYTHING = ("personal", "statistics")


class Killed(BaseException):
    pass


def trainer_of(rounds=3, **options):
    return FederatedTrainer(rounds, accelerator="cpu", precision="64-true", enable_progress_bar=False, **options)


class Nearby:
    """Stands for the server's link. ``make(name)`` gives an end's model, data, algorithm and trainer.

    Attributes:
        before: Called with a site's name and a request before it gets that. If it returns true, the request is lost.
        after: Likewise with the request, once the site has answered. It may return other bytes to deliver.
        received: All bytes that have reached the server.
    """

    def __init__(self, make, names, allow=EVERYTHING, min_samples=1):
        self.make, self.kit, self.rights = make, SimpleNamespace(sites=list(names)), (allow, min_samples)
        self.before = self.after = lambda *_: None
        self.inbox, self.members, self.received, self.settings = deque(), {}, [], {}
        self._gradients = {}  # Whether they are on is each process's own.

    def start(self, name):
        """Start a site, or start it again with nothing but its folder."""
        Path(name).mkdir(exist_ok=True)
        self._gradients[name] = True
        back = SimpleNamespace(kit=SimpleNamespace(name=name), send=lambda _, reply: self._replies.append(reply))
        self.members[name] = Member(back, self.make(name), self.settings.get(name, {}), Path(name), *self.rights)
        self.inbox.append((name, JOINED))

    def serve(self, skips=False):
        Path("server").mkdir(exist_ok=True)
        self.inbox = deque((name, JOINED) for name in self.members)
        for name in self.kit.sites:
            if name not in self.members:
                self.start(name)
        *_, self.trainer = parts = self.make("server")
        return serve(parts, Roster(self, Path("server"), {}, 1e9, skips))

    def send(self, name, data):
        head, self._replies = from_bytes(data)[0] if data else {}, []
        if "kind" in head and self.before(name, head):
            return
        with torch.set_grad_enabled(self._gradients[name]):
            self.members[name].answer(bytes(data))
            self._gradients[name] = torch.is_grad_enabled()
        for reply in self._replies:
            other = self.after(name, head, reply) if "kind" in head else None
            if reply := reply if other is None else other:
                self.inbox.append((name, reply))
                self.received.append(reply)

    def receive(self, seconds):
        """Nothing comes by itself, so an empty inbox is as good as a long wait."""
        if not self.inbox:
            Nearby.clock += 2e9
        return self.inbox.popleft() if self.inbox else ("", None)

    clock = 0.0

    def opened(self, name, ckpt_path="last"):
        """A new trainer that has loaded a site's folder."""
        *parts, trainer = self.make(name)
        trainer.load(*parts, Path(name, "checkpoints").parent if ckpt_path == "last" else ckpt_path)
        return trainer
