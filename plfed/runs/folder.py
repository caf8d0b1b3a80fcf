"""A run's folder: the files in it that people read, and which one ``fit`` takes, so that no run is overwritten."""

import hashlib
import json
import logging
import math
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from plfed.cluster.environment import job_names, was_restarted
from plfed.cluster.ranks import Ranks
from plfed.runs.checkpoint import Checkpoint, find_checkpoint
from plfed.runs.csv_files import columns_of, csv_text, parse_csv
from plfed.site.store import remove_abandoned_spills
from plfed.utils.atomic import naming, replace_file
from plfed.utils.locks import file_lock

RUNS, LOCK, JOB = Path("runs"), ".lock", ".job"
_RESULTS = ("clients.csv", "summary.json")
_TESTED_ON = "test_fingerprint"
PYTHON_NOTE = "# This run was started from Python. These are its settings; run that program to repeat it.\n"

Rows = Iterable[Mapping[str, Any]]

_unnamed_runs = count()
_scratch = cache(lambda: tempfile.TemporaryDirectory(prefix="plfed-"))


def is_run_folder(path: Path) -> bool:
    return any((path / name).exists() for name in ("metrics.csv", "checkpoints", *_RESULTS))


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
        self.path, self.checkpoints = path, path / "checkpoints"
        self._columns: list[str] = []  # Those of metrics.csv, or none while it has fallen behind.

    def check_vacant(self, restarting: bool) -> None:
        """Refuse a folder with another run in it. With ``restarting``, one that never finished may be started again."""
        metrics = self.path / "metrics.csv"
        finished = any((self.path / name).exists() for name in _RESULTS)
        foreign = metrics.exists() and not metrics.read_bytes().startswith(b"round")
        if finished or foreign or (is_run_folder(self.path) and not restarting):
            resumable = self.checkpoints.exists() and not restarting
            hint = "Continue it with `ckpt_path='last'` (`--ckpt_path last`), or choose" if resumable else "Choose"
            raise FileExistsError(f"{self.path} holds a run already. {hint} another `run_dir`.")

    def forget_results(self) -> None:
        """Let a run that ended without a checkpoint be started again."""
        for name in _RESULTS:
            (self.path / name).unlink(missing_ok=True)

    def start(self, config: str, history: Sequence[Mapping[str, Any]], goes_on: bool) -> None:
        """Write the config, and the rounds up to the checkpoint, so that none is listed twice."""
        if goes_on and (summary := self._summary()):  # The run is about to go past its final scores.
            (other := self._of_round(summary["round"]).path).mkdir(parents=True, exist_ok=True)
            for name in _RESULTS:
                with suppress(FileNotFoundError):
                    (self.path / name).replace(other / name)
        for leftover in self.path.glob(".*.*.*.partial"):
            leftover.unlink(missing_ok=True)
        self._write_config(config, len(history), goes_on)
        self.write_metrics(history)

    def _write_config(self, config: str, rounds: int, goes_on: bool) -> None:
        """Neither the user's own config nor one that made ``rounds`` is lost, and a description replaces no other."""
        path = self.path / "config.yaml"
        if path.exists():
            described = (found := path.read_bytes()).startswith(PYTHON_NOTE.encode())
            if found == config.encode() or (config.startswith(PYTHON_NOTE) and not described):
                return
            if rounds and self.checkpoints.exists():
                if not goes_on:
                    return
                if not (earlier := self.path / f"config.until-round-{rounds}.yaml").exists():
                    replace_file(earlier, found)
            elif not described and not is_run_folder(self.path):
                names = (self.path / f"config.original{number or ''}.yaml" for number in count())
                replace_file(next(name for name in names if not name.exists()), found)
        replace_file(path, config)

    def write_metrics(self, history: Sequence[Mapping[str, Any]]) -> None:
        replace_file(self.path / "metrics.csv", csv_text(history, columns := columns_of(history) or ["round"]))
        self._columns = columns

    def append_round(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Add the last row of ``history``, rewriting the file if it brings a new column or has fallen behind."""
        path = self.path / "metrics.csv"
        try:
            if history[-1].keys() - self._columns:
                return self.write_metrics(history)
            with naming(path), path.open("a", newline="", encoding="utf-8") as file:
                file.write(csv_text(history[-1:], self._columns, header=False))
        except PermissionError:  # Windows locks a file that Excel has open. The checkpoints hold every row too.
            if self._columns:
                why = f"Cannot write {path}, which another program may have open"
                hint = "The file is completed once it is closed, or when the run is resumed"
                warnings.warn(f"{why}. Training goes on. {hint}.", stacklevel=1)
            self._columns = []

    def write_results(self, summary: Mapping[str, Any], clients: Rows, columns: Sequence[str] = ()) -> None:
        finite = {k: v for k, v in summary.items() if not isinstance(v, float) or math.isfinite(v)}
        self.path.mkdir(parents=True, exist_ok=True)
        replace_file(self.path / "clients.csv", csv_text(clients, columns or columns_of(clients)))
        replace_file(self.path / "summary.json", json.dumps(finite, indent=2, default=float) + "\n")

    def update_results(self, summary: Mapping[str, Any], clients: Rows) -> None:
        """Write the results, keeping the scores that the same round has already."""
        columns = columns_of(clients)
        if (saved := self._summary()).get("round") == summary["round"]:
            summary = saved | {name: value for name, value in summary.items() if "/" in name or name == _TESTED_ON}
            path = self.path / "clients.csv"
            earlier_columns, earlier = parse_csv(path.read_bytes() if path.exists() else b"")
            columns, clients = list(dict.fromkeys([*earlier_columns, *columns])), _on_top_of(earlier, clients)
        self.write_results(summary, clients, columns)

    def add_results(self, summary: Mapping[str, Any], clients: Rows) -> "RunFolder":
        """Add scores to the final results, and return where. Those of another round go to ``scores/round-N/``.

        No score is replaced. Those on other test data, or that differ, go to ``scores/round-N-other-1/`` and so on.
        """
        final, round = self._summary(), summary["round"]
        own = self if final.get("round") == round else self._of_round(round)
        if not (_same_data(final, summary) and _agree(own._summary(), summary)):
            others = (self._of_round(round, f"-other-{number}") for number in count(1))
            own = next(other for other in others if _agree(other._summary(), summary))
            logging.getLogger("plfed").info("These scores are not the run's own, so they go to %s.", own.path)
        own.update_results(summary, clients)
        return own

    def _of_round(self, round: int, ending: str = "") -> "RunFolder":
        return RunFolder(self.path / "scores" / f"round-{round:06d}{ending}")

    def _summary(self) -> dict[str, Any]:
        """What ``summary.json`` holds. One that cannot be read counts as absent, as scoring again rebuilds it."""
        with suppress(FileNotFoundError, ValueError):
            summary = json.loads((self.path / "summary.json").read_bytes())
            if isinstance(summary, dict) and isinstance(summary.get("round"), int):
                return summary
        return {}


def _same_data(saved: Mapping[str, Any], summary: Mapping[str, Any]) -> bool:
    return len({own[_TESTED_ON] for own in (saved, summary) if _TESTED_ON in own}) < 2


def _agree(saved: Mapping[str, Any], summary: Mapping[str, Any]) -> bool:
    """The values count too, since lazy data's fingerprint is of its sizes alone."""
    both = [name for name in summary if "/" in name and isinstance(saved.get(name), float | int)]
    equal = all(math.isclose(saved[name], summary[name], rel_tol=1e-4, abs_tol=1e-6) for name in both)
    return equal and _same_data(saved, summary)


def _on_top_of(earlier: Iterator[dict[str, str]], clients: Rows) -> Iterator[dict[str, Any]]:
    """Each row with what the same client's ``earlier`` row had besides. Few are held at a time."""
    passed: dict[str, dict[str, str]] = {}
    for row in clients:
        while row["client"] not in passed and (old := next(earlier, None)) is not None:
            passed[old.get("client", "")] = old
        cells = passed.pop(row["client"], {})
        yield {name: float(cell) if "/" in name else cell for name, cell in cells.items()} | dict(row)


@contextmanager
def lock_run_dir(
    run_dir: Path | None, ckpt_path: str | Path | None, label: str, ranks: Ranks
) -> Iterator[tuple[RunFolder, Checkpoint | None]]:
    """Hold a run's folder against other jobs. A restarted job gets the folder it had, and its last checkpoint."""
    reports = ranks.gather((job_names(), was_restarted()))
    names, restarted = {name for own, _ in reports for name in own}, any(again for _, again in reports)
    with ExitStack() as held:

        def take() -> tuple[Path, set[str], bool]:
            path, marks = run_dir, names
            if path is None:
                command = hashlib.sha256(repr((sys.argv, next(_unnamed_runs))).encode()).hexdigest()[:16]
                marks = {f"{name} {command}" for name in names}
                marked = (own for own in sorted(RUNS.glob("*"), reverse=True) if _is_marked(own, marks))
                path = next(marked, None) if restarted else None
            if path is None:
                held.callback(_remove_if_unused, path := new_run_folder(label))
            held.enter_context(locked(path))
            return path, marks | names, restarted and _is_marked(path, marks)

        path, marks, own = ranks.on_first(take)
        folder = RunFolder(path)
        if own:
            checkpoint = find_checkpoint("last", path, ranks) or find_checkpoint(ckpt_path or "last", path, ranks)
        else:
            checkpoint = _checkpoint_to_continue(ckpt_path, folder, ranks)
        if marks:
            ranks.on_first(lambda: replace_file(path / JOB, "".join(f"{mark}\n" for mark in sorted(marks))))
        ranks.on_first(lambda: remove_abandoned_spills(path))
        yield folder, checkpoint


def private_folder(run_dir: Path | None) -> Path:
    """What stands in for ``run_dir`` in a process that only repeats another's work. It is removed at exit."""
    root = Path(_scratch().name)
    if run_dir is None:
        return Path(tempfile.mkdtemp(dir=root))
    return run_dir if root in run_dir.parents else root / hashlib.sha256(bytes(run_dir.resolve())).hexdigest()[:16]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system releases the lock if its holder dies. Its file stays, or two jobs could each lock their own."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is not a folder. Choose another `run_dir`.")
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            free = stack.enter_context(file_lock(path / LOCK, wait=False))
        except OSError as error:
            raise type(error)(f"Cannot write in {path}: {error.strerror}. Choose another `run_dir`.") from error
        if not free:
            raise FileExistsError(f"Another job is using {path}. Stop it, or choose another `run_dir`.")
        yield


def _remove_if_unused(path: Path) -> None:
    if {entry.name for entry in path.glob("*")} <= {LOCK, JOB}:
        shutil.rmtree(path, ignore_errors=True)


def _is_marked(path: Path, marks: set[str]) -> bool:
    with suppress(OSError):
        return not marks.isdisjoint((path / JOB).read_text(encoding="utf-8", errors="replace").splitlines())
    return False


def _checkpoint_to_continue(ckpt_path: str | Path | None, folder: RunFolder, ranks: Ranks) -> Checkpoint | None:
    checkpoint = None if ckpt_path is None else find_checkpoint(ckpt_path, folder.path, ranks)
    if checkpoint is None or checkpoint.path.resolve().parent != folder.checkpoints.resolve():
        ranks.on_first(lambda: folder.check_vacant(restarting=ckpt_path == "last" and checkpoint is None))
    elif ckpt_path != "last":
        newest = find_checkpoint("last", folder.path, ranks)
        if newest is not None and newest.path.name != checkpoint.path.name:
            why = f"Continuing from {checkpoint.path} would overwrite the later rounds of its run"
            raise FileExistsError(f"{why}. Give its path with another `run_dir`, or resume from `last`.")
    return checkpoint
