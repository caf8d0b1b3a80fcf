"""What clients keep between visits: on the host, spilled to disk past a budget, and moved to the rank that needs it."""

import shutil
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from plfed.cluster.ranks import Ranks
from plfed.utils.atomic import naming
from plfed.utils.locks import file_lock

Record = dict[str, Tensor]
Key = tuple[int, bool]  # A client, and whether this is its state in the round that is still running.

PARCEL_BYTES = 64 * 2**20
SPILL, SPILL_LOCK = ".spill-", ".lock"


def record_bytes(record: Record) -> int:
    return sum(tensor.nbytes for tensor in record.values())


def fields(record: Mapping[str, Tensor], prefix: str) -> Record:
    return {name.removeprefix(prefix): tensor for name, tensor in record.items() if name.startswith(prefix)}


def with_fields(record: Mapping[str, Tensor], prefix: str, values: Mapping[str, Tensor]) -> Record:
    """``record`` with ``values`` in place of its fields under ``prefix``."""
    others = {name: tensor for name, tensor in record.items() if not name.startswith(prefix)}
    return others | {prefix + name: tensor for name, tensor in values.items()}


def join_records(records: Mapping[str, Record]) -> bytes:
    """Several records as one safetensors file, under ``<label>/<field>``."""
    return safetensors.torch.save({f"{label}/{f}": t for label, record in records.items() for f, t in record.items()})


def split_records(data: bytes) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for key, tensor in safetensors.torch.load(data).items():
        label, _, field = key.partition("/")
        records.setdefault(label, {})[field] = tensor
    return records


def remove_abandoned_spills(folder: Path) -> None:
    """Remove what killed jobs spilled in ``folder``. A store that is still in use holds the lock of its own files."""
    for spill in folder.glob(f"{SPILL}*"):
        abandoned = False
        with suppress(OSError), file_lock(spill / SPILL_LOCK, wait=False, warn=False) as free:
            abandoned = free
        if abandoned:
            shutil.rmtree(spill, ignore_errors=True)


class ClientStore:
    """The records of this rank's clients. A round's changes are staged, then committed or dropped together.

    Attributes:
        owners: The rank that holds each client that has been visited; the same on every rank.
    """

    def __init__(self, ranks: Ranks, budget: int, folder: Path | None) -> None:
        self.owners: dict[int, int] = {}
        self._changed: set[int] = set()
        self.ranks, self.budget, self._folder = ranks, budget, folder
        self._memory: OrderedDict[Key, Record] = OrderedDict()
        self._disk: dict[Key, Path] = {}
        self._scratch: Path | None = None
        self._bytes = self._files = 0

    def get(self, client: int) -> Record | None:
        """The client's newest record, which must not be changed."""
        staged = self._read((client, True))
        return self._read((client, False)) if staged is None else staged

    def put(self, client: int, record: Record, staged: bool = True) -> None:
        self._discard(key := (client, staged))
        self._memory[key] = record
        self._bytes += record_bytes(record)
        while self._bytes > self.budget:
            self._spill(next(iter(self._memory)))

    def load(self, owners: dict[int, int], records: Iterable[tuple[int, Record]]) -> None:
        """Fill an empty store with this rank's saved records."""
        self.owners = owners
        for client, record in records:
            self.put(client, record, staged=False)

    def commit(self, clients: Iterable[int]) -> None:
        """Make the staged records of ``clients`` their lasting ones."""
        for client in clients:
            self._changed.add(client)
            place: dict[Key, Any] = self._disk if (staged := (client, True)) in self._disk else self._memory
            if staged in place:
                self._discard((client, False))
                place[client, False] = place.pop(staged)

    def take_changed(self) -> set[int]:
        """The clients that have changed since this was last called; the same on every rank."""
        changed, self._changed = self._changed, set()
        return changed

    def roll_back(self) -> None:
        for key in [key for key in (*self._memory, *self._disk) if key[1]]:
            self._discard(key)

    def move(self, assigned: Mapping[int, int], typical_bytes: int) -> None:
        """Hand each client's records to its ``assigned`` rank, a bounded amount at a time."""
        moving = sorted(client for client, rank in assigned.items() if self.owners.get(client, rank) != rank)
        wave = self.ranks.size * max(1, PARCEL_BYTES // max(typical_bytes, 1))
        for start in range(0, len(moving), wave):
            outgoing: list[dict[str, Record]] = [{} for _ in range(self.ranks.size)]
            for client in moving[start : start + wave]:
                for staged in (False, True):
                    if (record := self._read((client, staged))) is not None:
                        outgoing[assigned[client]][f"{client}:{staged:d}"] = record
                        self._discard((client, staged))
            for parcel in self.ranks.swap([join_records(records) for records in outgoing]):
                for label, record in split_records(parcel).items():
                    self.put(int(label[:-2]), record, label.endswith("1"))
        self.owners.update(assigned)

    def _read(self, key: Key) -> Record | None:
        if key in self._disk:
            return safetensors.torch.load(self._disk[key].read_bytes())
        return self._memory.get(key)

    def _spill(self, key: Key) -> None:
        if self._scratch is None:
            weakref.finalize(self, (held := ExitStack()).close)
            self._scratch = Path(tempfile.mkdtemp(prefix=SPILL, dir=self._folder)).resolve()
            held.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            held.enter_context(file_lock(self._scratch / SPILL_LOCK, warn=False))
        self._files += 1
        with naming(path := self._scratch / f"{self._files}.safetensors"):
            path.write_bytes(safetensors.torch.save(self._memory[key]))
        self._discard(key)
        self._disk[key] = path

    def _discard(self, key: Key) -> None:
        if key in self._memory:
            self._bytes -= record_bytes(self._memory.pop(key))
        if key in self._disk:
            self._disk.pop(key).unlink()
