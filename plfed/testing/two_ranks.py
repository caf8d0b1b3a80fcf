"""Runs jobs in two processes of their own, as launching ranks from the caller would start its program again."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle
from safetensors.torch import load_file, save_file

from plfed.cluster.environment import without_launcher
from plfed.testing.outcome import Outcome


def on_two_ranks(jobs: Sequence[Callable[..., Outcome]], timeout: float) -> list[Outcome]:
    """The results of calling each job with the trainer's arguments for two ranks, on this machine's loopback."""
    environment = without_launcher()
    environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "MASTER_ADDR": "127.0.0.1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "jobs.pkl").write_bytes(cloudpickle.dumps(jobs))
        (script := folder / "run_jobs.py").write_text(f"from {__name__} import run_jobs\nrun_jobs({name!r})\n")
        with (folder / "log.txt").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, script], env=environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            failure = f"ended with status {process.returncode}" if process.wait(timeout) else None
        except subprocess.TimeoutExpired:
            failure = f"took more than {timeout:g} s"
        finally:
            _stop(process)
        if failure:
            raise AssertionError(f"The run on two ranks {failure}:\n{(folder / 'log.txt').read_text()[-4000:]}")
        return [load_file(folder / f"{number}.safetensors") for number in range(len(jobs))]


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the first rank if it still runs, and with it the second, which it started."""
    if process.poll() is None:
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()


def run_jobs(name: str) -> None:
    """What each rank runs. The pickle is the one that :func:`on_two_ranks` has just put in a private folder."""
    folder = Path(name)
    for number, job in enumerate(cloudpickle.loads((folder / "jobs.pkl").read_bytes())):
        outcome = job(devices=2, run_dir=folder / str(number))
        if os.environ["LOCAL_RANK"] == "0":
            save_file(outcome, folder / f"{number}.safetensors")
