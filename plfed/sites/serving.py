"""The server of real sites: an ordinary run, whose samples are blank, and whose rounds and scores are the sites'."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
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
from plfed.export.modules import info_of
from plfed.loop import FitLoop
from plfed.runs.checkpoint import find_checkpoint
from plfed.runs.folder import RunFolder
from plfed.runs.run import Run
from plfed.scoring.accumulation import REDUCTIONS, Column
from plfed.scoring.scoring import Scores, history_of
from plfed.sites import terms
from plfed.sites.messages import FINISHED, RETURN_SECONDS, SERVER
from plfed.sites.roster import Repeat, Roster, refusing


def serve(parts: Any, roster: Roster) -> dict[str, float]:
    """Run the federation of a model, data, algorithm and trainer to its end, and return its final scores."""
    model, data, algorithm, trainer = parts
    if roster.skips and algorithm.aggregator.needs_everyone:
        raise ValueError(f"{type(algorithm).__name__} needs every site in every round. Use `--on_absence wait`.")
    terms.refuse_simulated(parts, roster.skips)
    folder, trainer.checkpoint_every_n_rounds, trainer.run_dir = RunFolder(roster.folder), 1, roster.folder
    options = replace(trainer._options, privacy=None, executor="loop", seat={"name": SERVER})  # Sites keep accounts.
    blank = BlankData(data.batch_size, roster.gather())
    while True:
        checkpoint = find_checkpoint("last", folder.path, trainer.ranks)
        trainer._open = _Run.open(model, blank, algorithm, options, trainer.ranks, folder, checkpoint, training=True)
        try:
            return _Loop(trainer, roster)._fit()
        except Repeat as reason:
            logging.getLogger("plfed").info("Repeating the round, as %s.", reason)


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
        roster.terms |= {"seat": seat, "model": terms.describe_model(self.simulation)}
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
        history_of(self.simulation.runtime).directions |= {k.split("/", 2)[-1]: c.higher for k, c in columns.items()}
        return Scores.of(columns, ids, np.array([ids.index(site) for site in answers if answers[site]], int))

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
