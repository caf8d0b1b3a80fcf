"""One exchange: the server's message goes to some clients, they work on their ranks, and their uploads come back."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plfed.core.algorithm import Algorithm
from plfed.core.channels import Channel, Transfer
from plfed.core.uploads import Collector, Uploads, count_upload
from plfed.core.weights import State, Weights, count_bytes, finite_rows, flatten_state, map_state
from plfed.server.sampling import PoissonSampler, Sampler
from plfed.site.population import Population, Visit


class DivergenceError(FloatingPointError):
    """An update was not finite. It reached neither the global model nor a checkpoint."""


@dataclass
class RoundStats:
    """What the exchanges of the current round came to, over all ranks."""

    bytes_up: int = 0
    bytes_down: int = 0
    dropped: int = 0
    exchanges: int = 0
    visits: Counter[int] = field(default_factory=Counter)
    diverged: list[int] = field(default_factory=list)
    stopped: list[int] = field(default_factory=list)
    sums: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)


class Exchange:
    """Carries out ``server.exchange``, and adds what it came to to :attr:`stats`.

    An upload passes through each of :attr:`channels` in turn.
    """

    def __init__(self, algorithm: Algorithm, population: Population, sampler: Sampler) -> None:
        self._nominal = sampler.count if isinstance(sampler, PoissonSampler) else None
        self._algorithm, self._population, self._ids = algorithm, population, population.ids
        self._model, self._options = population.runtime.model, population.options
        self.stats = RoundStats()
        self.channels: list[Channel] = []

    def __call__(self, clients: list[int], message: State, personal: State, task: str) -> Uploads:
        stats, aggregator = self.stats, self._algorithm.aggregator
        if len(set(clients)) < len(clients) or not all(0 <= client < len(self._ids) for client in clients):
            raise ValueError(f"An exchange needs distinct client indices below {len(self._ids)}, not {clients[:10]}.")
        stats.bytes_down += len(clients) * count_bytes(message) + count_bytes(personal)
        present, weighting = clients, aggregator.weighting
        for channel in reversed(self.channels):
            present, weighting = channel.deliver(present, message, personal, task), channel.weighting or weighting
        stats.dropped += len(clients) - len(present)
        mine = self._population.share_training(present)
        collector = Collector(clients, self._population.sizes, weighting, aggregator.stacked, aggregator.summed)
        rows = {client: row for row, client in enumerate(clients)}

        reports = self._population.interruption.on_each(
            lambda: self._work(mine, message, personal, rows, task, collector)
        )
        diverged = sorted(client for report in reports for client in report["diverged"])
        if diverged and not self.skips_divergence:
            names = ", ".join(repr(self._ids[client]) for client in diverged[:5])
            raise DivergenceError(
                f"In round {self._model.rounds.current}, the update of client {names} is not finite. Lower the "
                "learning rate, set `gradient_clip_val`, check that client's data, or set `on_divergence='skip'`."
            )
        answered = set(present) - set(diverged)
        self._population.interruption.deferred = True
        uploads = collector.finish(
            self._population.ranks, [report["header"] for report in reports], answered, self._model.layout.initial
        )
        for channel in self.channels:
            uploads = channel.receive(uploads, message)
        stats.exchanges += 1
        stats.visits.update(answered)
        stats.diverged += diverged
        for report in reports:
            stats.bytes_up += report["bytes"]
            stats.stopped += report["stopped"]
            stats.sums.update(report["sums"])
            stats.counts.update(report["counts"])
        return uploads

    @property
    def skips_divergence(self) -> bool:
        return self._options.on_divergence == "skip" or any(channel.skips_divergence for channel in self.channels)

    def _work(
        self, mine: list[int], message: State, personal: State, rows: dict[int, int], task: str, collector: Collector
    ) -> dict[str, Any]:
        """This rank's share of an exchange."""
        report: dict[str, Any] = {"bytes": 0, "diverged": [], "stopped": [], "sums": Counter(), "counts": Counter()}

        def work(visit: Visit) -> tuple[State, State]:
            sent = message | _take_rows(personal, [rows[client] for client in visit.members])
            return sent, _checked_upload(
                getattr(self._algorithm.callback, task)(visit.cohort, sent), len(visit.members)
            )

        for visit, (sent, upload) in self._population.visit(mine, self.stats.visits, work):
            members, cohort = visit.members, visit.cohort
            report["stopped"] += members if visit.stopped else []
            asked, nbytes = self._nominal or len(rows), count_upload(upload, self._algorithm.aggregator.sparse)
            transfer = Transfer(cohort, members, asked, self.stats.exchanges, sent, upload, nbytes, visit.memory)
            for channel in self.channels:
                channel.send(transfer)
            upload = transfer.upload
            kept = finite_rows(upload | {f"state {key}": value for key, value in cohort.state.items()}, len(members))
            self._population.stage(visit, kept)
            report["bytes"] += transfer.nbytes
            report["diverged"] += [client for client, keep in zip(members, kept, strict=True) if not keep]
            if good := [row for row, keep in enumerate(kept) if keep]:
                collector.add([members[row] for row in good], upload if all(kept) else _take_rows(upload, good))
            for name, (total, count) in visit.training.differentiate.totals(kept).items():
                report["sums"][name] += total
                report["counts"][name] += count
        return report | {"header": collector.header()}


def _take_rows(state: State, rows: list[int]) -> State:
    return map_state(state, lambda tensor: tensor[rows])


def _checked_upload(upload: Any, clients: int) -> State:
    if upload is None:
        return {}
    if not isinstance(upload, dict) or not all(isinstance(value, Tensor | Weights) for value in upload.values()):
        raise TypeError('An upload is a dict of tensors and weights, such as `{"model": w}`.')
    for name, tensor in flatten_state(upload).items():
        if tensor.shape[:1] != (clients,):
            raise ValueError(
                f"The upload {name!r} has shape {list(tensor.shape)}. Give it a row for each of {clients} clients."
            )
    return dict(upload)
