"""Gives up a round or a scoring pass on all ranks at once, when a stop is asked for."""

from collections.abc import Callable
from typing import Any

from plfed.cluster.ranks import Ranks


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
            try:
                self.check()
                return [work()]
            except Interrupted:
                return []

        results = self._ranks.on_each(attempt)
        if not all(results):
            raise Interrupted
        return [result for [result] in results]
