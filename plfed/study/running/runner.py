"""Works through a study's runs: in this process, in several at once, or as one task of an array."""

import multiprocessing
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from plfed.cluster.ranks import Ranks
from plfed.runs.checkpoint import list_checkpoints
from plfed.runs.folder import RunFolder
from plfed.study.folder import OUTCOME, Trial, first_line, is_finished, record_outcome
from plfed.utils.devices import gpu_count
from plfed.utils.locks import file_lock

Train = Callable[[Trial, Path], None]
Ended = Generator[tuple[Trial, float], None, None]


def own_share(shard: str | None, environ: Mapping[str, str] = os.environ) -> slice:
    """Which runs are this job's: those of ``shard``, such as ``2/8``, or else those of its task in a SLURM array."""
    if shard is not None:
        if not (match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)) or not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError(f"`shard` is {shard!r}. Give one of n shares, from 1/n to n/n.")
        return slice(int(match[1]) - 1, None, int(match[2]))
    if "SLURM_ARRAY_TASK_ID" not in environ:
        return slice(None)
    task = int(environ["SLURM_ARRAY_TASK_ID"])
    count = int(environ.get("SLURM_ARRAY_TASK_COUNT", 0))
    first = int(environ.get("SLURM_ARRAY_TASK_MIN", 0))
    step = int(environ.get("SLURM_ARRAY_TASK_STEP", 1))
    last = int(environ.get("SLURM_ARRAY_TASK_MAX", first + step * (count - 1)))
    if not first <= task <= last or last != first + step * (count - 1):
        raise ValueError("The SLURM array's tasks are not evenly numbered. Use a range, or give each task `--shard`.")
    return slice((task - first) // step, None, count)


def train_all(folder: Path, trials: Sequence[Trial], train: Train, jobs: int, ranks: Ranks) -> Ended:
    """Train ``trials``, and yield each with its seconds as it ends. One that fails is recorded, and others go on."""
    if jobs > 1:
        yield from _at_once(folder, trials, train, jobs)
        return
    for trial in trials:
        start = time.perf_counter()
        _attempt(trial, folder / trial.folder, train, ranks.on_first)
        yield trial, time.perf_counter() - start


def _attempt(
    trial: Trial, home: Path, train: Train, on_first: Callable[[Callable[[], Any]], Any] = lambda step: step()
) -> None:
    def lock_trial() -> bool:
        if not held.enter_context(file_lock(home / ".trial.lock", wait=False, warn=False)) or is_finished(home):
            return False
        (home / OUTCOME).unlink(missing_ok=True)
        if not list_checkpoints((run := RunFolder(home)).checkpoints):
            run.forget_results()
        return True

    with ExitStack() as held:
        if on_first(lock_trial):
            failure: tuple[str, ...] = ()
            try:
                train(trial, home)
            except Exception as error:
                failure = first_line(error), traceback.format_exc()
            on_first(lambda: record_outcome(home, *failure))


class _Worker:
    """A process that trains one run after another, so that a crash ends that run alone.

    It is forked from one that has done the imports.
    """

    def __init__(self, slot: int, train: bytes, threads: int) -> None:
        context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
        context.set_forkserver_preload(["plfed.study.running.training", "lightning.pytorch.cli", "torch._dynamo"])
        self.slot, (self.connection, theirs) = slot, context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, train, threads, _environment(slot)))
        self.process.start()
        theirs.close()

    def begin(self, trial: Trial, home: Path) -> None:
        self.trial, self.home, self.start = trial, home, time.perf_counter()
        with suppress(OSError):  # If it has died, `end` says so.
            self.connection.send((trial, home))

    def end(self) -> bool:
        """Wait for the run, and return whether the process is still there."""
        with suppress(EOFError, OSError):
            return self.connection.recv()
        self.process.join()
        if self.process.exitcode and not is_finished(self.home):
            record_outcome(self.home, f"Its process ended with status {self.process.exitcode}.")
        return False


def _at_once(folder: Path, trials: Sequence[Trial], train: Train, jobs: int) -> Ended:
    pickled = cloudpickle.dumps(train)  # A notebook's own classes go along.
    waiting, threads = list(trials), max(1, torch.get_num_threads() // jobs)
    workers: dict[int, _Worker] = {}
    busy: dict[Any, _Worker] = {}
    try:
        with _signals_as_exits():
            while waiting or busy:
                for slot in sorted(set(range(jobs)) - {worker.slot for worker in busy.values()})[: len(waiting)]:
                    worker = workers[slot] = workers.get(slot) or _Worker(slot, pickled, threads)
                    worker.begin(trial := waiting.pop(0), folder / trial.folder)
                    busy[worker.connection] = worker
                for connection in wait(busy):
                    if not (worker := busy.pop(connection)).end():
                        del workers[worker.slot]
                    yield worker.trial, time.perf_counter() - worker.start
    finally:
        for worker in workers.values():
            worker.connection.close()
        for worker in busy.values():
            worker.process.terminate()  # It saves its last complete round.
        for worker in workers.values():
            worker.process.join()


def _environment(slot: int) -> dict[str, str]:
    """This process's variables, with one GPU for the job in ``slot``."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (count := gpu_count()):
        return dict(os.environ)
    names = visible.split(",") if visible else [str(index) for index in range(count)]
    return {**os.environ, "CUDA_VISIBLE_DEVICES": names[slot % count]}


def _work(connection: Connection, pickled: bytes, threads: int, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(threads)
    with suppress(KeyboardInterrupt, EOFError, BrokenPipeError):
        train = cloudpickle.loads(pickled)
        while True:
            trial, home = connection.recv()
            _attempt(trial, home, train)
            connection.send(True)


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    def leave(number: int, _: Any) -> None:
        raise SystemExit(128 + number)

    names = ("SIGTERM", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    handlers = {number: signal.signal(number, leave) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
