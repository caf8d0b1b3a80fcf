"""A run that is open: its simulation, its folder and how far it has come."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from plfed.client import ClientModule
from plfed.data import FederatedDataModule
from plfed.engine.options import Options
from plfed.engine.preparation import adopt_state, build_model, prepare_data
from plfed.engine.protocol import Algorithm
from plfed.engine.ranks import Ranks
from plfed.engine.scoring import Scores
from plfed.engine.simulation import Simulation
from plfed.engine.trees import pack, unpack
from plfed.runs.checkpoint import Checkpoint, Progress, find_checkpoint, list_checkpoints
from plfed.runs.folder import RunFolder
from plfed.runs.identity import check_same_run, identify
from plfed.runs.results import client_rows, summarize
from plfed.runs.saving import Saver


@dataclass
class Run:
    simulation: Simulation
    folder: RunFolder | None
    progress: Progress = field(default_factory=Progress)
    checkpoint: Checkpoint | None = None
    callback_states: dict[str, Any] = field(default_factory=dict)
    homes: dict[int, str] = field(default_factory=dict)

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
        if checkpoint is not None and not training:
            adopt_state(data, checkpoint.identity["data_class"], checkpoint.data_state())
        prepare_data(data, options.seed, ranks)
        build_model(model, data, options.seed)
        scratch = folder.path if folder is not None and training else None

        initial = None if checkpoint is None else checkpoint.initial()
        simulation = Simulation(model, data, data.clients, algorithm, options, ranks, scratch, initial)
        if checkpoint is None:
            return cls(simulation, folder)
        check_same_run(checkpoint.identity, simulation, training)
        return cls(simulation, folder, checkpoint.progress, checkpoint, *checkpoint.restore(simulation))

    def with_objects(self, model: ClientModule, data: FederatedDataModule) -> "Run":
        """This run, on another instance of its model or its data."""
        old = self.simulation
        if model is old.model.module and data is old.data:
            return self
        prepare_data(data, old.options.seed, old.ranks)
        build_model(model, data, old.options.seed)
        new = Simulation(
            model, data, data.clients, old.algorithm, old.options, old.ranks, None, old.model.layout.values()
        )
        check_same_run(identify(old), new, training=False)
        new.server.state = unpack(pack(old.server.state, "server"), "server", new.model.layout.whole, old.ranks.device)
        new.round, new.population.store = old.round, old.population.store
        for row in self.progress.history[:-1]:
            new.schedule.advance(row)
        return Run(new, self.folder, self.progress)

    def begin(self, config: str | None) -> Saver:
        """Bring the folder in line with the checkpoint that training starts from, if any."""
        assert self.folder is not None
        folder, identity = self.folder, identify(self.simulation)
        saver = Saver(folder.checkpoints, self.simulation, identity, self.checkpoint, self.homes)
        if config is None:
            note = "# This run was started from Python. These are its settings; run that program to repeat it.\n"
            config = note + yaml.safe_dump(
                identity["fixed"] | identity["advisory"], sort_keys=False, allow_unicode=True
            )
        scored = self.progress.history[: -1 if self.progress.unscored else None]
        self.simulation.ranks.on_first(lambda: (saver.set_aside_damaged(), folder.start(config, scored)))
        return saver

    def results(self, scores: Scores) -> tuple[dict[str, Any], Sequence[dict[str, Any]]]:
        """The summary, and the clients' rows."""
        return summarize(self.simulation, self.progress, scores), client_rows(self.simulation, self.progress, scores)


def checkpoint_to_continue(ckpt_path: str | Path | None, folder: RunFolder, ranks: Ranks) -> Checkpoint | None:
    """The checkpoint that ``fit`` starts from, once it is sure that training in ``folder`` overwrites nothing."""
    checkpoint = None if ckpt_path is None else find_checkpoint(ckpt_path, folder.path, ranks)
    if checkpoint is None or checkpoint.path.resolve().parent != folder.checkpoints.resolve():
        if checkpoint is not None and ranks.on_first(lambda: bool(list_checkpoints(folder.checkpoints))):
            raise FileExistsError(
                f"{folder.path} holds a run already. Resume it from `last`, or choose another `run_dir`."
            )
        ranks.on_first(lambda: folder.check_vacant(restarting=ckpt_path == "last"))
    elif ckpt_path != "last":
        newest = find_checkpoint("last", folder.path, ranks)
        if newest is not None and newest.path.name != checkpoint.path.name:
            raise FileExistsError(
                f"Continuing from {checkpoint.path} would overwrite the later rounds of its run. Give its path with "
                "another `run_dir`, or resume from `last`."
            )
    return checkpoint
