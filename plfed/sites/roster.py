"""The sites as the server knows them: who they are, who is there, and the way to ask them."""

import logging
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plfed.data.io.files import natural_key
from plfed.sites import terms
from plfed.sites.messages import JOINED, LEFT, OVERSIZED, RECEIVED, from_bytes, record, to_bytes
from plfed.utils.atomic import replace_file

log = logging.getLogger("plfed")

_LATE = "{} did not answer within `--trainer.timeout`. Every whole round is saved: repeat the command to go on."


class Repeat(Exception):
    """A site has lost what it did in this round, so the server must go back to its checkpoint."""


@contextmanager
def refusing(site: str, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"Refused {site}'s {what}: {error!s:.300}. No round has counted it.") from None


class Roster:
    """Waits ``timeout`` seconds for a site. Then it stops; or if it ``skips``, the site is ``away`` until it speaks."""

    def __init__(self, link: Any, folder: Path, settings: dict[str, Any], timeout: float, skips: bool) -> None:
        self.link, self.folder, self.timeout, self.skips = link, folder, timeout, skips
        self.names, self._file = sorted(link.kit.sites, key=natural_key), folder / "sites.safetensors"
        stored = from_bytes(self._file.read_bytes())[0] if self._file.exists() else {}
        self.run = stored.get("run", secrets.token_hex(8))
        self.hellos = stored.get("hellos", {}) if any(folder.glob("checkpoints/round-*")) else {}
        if self.hellos and self.hellos.keys() != set(self.names):
            raise ValueError(f"{folder} is a run of the sites {list(self.hellos)}. Choose another `run_dir`.")
        self.terms, self.online, self.away, self.last = {"settings": settings}, set[str](), set[str](), dict[str, str]()

    def gather(self) -> dict[str, Any]:
        """What every site has said of itself."""
        deadline = time.monotonic() + self.timeout
        while missing := [name for name in self.names if name not in self.hellos]:
            if time.monotonic() > deadline:
                raise TimeoutError(_LATE.format(", ".join(missing)))
            self._receive({})
        replace_file(self._file, to_bytes({"run": self.run, "hellos": self.hellos}))
        return {name: self.hellos[name] for name in self.names}

    def ask(self, kind: str, round: int, work: Mapping[str, tuple[int, Any]]) -> dict[str, Any]:
        """Each site's answer to its ``work``, which comes with the checkpoint that it builds on."""
        before, pending, answers = dict(self.last), dict[str, bytes](), {}
        for name, (base, own) in work.items():
            self.last[name] = secrets.token_hex(16)
            head = {"kind": kind, "round": round, "base": base, "id": self.last[name], "after": before.get(name)}
            pending[name] = to_bytes(head | self.terms, own)
            if name in self.online:
                self.link.send(name, pending[name])
        deadline = (said := time.monotonic()) + self.timeout
        while pending and time.monotonic() < deadline:
            name, message = self._receive(pending)
            if (outcome := name in pending and message.get("id") == self.last[name] and message["kind"]) == "lost":
                raise Repeat(f"{name} was started again")
            if outcome == kind:
                answers[name], _ = message["body"], pending.pop(name)
            elif time.monotonic() > said + 30:
                log.info("Round %d is waiting for %s.", round, ", ".join(pending))
                said = time.monotonic()
        self.away |= pending.keys()
        if pending and kind != "finish":
            if not self.skips or len(self.away) == len(self.names):
                raise TimeoutError(_LATE.format(", ".join(pending)))
            log.warning("Going on without %s.", ", ".join(pending))
            if pending.keys() & before.keys():
                raise Repeat("a site has left in its middle")
        return {name: answers[name] for name in work if name in answers}

    def _receive(self, pending: Mapping[str, bytes]) -> tuple[str, dict[str, Any]]:
        name, arrived = self.link.receive(min(self.timeout, 1))
        if arrived == JOINED:
            self.link.send(name, b"")  # Its own greeting may have come before this end was ready.
        elif arrived == LEFT and name in self.online:
            log.info("%s has left.", name)
        if name not in self.names or arrived in (JOINED, LEFT):
            self.online.discard(name)
            return "", {}
        with refusing(name, "message"):
            if arrived == OVERSIZED:
                raise ValueError(f"it has more than {self.link.limit:,} bytes")
            message = (found := from_bytes(arrived)[0]) | {"kind": str(found["kind"]), "body": dict(found["body"])}
            record(self.folder / RECEIVED, name, message, arrived)
            why = message["kind"] == "hello" and self._objection(name, message["body"])
        self.away.discard(name)
        if why or message["kind"] == "failed":
            log.warning("%s cannot take part: %s.", name, why or "it has failed, and its own output says why")
            self.link.send(name, to_bytes(self.terms | {"refusal": why})) if why else None
        elif message["kind"] == "hello":
            if name not in self.online:
                log.info("%s has joined: %d of %d are here.", name, len(self.online) + 1, len(self.names))
            self.hellos.setdefault(name, message["body"])
            self.online.add(name)
            self.link.send(name, pending[name]) if name in pending else None
        return name, message

    def _objection(self, name: str, hello: dict[str, Any]) -> str:
        if hello["settings"] != terms.digest(self.terms["settings"]):
            return "its config or its version of plfed is not the server's"
        if type(hello["size"]) is not int or hello["size"] < 1 or not {*hello["splits"]} <= {"val", "test"}:
            raise ValueError("its size or its splits are malformed")
        if len(self.hellos) < len(self.names):
            self.hellos.pop(name, None)
        if (size := self.hellos.get(name, hello)["size"]) != hello["size"]:
            return f"it began this run with {size} training samples. Restore them, or start afresh everywhere"
        found = (terms.contrast(hello["task"], theirs["task"], other) for other, theirs in self.hellos.items())
        return next((f"{why}. Give all the same columns and classes, as by one `schema`" for why in found if why), "")
