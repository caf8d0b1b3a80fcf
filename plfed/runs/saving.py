"""Writes checkpoints: atomically, from all ranks at once, and without rewriting clients that have not changed."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from plfed.engine.simulation import Simulation
from plfed.engine.store import PARCEL_BYTES, Record, join_records, record_bytes
from plfed.engine.trees import pack, to_host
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
from plfed.runs.files import sync_folder, write_synced
from plfed.runs.folder import FORMAT_VERSION

KEPT = 2  # The newest, and one to fall back on.
TIME_SHARE = 0.02


class Saver:
    """Saves one run's checkpoints in ``folder``. What has not changed is a hard link into the one before."""

    def __init__(
        self,
        folder: Path,
        simulation: Simulation,
        identity: dict[str, Any],
        previous: Checkpoint | None,
        homes: Mapping[int, str],
    ) -> None:
        self._folder, self._simulation, self._identity = folder, simulation, identity
        self._previous, self._homes = previous, dict(homes)
        self._next_time = 0.0

    @property
    def is_affordable(self) -> bool:
        """Whether saving now keeps the time spent on checkpoints to a small share of the run."""
        return time.perf_counter() >= self._next_time

    def set_aside_damaged(self) -> None:
        """Rename the checkpoints that were passed over as damaged, as their rounds will be saved again."""
        for path in list_checkpoints(self._folder):
            if self._previous is not None and path.samefile(self._previous.path):
                return
            path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))

    def save(self, progress: Progress, callbacks: dict[str, Any]) -> None:
        simulation, ranks = self._simulation, self._simulation.ranks
        target = self._folder / checkpoint_name(simulation.round, progress.unscored)
        if self._previous is not None and self._previous.path.resolve() == target.resolve():
            return
        start, partial = time.perf_counter(), self._folder / ".partial"
        try:
            ranks.on_first(lambda: _make_empty(partial))
            written = ranks.on_each(lambda: list(self._write_clients(partial)))
            homes = self._homes | {c: name for own in written for name, _, clients in own for c in clients}
            files = {name: digest for own in written for name, digest, _ in own}
            ranks.on_first(lambda: self._finish(partial, target, files, homes, progress, callbacks))
        except OSError as error:
            if ranks.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            raise OSError(
                f"Could not save round {simulation.round} in {self._folder}: {error}. Earlier checkpoints are intact. "
                "Free space or fix the permissions, then resume with `ckpt_path='last'`."
            ) from error
        self._previous, self._homes = ranks.on_first(lambda: Checkpoint(target)), homes
        simulation.population.store.unsaved.clear()
        self._next_time = start + (time.perf_counter() - start) / TIME_SHARE

    def _write_clients(self, folder: Path) -> Iterator[tuple[str, str, list[int]]]:
        """Write this rank's changed clients, a bounded amount a file. Yields each file's name, checksum and clients."""
        store, rank = self._simulation.population.store, self._simulation.ranks.rank
        mine = sorted(client for client in store.unsaved if store.owners[client] == rank)
        records: dict[str, Record] = {}
        size = 0
        for client in mine:
            records[str(client)] = record = store.get(client) or {}
            size += record_bytes(record)
            if size >= PARCEL_BYTES // 4 or client == mine[-1]:
                name = f"clients-{self._simulation.round:06d}-{client}.safetensors"
                yield name, _write(folder / name, join_records(records)), list(map(int, records))
                records, size = {}, 0

    def _finish(
        self,
        partial: Path,
        target: Path,
        files: dict[str, str],
        homes: dict[int, str],
        progress: Progress,
        callbacks: dict[str, Any],
    ) -> None:
        simulation = self._simulation
        if self._previous is None:
            values = {name: to_host(value) for name, value in simulation.model.layout.values().items()}
            files[INITIAL] = _write(partial / INITIAL, safetensors.torch.save(values))
            files[DATA] = _write(partial / DATA, safetensors.torch.save(pack(simulation.data.state_dict(), "data")))
        else:
            for name in {INITIAL, DATA, *homes.values()} - files.keys():
                _link(self._previous.path / name, partial / name)
                files[name] = self._previous.files[name]
        text = json.dumps({"identity": self._identity, "progress": vars(progress)})
        files[PROGRESS] = _write(partial / PROGRESS, text.encode())

        position = {name: i for i, name in enumerate(sorted([*files, SERVER]))}
        index = [(c, position[name], simulation.population.store.owners[c]) for c, name in sorted(homes.items())]
        tensors = pack(simulation.server.state, "server") | pack(callbacks, "callbacks")
        tensors["clients"] = torch.tensor(index, dtype=torch.long).view(-1, 3)
        files[SERVER] = _write(partial / SERVER, safetensors.torch.save(tensors))

        manifest = {"format_version": FORMAT_VERSION, "round": simulation.round, "world_size": simulation.ranks.size}
        manifest |= {"best_round": progress.best_round, "files": files}  # type: ignore[dict-item]
        write_synced(partial / MANIFEST, json.dumps(manifest | {"sha256": seal(manifest)}, indent=1).encode())
        sync_folder(partial)
        partial.rename(target)
        sync_folder(self._folder)
        self._prune()

    def _prune(self) -> None:
        paths = list_checkpoints(self._folder)
        kept = {path.name for path in paths[:KEPT]}
        for path in paths[:KEPT]:
            with suppress(DamagedCheckpoint):
                kept.add(checkpoint_name(Checkpoint(path).manifest["best_round"] or 0))
        for path in paths:
            if path.name not in kept:
                shutil.rmtree(self._folder / ".old", ignore_errors=True)
                shutil.rmtree(path.rename(self._folder / ".old"), ignore_errors=True)  # Never half a checkpoint.


def _make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def _write(path: Path, data: bytes) -> str:
    write_synced(path, data)
    return hashlib.sha256(data).hexdigest()


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without hard links.
        write_synced(target, source.read_bytes())
