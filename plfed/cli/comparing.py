"""``plfed compare``: lays a study out, trains what is missing and tabulates it."""

import logging
import multiprocessing
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plfed.checks import check_count
from plfed.cli.settings import Settings
from plfed.cli.training import fit_and_test
from plfed.runs.folder import new_run_folder
from plfed.study.folder import Trial, lay_out, study_lock
from plfed.study.results import Results
from plfed.study.runner import own_share, run_trials
from plfed.study.tables import Table
from plfed.trainer import FederatedTrainer

log = logging.getLogger("plfed")


def compare(
    planned: Sequence[tuple[Trial, dict[str, Any]]],
    trainer: FederatedTrainer,
    output: Path | None,
    metric: str | None,
    jobs: int,
    shard: str | None,
) -> bool:
    """Returns whether the table lacks a run that failed. With several ranks, all of them train each run."""
    share, options = own_share(shard), planned[0][1]["trainer"]
    if share != slice(None) and output is None:
        raise ValueError("The jobs that share a study need one folder. Set `--output`.")
    if check_count("jobs", jobs) > 1:
        if any(options[name] not in ("auto", 1) for name in ("devices", "num_nodes")):
            raise ValueError("With `--jobs`, each run has one device. Leave `--trainer.devices` and `num_nodes` unset.")
        trainer = FederatedTrainer(accelerator="cpu", devices=1)  # This process only waits.
    ranks = trainer.ranks
    folder = output or ranks.on_first(lambda: new_run_folder("study"))
    ranks.on_first(lambda: lay_out(folder, planned, metric))
    run_trials(folder, [trial for trial, _ in planned][share], _train, jobs, ranks)
    return ranks.on_first(lambda: _tabulate(folder))


def _train(folder: Path) -> None:
    settings = Settings.read(folder / "config.yaml")
    settings.options.trainer.run_dir = folder
    parts = settings.instantiate()
    parts.trainer.enable_progress_bar &= sys.stderr.isatty() and multiprocessing.parent_process() is None
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        fit_and_test(parts, "last")
    finally:
        log.setLevel(level)


def _tabulate(folder: Path) -> bool:
    with study_lock(folder):
        table = Table(Results(folder))
        table.write(folder)
    table.print()
    print(f"Wrote table.csv, table.md and table.tex in {folder}. `plfed report {folder}` draws the figures.")
    return any(entry.failures for entry in table.entries)
