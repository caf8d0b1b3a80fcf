"""The few collectives that a run needs. Every rank must make every call, with or without work of its own."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor

from plfed.utils.devices import HOST

T = TypeVar("T")


@dataclass
class Groups:
    """The process groups to talk over. ``None`` is the default one.

    Attributes:
        objects: For Python values, on the CPU.
        tensors: For tensors, on the ranks' devices.
        untimed: As ``objects``, without the timeout.
        on_host: Whether ``tensors`` is gloo's, which does only some collectives on a device.
        broken: Whether a collective has failed, after which the ranks are out of step for good.
    """

    objects: Any = None
    tensors: Any = None
    untimed: Any = None
    on_host: bool = False
    broken: bool = False


class Ranks:
    """The processes of a launched ``Fabric``."""

    def __init__(self, fabric: Fabric, groups: Groups | None = None) -> None:
        self.fabric, self._groups, self._untimed = fabric, groups or Groups(), False
        self.rank, self.size, self.device = fabric.global_rank, fabric.world_size, fabric.device

    @property
    def _wire(self) -> torch.device:
        """Where tensors must lie to be sent."""
        return HOST if self._groups.on_host else self.device

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """Within the block, wait for a rank as long as it lives, as for one that downloads."""
        before, self._untimed = self._untimed, True
        try:
            yield
        finally:
            self._untimed = before

    def _collective(self, function: Callable[..., Any], *arguments: Any, group: Any) -> None:
        lost = (
            f"Rank {self.rank} has lost touch with another, which failed or did not answer in time. Look at its "
            "output, or raise `timeout`."
        )
        if self._groups.broken:
            raise ConnectionError(lost)
        try:
            function(*arguments, group=group)
        except RuntimeError as error:
            self._groups.broken = True
            raise ConnectionError(f"{lost} ({str(error).splitlines()[0]})") from None

    def gather(self, value: T) -> list[T]:
        """Every rank's small Python ``value``, in order of rank. Only the job's own ranks are ever unpickled."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        group = self._groups.untimed if self._untimed else self._groups.objects
        self._collective(dist.all_gather_object, values, value, group=group)
        return values

    def on_each(self, function: Callable[[], T]) -> list[T]:
        """Every rank's result of ``function``. If it raises on any rank, all raise, so that none is left waiting."""
        if self.size == 1:
            return [function()]
        try:
            outcome: tuple[Any, Exception | None] = function(), None
        except Exception as error:
            with suppress(ConnectionError):
                self.gather((None, _portable(error, f"On rank {self.rank}: {error}")))
            raise
        outcomes = self.gather(outcome)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def on_first(self, function: Callable[[], T]) -> T:
        """Run ``function`` on rank 0 alone, and give every rank its result or its error."""
        results: list[Any] = self.on_each(lambda: function() if self.rank == 0 else None)
        return results[0]

    def sum(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sum floating-point tensors over ranks, as one flat buffer."""
        if self.size == 1 or not tensors:
            return tensors
        flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
        self._collective(dist.all_reduce, total := flat.to(self._wire), group=self._groups.tensors)
        pieces = total.to(flat.device).split([tensor.numel() for tensor in tensors.values()])
        return {name: piece.view_as(t).to(t.dtype) for (name, t), piece in zip(tensors.items(), pieces, strict=True)}

    def broadcast(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rank 0's values of tensors that every rank has."""
        copies = {
            name: t.to(self._wire, memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
        }
        for copy in copies.values():
            self._collective(dist.broadcast, copy.view(-1).view(torch.uint8), 0, group=self._groups.tensors)
        return {name: copy.to(tensors[name].device) for name, copy in copies.items()}

    def swap(self, parcels: Sequence[bytes]) -> list[bytes]:
        """Send ``parcels[r]`` to rank ``r``, and return what each rank sent here."""
        lengths = [len(parcel) for parcel in parcels]
        incoming = [row[self.rank] for row in self.gather(lengths)]
        sent = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8).to(self._wire)
        received = sent.new_empty(sum(incoming))
        self._collective(dist.all_to_all_single, received, sent, incoming, lengths, group=self._groups.tensors)
        return [piece.numpy().tobytes() for piece in received.cpu().split(incoming)]

    def balance(self, clients: Sequence[int], work: Callable[[int], float]) -> dict[int, int]:
        """A rank for each client: the largest first, each to the rank with the least work so far."""
        if self.size == 1:
            return dict.fromkeys(clients, 0)
        loads = [(0.0, rank) for rank in range(self.size)]
        assigned = {}
        for client in sorted(clients, key=lambda client: (-work(client), client)):
            load, assigned[client] = loads[0]
            heapq.heapreplace(loads, (load + work(client), assigned[client]))
        return assigned


def _portable(error: Exception, message: str) -> Exception:
    """An error that any rank can rebuild, and that the same ``except`` catches wherever that is possible."""
    for kind in type(error).__mro__:
        if kind.__module__.partition(".")[0] in ("builtins", "plfed") and kind is not Exception:
            with suppress(TypeError):
                if isinstance(copy := kind(message), Exception):
                    return copy
    return RuntimeError(message)
