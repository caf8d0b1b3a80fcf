"""``plfed compare``: lays a study out, trains what is missing and tabulates it."""

import math
from pathlib import Path

import yaml

from plfed.cli.settings import Parts, Settings
from plfed.study.configs import Config
from plfed.study.criteria import listed_metrics
from plfed.study.folder import Design, Planned
from plfed.study.running.conducting import open_study, ranks_for, run_trials, tabulate
from plfed.study.running.runner import own_share
from plfed.trainer import FederatedTrainer


class Configs:
    """The source of a study that was started on the command line."""

    def instantiate(self, entry: str, config: Config, run_dir: Path | None) -> Parts:
        settings = _parsed(config)
        settings.options.trainer.run_dir = run_dir
        return settings.instantiate()

    def complete(self, config: Config) -> Config:
        return _parsed(config).config


def _parsed(config: Config) -> Settings:
    return Settings.read(yaml.safe_dump(config, default_flow_style=True, allow_unicode=True, width=math.inf))


def compare(
    planned: Planned,
    trainer: FederatedTrainer,
    output: Path | None,
    metric: list[str] | str | None,
    jobs: int,
    shard: str | None,
    select: str = "last",
) -> bool:
    """Returns whether the table lacks a run that failed."""
    if (share := own_share(shard)) != slice(None) and output is None:
        raise ValueError("The jobs that share a study need one folder. Set `--output`.")
    design, ranks = Design(listed_metrics(metric), select), ranks_for(planned, trainer, jobs)
    folder, planned = open_study(output, planned, Configs(), design, ranks)
    run_trials(folder, planned, Configs(), design, ranks, jobs, share)
    return ranks.on_first(lambda: _show(folder))


def _show(folder: Path) -> bool:
    (table := tabulate(folder)).print()
    print(f"Wrote table.csv, table.md and table.tex in {folder}. `plfed report {folder}` draws the figures.")
    return any(entry.failures for entry in table.entries)
