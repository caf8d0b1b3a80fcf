"""A real site: it answers the server from its own config, code and data, and keeps a run folder of one client.

Each request names the one before it, or else the checkpoint that it builds on. A site that lacks the request before
says that it is lost, and the server repeats the round. So all that must outlive a process is its checkpoints.
"""

import hashlib
import logging
import math
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from plfed.core.messages import Request
from plfed.runs.checkpoint import checkpoint_name, find_checkpoint, list_checkpoints
from plfed.runs.folder import RunFolder
from plfed.runs.run import Run, prepare
from plfed.scoring.accumulation import COMPUTED, Column
from plfed.scoring.scoring import Scores, score
from plfed.sites import protocol
from plfed.sites.protocol import FINISHED, JOINED, LEFT, RETURN_SECONDS, SENT, SERVER, from_bytes, record, to_bytes
from plfed.utils.atomic import replace_file

log = logging.getLogger("plfed")


class Member:
    """One site, with its model, data, algorithm and trainer as ``parts``. No figure of under ``least`` rows leaves."""

    def __init__(self, link: Any, parts: Any, settings: Any, path: Path, allow: Collection[str], least: int) -> None:
        model, data, algorithm, self.trainer = parts
        self.link, self.name, self.settings, self.folder = link, link.kit.name, settings, RunFolder(path)
        self._options, kind, self._allow, self._least = self.trainer._options, type(algorithm), allow, least
        protocol.refuse_simulated(parts)
        reveals = (kind.reveals or ()) if kind.__module__.startswith("plfed.algorithms.") else vars(kind).get("reveals")
        if wanted := ", ".join(sorted({*(("personal", "statistics") if reveals is None else reveals)} - {*allow})):
            raise ValueError(f"{kind.__name__} sends more than shared weights. To agree, add `--allow '[{wanted}]'`.")
        data.site = self.name
        prepare(model, data, self._options.seed, self.trainer.ranks)
        described, counts = protocol.describe_data(data), [len(train := data.clients.train[self.name])]
        if "statistics" in (reveals or ()) and "classes" in algorithm.callback.needs:
            counts += data.target_reader()(train).unique(return_counts=True)[1].tolist()
        if min(counts) < least:
            raise ValueError(f"A statistic of {min(counts)} rows would be sent. Add rows, or lower `min_samples`.")
        splits = [split for split in ("val", "test") if getattr(data.clients, split) and not self._options.privacy]
        self._hello = {"settings": protocol.digest(settings), "size": len(train), "splits": splits, **described}
        self._last: dict[str, Any] = {"id": None, "kind": None}
        self._mark = path / FINISHED.format(self.trainer.max_rounds)
        self._open_run = partial(Run.open, model, data, algorithm)

    def attend(self) -> None:
        """Answer the server until the run is over. A site that has finished before waits only briefly for it."""
        online, deadline = False, time.monotonic() + RETURN_SECONDS
        log.info("%s is waiting for the server at %s.", self.name, self.link.kit.address)
        while self._last["kind"] != "finish" and (online or time.monotonic() < deadline or not self._mark.exists()):
            if not online:
                self.link.check_server()
            if (arrived := self.link.receive(5)[1]) in (JOINED, LEFT):
                log.info("Connected to the server." if (online := arrived == JOINED) else "Waiting for the server.")
            if arrived == JOINED or isinstance(arrived, bytes):
                self.answer(b"" if arrived == JOINED else arrived)

    def answer(self, data: bytes) -> None:
        """Do what a request asks; an empty one asks who the site is. Of an error, the server hears that alone."""
        if not data:
            return self._send({"kind": "hello", "body": self._hello})
        head, read = from_bytes(data)
        if why := protocol.contrast(self.settings, head["settings"], "the server") or head.get("refusal"):
            raise ValueError(f"{self.name} cannot join: {why}.")
        reply = self._last if head["id"] == self._last["id"] else {"kind": "lost", "id": head["id"], "body": {}}
        try:
            if reply is not self._last and head["after"] in (None, self._last["id"]):
                reply |= {"kind": "failed", "round": head["round"]}
                self._last = reply = reply | {"kind": head["kind"], "body": self._handle(head, read)}
        finally:
            self._send(reply)

    def _send(self, message: dict[str, Any]) -> None:
        """All that leaves the site passes here."""
        record(self.folder.path / SENT, self.name, message, data := to_bytes(message))
        self.link.send(SERVER, data)

    def _handle(self, head: dict[str, Any], read: Callable[..., Any]) -> dict[str, Any]:
        kind, round, base, most = head["kind"], head["round"], head["base"], self.trainer.max_rounds
        if kind not in ("train", "save", "finish", *self._hello["splits"]) or not base <= round <= most:
            raise ValueError(f"The server asks for {kind!r:.40} in round {round}, which is no part of this run.")
        if opens := head["after"] is None and (self._last["kind"], self._last.get("round")) != ("save", base):
            self._open(base, head)
        run, simulation, progress = self._run, self._run.simulation, self._run.progress
        work = (sent := read(simulation.model.layout.whole, simulation.model.device))["work"]
        progress.history[base:], simulation.server.state = sent["history"], sent.get("view", simulation.server.state)
        if opens and self._options.privacy:
            log.info("%s", *simulation.plan(most))
            self._save()  # A first round that is repeated must have the same secret.
        if kind == "train":
            return self._train(Request(**work | {"round": round, "clients": [0]}))
        if simulation.model.rounds.running:
            simulation.site.commit([0] if self._visits else [])
        simulation.go_to(round)
        simulation.site.advance(progress.history[: round - 1])
        if kind in ("val", "test"):
            columns = score(run.models(), kind, keep=work["keep"]).columns
            enough = len(getattr(simulation.clients, kind)[self.name]) >= self._least
            return {name: _sums(own) for name, own in columns.items() if enough}
        progress.stopped, progress.best_round = work["stopped"], work["best"]
        if round > base:
            run.models().check_for_divergence(progress.history[-1])
            if progress.stopped or round == most:
                run.models().end_training()
            self._save()
            log.info("Round %d/%d is saved.", round, most)
        if kind == "finish":
            scores = score(run.models(), "test", keep=True) if simulation.clients.test else Scores()
            self.folder.update_results(*run.results(scores))
            self._mark.touch()
        return simulation.server.channel_figures()

    def _open(self, base: int, head: dict[str, Any]) -> None:
        """Go back to the checkpoint of round ``base``, which is the last that the server has counted."""
        ranks, path, held = self.trainer.ranks, self.folder.checkpoints, list_checkpoints(self.folder.checkpoints)
        checkpoint = find_checkpoint(own, None, ranks) if (own := path / checkpoint_name(base)) in held else None
        newest, seat = checkpoint or find_checkpoint("last", path.parent, ranks), head["seat"] | {"name": self.name}
        self._uncounted = [other for other in held if other.name > own.name]
        is_foreign = newest and newest.identity.get("seat", {}).get("run") != seat["run"]
        if is_foreign or (base and not checkpoint) or len(self._uncounted) > 1:
            why = f"The server is at round {base}, so its folder or {path.parent} is lost, stale or another run's"
            raise ValueError(f"{why}. Restore it, or start afresh everywhere with another `--trainer.run_dir`.")
        if hasattr(self, "_run"):
            self._run.simulation.site.abort()
        self._run: Run = self._open_run(replace(self._options, seat=seat), ranks, self.folder, checkpoint, True)
        self._run.simulation.model.trainer.validates, self._saver = seat["validates"], cast(Any, None)
        if why := protocol.contrast(protocol.describe_model(self._run.simulation), head["model"], "the server"):
            raise ValueError(f"{self.name} has another model: {why}. Use the same code and versions.")

    def _train(self, request: Request) -> dict[str, Any]:
        simulation, site = self._run.simulation, self._run.simulation.site
        if request.task not in site.callback.tasks:
            raise ValueError(f"The server asks for {request.task!r:.40}, which is not among the callback's `tasks`.")
        if not simulation.model.rounds.running:
            self._visits = 0
            site.begin(request.round, self._run.progress.history)
            simulation.go_to(request.round - 1, running=True)
        for account in simulation.channels:
            account.deliver([0], request.message, request.personal, request.task)
        with site.model.attached():
            reply = site.handle(replace(request, visits={0: self._visits}), site.visits.share_training([0]))
        if self._options.privacy or min(reply.counts.values(), default=0) < self._least:
            reply.sums, reply.counts = {}, {}
        for account in simulation.channels:
            account.receive(cast(Any, None), request.message)
            self._release(f"{request.round}-{self._visits}", hashlib.sha256(to_bytes(vars(reply))).hexdigest())
        own = getattr(site.callback.initial_state(simulation.model.layout.initial).get("model"), "part", None)
        is_leak = own and ~own and any(own.names.intersection(names or ()) for names in reply.parts.values())
        if is_leak and "personal" not in self._allow:
            raise ValueError("The server's request would send personal weights. Nothing was sent.")
        self._visits += not reply.diverged
        return vars(reply)

    def _release(self, occasion: str, digest: str) -> None:
        """A round that is repeated has the same noise, so it may reveal nothing but the same reply."""
        (path := self.folder.path / "released" / occasion).parent.mkdir(exist_ok=True)
        if path.exists() and path.read_text() != digest:
            raise ValueError("ε covers no second reply to a round. Start afresh; on a GPU, with `deterministic` set.")
        replace_file(path, digest)

    def _save(self) -> None:
        while self._uncounted:
            shutil.rmtree(old := self.folder.checkpoints / ".old", ignore_errors=True)
            shutil.rmtree(self._uncounted.pop().rename(old))
        self._saver = self._saver or self._run.begin(self.trainer.config_text, goes_on=True)
        self._saver.save(self._run.progress, {})
        self.folder.write_metrics(self._run.progress.history)


def _sums(own: Column) -> list[Any]:
    """A site's score, its weight, whether higher is better, and the power of a mean or the reduction that pools it."""
    rule = {"mean": 1, COMPUTED: own.power}.get(own.reduction, own.reduction)
    return [float(own.values[0]) if len(own.values) else math.nan, float(own.weight), own.higher, rule]
