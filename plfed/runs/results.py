"""Assembles ``summary.json`` and the rows of ``clients.csv``."""

import platform
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import lightning
import torch

from plfed import __version__
from plfed.backends.simulation import Simulation
from plfed.data.clients import outside_sites
from plfed.data.samples.fingerprint import fingerprint
from plfed.runs.checkpoint import Progress
from plfed.runs.folder import FORMAT_VERSION
from plfed.scoring.scoring import Scores
from plfed.utils.devices import determinism


def mean_of_last_rounds(history: Sequence[Mapping[str, Any]], rounds: int) -> dict[str, float]:
    """The ``test_last`` scores: absent unless each of the last ``rounds`` was tested."""
    rows = history[-rounds:] if rounds else []
    names = [
        name for name in (rows[-1] if rows else ()) if name.startswith("test/") and all(name in row for row in rows)
    ]
    return {f"test_last/{name.removeprefix('test/')}": statistics.fmean(row[name] for row in rows) for name in names}


def summarize(simulation: Simulation, progress: Progress, scores: Scores) -> dict[str, Any]:
    totals = {name: sum(row[name] for row in progress.history) for name in ("seconds", "bytes_up", "bytes_down")}
    choices = [own.runtime.selector.choice for own in simulation.each]
    tested = any(name.startswith("test/") for name in scores.overall)
    return {
        "format_version": FORMAT_VERSION,
        "algorithm": type(simulation.algorithm).__name__,
        "round": simulation.round,
        **scores.overall,
        **totals,
        **{name: value for channel in simulation.channels for name, value in channel.summary().items()},
        "clients": len(simulation.ids),
        "seed": simulation.options.seed,
        "fingerprint": simulation.data.fingerprint,
        **({"test_fingerprint": fingerprint(simulation.clients.test)} if tested else {}),
        "world_size": simulation.ranks.world.size,
        "device": simulation.ranks.device.type,
        "precision": simulation.model.precision.name,
        "deterministic": determinism(),
        "executor": ", ".join(dict.fromkeys(choice.executor.name for choice in choices)),
        "executor_reason": "; ".join(dict.fromkeys(choice.reason for choice in choices)),
        "plfed_version": __version__,
        "torch_version": str(torch.__version__),
        "lightning_version": lightning.__version__,
        "python_version": platform.python_version(),
    }


def client_rows(simulation: Simulation, progress: Progress, scores: Scores) -> "ClientRows":
    columns: dict[str, Sequence[Any]] = {"client": simulation.ids, "train_samples": simulation.sizes}
    if names := simulation.member_names():
        columns["member"] = [names[client] for client in simulation.ids]
    columns |= simulation.algorithm.aggregator.describe_clients(simulation.server)
    for channel in simulation.channels:
        columns |= channel.describe_clients()
    if simulation.site.attackers is not None:
        columns["corrupt"] = [int(client in simulation.site.attackers.clients) for client in range(len(simulation.ids))]
    if progress.skipped:
        columns["skipped_rounds"] = [" ".join(map(str, progress.skipped.get(client, ()))) for client in simulation.ids]
    if outside := outside_sites(simulation.clients):
        added: dict[str, Any] = {"client": outside, "train_samples": [0] * len(outside)}
        columns = {name: [*own, *added.get(name, [""] * len(outside))] for name, own in columns.items()}
    return ClientRows(columns, scores)


@dataclass
class ClientRows:
    """The rows of ``clients.csv``. They are made anew whenever they are read, as there may be millions."""

    columns: Mapping[str, Sequence[Any]]
    scores: Scores

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = (dict(zip(self.columns, values, strict=True)) for values in zip(*self.columns.values(), strict=True))
        return map(dict.__or__, rows, self.scores.rows(len(self.columns["client"])))
