"""Runs the checks in processes of their own, so that there is a verdict even if a driver crashes or a rank hangs."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Literal

from plfed.cluster.environment import find_launcher, without_launcher
from plfed.cluster.launch import make_fabric
from plfed.testing.machine.checks import FAILED, PASSED, Settings, line
from plfed.utils.atomic import naming
from plfed.utils.checks import check_count, check_positive
from plfed.utils.devices import is_host

SHOWN_CHARACTERS = 3000  # Of what a failed process wrote.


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
    fabric = make_fabric(
        accelerator, devices if devices == "auto" else check_count("devices", devices), "auto", timeout
    )
    if devices == "auto" and launcher is None and is_host(fabric.device):
        devices = 2
    if not fabric.is_global_zero:
        return _run("check", Settings(accelerator, devices, "", timeout), dict(os.environ), deadline).ended_well

    with ExitStack() as stack:
        with naming(Path(folder)):
            scratch = stack.enter_context(TemporaryDirectory("", ".plfed-check-", folder, ignore_cleanup_errors=True))
        settings = Settings(accelerator, devices, os.path.abspath(scratch), timeout)
        print("Checking this machine. It takes a minute or two.", flush=True)
        killed = _run("kill", settings, without_launcher(), deadline, must_end_well=False)
        job = _run("check", settings, dict(os.environ), deadline)
    verdicts = [text.split()[0] for text in killed.lines + job.lines if text.startswith((PASSED, FAILED))]
    failures, took = verdicts.count(FAILED), f"in {time.monotonic() - start:.0f} s"
    print(f"\nFailed: {failures} of {len(verdicts)} checks, {took}." if failures else f"\nPassed all checks, {took}.")
    return not failures


class _Process:
    """What a process printed, and whether it ended with status 0."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.ended_well = False

    def show(self, text: str) -> None:
        self.lines.append(text)
        print(text, flush=True)


def _run(
    task: str, settings: Settings, environment: dict[str, str], deadline: float, must_end_well: bool = True
) -> _Process:
    """Run a task and show its lines as they come. Ranks that it starts end when it does."""
    command = [sys.executable, "-m", __package__, task, json.dumps(asdict(settings))]
    environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONIOENCODING": "utf-8"}
    result = _Process()
    with (
        TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log) as child,
    ):
        (alarm := threading.Timer(deadline - time.monotonic(), child.kill)).start()
        try:
            for text in child.stdout or ():
                result.show(text.decode(errors="replace").rstrip())
            result.ended_well = not child.wait()
        finally:
            alarm.cancel()
            child.kill()
        if must_end_well and not result.ended_well:
            late = time.monotonic() >= deadline
            what = (
                f"took over {settings.timeout:g} s (`--timeout`)" if late else f"ended with status {child.returncode}"
            )
            log.seek(0)
            said = log.read().decode(errors="replace")[-SHOWN_CHARACTERS:]
            result.show(line(False, "The job", f"{what}\n{said}".strip()))
    return result
