"""A run's folder: who may write to it, and the files in it that people read."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from plfed.engine.ranks import Ranks
from plfed.runs.files import columns_of, csv_text, read_csv, replace_text

FORMAT_VERSION = 1
RUN_FILES = ("config.yaml", "metrics.csv", "clients.csv", "summary.json", "checkpoints")
RUNS = Path("runs")


def is_run_folder(path: Path) -> bool:
    return any((path / name).exists() for name in RUN_FILES[1:])


def new_run_folder(label: str) -> Path:
    """Create a folder under ``runs/`` that no other process can also have chosen."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{label.lower()}"
    for attempt in count(1):
        with suppress(FileExistsError):
            (path := RUNS / (stem if attempt == 1 else f"{stem}-{attempt}")).mkdir(parents=True)
            return path
        if not RUNS.is_dir():
            break
    raise NotADirectoryError(f"{RUNS} is not a folder. Move it, or set `run_dir`.")


class RunFolder:
    """Rank 0 alone calls the methods that write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @contextmanager
    def claimed(self, ranks: Ranks) -> Iterator[None]:
        """Hold the folder against other jobs. The system releases the lock if its holder dies."""
        lock = FileLock(self.path / ".lock", timeout=0)

        def acquire() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise FileExistsError(
                    f"Another job is using {self.path}. Stop it, or choose another `run_dir`."
                ) from None

        ranks.on_first(acquire)
        try:
            yield
        finally:
            if ranks.rank == 0:
                unused = [entry.name for entry in self.path.glob("*")] == [".lock"]
                if unused:
                    shutil.rmtree(self.path, ignore_errors=True)
                lock.release()

    def check_vacant(self, restarting: bool) -> None:
        """Refuse a folder with another run in it. With ``restarting``, one that never finished may be started again."""
        finished = (self.path / "summary.json").exists()
        if finished if restarting else is_run_folder(self.path):
            hint = "Choose" if restarting else "Continue it with `ckpt_path='last'` (`--ckpt_path last`), or choose"
            raise FileExistsError(f"{self.path} holds a run already. {hint} another `run_dir`.")

    def start(self, config: str, history: Sequence[Mapping[str, Any]]) -> None:
        """Write the config, and the rounds up to the checkpoint, so that none is listed twice."""
        for leftover in self.path.glob(".spill-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        self.write_metrics(history)
        replace_text(self.path / "config.yaml", config)

    def write_metrics(self, history: Sequence[Mapping[str, Any]]) -> None:
        self._columns = columns_of(history) or ["round"]
        replace_text(self.path / "metrics.csv", csv_text(history, self._columns))

    def append_round(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Add the last row of ``history``, rewriting the file if it brings a new column."""
        if history[-1].keys() - self._columns:
            self.write_metrics(history)
            return
        with (self.path / "metrics.csv").open("a", newline="", encoding="utf-8") as file:
            file.write(csv_text(history[-1:], self._columns, header=False))

    def write_results(self, summary: Mapping[str, Any], clients: Sequence[Mapping[str, Any]]) -> None:
        finite = {k: v for k, v in summary.items() if not isinstance(v, float) or math.isfinite(v)}
        self.path.mkdir(parents=True, exist_ok=True)
        replace_text(self.path / "clients.csv", csv_text(clients, columns_of(clients)))
        replace_text(self.path / "summary.json", json.dumps(finite, indent=2) + "\n")

    def add_results(self, summary: Mapping[str, Any], clients: Sequence[Mapping[str, Any]]) -> None:
        """Add scores to the results of the same round. Those of another round go to ``scores/round-N/``."""
        saved = self._summary()
        if saved.get("round") != summary["round"]:
            other = RunFolder(self.path / "scores" / f"round-{summary['round']:06d}")
            (other.add_results if other._summary() else other.write_results)(summary, clients)
            return
        scores = {name: value for name, value in summary.items() if "/" in name}
        rows = {row.get("client", ""): row for row in read_csv(self.path / "clients.csv")}
        self.write_results(saved | scores, [_numbers(rows.get(row["client"], {})) | dict(row) for row in clients])

    def _summary(self) -> dict[str, Any]:
        path = self.path / "summary.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _numbers(row: Mapping[str, str]) -> dict[str, Any]:
    return {name: float(value) if "/" in name else value for name, value in row.items()}
