"""Turns a signal into a request to stop at the next step."""

import signal
import threading
from types import FrameType
from typing import Any, NoReturn, Self

from plfed.engine.ranks import Ranks

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class StopRequest:
    """Within its block, SIGTERM, SIGUSR1 and Ctrl-C are noted rather than acted on. Call it to ask for one."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._received = ranks, 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __call__(self) -> bool:
        return bool(self._received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = self._received or number

    def leave(self) -> NoReturn:
        """End the process as the signal asked, once the checkpoint is saved."""
        number = max(self._ranks.gather(self._received))
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
