"""A run that is open: its simulation, its folder, how far it has come, and its results."""

import platform
import statistics
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import lightning
import torch
import yaml

from plfed import __version__
from plfed.backends.group import GroupSimulation, is_group
from plfed.backends.simulation import Simulation
from plfed.client import ClientModule
from plfed.cluster.ranks import Ranks
from plfed.core.algorithm import Algorithm
from plfed.core.options import Options
from plfed.data import FederatedDataModule
from plfed.data.clients import outside_sites
from plfed.data.leaks import report_leaks
from plfed.data.samples.contents import fingerprint
from plfed.runs.checkpoint import FORMAT_VERSION, Checkpoint, Progress, Saver
from plfed.runs.folder import PYTHON_NOTE, RunFolder
from plfed.runs.identity import check_same_run, identify
from plfed.runs.migration import Migration, migrate_server
from plfed.scoring.client_models import ClientModels
from plfed.scoring.output_formats import check_default_loss
from plfed.scoring.scoring import Scores, score
from plfed.site.preparation import Setup, adopt_state, build_model, prepare_data
from plfed.utils.configured import describe
from plfed.utils.devices import determinism


@dataclass
class Run:
    simulation: Simulation
    folder: RunFolder | None
    progress: Progress = field(default_factory=Progress)
    checkpoint: Checkpoint | None = None
    callback_states: dict[str, Any] = field(default_factory=dict)
    newcomers: ClientModels | None = None
    migration: Migration = field(default_factory=Migration)
    scored_in: dict[str, RunFolder] = field(default_factory=dict)

    @classmethod
    def open(
        cls,
        model: ClientModule,
        data: FederatedDataModule,
        algorithm: Algorithm,
        options: Options,
        ranks: Ranks,
        folder: RunFolder | None,
        checkpoint: Checkpoint | None,
        training: bool,
    ) -> "Run":
        """Set a run up, at its start or at ``checkpoint``. Only a run that trains spills into its folder."""
        if checkpoint is None:
            migration = Migration.of_new_run(folder.path if folder else None)
            stored = describe(options) | {"algorithm": describe(algorithm)}
        else:
            migration = Migration.of_run(checkpoint.identity)
            stored = checkpoint.identity["fixed"] | checkpoint.identity["advisory"]
        if checkpoint is not None and (seat := checkpoint.identity.get("seat")) and options.seat is None:
            if training or "shared" not in seat:
                why = "This run is of real sites"
                raise ValueError(f"{why}. `serve` and `join` continue it, and its models are theirs.")
            options, data.site = replace(options, seat=seat), seat["name"]
        migration.attributes(model)
        migration.attributes(data, checkpoint and checkpoint.data_state())
        algorithm = migration.arguments(algorithm, stored["algorithm"])
        options = migration.arguments(options, stored, "FederatedTrainer")
        migration.attributes(algorithm)
        if checkpoint is not None and type(data).__name__ == checkpoint.identity["data_class"]:
            data.read_as_stored(checkpoint.data_state())
        if checkpoint is not None and not training:
            adopt_state(data, checkpoint.identity["data_class"], checkpoint.data_state())
        data.keep_text(model.reads_text)
        prepare(model, data, options.seed, ranks := ranks.mesh)
        if checkpoint is None and folder is not None:  # Without one, a trainer is barebones and prints nothing.
            ranks.on_first(lambda: report_leaks(data.clients))
        scratch = folder.path if folder is not None and training else None
        initial = None if checkpoint is None else checkpoint.initial()
        simulation = _simulate(model, data, algorithm, options, ranks, scratch, initial)
        if checkpoint is None:
            for own in simulation.each:
                check_default_loss(own)
            return cls(simulation, folder, migration=migration)
        changes = check_same_run(checkpoint.identity, simulation, training)
        progress = checkpoint.progress()
        simulation.load_state_dict(checkpoint.simulation_state(ranks), progress.history)
        for channel in simulation.channels if changes else ():
            channel.branch(changes)
        migrate_server(simulation.server.state)
        states = checkpoint.callback_states(simulation.model.layout.whole)
        return cls(simulation, folder, progress, checkpoint, states, migration=migration)

    def with_objects(self, model: ClientModule, data: FederatedDataModule) -> "Run":
        """This run, on another instance of its model or its data."""
        old = self.simulation
        model = old.module if model is old.model.module else model
        if model is old.module and data is old.data:
            return self
        self.migration.attributes(model)
        self.migration.attributes(data)
        if data is not old.data and type(data) is type(old.data):
            data.read_as_stored(old.data.state_dict())
        data.keep_text(model.reads_text)
        prepare(None if model is old.module else model, data, old.options.seed, old.ranks)
        new = _simulate(model, data, old.algorithm, old.options, old.ranks, None, old.initial_values())
        check_same_run(identify(old), new, training=False)
        new.load_state_dict(old.state_dict(), self.progress.history)
        return Run(new, self.folder, self.progress)

    def models(self, client: str | None = None, new: bool = False) -> ClientModels:
        """The trained clients' models; or the adapted clients', if ``new`` or if only they include ``client``."""
        if new and self.newcomers is None:
            raise ValueError("There are no new clients yet. Call `adapt` first.")
        if self.newcomers and (new or (client not in self.simulation.clients.train and client in self.newcomers.ids)):
            return self.newcomers
        return ClientModels(self.simulation)

    def begin(self, config: str | None, goes_on: bool) -> Saver:
        """Bring the folder in line with the checkpoint that training starts from, if any."""
        assert self.folder is not None
        folder, identity = self.folder, identify(self.simulation) | {"revision": self.migration.revision}
        config = config and self.migration.config_text(config)
        saver = Saver(folder.checkpoints, self.simulation, identity, self.checkpoint)
        settings = identity["fixed"] | identity["advisory"]
        text = config or PYTHON_NOTE + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        self.simulation.ranks.on_first(lambda: folder.start(text, self.progress.scored, goes_on))
        self.simulation.ranks.on_first(saver.prepare_folder)
        return saver

    def score(self, split: str, last_rounds: int) -> dict[str, float]:
        """Score a split, and add the scores to the folder if it can be written."""
        require_split(self.simulation, split)
        scores = score(self.models(), split, keep=True)
        self.simulation.close()
        if split == "test":
            scores.overall |= mean_of_last_rounds(self.progress.history, last_rounds)

        def record() -> None:
            try:
                if split in self.scored_in:
                    self.scored_in[split].update_results(*self.results(scores))
                elif self.folder is not None:
                    self.scored_in[split] = self.folder.add_results(*self.results(scores))
            except OSError as error:
                warnings.warn(f"The scores are not saved in the run's folder: {error}.", stacklevel=1)

        self.simulation.ranks.on_first(record)
        return scores.overall

    def results(self, scores: Scores) -> tuple[dict[str, Any], Iterable[dict[str, Any]]]:
        """What goes into ``summary.json`` and ``clients.csv``."""
        simulation, history = self.simulation, self.progress.history
        totals = {name: sum(row[name] for row in history) for name in ("seconds", "bytes_up", "bytes_down")}
        choices = [own.runtime.selector.choice for own in simulation.each]
        tested = any(name.startswith("test/") for name in scores.overall)
        summary = {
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
        return summary, ClientRows(simulation, self.progress.skipped, scores)


def require_split(simulation: Simulation, split: str) -> None:
    if not getattr(simulation.clients, split):
        hint = "Set its `val_fraction`, or give it `val`" if split == "val" else "Give it `test`"
        raise ValueError(f"The data has no {split} split. {hint} datasets.")


def _simulate(model: ClientModule, data: FederatedDataModule, *others: Any) -> Simulation:
    return (GroupSimulation if is_group(model, data) else Simulation)(Setup(model, data, data.clients, *others))


def prepare(model: ClientModule | None, data: FederatedDataModule, seed: int, ranks: Ranks) -> None:
    with ranks.without_timeout():  # One rank may download or build a cache for a long time.
        prepare_data(data, seed, ranks)
        if model is not None and not is_group(model, data):
            ranks.on_first(model.prepare_data)
            ranks.on_each(lambda: build_model(model, data, seed))


def mean_of_last_rounds(history: Sequence[Mapping[str, Any]], rounds: int) -> dict[str, float]:
    """The ``test_last`` scores: absent unless each of the last ``rounds`` was tested."""
    rows = history[-rounds:] if rounds and history else [{}]
    names = [name for name in rows[-1] if name.startswith("test/") and all(name in row for row in rows)]
    return {f"test_last/{name.removeprefix('test/')}": statistics.fmean(row[name] for row in rows) for name in names}


class ClientRows:
    """The rows of ``clients.csv``. They are made anew whenever they are read, as there may be millions."""

    def __init__(self, simulation: Simulation, skipped: Mapping[str, list[int]], scores: Scores) -> None:
        columns: dict[str, Sequence[Any]] = {"client": simulation.ids, "train_samples": simulation.sizes}
        if names := simulation.member_names():
            columns["member"] = [names[client] for client in simulation.ids]
        columns |= simulation.algorithm.aggregator.describe_clients(simulation.server)
        for channel in simulation.channels:
            columns |= channel.describe_clients()
        if (attackers := simulation.site.attackers) is not None:
            columns["corrupt"] = [int(client in attackers.clients) for client in range(len(simulation.ids))]
        if skipped:
            columns["skipped_rounds"] = [" ".join(map(str, skipped.get(client, ()))) for client in simulation.ids]
        if outside := outside_sites(simulation.clients):
            added: dict[str, Any] = {"client": outside, "train_samples": [0] * len(outside)}
            columns = {name: [*own, *added.get(name, [""] * len(outside))] for name, own in columns.items()}
        self.columns, self.scores = columns, scores

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = (dict(zip(self.columns, values, strict=True)) for values in zip(*self.columns.values(), strict=True))
        return map(dict.__or__, rows, self.scores.rows(len(self.columns["client"])))
