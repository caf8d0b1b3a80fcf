"""Writes files so that a crash loses nothing."""

import os
from pathlib import Path


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the folder's entries durable, where the system can."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_file(path: Path, contents: bytes | str) -> None:
    """Write ``contents`` so that ``path`` is either as it was or complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        write_synced(partial, contents.encode() if isinstance(contents, str) else contents)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
