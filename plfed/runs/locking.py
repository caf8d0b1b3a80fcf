"""Decides which folder ``fit`` trains in and which checkpoint it starts from, so that no run is overwritten."""

import hashlib
import itertools
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from plfed.cluster.environment import job_names, was_restarted
from plfed.cluster.ranks import Ranks
from plfed.runs.checkpoint import Checkpoint, find_checkpoint, list_checkpoints
from plfed.runs.folder import RUNS, RunFolder, new_run_folder
from plfed.site.store import remove_abandoned_spills
from plfed.utils.atomic import replace_file
from plfed.utils.locks import file_lock

LOCK, JOB = ".lock", ".job"

_unnamed_runs = itertools.count()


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
                path = _marked_folder(marks) if restarted else None
            if path is None:
                held.callback(_remove_if_unused, path := new_run_folder(label))
            held.enter_context(locked(path))
            return path, marks | names, restarted and _is_marked(path, marks)

        path, marks, own = ranks.on_first(take)
        folder = RunFolder(path)
        if own:
            checkpoint = find_checkpoint("last", path, ranks)
            if checkpoint is None and ckpt_path not in (None, "last"):
                checkpoint = find_checkpoint(ckpt_path or "last", path, ranks)
        else:
            checkpoint = _checkpoint_to_continue(ckpt_path, folder, ranks)
        ranks.on_first(lambda: _mark(path, marks))
        ranks.on_first(lambda: remove_abandoned_spills(path))
        yield folder, checkpoint


def private_folder(run_dir: Path | None) -> Path:
    """What stands in for ``run_dir`` in a process that only repeats another's work. It is removed at exit."""
    root = Path(_scratch().name)
    if run_dir is None:
        return Path(tempfile.mkdtemp(dir=root))
    return run_dir if root in run_dir.parents else root / hashlib.sha256(bytes(run_dir.resolve())).hexdigest()[:16]


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="plfed-")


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


def _mark(path: Path, marks: set[str]) -> None:
    if marks:
        replace_file(path / JOB, "".join(f"{mark}\n" for mark in sorted(marks)))


def _is_marked(path: Path, marks: set[str]) -> bool:
    with suppress(OSError):
        return not marks.isdisjoint((path / JOB).read_text(encoding="utf-8", errors="replace").splitlines())
    return False


def _marked_folder(marks: set[str]) -> Path | None:
    return next((path for path in sorted(RUNS.glob("*"), reverse=True) if _is_marked(path, marks)), None)


def _checkpoint_to_continue(ckpt_path: str | Path | None, folder: RunFolder, ranks: Ranks) -> Checkpoint | None:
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
