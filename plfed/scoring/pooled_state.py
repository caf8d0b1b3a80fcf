"""Joins what the clients' scoring steps leave in a module's attributes, for the pool of all their samples."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any
from unittest.mock import patch

from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from plfed.cluster.ranks import Ranks
from plfed.metrics.outputs import tensors_in
from plfed.scoring.epoch_log import EpochLog
from plfed.training.module.binding import BoundModule
from plfed.training.module.snapshot import GONE, Changes, Snapshot, label
from plfed.utils.devices import HOST
from plfed.utils.internals import tree_map_only


class PooledState:
    """The pool's lists hold what every client's steps appended.

    Steps that change anything else, such as a counter, are run a second time, on the pool's values.
    """

    def __init__(self, model: BoundModule) -> None:
        self._model = model
        self._appended: dict[tuple[str, Any], list[Any]] = defaultdict(list)
        self._carried: Changes = {}
        self._brought: list[dict[str, Any]] = []  # What each client's attributes were when its epoch began.
        self._values: dict[str, Any] = {}

    def begin_client(self) -> None:
        found = {name: getattr(*place) for name, place in self._model.changed_attributes().items()}
        self._brought.append({name: None if tensors_in(own) else repr(own) for name, own in found.items()})
        for name in found.keys() - self._values.keys():
            self._values[name] = tree_map_only(Tensor, lambda own: own.detach().clone(), found[name])

    @contextmanager
    def watching(self, log: EpochLog) -> Iterator[None]:
        """For an attribute that only clients have changed, the pool reads theirs. If they differ, it has no score."""
        model, lent = self._model, {}
        own = {name for name, place in model.changed_attributes().items() if repr(getattr(*place)) not in ("[]", "{}")}
        for name in self._values.keys() - own:
            texts, (path, _, key) = {found.get(name) for found in self._brought}, name.rpartition(".")
            if (owner := model.holders.get(path)) is not None:
                lent[id(owner), key] = owner, vars(owner).get(key), self._values[name], None in texts or len(texts) > 1

        def read(owner: Any, key: str) -> Any:
            if (entry := lent.get((id(owner), key))) is None or vars(owner).get(key) is not entry[1]:
                return object.__getattribute__(owner, key)
            log.withheld |= entry[3]
            return entry[2]

        with ExitStack() as patches:
            for kind in {type(entry[0]) for entry in lent.values()}:
                patches.enter_context(patch.object(kind, "__getattribute__", read))
            yield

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
        others = ranks.gather((self._brought, move_data_to_device(self._values, HOST)))
        self._brought = [found for brought, _ in others for found in brought]
        self._values = move_data_to_device(dict(ChainMap(*(values for _, values in others))), self._model.device)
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
