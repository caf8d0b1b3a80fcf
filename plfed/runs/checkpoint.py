"""Reads checkpoints: folders of safetensors and JSON, listed with their checksums in a manifest."""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from plfed.backends.simulation import SimulationState
from plfed.cluster.ranks import Ranks
from plfed.core.packing import unpack
from plfed.core.weights import Part
from plfed.runs.folder import FORMAT_VERSION
from plfed.runs.migration import migrate_record
from plfed.site.store import split_records

MANIFEST, PROGRESS, INITIAL, SERVER = "manifest.json", "progress.json", "initial.safetensors", "server.safetensors"
DATA = "data.safetensors"
_NAME = re.compile(r"round-(\d+)(-unscored)?")


class DamagedCheckpoint(ValueError):
    """A checkpoint's files are missing, or are not what was written."""


@dataclass
class Progress:
    """What the trainer knows beside the models.

    Attributes:
        history: The row of ``metrics.csv`` for each round.
        unscored: Whether the last round was interrupted after training, and still has to be scored.
        stopped: Whether a callback ended the run.
        best_round: The round of the checkpoint that is kept as ``best``.
        skipped: For each client that diverged and was skipped, the rounds in which it was.
    """

    history: list[dict[str, Any]] = field(default_factory=list)
    unscored: bool = False
    stopped: bool = False
    best_round: int | None = None
    skipped: dict[str, list[int]] = field(default_factory=dict)

    @property
    def scored(self) -> list[dict[str, Any]]:
        """The rows that are complete."""
        return self.history[: -1 if self.unscored else None]

    def copy(self) -> "Progress":
        skipped = {client: list(rounds) for client, rounds in self.skipped.items()}
        return replace(self, history=list(self.history), skipped=skipped)


def checkpoint_name(round: int, unscored: bool = False) -> str:
    return f"round-{round:06d}{'-unscored' * unscored}"


def list_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in ``folder``, newest first."""
    found = [(match, path) for path in folder.glob("round-*") if (match := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(found, key=lambda pair: (int(pair[0][1]), not pair[0][2]), reverse=True)]


def seal(manifest: Mapping[str, Any]) -> str:
    """The checksum of a manifest's other entries."""
    entries = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


class Checkpoint:
    """One saved round. Nothing in it is ever unpickled."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.manifest = json.loads((path / MANIFEST).read_bytes())
            version = int(self.manifest["format_version"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{path} has no readable {MANIFEST}") from error
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade plfed."
            )
        if self.manifest.get("sha256") != seal(self.manifest) or any(Path(name).name != name for name in self.files):
            raise DamagedCheckpoint(f"{path / MANIFEST} does not match its checksum")

    @property
    def files(self) -> dict[str, str]:
        return self.manifest["files"]

    @property
    def best_path(self) -> Path | None:
        """Where the best round up to this one is kept, if there is one."""
        best = self.manifest["best_round"]
        return None if best is None else self.path.with_name(checkpoint_name(best))

    def verify(self, ranks: Ranks) -> None:
        """Check every file against its checksum, each rank a share of them."""

        def damaged() -> list[str]:
            return [
                name
                for name in list(self.files)[ranks.rank :: ranks.size]
                if _file_digest(self.path / name) != self.files[name]
            ]

        if names := [name for own in ranks.on_each(damaged) for name in own]:
            raise DamagedCheckpoint(f"{self.path / names[0]} is missing or does not match its checksum")

    @cached_property
    def _saved(self) -> dict[str, Any]:
        return json.loads((self.path / PROGRESS).read_bytes())

    @property
    def identity(self) -> dict[str, Any]:
        return self._saved["identity"]

    @property
    def progress(self) -> Progress:
        known = {entry.name for entry in fields(Progress)}
        return Progress(**{name: value for name, value in self._saved["progress"].items() if name in known}).copy()

    def initial(self) -> dict[str, Tensor]:
        """The weights that the run started from, frozen ones too."""
        return safetensors.torch.load((self.path / INITIAL).read_bytes())

    def data_state(self) -> dict[str, Any]:
        """The data module's ``state_dict``: the statistics and vocabularies that inputs were prepared with."""
        return unpack(safetensors.torch.load((self.path / DATA).read_bytes()), "data")

    @cached_property
    def _server(self) -> dict[str, Tensor]:
        return safetensors.torch.load((self.path / SERVER).read_bytes())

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


def _file_digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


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
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. Give `last`, `best`, or a folder such as checkpoints/round-000010."
        )
    newest = None if folder is None else _newest(folder / "checkpoints", ranks)
    if wanted == "last":
        return newest
    if newest is None or (best := newest.best_path) is None:
        raise FileNotFoundError(
            f"There is no best checkpoint in {folder}. One is kept when the run has validation data (`val_fraction`)."
        )
    try:
        return _verified(best, ranks)
    except DamagedCheckpoint as error:  # Another round in its place would be reported as the best.
        raise DamagedCheckpoint(f"The best checkpoint is damaged: {error}. Restore a copy, or use `last`.") from None


def _verified(path: Path, ranks: Ranks) -> Checkpoint:
    checkpoint = ranks.on_first(lambda: Checkpoint(path))
    checkpoint.verify(ranks)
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
        raise DamagedCheckpoint(
            f"Every checkpoint is damaged: {errors[0]}. Restore a copy, or start again in another `run_dir`."
        )
    return None
