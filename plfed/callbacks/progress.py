"""What a run shows in the terminal."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from plfed.callbacks.base import Callback

if TYPE_CHECKING:
    from plfed.trainer import FederatedTrainer

SPREAD = ("_mean", "_std", "_worst10")


class ProgressBar(Callback):
    """Shows the round, the latest scores and the time left.

    Args:
        log_every_n_seconds: Where output is not a terminal, the least time between lines.
    """

    def __init__(self, log_every_n_seconds: float = 10.0) -> None:
        self.log_every_n_seconds = log_every_n_seconds
        self._bar: Progress | None = None

    def on_fit_start(self, trainer: FederatedTrainer) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False)
        self._start, self._first, self._printed = time.monotonic(), trainer.current_round, -math.inf
        self._shown: dict[str, float] = {}
        if trainer.is_global_zero and self._console.is_terminal:
            columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=self._console, refresh_per_second=2)
            self._task = self._bar.add_task("Starting", total=trainer.max_rounds, completed=self._first)
            self._bar.start()

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        for prefix in ("train/loss", "val/personal/", "test/personal/", "epsilon"):
            if name := next((name for name in metrics if name.startswith(prefix)), None):
                self._shown[name] = metrics[name]
        done, now = trainer.current_round, time.monotonic()
        left = (now - self._start) / max(done - self._first, 1) * (trainer.max_rounds - done)
        scores = "".join(f"{name} {value:.4g}  " for name, value in self._shown.items())
        line = f"Round {done}/{trainer.max_rounds}  {scores}{timedelta(seconds=round(left))} left"
        if self._bar is not None:
            self._bar.update(self._task, completed=done, description=line)
        elif trainer.is_global_zero and (now - self._printed >= self.log_every_n_seconds or done == trainer.max_rounds):
            self._console.print(line, soft_wrap=True)
            self._printed = now

    def teardown(self, trainer: FederatedTrainer) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def print_scores(scores: Mapping[str, float], title: str) -> None:
    """Print a row for each score: pooled over samples, and its spread over clients."""
    counted = any(name.endswith("_undefined") for name in scores)
    names = list(dict.fromkeys(_score_of(name, scores) for name in scores))
    table = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("score", no_wrap=True)
    for heading in ("pooled", "client mean", "std", "worst 10%", *["undefined for"] * counted):
        table.add_column(heading, justify="right", no_wrap=True)
    for name in names:
        values = (scores.get(name + end) for end in ("", *SPREAD))
        table.add_row(
            Text(name),
            *("" if v is None else f"{v:.4f}" if 1e-3 <= abs(v) < 1e5 or not v else f"{v:.2e}" for v in values),
            *[str(scores.get(f"{name}_undefined", ""))] * counted,
        )
    console = Console(highlight=False)
    console.width = max(console.width, max(map(len, names), default=0) + 52 + 16 * counted)
    console.print(table)


def _score_of(name: str, scores: Mapping[str, float]) -> str:
    """The score whose row a figure stands in. One that has no pooled value is known by its spread."""
    stem, _, end = name.rpartition("_")
    is_spread = f"_{end}" in SPREAD and (stem in scores or f"{stem}_std" in scores)
    return stem if is_spread or end == "undefined" else name
