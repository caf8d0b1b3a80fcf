"""Writes checkpoints: atomically, from all ranks at once, and without rewriting clients that have not changed."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from plfed.backends.simulation import Simulation
from plfed.core.packing import pack, to_host
from plfed.runs.checkpoint import (
    DATA,
    INITIAL,
    MANIFEST,
    PROGRESS,
    SERVER,
    Checkpoint,
    DamagedCheckpoint,
    Progress,
    checkpoint_name,
    list_checkpoints,
    seal,
)
from plfed.runs.folder import FORMAT_VERSION
from plfed.site.store import ClientStore, Record, join_records, record_bytes
from plfed.utils.atomic import sync_folder, write_synced

KEPT = 2  # The newest, and one to fall back on.
TIME_SHARE = 0.02
FILE_BYTES = 16 * 2**20
COPIED_BYTES = 2**20  # A constant file this small is copied, not linked, so that damage to it stays in one checkpoint.
HELD_BYTES = 512 * 2**20  # The most client state that a rank holds back for a best round.


@dataclass
class _Snapshot:
    """A round as it will be saved. ``read`` gives the record of each of this rank's ``changed`` clients."""

    round: int
    progress: Progress
    tensors: dict[str, Tensor]
    owners: dict[int, int]
    changed: list[int]
    read: Callable[[int], Record | None]

    def changed_on(self, rank: int) -> list[int]:
        return [client for client in self.changed if self.owners[client] == rank]


class Saver:
    """Saves one run's checkpoints in ``folder``. What has not changed is a hard link into the one before."""

    def __init__(
        self, folder: Path, simulation: Simulation, identity: dict[str, Any], previous: Checkpoint | None
    ) -> None:
        self._folder, self._simulation, self._identity = folder, simulation, identity
        self._previous, self._file_of = previous, {} if previous is None else previous.client_files()
        self._unsaved: set[int] = set()
        self._partial, self._next_time = folder / ".partial", 0.0
        self._held: _Snapshot | None = None

    @property
    def is_affordable(self) -> bool:
        """Whether saving now keeps the time spent on checkpoints to a small share of the run."""
        return time.perf_counter() >= self._next_time

    def prepare_folder(self) -> None:
        """Set aside checkpoints that were passed over as damaged, and bring along the best of another folder's run."""
        previous = self._previous
        for path in list_checkpoints(self._folder):
            if previous is not None and path.samefile(previous.path):
                return
            path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
        if previous is not None and (best := previous.best_path) and best.is_dir() and best != previous.path:
            _make_empty(self._partial)
            shutil.copytree(best, self._partial, copy_function=_link, dirs_exist_ok=True)
            self._publish(self._folder / best.name)

    def hold(self, progress: Progress, callbacks: dict[str, Any]) -> None:
        """Keep this round in memory until the next :meth:`save`, in place of any that is held.

        A best round is usually beaten by the next, so writing each would take most of a fast run's time.
        """
        simulation, unsaved = self._simulation, self._unsaved
        if self._held is not None:
            unsaved.update(self._held.changed)
        self._held, snapshot = None, self._snapshot(progress, callbacks)
        mine, budget = snapshot.changed_on(simulation.ranks.rank), simulation.site.visits.state_memory
        size = len(mine) * record_bytes(snapshot.read(mine[0]) or {}) if mine else 0
        if max(simulation.ranks.gather(size)) > min(budget, HELD_BYTES):
            self.save(progress, callbacks)
            return
        self._held = replace(snapshot, read={client: snapshot.read(client) for client in mine}.get)
        unsaved.clear()

    def save(self, progress: Progress, callbacks: dict[str, Any]) -> None:
        """Write the round that is held, if any, and this one."""
        start = time.perf_counter()
        self.write_held()
        self._write(self._snapshot(progress, callbacks))
        self._unsaved.clear()
        self._next_time = start + (time.perf_counter() - start) / TIME_SHARE

    def write_held(self) -> None:
        if self._held is not None:
            self._write(self._held)
            self._held = None

    def _snapshot(self, progress: Progress, callbacks: dict[str, Any]) -> _Snapshot:
        state = self._simulation.state_dict()
        store, tensors = state["clients"], {**state["server"], **pack(callbacks, "callbacks")}
        assert isinstance(store, ClientStore)
        self._unsaved |= store.take_changed()
        return _Snapshot(state["round"], progress.copy(), tensors, state["owners"], sorted(self._unsaved), store.get)

    def _write(self, snapshot: _Snapshot) -> None:
        ranks = self._simulation.ranks
        target = self._folder / checkpoint_name(snapshot.round, snapshot.progress.unscored)
        if self._previous is not None and self._previous.path.resolve() == target.resolve():
            return
        try:
            ranks.on_first(lambda: _make_empty(self._partial))
            written = ranks.on_each(lambda: list(self._write_clients(snapshot)))
            file_of = self._file_of | {c: name for own in written for name, _, clients in own for c in clients}
            files = {name: digest for own in written for name, digest, _ in own}
            self._previous = ranks.on_first(lambda: self._finish(snapshot, target, files, file_of))
            self._file_of = file_of
        except OSError as error:
            if ranks.world.rank == 0:
                shutil.rmtree(self._partial, ignore_errors=True)
            if isinstance(error, ConnectionError):
                raise
            raise type(error)(
                f"Could not save round {snapshot.round} in {self._folder}: {error}. Earlier checkpoints are intact. "
                "Free space or fix the permissions, then resume with `ckpt_path='last'`."
            ) from error

    def _write_clients(self, snapshot: _Snapshot) -> Iterator[tuple[str, str, list[int]]]:
        """Write this rank's changed clients, a bounded amount a file. Yields each file's name, checksum and clients."""
        mine = [] if self._simulation.ranks.replica else snapshot.changed_on(self._simulation.ranks.rank)
        records: dict[str, Record] = {}
        size = 0
        for client in mine:
            records[str(client)] = record = snapshot.read(client) or {}
            size += record_bytes(record)
            if size >= FILE_BYTES or client == mine[-1]:
                name = f"clients-{snapshot.round:06d}-{client}.safetensors"
                self._put({name: (data := join_records(records))})
                yield name, _digest(data), list(map(int, records))
                records, size = {}, 0

    def _finish(self, snapshot: _Snapshot, target: Path, files: dict[str, str], file_of: dict[int, str]) -> Checkpoint:
        """Add rank 0's files to the clients', and make the whole a checkpoint."""
        simulation, client_files = self._simulation, sorted(set(file_of.values()))
        contents = {}
        if self._previous is None:
            values = {name: to_host(value) for name, value in simulation.initial_values().items()}
            data = pack(simulation.data.state_dict(), "data") | pack(list(simulation.ids), "ids")
            contents = {INITIAL: safetensors.torch.save(values), DATA: safetensors.torch.save(data)}
        else:
            for name in {INITIAL, DATA, *client_files} - files.keys():
                source, files[name] = self._previous.path / name, self._previous.files[name]
                if name in (INITIAL, DATA) and source.stat().st_size <= COPIED_BYTES:
                    contents[name] = source.read_bytes()
                else:
                    _link(source, self._partial / name)
        text = json.dumps({"identity": self._identity, "progress": vars(snapshot.progress)}, default=float)
        position = {name: i for i, name in enumerate(client_files)}
        index = [(client, position[name], snapshot.owners[client]) for client, name in sorted(file_of.items())]
        tensors = snapshot.tensors | {"clients": torch.tensor(index, dtype=torch.long).view(-1, 3)}
        contents |= {PROGRESS: text.encode(), SERVER: safetensors.torch.save(tensors)}
        files = files | {name: _digest(data) for name, data in contents.items() if name not in files}

        manifest = {
            "format_version": FORMAT_VERSION,
            "round": snapshot.round,
            "best_round": snapshot.progress.best_round,
            "world_size": simulation.ranks.size,
            "files": dict(sorted(files.items())),
        }
        self._put(contents | {MANIFEST: json.dumps(manifest | {"sha256": seal(manifest)}, indent=1).encode()})
        self._publish(target)
        self._prune()
        return Checkpoint(target)

    def _put(self, contents: Mapping[str, bytes]) -> None:
        """Write the files side by side, as most of the time goes to waiting for the disk to confirm each."""
        with ThreadPoolExecutor(len(contents)) as pool:
            list(pool.map(write_synced, [self._partial / name for name in contents], contents.values()))

    def _publish(self, target: Path) -> None:
        sync_folder(self._partial)
        self._partial.rename(target)
        sync_folder(self._folder)

    def _prune(self) -> None:
        paths, old = list_checkpoints(self._folder), self._folder / ".old"
        kept: set[Path | None] = set(paths[:KEPT])
        for path in paths[:KEPT]:
            with suppress(DamagedCheckpoint):
                kept.add(Checkpoint(path).best_path)
        for path in paths:
            if path not in kept:
                shutil.rmtree(old, ignore_errors=True)
                shutil.rmtree(path.rename(old), ignore_errors=True)  # Never half a checkpoint.


def _make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.parent.exists():
        folder.parent.mkdir()
        sync_folder(folder.parent.parent)
    folder.mkdir()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without hard links.
        write_synced(Path(target), Path(source).read_bytes())
