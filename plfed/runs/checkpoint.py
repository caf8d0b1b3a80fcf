"""Checkpoints: folders of safetensors and JSON, listed with their checksums in a manifest."""

import hashlib
import json
import os
import re
import shutil
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from plfed.backends.simulation import Simulation, SimulationState
from plfed.cluster.ranks import Ranks
from plfed.core.packing import pack, to_host, unpack
from plfed.core.weights import Part
from plfed.runs.migration import migrate_record
from plfed.site.store import ClientStore, Record, join_records, record_bytes, split_records
from plfed.utils.atomic import sync_folder, write_synced

FORMAT_VERSION = 2
MANIFEST, PROGRESS, INITIAL, SERVER = "manifest.json", "progress.json", "initial.safetensors", "server.safetensors"
DATA = "data.safetensors"
KEPT = 2  # The newest, and one to fall back on.
TIME_SHARE = 0.02
FILE_BYTES = 16 * 2**20
COPIED_BYTES = 2**20  # A constant file this small is copied, not linked, so that damage to it stays in one checkpoint.
HELD_BYTES = 512 * 2**20  # The most client state that a rank holds back for a best round.
_NAME = re.compile(r"round-(\d+)(-unscored)?")


class DamagedCheckpoint(ValueError):
    """A checkpoint's files are missing, or are not what was written."""


@dataclass
class Progress:
    """What the trainer knows beside the models."""

    history: list[dict[str, Any]] = field(default_factory=list)  # The row of metrics.csv for each round.
    unscored: bool = False  # The last round was interrupted after training, and still has to be scored.
    stopped: bool = False  # A callback ended the run.
    best_round: int | None = None  # That of the checkpoint that is kept as `best`.
    skipped: dict[str, list[int]] = field(default_factory=dict)  # The rounds in which a client diverged.

    @property
    def scored(self) -> list[dict[str, Any]]:
        """The rows that are complete."""
        return self.history[: -1 if self.unscored else None]


def checkpoint_name(round: int, unscored: bool = False) -> str:
    return f"round-{round:06d}{'-unscored' * unscored}"


def list_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in ``folder``, newest first."""
    found = [(match, path) for path in folder.glob("round-*") if (match := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(found, key=lambda pair: (int(pair[0][1]), not pair[0][2]), reverse=True)]


def seal(manifest: Mapping[str, Any]) -> str:
    """The checksum of a manifest's other entries."""
    entries = {key: value for key, value in manifest.items() if key != "sha256"}
    return _digest(json.dumps(entries, sort_keys=True).encode())


class Checkpoint:
    """One saved round. Nothing in it is ever unpickled. ``best_path`` is where the best round up to it is kept."""

    def __init__(self, path: Path) -> None:
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            version = int(manifest["format_version"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{path} has no readable {MANIFEST}") from error
        if version > FORMAT_VERSION:
            why = f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}"
            raise ValueError(f"{why}. Upgrade plfed.")
        if manifest.get("sha256") != seal(manifest) or any(Path(name).name != name for name in manifest["files"]):
            raise DamagedCheckpoint(f"{path / MANIFEST} does not match its checksum")
        self.path, self.manifest, self.files = path, manifest, manifest["files"]
        self.best_path = None if (best := manifest["best_round"]) is None else path.with_name(checkpoint_name(best))

    @cached_property
    def _server(self) -> dict[str, Tensor]:
        return safetensors.torch.load((self.path / SERVER).read_bytes())

    @cached_property
    def identity(self) -> dict[str, Any]:
        return json.loads((self.path / PROGRESS).read_bytes())["identity"]

    def progress(self) -> Progress:
        saved = json.loads((self.path / PROGRESS).read_bytes())["progress"]
        return Progress(**{entry.name: saved[entry.name] for entry in fields(Progress) if entry.name in saved})

    def initial(self) -> dict[str, Tensor]:
        """The weights that the run started from, frozen ones too."""
        return safetensors.torch.load((self.path / INITIAL).read_bytes())

    def data_state(self) -> dict[str, Any]:
        """The data module's ``state_dict``: the statistics and vocabularies that inputs were prepared with."""
        return unpack(safetensors.torch.load((self.path / DATA).read_bytes()), "data")

    def callback_states(self, whole: Part) -> dict[str, Any]:
        return unpack(self._server, "callbacks", whole)

    def client_files(self) -> dict[int, str]:
        """The file that holds each visited client's state."""
        names = sorted(name for name in self.files if name.startswith("clients-"))
        return {client: names[file] for client, file, _ in self._server["clients"].tolist()}

    def simulation_state(self, ranks: Ranks) -> SimulationState:
        """The server's state, and that of this rank's clients, which is read as it is asked for."""
        same, index = self.manifest["world_size"] == ranks.size, self._server["clients"].tolist()
        owners = {client: owner if same else i % ranks.size for i, (client, _, owner) in enumerate(index)}
        mine = {client: name for client, name in self.client_files().items() if owners[client] == ranks.rank}
        records = (
            (int(label), migrate_record(record))
            for name in sorted(set(mine.values()))
            for label, record in split_records((self.path / name).read_bytes()).items()
            if mine.get(int(label)) == name
        )
        return {"round": self.manifest["round"], "server": self._server, "owners": owners, "clients": records}


def find_checkpoint(wanted: str | Path, folder: Path | None, ranks: Ranks) -> Checkpoint | None:
    """The verified checkpoint that ``wanted`` means: ``last``, ``best``, a checkpoint, or a run's folder for its last.

    ``None`` means that ``last`` was wanted and ``folder`` has no checkpoint yet.
    """
    if wanted not in ("last", "best"):
        path = Path(wanted)
        if (path / MANIFEST).exists() or (path.is_dir() and _NAME.fullmatch(path.name)):
            return _verified(path.resolve(), ranks)
        if found := _newest(path / "checkpoints", ranks) or _newest(path, ranks):
            return found
        hint = "Give `last`, `best`, or a folder such as checkpoints/round-000010"
        raise FileNotFoundError(f"There is no checkpoint at {path}. {hint}.")
    newest = None if folder is None else _newest(folder / "checkpoints", ranks)
    if wanted == "last":
        return newest
    if newest is None or (best := newest.best_path) is None:
        hint = "One is kept when the run has validation data (`val_fraction`)"
        raise FileNotFoundError(f"There is no best checkpoint in {folder}. {hint}.")
    try:
        return _verified(best, ranks)
    except DamagedCheckpoint as error:  # Another round in its place would be reported as the best.
        raise DamagedCheckpoint(f"The best checkpoint is damaged: {error}. Restore a copy, or use `last`.") from None


def _verified(path: Path, ranks: Ranks) -> Checkpoint:
    """Check every file against its checksum, each rank a share of them."""
    checkpoint = ranks.on_first(lambda: Checkpoint(path))

    def is_whole(name: str) -> bool:
        with suppress(FileNotFoundError), (path / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == checkpoint.files[name]
        return False

    mine = list(checkpoint.files)[ranks.rank :: ranks.size]
    if damaged := [name for own in ranks.on_each(lambda: list(filterfalse(is_whole, mine))) for name in own]:
        raise DamagedCheckpoint(f"{path / damaged[0]} is missing or does not match its checksum")
    return checkpoint


def _newest(folder: Path, ranks: Ranks) -> Checkpoint | None:
    """The newest whole checkpoint. If there are some and all are damaged, that is an error, not a fresh start."""
    errors = []
    for path in ranks.on_first(lambda: list_checkpoints(folder)):
        try:
            checkpoint = _verified(path, ranks)
        except DamagedCheckpoint as error:
            errors.append(str(error))
            continue
        if errors and ranks.rank == 0:
            warnings.warn(f"A checkpoint is damaged: {errors[0]}. Falling back to {path}.", stacklevel=1)
        return checkpoint
    if errors:
        hint = "Restore a copy, or start again in another `run_dir`"
        raise DamagedCheckpoint(f"Every checkpoint is damaged: {errors[0]}. {hint}.")
    return None


@dataclass
class _Snapshot:
    """A round as it will be saved. Of the ``changed`` clients, ``read`` gives the records of this rank's: ``mine``."""

    round: int
    progress: Progress
    tensors: dict[str, Tensor]
    owners: dict[int, int]
    changed: set[int]
    mine: list[int]
    read: Callable[[int], Record | None]


class Saver:
    """Saves a run in ``folder``, atomically and from all ranks. What is unchanged links into the checkpoint before."""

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
        if self._held is not None:
            self._unsaved |= self._held.changed
        self._held, simulation, snapshot = None, self._simulation, self._snapshot(progress, callbacks)
        mine, budget = snapshot.mine, simulation.site.visits.store.budget
        size = len(mine) * record_bytes(snapshot.read(mine[0]) or {}) if mine else 0
        if max(simulation.ranks.gather(size)) > min(budget, HELD_BYTES):
            return self.save(progress, callbacks)
        self._held = replace(snapshot, read={client: snapshot.read(client) for client in mine}.get)
        self._unsaved.clear()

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
        mine = sorted(client for client in self._unsaved if state["owners"][client] == self._simulation.ranks.rank)
        progress = replace(progress, history=list(progress.history), skipped=deepcopy(progress.skipped))
        return _Snapshot(state["round"], progress, tensors, state["owners"], {*self._unsaved}, mine, store.get)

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
            why = f"Could not save round {snapshot.round} in {self._folder}: {error}"
            hint = "Free space or fix the permissions, then resume with `ckpt_path='last'`"
            raise type(error)(f"{why}. Earlier checkpoints are intact. {hint}.") from error

    def _write_clients(self, snapshot: _Snapshot) -> Iterator[tuple[str, str, list[int]]]:
        """Write this rank's changed clients, a bounded amount a file. Yields each file's name, checksum and clients."""
        mine = [] if self._simulation.ranks.replica else snapshot.mine
        records, size = dict[str, Record](), 0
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

        about = {"format_version": FORMAT_VERSION, "round": snapshot.round, "best_round": snapshot.progress.best_round}
        manifest = about | {"world_size": simulation.ranks.size, "files": dict(sorted(files.items()))}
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
