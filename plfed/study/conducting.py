"""The course of a study: lay it out, train what is missing, and stop early if no run can succeed.

Runs are trained in this process, in several at once, or by the tasks of an array.
"""

import logging
import multiprocessing
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from plfed.cluster.ranks import Ranks
from plfed.data.samples.contents import fingerprint
from plfed.runs.checkpoint import find_checkpoint, list_checkpoints
from plfed.runs.folder import RunFolder, new_run_folder
from plfed.runs.migration import Migration, revision_of_study
from plfed.site.preparation import prepare_data
from plfed.study.configs import Config, with_setting
from plfed.study.criteria import UnknownMetric, check_metrics, scored_metrics
from plfed.study.folder import (
    ASSESSMENT,
    DIVERGED,
    MANIFEST,
    OUTCOME,
    Design,
    Planned,
    Trial,
    as_proposed,
    error_of,
    first_line,
    is_finished,
    lay_out,
    read_json,
    record_outcome,
    saved_config,
    study_lock,
    with_earlier_runs,
    with_stored_defaults,
    write_run,
)
from plfed.study.overview import Overview
from plfed.study.planning import propose, wave_of
from plfed.study.records import RunRecord
from plfed.study.training import RunTrainer, Source
from plfed.trainer import FederatedTrainer
from plfed.utils.checks import check_count
from plfed.utils.configured import differences
from plfed.utils.devices import gpu_count
from plfed.utils.locks import file_lock

log = logging.getLogger("plfed")
Train = Callable[[Trial, Path], None]
Ended = Generator[tuple[Trial, float], None, None]


def ranks_for(planned: Planned, trainer: FederatedTrainer, jobs: int) -> Ranks:
    """The processes that conduct the study. With several ranks, all of them train each run."""
    if check_count("jobs", jobs) == 1:
        return trainer.ranks
    if any(planned[0][1]["trainer"][name] not in ("auto", 1) for name in ("devices", "num_nodes")):
        raise ValueError("With `--jobs`, each run has one device. Leave `--trainer.devices` and `num_nodes` unset.")
    return FederatedTrainer(accelerator="cpu", devices=1).ranks  # This process only waits.


def open_study(
    output: Path | None, planned: Planned, source: Source, design: Design, ranks: Ranks, dry_run: bool = False
) -> tuple[Path, Planned]:
    """Make or reopen the study's folder, and return it with its runs. One that holds other results is refused."""
    design.check_baseline([trial for trial, _ in planned])
    folder = output or (Path("runs", "study") if dry_run else ranks.on_first(lambda: new_run_folder("study")))

    def complete(old: Config) -> Config:
        return Migration(revision_of_study(read_json(folder / MANIFEST))).config(source.complete(old), old)

    planned = ranks.on_first(partial(with_stored_defaults, planned, folder))
    planned = ranks.on_first(partial(with_earlier_runs, planned, folder, complete))
    finished = ranks.on_first(lambda: [run for run in planned if is_finished(folder / run[0].folder)])
    if finished and _has_one_model(planned) and not design.vary:
        summaries = ranks.on_first(lambda: [RunRecord(folder / trial.folder).summary for trial, _ in finished])
        check_metrics(design.metrics, scored_metrics(summaries, "test") + scored_metrics(summaries, "val"))
    for run in {repr(with_setting(own, {"data.fold": 1})["data"]): (trial, own) for trial, own in finished}.values():
        _check_same_data(folder, *run, source, ranks)
    due = ranks.on_first(lambda: lay_out(folder, planned, design, complete, dry_run))
    if dry_run and ranks.rank == 0:
        print(f"The study has {len(planned):,} runs: {due:,} to train and {len(planned) - due:,} finished.")
    return folder, planned


def _has_one_model(planned: Planned) -> bool:
    return len({config["model"]["class_path"] for _, config in planned}) == 1


def _check_same_data(folder: Path, trial: Trial, config: Config, source: Source, ranks: Ranks) -> None:
    """A finished run is never opened again, so nothing else would notice that the files have changed under it."""
    home = folder / trial.folder
    record, saved = ranks.on_first(lambda: (RunRecord(home), saved_config(home) or {}))
    if ("python" in saved) != ("python" in config) or differences(saved.get("data"), config["data"]):
        return  # Laying the study out names the option that differs.
    data = source.instantiate(trial.algorithm, config, None)[1]
    checkpoint = find_checkpoint("last", home, ranks)
    Migration.of_new_run(home).attributes(data, checkpoint and checkpoint.data_state())
    if checkpoint is not None:
        data.read_as_stored(checkpoint.data_state())
    with ranks.without_timeout():
        prepare_data(data, trial.seed, ranks)
    test = fingerprint(data.clients.test)
    if (record.summary["fingerprint"], record.assessment.get("test_fingerprint", test)) != (data.fingerprint, test):
        raise FileExistsError(
            f"The data has changed since {record.folder} was run. Restore it, or choose another `--output`."
        )


def run_trials(
    folder: Path, planned: Planned, source: Source, design: Design, ranks: Ranks, jobs: int, share: slice = slice(None)
) -> None:
    """Train this job's ``share`` of the runs that are not finished. The trials of one search stay with one job."""
    searches: dict[str, list[Trial]] = {}
    for trial, _ in planned:
        searches.setdefault(_search_of(trial), []).append(trial)
    own = [trial for search in list(searches.values())[share] for trial in search]
    configs = {trial.folder: config for trial, config in planned}
    train = RunTrainer(source, design, _has_one_model(planned))
    waiting = ranks.on_first(lambda: [trial for trial in own if not is_finished(folder / trial.folder)])
    say = log.info if ranks.rank == 0 else lambda *_: None
    say("Study %s: %d runs to train, %d finished.", folder, len(waiting), len(own) - len(waiting))
    _assess_older_runs(folder, own, train, ranks)

    def proposed(wave: int) -> list[Trial]:
        trials = []
        for trial in (as_proposed(folder, trial) for trial in waiting if wave_of(trial) == wave):
            if trial.number is None or trial.setting:
                trials.append(trial)
            elif (drawn := propose(folder, trial, searches[_search_of(trial)], design)) is not None:
                write_run(folder, drawn, with_setting(configs[trial.folder], drawn.setting), design)
                trials.append(drawn)
        return trials

    count, proven = 0, len(waiting) < len(own)
    for wave in sorted(set(map(wave_of, waiting))):
        with closing(train_all(folder, ranks.on_first(partial(proposed, wave)), train, jobs, ranks)) as ended:
            for trial, seconds in ended:
                count, (finished, error) = count + 1, ranks.on_first(partial(_state, folder / trial.folder))
                outcome = f"{seconds:.1f} s" if finished else f"failed: {error}" if error else "left to another job"
                say("[%d/%d] %s: %s", count, len(waiting), trial, outcome)
                if error and error.startswith(f"{UnknownMetric.__name__}: "):
                    raise UnknownMetric(error.partition(": ")[2])
                if error and not proven and not error.startswith(DIVERGED):
                    _stop_if_hopeless(planned, train, error)
                proven |= bool(finished or error)


def tabulate(folder: Path) -> Overview:
    """Write the study's tables from the runs that have finished."""
    with study_lock(folder):
        (overview := Overview(folder)).write()
    return overview


def _state(home: Path) -> tuple[bool, str | None]:
    return is_finished(home), error_of(home)


def _search_of(trial: Trial) -> str:
    return repr((trial.algorithm, trial.cell, trial.seed, trial.fold)) if trial.number else trial.folder


def _stop_if_hopeless(planned: Planned, train: RunTrainer, failure: str) -> None:
    """Raise the error of a run if every entry's model meets one like it in a single plain step, at any setting."""
    kinds = {repr((config["model"], config.get("optimizer"), trial.cell)): (trial, config) for trial, config in planned}
    errors = []
    for trial, config in kinds.values():
        try:
            train.rehearse(trial, config)
            return
        except Exception as error:
            if first_line(error).partition(":")[0] != failure.partition(":")[0]:
                return
            errors.append(error)
    errors[0].add_note("Every run would meet this error, so the study has stopped.")
    raise errors[0]


def _assess_older_runs(folder: Path, trials: Sequence[Trial], train: RunTrainer, ranks: Ranks) -> None:
    def lacks_assessment(home: Path) -> bool:
        return is_finished(home) and not (home / ASSESSMENT).exists() and bool(list_checkpoints(home / "checkpoints"))

    for trial in ranks.on_first(lambda: [own for own in trials if lacks_assessment(folder / own.folder)]):
        try:
            train.assess_again(trial, folder / trial.folder)
        except (ValueError, OSError) as error:
            log.warning("%s keeps its scores, but gets no intervals over test samples. %s", trial, error)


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
        context.set_forkserver_preload(["plfed.study.training", "lightning.pytorch.cli", "torch._dynamo"])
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
