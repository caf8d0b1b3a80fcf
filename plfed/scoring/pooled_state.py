"""Gives each client its own copy of a module's plain attributes, and joins what their steps left there for the pool."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn

from plfed.cluster.ranks import Ranks
from plfed.scoring.module_state import ModuleState, Path, State, appended, changes
from plfed.utils.devices import HOST

Attributes = dict[Path, State]
"""Whole attributes, each with its entries. One without entries does not exist."""


@dataclass
class Memory:
    """What the hooks carry from one scoring of a run to the next, such as the best score so far.

    The module is left as the pool's hooks leave it, since that is where a user looks.

    Attributes:
        own: What the hooks left for each kind of model and each client; ``None`` is the pool.
        extremes: Likewise, the values of each ``MaxMetric`` and ``MinMetric`` that the hooks alone update.
        origin: What the attributes that the pool changed were before, so that no client starts from the pool's.
        left: What the pool left in them.
    """

    own: dict[tuple[str, int | None], Attributes] = field(default_factory=dict)
    extremes: dict[tuple[str, int | None], dict[int, float]] = field(default_factory=dict)
    origin: Attributes = field(default_factory=dict)
    left: State = field(default_factory=dict)

    def forget_changed(self, current: State) -> None:
        """Whatever training or the user has set since the last scoring holds for everyone."""
        for name in _changed(self.left, current) & self.origin.keys():
            for attributes in (self.origin, *self.own.values()):
                attributes.pop(name, None)


class PooledState:
    """The attributes during one pass over the clients, each of which goes from :meth:`begin` to :meth:`end`.

    The pool's lists hold what every client's steps appended. Steps that change anything else, such as a counter, are
    run a second time, on the pool's values.
    """

    def __init__(self, module: nn.Module, kind: str, memory: Memory) -> None:
        self._state, self._kind, self._memory = ModuleState(module), kind, memory
        self._found = self._state.read()
        memory.forget_changed(self._found)
        self._base = _overlaid(self._found, memory.origin)
        self._appended: dict[Path, list[Any]] = defaultdict(list)
        self._carried: Attributes = {}
        self._remembered: dict[tuple[str, int | None], Attributes] = {}

    def begin(self, client: int | None) -> None:
        self._state.restore(_overlaid(self._base, self._memory.own.get((self._kind, client), {})))

    def before_steps(self) -> None:
        self._started = self._state.read()

    def after_steps(self, run_again: Callable[[], None] | None) -> None:
        """Add what the steps did to the pool, if there is a way to ``run_again``."""
        self._stepped = self._state.read()
        if run_again is None:
            return
        if not self._carried and (gained := appended(self._started, self._stepped)) is not None:
            for path, items in gained.items():
                self._appended[path] += items
            return
        self._state.restore(self._started)
        self.load_pooled()
        run_again()
        pooled = self._state.read()
        self._carried = _select(pooled, self._carried.keys() | _changed(self._started, pooled))
        self._appended.clear()
        self._state.restore(self._stepped)

    def end(self, client: int | None) -> None:
        """Remember what the hooks have changed."""
        ended = self._state.read()
        by_steps_alone = _changed(self._started, self._stepped) - _changed(self._stepped, ended)
        key, kept = (self._kind, client), _select(ended, _changed(self._base, ended) - by_steps_alone)
        if kept or key in self._memory.own:
            self._memory.own[key] = self._remembered[key] = kept

    def gather(self, ranks: Ranks, device: torch.device) -> list[str]:
        """Join the lists of all ranks. Returns the names of the attributes that cannot be joined."""
        if ranks.size == 1:
            return []
        own = dict(self._appended), self._remembered, [str(name[1]) for name in self._carried]
        shares = move_data_to_device(ranks.gather(move_data_to_device(own, HOST)), device)
        self._appended.clear()
        for gained, remembered, _ in shares:
            self._memory.own |= remembered
            for path, items in gained.items():
                self._appended[path] += items
        return sorted({name for _, _, names in shares for name in names})

    def load_pooled(self) -> None:
        """Make the attributes what the steps of all clients so far, in a row, would have made them."""
        if self._carried:
            self._state.restore(_overlaid(self._state.read(), self._carried))
        for path, items in self._appended.items():
            self._state.extend(path, items)

    def close(self, keep: bool) -> None:
        """Leave the module as the pool has, or else as it was found."""
        if not keep:
            self._state.restore(self._found)
        self._memory.left = self._state.read()
        if keep:
            self._memory.origin |= _select(self._base, _changed(self._base, self._memory.left))


def _changed(before: State, after: State) -> set[Path]:
    return {path[:2] for path in (*changes(before, after), *(before.keys() - after.keys()))}


def _select(state: State, names: set[Path]) -> Attributes:
    selected: Attributes = {name: {} for name in names}
    for path, entry in state.items():
        if path[:2] in names:
            selected[path[:2]][path] = entry
    return selected


def _overlaid(state: State, attributes: Attributes) -> State:
    kept = {path: entry for path, entry in state.items() if path[:2] not in attributes}
    return kept | {path: entry for entries in attributes.values() for path, entry in entries.items()}
