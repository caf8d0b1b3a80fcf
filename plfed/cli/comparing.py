"""``plfed compare``: lays a study out, trains what is missing, and writes its tables and its report."""

from pathlib import Path

from plfed.cli.planning import Configs
from plfed.study.conducting import open_study, own_share, ranks_for, run_trials, tabulate
from plfed.study.folder import Design, Planned
from plfed.study.report import write_page
from plfed.trainer import FederatedTrainer


def compare(
    planned: Planned,
    source: Configs,
    design: Design,
    trainer: FederatedTrainer,
    output: Path | None,
    jobs: int,
    shard: str | None,
    dry_run: bool,
) -> bool:
    """Returns whether the table lacks a run that failed."""
    if (share := own_share(shard)) != slice(None) and output is None:
        raise ValueError("The jobs that share a study need one folder. Set `--output`.")
    ranks = ranks_for(planned, trainer, jobs)
    folder, planned = open_study(output, planned, source, design, ranks, dry_run)
    if dry_run:
        return False
    run_trials(folder, planned, source, design, ranks, jobs, share)
    return ranks.on_first(lambda: _show(folder))


def _show(folder: Path) -> bool:
    (overview := tabulate(folder)).print()
    entries = [entry for table in overview.tables for entry in table.entries]
    if not any(entry.unfinished for entry in entries):  # Of the jobs that share a study, the last one draws.
        print(f"Wrote paper.tex, paper.md, the tables and {write_page(overview, folder / 'report.html')}.")
    return any(entry.failures for entry in entries)
