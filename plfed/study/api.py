"""Studies from Python and notebooks."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from matplotlib.figure import Figure

from plfed.core.algorithm import Algorithm
from plfed.data import FederatedDataModule
from plfed.study.conducting import open_study, ranks_for, run_trials
from plfed.study.criteria import listed_metrics
from plfed.study.design import Design, Planned
from plfed.study.objects import Model, Objects
from plfed.study.planning import Scope, plan
from plfed.study.report import draw_figures, write_report
from plfed.study.tables import Overview, tabulate

Mode = Literal["min", "max"] | None


class Study:
    """The results of a study, which a notebook shows as its table. Get one from :func:`compare` or :func:`load_study`.

    Each data frame has a column for each varied key.

    Attributes:
        folder: The study's folder.
    """

    def __init__(self, folder: str | Path, metric: str | list[str] | None = None, mode: Mode = None) -> None:
        self.folder, self._metric, self._mode = Path(folder), metric, mode
        self._overview = Overview(self.folder, metric=metric, mode=mode)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each algorithm, as in ``table.csv``."""
        return self._overview.frame("table")

    @cached_property
    def clients(self) -> pd.DataFrame:
        """A row for each algorithm, seed and client, as in ``client_scores.csv``."""
        return self._overview.frame("client_scores")

    @cached_property
    def settings(self) -> pd.DataFrame:
        """A row for each setting that was tried, with its validation score, as in ``settings.csv``."""
        return self._overview.frame("settings")

    @cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each algorithm, seed and round, with that round's scores, bytes and seconds."""
        return self._overview.frame("curves")

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the table, such as runs that failed and curves that were still rising."""
        return self._overview.notes

    @cached_property
    def figures(self) -> Mapping[str, Figure]:
        """The report's figures by name, such as ``scores``, ``curves``, ``spread`` and ``gains``."""
        return draw_figures(self._overview)

    def report(self, output: str | Path | None = None) -> Path:
        """Write the HTML page, as :func:`write_report` does, and return its path."""
        return write_report(self.folder, output, self._metric, mode=self._mode)

    def __repr__(self) -> str:
        return self._overview.paper_markdown() if self._overview.varies else self._overview.markdown()

    def _repr_html_(self) -> str:
        grid = self._overview.grids[0] if self._overview.varies else self._overview.tables[0].grid
        cells = [[text for text, _ in row] for row in grid.rows]
        notes = "".join(f"<p>{escape(note)}</p>" for note in (grid.caption, *self.notes))
        return pd.DataFrame(cells, columns=grid.headings).to_html(index=False, border=0) + notes


def load_study(folder: str | Path, metric: str | list[str] | None = None, mode: Mode = None) -> Study:
    """Open a study, or a single run, without training.

    Args:
        folder: The folder that :func:`compare`, ``plfed compare`` or a trainer wrote.
        metric: The metrics to show. The default is the study's. The chosen settings stay.
        mode: Whether ``min`` or ``max`` is better, for a metric whose direction plfed does not know.
    """
    return Study(folder, metric, mode)


def compare(
    model: Model,
    datamodule: FederatedDataModule,
    algorithms: Sequence[Algorithm] | Mapping[str, Algorithm],
    seeds: Sequence[int] | int | None = None,
    output: str | Path | None = None,
    *,
    metric: str | list[str] | None = None,
    folds: int | None = None,
    select: Literal["last", "best"] = "last",
    grid: Mapping[str, Any] | None = None,
    search: Mapping[str, Any] | None = None,
    trials: int | None = None,
    jobs: int = 1,
    vary: Mapping[str, Any] | None = None,
    baseline: str | None = None,
    target: float | None = None,
    mode: Mode = None,
    **trainer_arguments: Any,
) -> Study:
    """Run algorithms over seeds, folds and settings, as ``plfed compare`` does. Call it again to continue.

    Args:
        model: A module, which each run copies with its weights; or its class or a function, which each run calls
            under its seed and with the ``model.`` options of its setting.
        datamodule: The clients' data.
        algorithms: The algorithms, or a dict of them by the names to show.
        seeds: The seeds. The default is the trainer's ``seed`` and, without folds, the next two.
        output: The study's folder. The default is a new one under ``runs/``.
        metric: The metrics to tabulate. The first chooses settings and rounds, and may end in ``_mean`` or
            ``_worst10``. The default is the model's.
        folds: Cross-validate within each client, in this many folds.
        select: Whether to score the ``last`` round, or the ``best`` on validation data.
        grid: Settings to try, as in ``{"model.lr": [0.01, 0.1], "Ditto.mu": [0.1, 1]}``.
        search: Ranges to search, as in ``{"model.lr": {"low": 0.001, "high": 1, "log": True}}``.
        trials: The settings that a search tries for each algorithm, seed and fold. The default is 20.
        jobs: How many runs to train at once. A script then needs ``if __name__ == "__main__":``.
        vary: Values to run the study at, in every combination, as in ``{"data.partition.alpha": [0.1, 1]}``.
        baseline: The algorithm that gains and verdicts are measured against. The default is Local.
        target: A score, for the rounds and bytes that are needed to reach it.
        mode: Whether ``min`` or ``max`` is better, for a first metric whose direction plfed does not know.
        trainer_arguments: The arguments of ``FederatedTrainer``, such as ``max_rounds``.
    """
    scope = Scope(seeds, grid, folds, search, trials, select, vary)
    design = Design(listed_metrics(metric), select, mode, baseline, target, scope.labels)
    objects = Objects(model, datamodule, algorithms, trainer_arguments, scope)
    planned: Planned = plan(objects, scope, trainer_arguments.get("seed", 0))
    ranks = ranks_for(planned, objects.instantiate(planned[0][0].algorithm, planned[0][1], None)[3], jobs)
    folder, planned = open_study(None if output is None else Path(output), planned, objects, design, ranks)
    run_trials(folder, planned, objects, design, ranks, jobs)
    ranks.on_first(lambda: tabulate(folder) and None)
    return Study(folder)
