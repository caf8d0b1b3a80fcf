"""Writes files so that a crash loses nothing."""

import errno
import glob
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NO_SYNC = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)  # The answers of network file systems that cannot sync.


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make a failure in the block name ``path``. The system's own error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_synced(path: Path, data: bytes) -> None:
    with naming(path), path.open("wb") as file:
        file.write(data)
        file.flush()
        _sync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the folder's entries durable, where the system can."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with naming(path):
                _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise


def replace_file(path: Path, contents: bytes | str) -> None:
    """Write ``contents`` so that ``path`` is either as it was or complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with naming(path):
            write_synced(partial, contents.encode() if isinstance(contents, str) else contents)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def is_inside(name: str) -> bool:
    """Whether a relative path that was read from a file stays inside its folder."""
    return bool((path := Path(name)).parts) and not path.anchor and ".." not in path.parts


class Staging:
    """Files that are written under ``path``, and then take the place of earlier ones in ``folder``, all or none.

    ``index`` names the file that makes the others usable. It leaves first and arrives last, so that no reader meets a
    mixture. What a killed process left half done is undone by the next.
    """

    def __init__(self, folder: Path, index: str) -> None:
        self.folder, self._index, self._is_new = folder, index, not folder.exists()
        for leftover in folder.glob(f".{glob.escape(index)}.*.staged"):
            self._undo(leftover)
        self.path = folder / f".{index}.{os.getpid()}.staged" / "new"
        self.path.mkdir(parents=True)

    def names(self) -> list[str]:
        return self._names(self.path)

    def publish(self, earlier: Iterable[str]) -> None:
        """Remove the files ``earlier``, and move the new ones in."""
        names, stage = self.names(), self.path.parent
        replace_file(stage / "moving.json", json.dumps(names))
        for name in sorted({*filter(is_inside, earlier), *names}, key=self._index.__ne__):
            if (self.folder / name).is_file():
                os.renames(self.folder / name, stage / "old" / name)
        for name in names:
            os.renames(self.path / name, self.folder / name)
        sync_folder(self.folder)
        (stage / "moving.json").unlink()

    def close(self) -> None:
        """Leave the folder as it was, unless the files have been published."""
        self._undo(self.path.parent)
        with suppress(OSError):
            if self._is_new:
                self.folder.rmdir()

    def _undo(self, stage: Path) -> None:
        if (journal := stage / "moving.json").exists():
            for name in filter(is_inside, reversed(json.loads(journal.read_bytes()))):
                if not (stage / "new" / name).exists():
                    os.renames(self.folder / name, stage / "new" / name)
            for name in self._names(stage / "old"):
                os.renames(stage / "old" / name, self.folder / name)
            journal.unlink()
        shutil.rmtree(stage)

    def _names(self, root: Path) -> list[str]:
        files = (file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file())
        return sorted(files, key=self._index.__eq__)
