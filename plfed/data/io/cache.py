"""Keeps decoded arrays on disk, so that a source is decoded once and its folder may be read-only."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from plfed.utils.atomic import replace_file
from plfed.utils.locks import file_lock

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

_FORMAT_VERSION = 1


def cache_folder() -> Path:
    """``$PLFED_CACHE``, or else ``plfed`` in the user's cache folder."""
    if chosen := os.environ.get("PLFED_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "plfed").expanduser()


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Let one process at a time do the job ``name``. Where the cache cannot be written, all may."""
    with ExitStack() as stack:
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            stack.enter_context(file_lock(cache_folder() / f"{name}.lock", warn=False))
        yield


def cached(name: str, sources: Sequence[Path], decode: Callable[[], Arrays]) -> Arrays:
    """What ``decode`` makes of the files ``sources``, from the cache unless one of them has changed."""
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
    key = f"{name}-{hashlib.sha256(repr((_FORMAT_VERSION, stamps)).encode()).hexdigest()[:16]}"
    file = cache_folder() / f"{key}.safetensors"
    with locked(key):
        with suppress(OSError, SafetensorError):
            return load_file(file)
        arrays = {label: np.ascontiguousarray(array) for label, array in decode().items()}
        try:
            replace_file(file, save(arrays))
        except (OSError, SafetensorError) as error:
            log.warning("Cannot cache %s in %s (%s). Set PLFED_CACHE to a writable folder.", name, file.parent, error)
        return arrays
