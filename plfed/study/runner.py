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
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from plfed.cluster.ranks import Ranks
from plfed.devices import gpu_count
from plfed.locks import file_lock
from plfed.study.folder import OUTCOME, Trial, first_line, is_finished, record_outcome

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
        return True

    with ExitStack() as held:
        if on_first(lock_trial):
            failure: tuple[str, ...] = ()
            try:
                train(trial, home)
            except Exception as error:
                failure = first_line(error), traceback.format_exc()
            on_first(lambda: record_outcome(home, *failure))


def _at_once(folder: Path, trials: Sequence[Trial], train: Train, jobs: int) -> Ended:
    """A process a run, so that a crash ends that run alone. They are forked from one that has done the imports."""
    context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    context.set_forkserver_preload(["plfed.study.training", "lightning.pytorch.cli", "torch._dynamo"])
    pickled = cloudpickle.dumps(train)  # A notebook's own classes go along.
    waiting, free, threads = list(trials), list(range(jobs)), max(1, torch.get_num_threads() // jobs)
    running: dict[int, tuple[Any, Trial, int, float]] = {}
    try:
        with _signals_as_exits():
            while waiting or running:
                while waiting and free:
                    trial, slot = waiting.pop(0), free.pop(0)
                    arguments = trial, folder / trial.folder, pickled, threads, _environment(slot)
                    (process := context.Process(target=_work, args=arguments)).start()
                    running[process.sentinel] = process, trial, slot, time.perf_counter()
                for sentinel in wait(running):
                    process, trial, slot, start = running.pop(sentinel)  # type: ignore[arg-type]
                    process.join()
                    if process.exitcode and not is_finished(folder / trial.folder):
                        record_outcome(folder / trial.folder, f"Its process ended with status {process.exitcode}.")
                    free.append(slot)
                    yield trial, time.perf_counter() - start
    finally:
        for process, *_ in running.values():
            process.terminate()  # It saves its last complete round.
        for process, *_ in running.values():
            process.join()


def _environment(slot: int) -> dict[str, str]:
    """This process's variables, with one GPU for the job in ``slot``."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (count := gpu_count()):
        return dict(os.environ)
    names = visible.split(",") if visible else [str(index) for index in range(count)]
    return {**os.environ, "CUDA_VISIBLE_DEVICES": names[slot % count]}


def _work(trial: Trial, home: Path, train: bytes, threads: int, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(threads)
    with suppress(KeyboardInterrupt):
        _attempt(trial, home, cloudpickle.loads(train))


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
