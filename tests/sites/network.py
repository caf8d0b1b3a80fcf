"""Runs a test's processes in a network namespace of their own, which has nothing but loopback."""

import ctypes
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cluster.forks import Job

NEW_USER_AND_NETWORK = 0x10000000 | 0x40000000
DIE_WITH_PARENT = 1
ADDRESS = "127.0.0.1:8002"


def isolate():
    """Move this process, which must have one thread, into a new namespace. Returns whether the system allows it."""
    ids = {"uid_map": os.getuid(), "gid_map": os.getgid()}
    if sys.platform != "linux" or not shutil.which("ip") or ctypes.CDLL(None).unshare(NEW_USER_AND_NETWORK):
        return False
    try:
        Path("/proc/self/setgroups").write_text("deny")
        for name, own in ids.items():
            Path("/proc/self", name).write_text(f"0 {own} 1")
    except OSError:
        return False
    is_up = not subprocess.run(["ip", "link", "set", "lo", "up"]).returncode
    return is_up and [name for _, name in socket.if_nameindex()] == ["lo"]


def _inside(function, arguments):
    if not isolate():
        return False
    try:
        function(*arguments)
    finally:
        for end in End.started:
            end.kill()
    return True


def on_loopback_alone(function, *arguments):
    if find_spec("nvflare") is None:
        pytest.skip("needs NVFlare")
    if not Job(_inside, function, arguments).results()[0]:
        pytest.skip("needs a private network namespace")


class End:
    """``function(*arguments)`` in a fork of this process, with its output in ``<name>.log``."""

    started = []  # noqa: RUF012

    def __init__(self, name, function, *arguments):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        import nvflare.fuel.f3.cellnet.cell  # noqa: F401  Once for all forks.
        from nvflare.fuel.f3.streaming import stream_utils

        self.log, self.status = Path(f"{name}.log"), None
        self.pid = os.fork()
        if self.pid:
            self.started.append(self)
            return
        ctypes.CDLL(None).prctl(DIE_WITH_PARENT, signal.SIGKILL)
        stream_utils.sid_base = random.SystemRandom().getrandbits(60)  # As a new process draws its own.
        output = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        status = 1
        try:
            function(*arguments)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            threading._shutdown()  # As the interpreter does, so that a thread that hangs shows.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    def poll(self, flags=os.WNOHANG):
        if self.status is None and (found := os.waitpid(self.pid, flags))[0]:
            self.status = os.waitstatus_to_exitcode(found[1])
        return self.status

    def wait(self):
        return self.poll(0)

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, 9)
            self.wait()

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""
