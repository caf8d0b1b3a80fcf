"""The course of a study: lay it out, train what is missing, and stop early if no run can succeed.

Runs are trained in this process, in several at once, or by the tasks of an array.
"""

import logging
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from time import perf_counter
from typing import Any

import cloudpickle
import torch

from plfed.cluster.ranks import Ranks
from plfed.data.samples.contents import fingerprint
from plfed.runs.checkpoint import find_checkpoint
from plfed.runs.folder import new_run_folder
from plfed.runs.migration import Migration
from plfed.site.preparation import prepare_data
from plfed.study.criteria import Scores, UnknownMetric, check_metrics
from plfed.study.design import Config, Design, Planned, Trial, with_setting
from plfed.study.folder import DIVERGED, Layout, first_line, is_finished, outcome_of, record_outcome, saved_config
from plfed.study.planning import proposed, search_of, wave_of
from plfed.study.records import RunRecord
from plfed.study.training import RunTrainer, Source
from plfed.trainer import FederatedTrainer
from plfed.utils.checks import check_count
from plfed.utils.configured import differences
from plfed.utils.devices import gpu_count

log = logging.getLogger("plfed")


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
    planned = ranks.on_first(lambda: Layout(folder, design, source.complete).placed(planned))
    finished = ranks.on_first(lambda: [run for run in planned if is_finished(folder / run[0].folder)])
    if finished and _has_one_model(planned) and not design.vary:
        known = ranks.on_first(lambda: Scores([RunRecord(folder / own.folder).summary for own, _ in finished]).known)
        check_metrics(design.metrics, known["test"] + known["val"])
    for run in {repr(with_setting(own, {"data.fold": 1})["data"]): (trial, own) for trial, own in finished}.values():
        _check_same_data(folder, *run, source, ranks)
    due = ranks.on_first(lambda: Layout(folder, design, source.complete).write(planned, dry_run))
    if dry_run and ranks.rank == 0:
        print(f"The study has {len(planned):,} runs: {due:,} to train and {len(planned) - due:,} finished.")
    return folder, planned


def _has_one_model(planned: Planned) -> bool:
    return len({config["model"]["class_path"] for _, config in planned}) == 1


def _check_same_data(folder: Path, trial: Trial, config: Config, source: Source, ranks: Ranks) -> None:
    """A finished run is never opened again, so nothing else would notice that the files have changed under it."""
    home = folder / trial.folder
    record, saved = ranks.on_first(lambda: (RunRecord(home), saved_config(home)))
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
        raise FileExistsError(f"The data has changed since {home} was run. Restore it, or choose another `--output`.")


def run_trials(
    folder: Path, planned: Planned, source: Source, design: Design, ranks: Ranks, jobs: int, share: slice = slice(None)
) -> None:
    """Train this job's ``share`` of the runs that are not finished. The trials of one search stay with one job."""
    searches: dict[str, list[Trial]] = {}
    for trial, _ in planned:
        searches.setdefault(search_of(trial), []).append(trial)
    own = [trial for search in list(searches.values())[share] for trial in search]
    configs = {trial.folder: config for trial, config in planned}
    layout, train = Layout(folder, design), RunTrainer(source, design, _has_one_model(planned))
    waiting = ranks.on_first(lambda: [trial for trial in own if not is_finished(folder / trial.folder)])
    count, proven, say = 0, len(waiting) < len(own), log.info if ranks.rank == 0 else lambda *_: None
    say("Study %s: %d runs to train, %d finished.", folder, len(waiting), len(own) - len(waiting))
    for trial in own:
        train.assess_if_older(trial, folder / trial.folder, ranks)

    def ended(trial: Trial, start: float) -> None:
        nonlocal count, proven
        count, (finished, error) = count + 1, ranks.on_first(lambda: outcome_of(folder / trial.folder))
        outcome = f"failed: {error}" if error else "left to another job"
        say("[%d/%d] %s: %s", count, len(waiting), trial, f"{perf_counter() - start:.1f} s" if finished else outcome)
        if error and error.startswith(f"{UnknownMetric.__name__}: "):
            raise UnknownMetric(error.partition(": ")[2])
        if error and not proven and not error.startswith(DIVERGED):
            _stop_if_hopeless(planned, train, error)
        proven |= bool(finished or error)

    for wave in sorted(set(map(wave_of, waiting))):
        due = [(trial, configs[trial.folder]) for trial in waiting if wave_of(trial) == wave]
        trials = ranks.on_first(partial(proposed, layout, due, searches))
        if jobs > 1:
            _at_once(folder, trials, train, jobs, ended)
            continue
        for trial in trials:
            start = perf_counter()
            train.attempt(trial, folder / trial.folder, ranks.on_first)
            ended(trial, start)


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


def own_share(shard: str | None, environ: Mapping[str, str] = os.environ) -> slice:
    """Which runs are this job's: those of ``shard``, such as ``2/8``, or else those of its task in a SLURM array."""
    if shard is not None:
        if not (match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)) or not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError(f"`shard` is {shard!r}. Give one of n shares, from 1/n to n/n.")
        return slice(int(match[1]) - 1, None, int(match[2]))
    if "SLURM_ARRAY_TASK_ID" not in environ:
        return slice(None)
    task, count, first = (int(environ.get(f"SLURM_ARRAY_TASK_{name}", 0)) for name in ("ID", "COUNT", "MIN"))
    step = int(environ.get("SLURM_ARRAY_TASK_STEP", 1))
    last = int(environ.get("SLURM_ARRAY_TASK_MAX", first + step * (count - 1)))
    if not first <= task <= last or last != first + step * (count - 1):
        raise ValueError("The SLURM array's tasks are not evenly numbered. Use a range, or give each task `--shard`.")
    return slice((task - first) // step, None, count)


class _Worker:
    """A process, forked after the imports, that trains one run after another. A crash ends that run alone."""

    def __init__(self, slot: int, train: bytes, jobs: int) -> None:
        context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
        context.set_forkserver_preload([__name__, "lightning.pytorch.cli", "torch._dynamo"])
        environment, threads = dict(os.environ), max(1, torch.get_num_threads() // jobs)
        if count := gpu_count():
            names = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
            environment["CUDA_VISIBLE_DEVICES"] = names.split(",")[slot % count]
        self.slot, (self.connection, theirs) = slot, context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, train, threads, environment))
        self.process.start()
        theirs.close()

    def begin(self, trial: Trial, home: Path) -> None:
        self.trial, self.home, self.start = trial, home, perf_counter()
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


def _at_once(folder: Path, trials: Sequence[Trial], train: RunTrainer, jobs: int, ended: Callable[..., None]) -> None:
    waiting, pickled = list(trials), cloudpickle.dumps(train)  # A notebook's own classes go along.
    workers: dict[int, _Worker] = {}
    busy: dict[Any, _Worker] = {}
    try:
        with _signals_as_exits():
            while waiting or busy:
                for slot in sorted(set(range(jobs)) - {worker.slot for worker in busy.values()})[: len(waiting)]:
                    worker = workers[slot] = workers.get(slot) or _Worker(slot, pickled, jobs)
                    worker.begin(trial := waiting.pop(0), folder / trial.folder)
                    busy[worker.connection] = worker
                for connection in wait(busy):
                    if not (worker := busy.pop(connection)).end():
                        del workers[worker.slot]
                    ended(worker.trial, worker.start)
    finally:
        for worker in workers.values():
            worker.connection.close()
        for worker in busy.values():
            worker.process.terminate()  # It saves its last complete round.
        for worker in workers.values():
            worker.process.join()


def _work(connection: Connection, pickled: bytes, threads: int, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(threads)
    with suppress(KeyboardInterrupt, EOFError, BrokenPipeError):
        train = cloudpickle.loads(pickled)
        while True:
            train.attempt(*connection.recv())
            connection.send(True)


def _signals_as_exits() -> ExitStack:
    restore = ExitStack()
    names = ("SIGTERM", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ()
    for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
        handler = signal.signal(number, lambda received, _: sys.exit(128 + received))
        restore.callback(signal.signal, number, handler or signal.SIG_DFL)
    return restore
