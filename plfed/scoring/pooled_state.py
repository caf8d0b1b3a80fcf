"""Joins what the clients' scoring steps leave in a module's attributes, for the pool of all their samples."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from lightning.fabric.utilities import move_data_to_device

from plfed.cluster.ranks import Ranks
from plfed.training.module.binding import BoundModule
from plfed.training.module.snapshot import GONE, Changes, Snapshot, label
from plfed.utils.devices import HOST


class PooledState:
    """The pool's lists hold what every client's steps appended.

    Steps that change anything else, such as a counter, are run a second time, on the pool's values.
    """

    def __init__(self, model: BoundModule) -> None:
        self._model = model
        self._appended: dict[tuple[str, Any], list[Any]] = defaultdict(list)
        self._carried: Changes = {}

    def add(self, started: Snapshot, run_again: Callable[[], None]) -> None:
        """Add what a client's steps have done since ``started``."""
        if not self._carried and (gained := started.appended()) is not None:
            for place, items in gained.items():
                self._appended[place] += items
            return
        stepped = self._model.snapshot()
        started.restore()
        self.load(started)
        run_again()
        self._carried = deepcopy(started.changes(), {id(own): own for own in (GONE, *started.objects.values())})
        self._appended.clear()
        stepped.restore()

    def gather(self, ranks: Ranks) -> list[str]:
        """Join the lists of all ranks. Returns the names of the attributes that cannot be joined."""
        if ranks.size == 1:
            return []
        own = move_data_to_device(list(self._appended.items()), HOST), [label(*place) for place in self._carried]
        shares = move_data_to_device(ranks.gather(own), self._model.device)
        self._appended.clear()
        for gained, _ in shares:
            for place, items in gained:
                self._appended[place] += items
        return sorted({name for _, names in shares for name in names})

    def load(self, started: Snapshot) -> None:
        """Make the attributes what the steps of all clients so far, in a row, would have made them."""
        started.apply(self._carried)
        started.extend(self._appended)
