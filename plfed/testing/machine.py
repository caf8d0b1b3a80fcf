"""``plfed check``: whether plfed computes rightly on this machine or in this job, and how fast.

The checks run in processes of their own, so that there is a verdict even if a driver crashes or a rank hangs.
"""

import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, mkdtemp
from typing import Any, Literal

import torch
import torch.distributed as dist

from plfed import __version__
from plfed.callbacks import Callback
from plfed.cluster.environment import find_launcher, without_launcher
from plfed.cluster.launch import make_fabric
from plfed.cluster.ranks import Ranks
from plfed.testing.outcome import Outcome, client_weights, outcome_of, quietly, require, require_same
from plfed.testing.workloads import ALLOWED, COMPARED, KILLED, SHARDED, SHARED, TIMED, Workload, allowed_errors
from plfed.trainer import FederatedTrainer
from plfed.utils.atomic import naming
from plfed.utils.checks import check_count, check_positive
from plfed.utils.devices import device_name, host_memory, is_host, set_deterministic

SHOWN_CHARACTERS = 3000  # Of what a failed process wrote.
PASSED, FAILED = "ok", "FAIL"
ROUNDS, LAST_SAVED = 4, 2
STATEFUL: dict[str, Any] = {"participation": 0.7, "keep_optimizer_state": True, "state_memory": "20kB"}

Result = tuple[bool, str]


def check_machine(
    accelerator: str = "auto", devices: int | Literal["auto"] = "auto", folder: str | Path = ".", timeout: float = 290.0
) -> bool:
    """Test this machine's devices against the CPU, time them, print what was found, and return whether all passed.

    Under srun or torchrun, every rank calls this, and the first prints.

    Args:
        accelerator: ``cpu``, ``gpu`` or ``auto``.
        devices: The devices on each node. The default is every GPU, or two processes on a CPU.
        folder: Where runs will be kept. A temporary folder is made in it, which every node must see.
        timeout: The seconds after which the checks count as failed.
    """
    start, launcher = time.monotonic(), find_launcher()
    deadline = start + check_positive("timeout", timeout)
    devices = devices if devices == "auto" else check_count("devices", devices)
    fabric = make_fabric(accelerator, devices, "auto", timeout)
    if devices == "auto" and launcher is None and is_host(fabric.device):
        devices = 2
    job: dict[str, Any] = {"accelerator": accelerator, "devices": devices, "timeout": timeout}
    if not fabric.is_global_zero:  # Its process learns the scratch folder from the first rank's.
        return FAILED not in _run("check", job | {"scratch": ""}, os.environ, deadline)

    with naming(Path(folder)):
        scratch = TemporaryDirectory("", ".plfed-check-", folder, ignore_cleanup_errors=True)
    with scratch:
        job["scratch"] = os.path.abspath(scratch.name)
        print("Checking this machine. It takes a minute or two.", flush=True)
        verdicts = _run("kill", job, without_launcher(), deadline) + _run("check", job, os.environ, deadline)
    failures, took = verdicts.count(FAILED), f"in {time.monotonic() - start:.0f} s"
    print(f"\nFailed: {failures} of {len(verdicts)} checks, {took}." if failures else f"\nPassed all checks, {took}.")
    return not failures


def _run(task: str, job: dict[str, Any], environment: Mapping[str, str], deadline: float) -> list[str]:
    """Run a task, show its lines as they come, and return their verdicts. Ranks that it starts end when it does."""
    command, verdicts = [sys.executable, "-m", __name__, task, json.dumps(job)], []
    env = {**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONIOENCODING": "utf-8"}
    with TemporaryFile() as log, subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log) as child:
        (alarm := threading.Timer(deadline - time.monotonic(), child.kill)).start()
        try:
            for raw in child.stdout or ():
                print(text := raw.decode(errors="replace").rstrip(), flush=True)
                verdicts += [verdict for verdict in (PASSED, FAILED) if text.startswith(verdict)]
            if not child.wait() or task == "kill":
                return verdicts
        finally:
            alarm.cancel()
            child.kill()
        late = time.monotonic() >= deadline
        what = f"took over {job['timeout']:g} s (`--timeout`)" if late else f"ended with status {child.returncode}"
        log.seek(0)
        _show("The job", False, f"{what}\n{log.read().decode(errors='replace')[-SHOWN_CHARACTERS:]}".strip())
    return [*verdicts, FAILED]


def _show(name: str, passed: bool | None, detail: str) -> None:
    print(f"{'' if passed is None else PASSED if passed else FAILED:<6}{name:<17}{detail}", flush=True)


def check_all(scratch: str, **job: Any) -> None:
    """Every rank runs the checks, and the first prints a line for each."""
    set_deterministic(True)  # cuBLAS reads its part of this as it starts.
    ranks = FederatedTrainer(**job).ranks
    set_deterministic(False)
    for result in Checks(ranks, job, Path(ranks.on_first(lambda: scratch))).run():
        if ranks.rank == 0:
            _show(*result)


@contextmanager
def _repeatable() -> Iterator[None]:
    """What two processes must have in common to agree bit for bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    set_deterministic(True)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        set_deterministic(False)


class Checks:
    """``job`` holds the arguments of a trainer that uses all of ``ranks``."""

    def __init__(self, ranks: Ranks, job: dict[str, Any], scratch: Path) -> None:
        self._ranks, self._job, self._scratch = ranks, job, scratch
        self._allowed = allowed_errors(ranks.device)
        self._references: dict[int, Outcome] = {}

    def run(self) -> Iterator[tuple[str, bool | None, str]]:
        """Each check's name, whether it passed, and its figures. ``None`` marks a line that only informs."""
        ranks, device = self._ranks, self._ranks.device
        yield "Software", None, f"plfed {__version__}, torch {torch.__version__}"
        places = Counter(ranks.gather(f"{device_name(device)} on {socket.gethostname()}"))
        yield "Ranks", None, ", ".join(f"{count} x {place}" if count > 1 else place for place, count in places.items())
        yield "Memory", None, f"{host_memory() / 2**30:.1f} GiB on the first node"
        yield "Folder", *(found := self._on_each(self.folder))
        if not found[0]:
            return
        for precision in ALLOWED:
            if all(ranks.gather(precision in self._allowed)):
                yield precision, *self._on_each(partial(self.against_cpu, precision))
            else:
                yield precision, None, "not checked, as a device lacks it"
        yield "Kill and resume", *ranks.on_first(lambda: _attempt(self.resume))
        if ranks.size > 1:
            yield f"{ranks.size} ranks", *self._on_each(partial(self.together, SHARED))
            yield "Shared batches", *self._on_each(partial(self.together, SHARED, ranks.size if ranks.size % 2 else 2))
            yield "Sharded base", *self._on_each(partial(self.together, SHARDED, ranks.size, "base"))
        for name, workload in TIMED.items():
            passed, detail = ranks.on_first(partial(_attempt, partial(self.speed, workload)))
            yield f"Speed, {name}", None if passed else False, detail

    def folder(self) -> Result:
        require(self._scratch.is_dir(), f"{self._scratch} is not there. Give a `--folder` that all nodes share.")
        return True, f"every rank can see {self._scratch.parent}"

    def against_cpu(self, precision: str) -> Result:
        errors = {}
        for name, workload in COMPARED.items():
            try:
                found = workload.fit(ROUNDS, precision=precision, **self._alone())
                errors[name] = self._error(workload, found, self._reference(workload))
            except Exception as error:
                error.add_note(f"({name})")
                raise
        worst, allowed = max(errors, key=errors.__getitem__), self._allowed[precision]
        return errors[worst] <= allowed, f"off by {errors[worst]:.1e} at most, in {worst} ({allowed:.0e} is allowed)"

    @_repeatable()
    def resume(self) -> Result:
        saved = self._scratch / "killed" / "checkpoints" / f"round-{LAST_SAVED:06d}"
        expected = outcome_of(KILLED.fit(ROUNDS, **STATEFUL, **self._alone()))
        require(saved.exists(), "The run that was to be killed did not get as far as its checkpoint.")
        options = STATEFUL | self._alone() | {"run_dir": self._scratch / "killed", "enable_checkpointing": True}
        require_same(outcome_of(KILLED.fit(ROUNDS, "last", **options)), expected, 0, "After resuming, {}.")
        return True, f"resumed from round {LAST_SAVED}, and equal to an unbroken run bit for bit"

    def together(self, workload: Workload, replicas: int = 1, shard: str = "none") -> Result:
        """A run on all ranks, which is stopped and resumed on the way."""
        precision = "64-true" if "64-true" in self._allowed else "32-true"
        options: dict[str, Any] = STATEFUL | self._job | {"ranks_per_client": replicas, "shard": shard}
        options.update(run_dir=self._scratch / f"ranks-{replicas}-{shard}", enable_checkpointing=True)
        workload.fit(LAST_SAVED, precision=precision, **options)
        found = workload.fit(ROUNDS, "last", precision=precision, **options)
        error, allowed = self._error(workload, found, self._reference(workload, **STATEFUL)), self._allowed[precision]
        return error <= allowed, f"over {dist.get_backend()}, off by {error:.1e} ({allowed:.0e} is allowed)"

    def speed(self, workload: Workload) -> Result:
        """The first round warms up, and is not counted."""
        own = statistics.median(row["seconds"] for row in workload.fit(ROUNDS, **self._alone()).history[1:])
        plain = workload.time_plain_loop(ROUNDS, self._ranks.device)
        figures = f"{own:.3f} s, and {plain:.3f} s in a plain loop ({plain / own:.1f} times as long)"
        return True, f"a round of {len(workload.sizes)} clients on one device takes {figures}"

    def _on_each(self, check: Callable[[], Result]) -> Result:
        """The first rank's result if all pass, and otherwise those of the ranks that fail."""
        results = self._ranks.gather(_attempt(check))
        failed = [f"rank {rank}: {detail}" for rank, (passed, detail) in enumerate(results) if not passed]
        return (False, "\n      ".join(failed)) if failed else results[0]

    def _alone(self) -> dict[str, Any]:
        """The arguments of a trainer on this rank's device alone."""
        return {"accelerator": self._job["accelerator"], "run_dir": mkdtemp(dir=self._scratch)}

    def _reference(self, workload: Workload, **options: Any) -> Outcome:
        """What the CPU gives in float64, one client at a time."""
        if id(workload) not in self._references:
            options |= self._alone() | {"accelerator": "cpu", "precision": "64-true", "executor": "loop"}
            self._references[id(workload)] = _scored(workload.fit(ROUNDS, **options))
        return self._references[id(workload)]

    def _error(self, workload: Workload, trainer: FederatedTrainer, expected: Outcome) -> float:
        """The larger relative error of the clients' models and of their test loss."""
        found, exact, state = _scored(trainer), client_weights(expected), workload.model().state_dict()
        start = client_weights({f"client: {key}": own for key, own in state.items() if f"client 0: {key}" in found})
        models = (client_weights(found) - exact).norm() / (exact.view(len(workload.sizes), -1) - start).norm()
        return float(torch.maximum(models, (found["loss"] / expected["loss"] - 1).abs()).nan_to_num(torch.inf))


def _scored(trainer: FederatedTrainer) -> Outcome:
    loss = trainer.test(verbose=False)["test/personal/loss"]
    return outcome_of(trainer) | {"loss": torch.tensor(loss, dtype=torch.float64)}


def _attempt(check: Callable[[], Result]) -> Result:
    try:
        return check()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        text = cause if isinstance(error, AssertionError) else f"{type(error).__name__}: {cause}"
        return False, " ".join([text, *getattr(error, "__notes__", ())])


class _Kill(Callback):
    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        if trainer.current_round > LAST_SAVED:
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # On Windows, SIGTERM is as sudden.


def train_until_killed(scratch: str, accelerator: str, **_: Any) -> None:
    options: dict[str, Any] = STATEFUL | {"accelerator": accelerator, "run_dir": Path(scratch, "killed")}
    try:
        with _repeatable():
            KILLED.fit(ROUNDS, callbacks=_Kill(), enable_checkpointing=True, checkpoint_every_n_rounds=1, **options)
    except Exception as error:
        _show("First run", False, f"{type(error).__name__}: {error}")


if __name__ == "__main__":  # A process that `check_machine` has started, with a task and its arguments as JSON.
    with quietly():
        (train_until_killed if sys.argv[1] == "kill" else check_all)(**json.loads(sys.argv[2]))
