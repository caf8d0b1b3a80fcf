"""The few collectives that a run needs. Every rank must make every call, with or without work of its own."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor

from plfed.utils.devices import HOST
from plfed.utils.seeding import derive_seed

T = TypeVar("T")


@dataclass
class Groups:
    """The process groups to talk over. ``None`` is the default one."""

    objects: Any = None  # For Python values, on the CPU.
    tensors: Any = None  # For tensors, on the ranks' devices.
    untimed: Any = None  # As `objects`, without the timeout.
    on_host: bool = False  # `tensors` is gloo's, which does only some collectives on a device.
    broken: bool = False  # A collective has failed, after which the ranks are out of step for good.


class Ranks:
    """The processes of a launched ``Fabric``. The ``mesh`` is the ``world`` as clients are shared out over it."""

    replicas: "Replicas | None" = None

    def __init__(self, fabric: Fabric, groups: Groups | None = None) -> None:
        self.fabric, self._groups, self._untimed = fabric, groups or Groups(), False
        self.rank, self.size, self.device = fabric.global_rank, fabric.world_size, fabric.device
        self.world, self.mesh, self.replica = self, self, 0
        self._wire = HOST if self._groups.on_host else self.device  # Where tensors must lie to be sent.

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """Within the block, wait for a rank as long as it lives, as for one that downloads."""
        before, self._untimed = self._untimed, True
        try:
            yield
        finally:
            self._untimed = before

    def _collective(self, function: Callable[..., Any], *arguments: Any, group: Any) -> None:
        why = f"Rank {self.rank} has lost touch with another, which failed or did not answer in time"
        lost = f"{why}. Look at its output, or raise `timeout`."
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
            result = function()
        except Exception as error:
            with suppress(ConnectionError):
                self.gather((None, _portable(error, f"On rank {self.rank}: {error}")))
            raise
        results, failures = zip(*self.gather((result, None)), strict=True)
        if any(failures):
            raise next(filter(None, failures))
        return list(results)

    def on_first(self, function: Callable[[], T]) -> T:
        """Run ``function`` on rank 0 alone, and give every rank its result or its error."""
        return cast(T, self.on_each(lambda: function() if self.rank == 0 else None)[0])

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
        copies = {n: t.to(self._wire, memory_format=torch.contiguous_format, copy=True) for n, t in tensors.items()}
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


class OutOfStep(ConnectionError):
    """The replicas came to different collectives. All of them raise it at once, so the job can go on."""


class Replicas(Ranks):
    """The neighbouring ranks that share each batch of a client. They run the same program, on the same values."""

    def agree(self, what: str, flag: bool = False) -> bool:
        """Whether any replica sets ``flag``. It precedes each collective, which would hang if one were missing."""
        values = torch.tensor([key := derive_seed(what), -key, flag])
        self._collective(dist.all_reduce, values, dist.ReduceOp.MAX, group=self._groups.objects)
        if values[0] != -values[1]:
            why = f"Rank {self.fabric.global_rank} came to {what}, and another rank of its client did not"
            cause = "Unless that one has failed, the model does other work for other samples"
            raise OutOfStep(f"{why}. {cause}. Set `ranks_per_client` to 1.")
        return bool(values[2])

    def total(self, tensor: Tensor) -> Tensor:
        self.agree(f"a sum of shape {list(tensor.shape)}")
        return self.sum({"": tensor})[""].clone()

    def totals(self, own: dict[str, Tensor]) -> dict[str, Tensor]:
        """As :meth:`sum`, where some replicas may lack some of the tensors."""
        self.agree("a sum of gradients")
        forms = dict(chain(*self.gather([(name, (tensor.shape, tensor.dtype)) for name, tensor in own.items()])))
        own = {name: torch.zeros(size, dtype=kind, device=self.device) for name, (size, kind) in forms.items()} | own
        return self.sum({name: tensor.to_dense() for name, tensor in own.items()})

    def join(self, piece: Tensor, cuts: list[int], shape: torch.Size) -> Tensor:
        """The tensor of which each replica holds the flat ``piece`` between two ``cuts``."""
        self.agree(f"a weight of shape {list(shape)}")
        whole = piece.new_empty(shape.numel())
        if self._groups.on_host:  # malloc would hoard these blocks, until they came to half of the base.
            whole = torch.frombuffer(mmap.mmap(-1, whole.nbytes), dtype=piece.dtype)
        for source, part in enumerate(whole.tensor_split(cuts)):
            if len(sent := (part.copy_(piece) if source == self.rank else part).view(torch.uint8)):
                self._collective(partial(dist.broadcast, group_src=source), sent, group=self._groups.tensors)
        return whole.view(shape).to(self.device)


class Mesh(Ranks):
    """Groups of ``size`` replicas, each as if it were one rank. Its first speaks for it, so a client counts once."""

    replicas: Replicas

    def __init__(self, world: Ranks, groups: Groups, size: int) -> None:
        super().__init__(world.fabric)
        self.size, (self.rank, self.replica) = world.size // size, divmod(world.rank, size)
        self.world, self.replicas = world, Replicas(world.fabric, groups)
        self.replicas.rank, self.replicas.size = self.replica, size
        vars(self).update(without_timeout=world.without_timeout, on_first=world.on_first, broadcast=world.broadcast)

    def gather(self, value: T) -> list[T]:
        return self.world.gather(value)[:: self.replicas.size]

    def on_each(self, function: Callable[[], T]) -> list[T]:
        def together() -> T:
            try:
                result = function()
            except Exception as error:
                with suppress(ConnectionError):
                    if not isinstance(error, OutOfStep):
                        self.replicas.agree("a failure")  # It frees the others from the collective that they wait in.
                raise
            self.replicas.agree("the end of its work")
            return result

        return self.world.on_each(together)[:: self.replicas.size]

    def sum(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.world.sum({name: torch.zeros_like(own) if self.replica else own for name, own in tensors.items()})

    def swap(self, parcels: Sequence[bytes]) -> list[bytes]:
        """Each replica has its own copy of a client's record, and hands that to its like in the other group."""
        spread = [own if replica == self.replica else b"" for own in parcels for replica in range(self.replicas.size)]
        return self.world.swap(spread)[self.replica :: self.replicas.size]


def _portable(error: Exception, message: str) -> Exception:
    """An error that any rank can rebuild, and that the same ``except`` catches wherever that is possible."""
    for kind in type(error).__mro__:
        if kind.__module__.partition(".")[0] in ("builtins", "plfed") and kind is not Exception:
            with suppress(TypeError):
                if isinstance(copy := kind(message), Exception):
                    return copy
    return RuntimeError(message)
