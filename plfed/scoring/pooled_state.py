"""A module's plain attributes in the pool of all clients: what their scoring steps add, and what cannot be joined."""

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any
from unittest.mock import patch

import numpy as np
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from plfed.cluster.ranks import Ranks
from plfed.metrics.outputs import tensors_in
from plfed.scoring.epoch_log import EpochLog
from plfed.training.module.binding import BoundModule
from plfed.training.module.snapshot import GONE, WHOLE, Changes, Snapshot, label
from plfed.utils.devices import HOST


class PooledState:
    """The pool's lists hold what every client's steps appended.

    Steps that change anything else, such as a counter, are run a second time, on the pool's values. The pool does not
    train, so it lacks whatever training changes. That shows in an attribute's total, which a client's epoch then finds
    otherwise than its last epoch left it.
    """

    def __init__(self, model: BoundModule) -> None:
        self._model = model
        self._appended: dict[tuple[str, Any], list[Any]] = defaultdict(list)
        self._carried: Changes = {}
        self._trained: set[str] = set()  # The attributes that the current client's training has changed.
        # Those that clients have `changed` or `emptied`; those that are wrong at the pool's `start` or `end`; and the
        # `tensors` that clients have made their own.
        self._names: dict[str, set[str]] = defaultdict(set)

    def arrive(self) -> dict[str, float]:
        """Before a client's epoch. Returns the total of each attribute that it has changed."""
        left, changed = self._model.own.get("totals", {}), self._model.changed_attributes(empty=True)
        found = {name: getattr(*self._place(name), None) for name in left} | changed
        emptied = {name for name, value in found.items() if type(value) is list and not value}
        brought = {name: _total(value) for name, value in found.items() if name not in emptied}
        self._trained = {name for name, total in brought.items() if total != left.get(name, 0)}
        self._names["emptied"] |= emptied
        self._names["changed"] |= brought.keys()
        self._names["start"] |= {name for name in self._trained if brought[name]}
        return brought

    @contextmanager
    def adding(self, brought: dict[str, float], run_again: Callable[[], None]) -> Iterator[None]:
        """Add what a client's steps do within the block."""
        started, begun = self._model.snapshot(), self._totals(brought)
        yield
        if not self._carried and (gained := started.appended()) is not None:
            for place, items in gained.items():
                self._appended[place] += items
        else:
            stepped = self._model.snapshot()
            started.restore()
            self.load(started)
            run_again()
            self._carried = deepcopy(started.changes(), {id(own): own for own in (GONE, *started.objects.values())})
            self._appended.clear()
            stepped.restore()
        ended = self._totals(brought) if self._carried else begun
        for name, total in brought.items():
            # What is carried starts from the first client's value, which is the pool's only if that is zero.
            is_wrong = total != 0 if ended[name] != total else name in self._trained
            if is_wrong and begun[name] == total:  # Or else a hook has reset it.
                self._names["end"].add(name)

    def leave(self) -> None:
        """After a client's epoch. What training has changed gets no total, so that it still shows in later epochs."""
        model = self._model
        names = sorted(model.changed_attributes().keys() - self._trained)
        totals = {name: total for name, total in self._totals(names).items() if total}
        if totals != model.own.get("totals", {}):
            model.own["totals"] = totals
        self._names["tensors"] |= {path for path, _ in tensor_changes(model)}

    def gather(self, ranks: Ranks) -> bool:
        """Join what all ranks have found. Returns whether that can be done."""
        if ranks.size == 1:
            return True
        own = move_data_to_device(list(self._appended.items()), HOST)
        shares = ranks.gather((own, dict(self._names), [label(*place) for place in self._carried]))
        self._appended.clear()
        for gained, names, _ in shares:
            for place, items in move_data_to_device(gained, self._model.device):
                self._appended[place] += items
            for kind, found in names.items():
                self._names[kind] |= found
        if apart := [name for *_, carried in shares for name in carried]:
            warnings.warn(
                f"The steps change `{min(apart)}`, which cannot be joined across ranks, so what the hooks log has "
                "no pooled score. Append to a list, or use a torchmetrics Metric.",
                stacklevel=1,
            )
        return not apart

    def load(self, started: Snapshot) -> None:
        """Make the attributes what the steps of all clients so far, in a row, would have made them."""
        started.apply(self._carried)
        started.extend(self._appended)

    def call_hooks(self, when: str, hooks: Callable[[EpochLog], None], log: EpochLog, is_shared: bool) -> None:
        """Call the pool's hooks, and withhold what they log after reading something that is each client's own."""
        model, names = self._model, self._names
        for name in names["emptied"] - names["changed"] if when == "start" else ():
            holder, key = self._place(name)
            vars(holder).setdefault(key, []).clear()
        places = [self._place(name) for name in names["changed"] - model.changed_attributes().keys() | names[when]]
        watched = {(id(holder), key) for holder, key in places}
        varying = [] if is_shared else [name for name, slot in model.layout.slots.items() if slot.kind != "constant"]
        personal = [model.originals[name] for name in (model.originals if names["tensors"] else varying)]

        def read(owner: Any, key: str) -> Any:
            log.withheld |= (id(owner), key) in watched
            return object.__getattribute__(owner, key)

        with ExitStack() as stack:
            for kind in {type(holder) for holder, _ in places}:
                stack.enter_context(patch.object(kind, "__getattribute__", read))
            try:
                with _Withholding(log, personal):
                    hooks(log)
            except Exception:  # As when it stacks a list that training fills.
                if not log.withheld:
                    raise
                model.given.restore()

    def _totals(self, names: Iterable[str]) -> dict[str, float]:
        return {name: _total(getattr(*self._place(name), None)) for name in names}

    def _place(self, name: str) -> tuple[Any, str]:
        path, _, key = name.rpartition(".")
        return self._model.holders[path], key


def _total(value: Any, depth: int = 3) -> float:
    """The sum of the numbers in an attribute, such as a meter or a list. A text in a list counts as one."""
    if isinstance(value, Tensor):
        return float(value.nan_to_num().sum())
    if isinstance(value, int | float | np.number | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        return float(np.nan_to_num(value).sum())
    if not depth or isinstance(value, nn.Module):
        return 0
    if isinstance(value, list | tuple | deque):
        return sum(isinstance(item, str) + _total(item, depth - 1) for item in value)
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_total(item, depth - 1) for item in held.values())


def tensor_changes(model: BoundModule) -> list[tuple[str, Any]]:
    """The places where a client has changed a tensor of its module."""
    own = (("own", "buffers"), ("own", "weights"))
    changes = model.given.changes().items()
    return [place for place, value in changes if place in own or (place[1] is WHOLE and isinstance(value, Tensor))]


class _Withholding(TorchFunctionMode):
    """Withholds whatever is logged once the values of any of ``tensors`` have been read."""

    def __init__(self, log: EpochLog, tensors: Collection[Tensor]) -> None:
        super().__init__()
        self._log, self._watched = log, {id(tensor) for tensor in tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        asks_about_form = getattr(func, "__name__", "") in ("__get__", "size", "dim", "numel")
        if self._watched and (isinstance(result, Tensor) or not asks_about_form):
            self._log.withheld |= any(id(tensor) in self._watched for tensor in tensors_in((args, kwargs)))
        return result
