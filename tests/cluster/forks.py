"""Real processes that start in milliseconds: a server imports the libraries once, and forks each of them."""

import atexit
import multiprocessing
import os
import socket
import sys
import time
import uuid
from pathlib import Path

import torch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["plfed.cli", "plfed.trainer", "torch._dynamo", "sklearn.datasets", "pytest"])
PATIENCE = 240


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _run(function, arguments, environment, stem):
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    try:
        torch.save(function(*arguments), f"{stem}.pt")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        sys.last_value = error  # As the interpreter does, which a forked process never returns to.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()


class Job:
    """``function(*arguments)`` in a process for each rank. ``environment`` is a dict, or a function of the rank."""

    def __init__(self, function, *arguments, size=1, environment=None):
        self._stems = [Path(f"{uuid.uuid4().hex}-{rank}").absolute() for rank in range(size)]
        self.processes = []
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        for rank, stem in enumerate(self._stems):
            own = dict(os.environ) | (meeting | {"LOCAL_RANK": str(rank)} if size > 1 else {})
            own |= environment(rank) if callable(environment) else environment or {}
            self.processes.append(CONTEXT.Process(target=_run, args=(function, arguments, own, stem), daemon=True))
            self.processes[-1].start()

    def wait(self):
        """The exit status of each rank."""
        deadline = time.monotonic() + PATIENCE
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in self.processes]
        self.kill()
        assert None not in statuses, f"The job hangs.\n{self.output}"
        return statuses

    def kill(self):
        for process in self.processes:
            process.kill()

    def results(self):
        assert not any(self.wait()), self.output
        return [torch.load(f"{stem}.pt") for stem in self._stems]

    @property
    def output(self):
        return "".join(path.read_text() for stem in self._stems if (path := Path(f"{stem}.log")).exists())


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "What was waited for did not happen."
        time.sleep(0.005)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
