"""Turns a signal on any rank into a request to stop, for which all give up the same round or scoring pass."""

import signal
import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any, NoReturn, Self

import torch.distributed as dist

from plfed.cluster.environment import requeue, slurm_job
from plfed.cluster.processes import GRACE_SECONDS, POLL_SECONDS, abort
from plfed.cluster.ranks import Ranks

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_REQUEUE = getattr(signal, "SIGUSR1", None)


class Interrupted(BaseException):
    """A stop was asked for, and every rank has given up the same piece of work."""


class Interruption:
    """Asks ``should_stop`` between steps, unless ``deferred`` because the server has already acted in this round."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.deferred = ranks, False
        self.should_stop: Callable[[], bool] = lambda: False

    def check(self) -> None:
        stop, replicas = self.should_stop() and not self.deferred, self._ranks.replicas
        if replicas.agree("its next step", stop) if replicas else stop:
            raise Interrupted

    def on_each(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result of ``work``. If any rank is interrupted in it, all are."""

        def attempt() -> list[Any]:
            with suppress(Interrupted):
                self.check()
                return [work()]
            return []

        if not all(results := self._ranks.on_each(attempt)):
            raise Interrupted
        return [result for [result] in results]


def requeue_on_signal(ranks: Ranks) -> None:
    """Under SLURM, answer SIGUSR1 outside training too, as while data loads or is tested. There is nothing to save."""

    def leave(number: int, frame: FrameType | None) -> None:
        if ranks.rank == 0:  # SLURM then ends the others.
            requeue()
            raise SystemExit(128 + number)

    if _REQUEUE and slurm_job() and _is_main_thread() and signal.getsignal(_REQUEUE) is signal.SIG_DFL:
        signal.signal(_REQUEUE, leave)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class StopRequest:
    """Within its block, SIGTERM, SIGUSR1 and Ctrl-C are noted rather than acted on. Call it to ask for one.

    A second Ctrl-C does not wait for the checkpoint.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._exits = ranks, ExitStack()
        self._received: set[int] = set()
        self._relay = _Relay(ranks.on_first(lambda: uuid.uuid4().hex)) if ranks.size > 1 else None

    def __enter__(self) -> Self:
        if self._relay is not None:
            self._relay.start()
        if _is_main_thread():
            if self._relay is not None:
                self._exits.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._relay.bell.fileno()))
            for number in _SIGNALS:
                self._exits.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._exits.close()
        if self._relay is not None:
            self._relay.close(failed=kind is not None and issubclass(kind, Exception))
        if kind is None and self._received:  # It came after the last look, and now meets the usual handler.
            signal.raise_signal(min(self._received))

    def __call__(self) -> bool:
        return bool(self._received) or (self._relay is not None and self._relay.stopping)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._received and self._relay is None:
            raise KeyboardInterrupt
        self._received.add(number)

    def leave(self) -> NoReturn:
        """End as the signal asked, once the checkpoint is saved. SIGUSR1 also requeues a SLURM job."""
        received = set().union(*self._ranks.gather(set(self._received)))
        if _REQUEUE in received:
            self._ranks.on_first(requeue)  # The others wait, as SLURM may end the job when any one exits.
        raise KeyboardInterrupt if signal.SIGINT in received else SystemExit(128 + min(received))


class _Relay(threading.Thread):
    """Passes signals and failures between ranks through their store, even while the main thread waits or hangs."""

    def __init__(self, key: str) -> None:
        super().__init__(name="plfed-relay", daemon=True)
        self._store = dist.PrefixStore(key, dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
        self._ear, self.bell = socket.socketpair()  # Python writes the number of each signal to the bell.
        self._ear.settimeout(POLL_SECONDS)
        self.bell.setblocking(False)
        self._closed = threading.Event()
        self.stopping = False  # Whether any rank has had a signal.
        self._failed, self._interrupts = False, 0

    def run(self) -> None:
        with self._ear, suppress(RuntimeError):  # The store has gone, with the rank that served it.
            while not self._closed.is_set() and not self._store.check(["failed"]):
                with suppress(TimeoutError):
                    self._pass_on(self._ear.recv(64))
                self.stopping = self.stopping or self._store.check(["stop"])
            if self._failed:
                self._store.set("failed", "")
        if not self._closed.wait(GRACE_SECONDS):
            abort("Another rank has failed.")

    def close(self, failed: bool) -> None:
        self._failed = failed
        self._closed.set()
        self.bell.close()
        self.join(GRACE_SECONDS)

    def _pass_on(self, numbers: bytes) -> None:
        self._interrupts += numbers.count(signal.SIGINT)
        if self._interrupts > 1:
            abort("Interrupted twice.", 128 + signal.SIGINT)
        if any(number in _SIGNALS for number in numbers):
            self._store.set("stop", "")
