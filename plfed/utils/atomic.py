"""Writes files so that a crash loses nothing."""

import errno
import os
from collections.abc import Iterator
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
