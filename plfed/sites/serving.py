"""The server of real sites: an ordinary run, whose samples are blank, and whose rounds and scores are the sites'."""

import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Subset

from plfed.backends.ranks import RanksBackend
from plfed.core.algorithm import Aggregator
from plfed.core.messages import Reply, Request
from plfed.core.weights import count_bytes, flatten_state, take_rows
from plfed.data import Clients, FederatedDataModule
from plfed.data.io.files import natural_key
from plfed.export.modules import info_of
from plfed.loop import FitLoop
from plfed.runs.checkpoint import find_checkpoint
from plfed.runs.folder import RunFolder
from plfed.runs.run import Run
from plfed.scoring.accumulation import REDUCTIONS, Column
from plfed.scoring.scoring import Scores
from plfed.sites import protocol
from plfed.sites.protocol import FINISHED, JOINED, LEFT, OVERSIZED, RECEIVED, RETURN_SECONDS, SERVER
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
        stored = protocol.from_bytes(self._file.read_bytes())[0] if self._file.exists() else {}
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
        replace_file(self._file, protocol.to_bytes({"run": self.run, "hellos": self.hellos}))
        return {name: self.hellos[name] for name in self.names}

    def ask(self, kind: str, round: int, work: Mapping[str, tuple[int, Any]]) -> dict[str, Any]:
        """Each site's answer to its ``work``, which comes with the checkpoint that it builds on."""
        before, pending, answers = dict(self.last), dict[str, bytes](), {}
        for name, (base, own) in work.items():
            self.last[name] = secrets.token_hex(16)
            head = {"kind": kind, "round": round, "base": base, "id": self.last[name], "after": before.get(name)}
            pending[name] = protocol.to_bytes(head | self.terms, own)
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
            found = protocol.from_bytes(arrived)[0]
            message = found | {"kind": str(found["kind"]), "body": dict(found["body"])}
            protocol.record(self.folder / RECEIVED, name, message, arrived)
            why = message["kind"] == "hello" and self._objection(name, message["body"])
        self.away.discard(name)
        if why or message["kind"] == "failed":
            log.warning("%s cannot take part: %s.", name, why or "it has failed, and its own output says why")
            self.link.send(name, protocol.to_bytes(self.terms | {"refusal": why})) if why else None
        elif message["kind"] == "hello":
            if name not in self.online:
                log.info("%s has joined: %d of %d are here.", name, len(self.online) + 1, len(self.names))
            self.hellos.setdefault(name, message["body"])
            self.online.add(name)
            self.link.send(name, pending[name]) if name in pending else None
        return name, message

    def _objection(self, name: str, hello: dict[str, Any]) -> str:
        if hello["settings"] != protocol.digest(self.terms["settings"]):
            return "its config or its version of plfed is not the server's"
        if type(hello["size"]) is not int or hello["size"] < 1 or not {*hello["splits"]} <= {"val", "test"}:
            raise ValueError("its size or its splits are malformed")
        if len(self.hellos) < len(self.names):
            self.hellos.pop(name, None)
        if (size := self.hellos.get(name, hello)["size"]) != hello["size"]:
            return f"it began this run with {size} training samples. Restore them, or start afresh everywhere"
        found = (protocol.contrast(hello["task"], theirs["task"], other) for other, theirs in self.hellos.items())
        return next((f"{why}. Give all the same columns and classes, as by one `schema`" for why in found if why), "")


def serve(parts: Any, roster: Roster) -> dict[str, float]:
    """Run the federation of a model, data, algorithm and trainer to its end, and return its final scores."""
    model, data, algorithm, trainer = parts
    if roster.skips and algorithm.aggregator.needs_everyone:
        raise ValueError(f"{type(algorithm).__name__} needs every site in every round. Use `--on_absence wait`.")
    protocol.refuse_simulated(parts, roster.skips)
    folder, trainer.checkpoint_every_n_rounds, trainer.run_dir = RunFolder(roster.folder), 1, roster.folder
    options = replace(trainer._options, privacy=None, executor="loop", seat={"name": SERVER})  # Sites keep accounts.
    blank = BlankData(data.batch_size, roster.gather())
    while True:
        checkpoint = find_checkpoint("last", folder.path, trainer.ranks)
        trainer._open = _Run.open(model, blank, algorithm, options, trainer.ranks, folder, checkpoint, training=True)
        try:
            return _Loop(trainer, roster)._fit()
        except Repeat as reason:
            log.info("Repeating the round, as %s.", reason)


class BlankData(FederatedDataModule):
    """Zeros in place of the sites' samples. The server builds and inspects the model on them, and trains nothing."""

    def __init__(self, batch_size: int | None, hellos: Mapping[str, Any]) -> None:
        super().__init__(batch_size)
        train = {name: Subset(cast(Any, {0: own["sample"]}), [0] * own["size"]) for name, own in hellos.items()}
        held = ({name: train[name] for name in train if split in hellos[name]["splits"]} for split in ("val", "test"))
        self.clients, self.info = Clients(train, *held), info_of({"info": next(iter(hellos.values()))["task"]})
        self.setup = lambda stage="fit": None  # type: ignore[method-assign]

    def split_with(self, split: Any) -> None:
        self._batch_rule = split


class _Run(Run):
    def models(self, client: str | None = None, new: bool = False) -> Any:
        """Each site ends and checks its own model."""
        ends = {"end_training": lambda: None, "check_for_divergence": lambda _: None}
        return SimpleNamespace(simulation=self.simulation, outside=(), **ends)


class SitesBackend(RanksBackend):
    """Sends each site its part of a request. What only a module can tell, the server's own answers."""

    def __init__(self, run: Run, roster: Roster, is_private: bool) -> None:
        super().__init__(run.simulation.site)
        self._simulation, self._history, self._roster = run.simulation, run.progress.history, roster
        self.commit = lambda _: self._site.commit([])  # type: ignore[assignment]
        self._visited, self._is_private = set[str](), is_private

    def ask(self, question: str, *arguments: Any) -> Any:
        if question == "fit_pooled":
            raise ValueError("Pooled training needs all samples in one place. Simulate it with `plfed fit`.")
        return super().ask(question, *arguments)

    def go_on(self) -> None:
        """Build on the rounds so far, which are saved, with the sites that are there."""
        self._saved, self._told, self._roster.last = len(self._history), set[str](), {}
        self.absent = set(self._roster.away)

    def ask_each(self, kind: str, work: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        """The answers of the sites that are there. Each builds on the last round that it has taken part in."""
        asked, round = {}, self._simulation.server.round
        for name in (name for name in work if name not in self.absent):
            base = next((r for r in range(self._saved, 0, -1) if f"absent/{name}" not in self._history[r - 1]), 0)
            asked[name] = base, (own := {"work": work[name], "history": self._history[base:]})
            if self._is_private and not base if kind == "train" else round > base and name not in self._told:
                own["view"] = self._view(name, kind == "train")
        self._told |= asked.keys() if kind != "train" else set()
        self.absent |= asked.keys() - (answers := self._roster.ask(kind, round, asked)).keys()
        return answers

    def _view(self, name: str, plans: bool) -> dict[str, Any]:
        """What a site needs for its own model, or to plan its privacy, which is never the server's whole state."""
        server, rule, own = self._simulation.server, self._simulation.algorithm.aggregator, [self.ids.index(name)]
        view = {"message": rule.message(server), "scoring": rule.scoring_message(server, own)}
        if type(rule).newcomer_message is Aggregator.newcomer_message or name not in self._visited:
            view["newcomer"] = rule.newcomer_message(server)
        return view | {"model": server.global_model, "personal": rule.personal_message(server, own) if plans else {}}

    def collect(self) -> list[Reply]:
        request, replies, forms = self._requests.pop(), [], defaultdict(list)
        rows = {self.ids[client]: take_rows(request.personal, [row]) for row, client in enumerate(request.clients)}
        work = {name: vars(replace(request, clients=[0], visits={}, personal=own)) for name, own in rows.items()}
        for name, answer in self.ask_each("train", work).items():
            with refusing(name, "upload"):
                replies.append(reply := self._checked(Reply(**answer), request, self.ids.index(name)))
            if not reply.diverged:
                self._visited.add(name)
                forms[str({key: (reply.dtypes[key], *own.shape) for key, own in reply.totals.items()})].append(name)
        if len(forms) > 1:
            (odd, names), *_, (usual, others) = sorted(forms.items(), key=lambda pair: len(pair[1]))
            raise ValueError(f"Refused {names[0]}'s upload: it holds {odd}, where that of {others[0]} holds {usual}.")
        return replies

    def _checked(self, reply: Reply, request: Request, client: int) -> Reply:
        initial, expected = self.specs[0].initial, dict[str, Any]()
        for key, names in reply.parts.items():
            form = flatten_state({key: reply.totals[key] if names is None else initial.select(initial.part.of(names))})
            rows = (1,) if key in request.stacked else ()
            expected |= {name: (*rows, *own.shape[len(rows) * (names is None) :]) for name, own in form.items()}
        if expected != (found := {name: tuple(own.shape) for name, own in reply.totals.items()}):
            raise ValueError(f"it holds {found}, not {expected}")
        for name, total in reply.totals.items():
            dtype = initial.params.dtype if reply.parts.get(name) else getattr(torch, reply.dtypes[name])
            if total.dtype != (dtype if dtype.is_floating_point else torch.float64) or not total.isfinite().all():
                raise ValueError(f"its {name} is not finite, or not in {dtype}")
            reply.totals[name] = total.to(initial.params.device if dtype.is_floating_point else "cpu")
        sums, counts = {k: float(v) for k, v in reply.sums.items()}, {k: int(reply.counts[k]) for k in reply.sums}
        flags = [client] * bool(reply.diverged), [client] * bool(reply.stopped)
        return Reply([client], reply.totals, reply.dtypes, reply.parts, *flags, int(reply.nbytes), sums, counts)


class _Loop(FitLoop):
    """The sites save a round before the server does, so they hold every round that the server counts."""

    def __init__(self, trainer: Any, roster: Roster) -> None:
        super().__init__(trainer, trainer._run, trainer._loggers, trainer.config_text)
        server, self.roster = self.simulation.server, roster
        seat = {"run": roster.run, "rate": server.sampler.rate, "steps": server.epoch_steps}
        seat |= {"validates": trainer.validates, "shared": (own := server.global_model) and sorted(own.part.names)}
        roster.terms |= {"seat": seat, "model": protocol.describe_model(self.simulation)}
        roster.link.limit = 16 * (server.initial.nbytes + count_bytes(server.state)) + 2**26
        self.sites = server._backend = SitesBackend(self.run, roster, trainer._options.privacy is not None)

    def _train_round(self) -> None:
        self.sites.go_on()
        super()._train_round()

    def _call(self, hook: str, *arguments: Any) -> None:
        super()._call(hook, *arguments)
        if hook == "on_round_end":
            spent = [own["epsilon"] for own in self._tell("save").values() if isinstance(own.get("epsilon"), float)]
            self.progress.history[-1] |= {f"absent/{name}": 1 for name in sorted(self.sites.absent)}
            self.progress.history[-1] |= {"epsilon": max(spent)} if spent else {}

    def _tell(self, kind: str) -> dict[str, Any]:
        stopped = self.progress.stopped or len(self.simulation.server.stopped) == len(self.roster.names)
        work = {name: {"stopped": stopped, "best": self.progress.best_round} for name in self.roster.names}
        return self.sites.ask_each(kind, work)

    def _score(self, split: str, keep: bool = False) -> Scores:
        ids, found, held = self.simulation.ids, defaultdict(list), getattr(self.simulation.clients, split)
        for site, answer in (answers := self.sites.ask_each(split, {name: {"keep": keep} for name in held})).items():
            with refusing(site, "scores"):
                for name, (value, weight, higher, rule) in answer.items():
                    if not name.startswith(f"{split}/") or rule not in (0, 1, 2, *REDUCTIONS):
                        raise ValueError(f"{name} is no score")
                    found[name].append((ids.index(site), float(value), float(weight), higher, rule))
        columns = {name: _pooled(*map(np.array, zip(*entries, strict=True))) for name, entries in found.items()}
        self.simulation.runtime.directions |= {k.split("/", 2)[-1]: c.higher for k, c in columns.items()}
        return Scores(columns, ids, [ids.index(site) for site in answers if answers[site]])

    def _finish(self) -> dict[str, float]:
        scores, mark = dict[str, float](), self.roster.folder / FINISHED.format(self.trainer.max_rounds)
        self.sites.go_on()
        if mark.exists():
            self.roster.timeout = min(self.roster.timeout, RETURN_SECONDS)
        else:
            scores, tested = super()._finish(), self._score("test", keep=True)
            RunFolder(self.roster.folder).update_results(*self.run.results(tested))
            scores |= tested.overall
            mark.touch()
        self.sites.go_on()
        self._tell("finish")
        return scores


def _pooled(clients: Any, values: Any, weights: Any, higher: Any, rules: Any) -> Column:
    """One score from each site's value. That of all samples is known where it is a mean, a sum or an extreme."""
    defined, rule, pooled = ~np.isnan(values), rules.tolist()[0], None
    if len(own := values[defined]) and rule in (1, 2):
        pooled = float(np.average(own**rule, weights=weights[defined]) ** (1 / rule))
    elif len(own) and rule:
        pooled = float(REDUCTIONS[rule].reduce(own))
    return Column(clients[defined], own, higher.tolist()[0], pooled, len(values) - len(own))
