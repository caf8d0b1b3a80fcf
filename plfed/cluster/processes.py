"""Ties together the processes that Fabric starts on a node, so that they fail as one and none is left behind."""

import logging
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from subprocess import Popen
from typing import NoReturn

PARENT = "PLFED_PARENT_PID"
POLL_SECONDS = 0.2
GRACE_SECONDS = 5.0  # For a rank to end by itself, with its own message, once the job has failed.


def abort(reason: str, status: int = 1) -> NoReturn:
    """End this process from any thread, whatever its main thread is stuck in."""
    logging.getLogger("plfed").error("%s Ending the job.", reason)
    _exit(status)


def _exit(status: int) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


@cache
def follow_parent() -> bool:
    """Whether another rank started this process. If so, it will not outlive that rank."""
    if (parent := os.environ.pop(PARENT, None)) is None:
        return False

    def watch() -> None:
        while os.getppid() == int(parent):
            time.sleep(POLL_SECONDS)
        abort("The first rank on this node has died.")

    if os.name == "posix":
        threading.Thread(target=watch, name="plfed-parent", daemon=True).start()
    return True


class Children(list[Popen[bytes]]):
    """The ranks that this process started. If one fails, so does this process."""

    def adopt(self, processes: Sequence[Popen[bytes]]) -> None:
        self.extend(processes)
        threading.Thread(target=self._watch, name="plfed-children", daemon=True).start()

    def finish(self, seconds: float, failed: bool) -> None:
        """At exit: wait this long for them, and take on their failure unless this process has ``failed`` itself."""
        deadline = time.monotonic() + seconds
        try:
            while self._running() and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            self._kill()
        if (status := self._status()) and not failed:
            _exit(status)

    def _watch(self) -> None:
        while self._running() and not self._status():
            time.sleep(POLL_SECONDS)
        if status := self._status():
            time.sleep(GRACE_SECONDS)
            self._kill()
            abort(f"Another rank ended with status {status}.", status)

    def _running(self) -> bool:
        return any(process.poll() is None for process in self)

    def _status(self) -> int:
        """The first failure, as a shell would report it."""
        code = next(filter(None, (process.poll() for process in self)), 0)
        return code if code >= 0 else 128 - code

    def _kill(self) -> None:
        for process in self:
            process.kill()
            process.wait()
