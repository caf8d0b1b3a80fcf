"""Decodes the files that public image sets come in, to uint8 ``images`` ``[N, C, H, W]`` and int64 ``labels``.

The arrays are cached on disk, so that a set is decoded once and its folder may be read-only.
"""

import gzip
import hashlib
import io
import json
import logging
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from plfed.data.io.files import check_size, unpickle_arrays
from plfed.utils.atomic import replace_file
from plfed.utils.locks import file_lock

log = logging.getLogger("plfed")

Arrays = dict[str, np.ndarray]
_FORMAT_VERSION = 1


def cache_folder() -> Path:
    """``$PLFED_CACHE``, or else ``plfed`` in the user's cache folder."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "plfed")
    return Path(os.environ.get("PLFED_CACHE") or usual).expanduser()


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


def read_idx(file: Path) -> np.ndarray:
    """An array of bytes in the idx format, compressed or not, whatever the file is called."""
    try:
        with file.open("rb") as raw, gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw as stream:
            magic = stream.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08":
                raise ValueError("it does not begin as an idx file of bytes does")
            shape = [int.from_bytes(stream.read(4), "big") for _ in range(magic[3])]
            check_size("it", math.prod(shape))
            content = stream.read(math.prod(shape) + 1)
        if len(content) != math.prod(shape):
            raise ValueError(f"its length does not match the shape {shape} in its header")
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"Cannot read {file}: {error}. Fetch it again.") from error
    return np.frombuffer(content, np.uint8).reshape(shape).copy()


def read_idx_pair(files: Sequence[Path]) -> Arrays:
    images, labels = map(read_idx, files)
    if images.ndim != 3 or labels.shape != images.shape[:1]:
        raise ValueError(f"{files[0]} has the shape {images.shape} and {files[1]} {labels.shape}. Fetch both again.")
    return {"images": images[:, None], "labels": labels.astype(np.int64)}


def read_cifar_batches(files: Sequence[Path]) -> Arrays:
    """The pickled batches of CIFAR's Python version."""
    images, labels = [], []
    for file in files:
        with file.open("rb") as stream:
            batch = unpickle_arrays(stream, file)
        try:
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            labels.append(np.asarray(batch["fine_labels" if "fine_labels" in batch else "labels"], np.int64))
            images.append(np.asarray(batch["data"], np.uint8).reshape(len(labels[-1]), 3, 32, 32))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{file} is not a batch of CIFAR images ({error!r}). Fetch it again.") from error
    return as_arrays(images, labels, [])


def read_parquet(files: Sequence[Path], shape: tuple[int, ...], label: str, owner: str | None = None) -> Arrays:
    """The Hugging Face Hub's layout: images in ``img`` or ``image``, and the columns ``label`` and ``owner``."""
    import pyarrow
    from pyarrow import parquet

    for file in files:  # Shards are named like train-00000-of-00005.
        if (match := re.search(r"-\d+-of-(\d+)", file.name)) and int(match[1]) != len(files):
            found = f"{file.name} is one of {int(match[1])} files, but {file.parent} has {len(files)}."
            raise FileNotFoundError(f"{found} Complete the set.")
    images, labels, owners = [], [], list[str]()
    for file in files:
        try:
            table = parquet.ParquetFile(file)
            check_size("it", table.metadata.num_rows * math.prod(shape))
            names = table.schema_arrow.names
            columns = ["img" if "img" in names else "image", label, *([owner] if owner else [])]
            if missing := [name for name in columns if name not in names]:
                raise ValueError(f"it has the columns {names}, without `{missing[0]}`")
            pixels, row = np.empty((table.metadata.num_rows, *shape), np.uint8), 0
            for batch in table.iter_batches(columns=columns):
                if empty := [name for name in columns if batch[name].null_count]:
                    raise ValueError(f"`{empty[0]}` has empty cells")
                for cell in batch[columns[0]].to_pylist():
                    pixels[row] = _decode(cell["bytes"] if isinstance(cell, dict) else cell, shape, row)
                    row += 1
                labels.append(batch[label].cast(pyarrow.int64()).to_numpy())
                owners += map(str, batch[owner].to_pylist()) if owner else []
        except (ValueError, OSError, pyarrow.ArrowException) as error:
            raise ValueError(f"Cannot read {file}: {error}. Check that it is this data set's, and whole.") from error
        images.append(pixels)
    return as_arrays(images, labels, owners)


def _decode(content: bytes, shape: tuple[int, ...], row: int) -> np.ndarray:
    try:
        image = Image.open(io.BytesIO(content))
        if image.size != (shape[2], shape[1]):
            raise ValueError(f"the image in row {row} is {image.width}×{image.height}, not {shape[2]}×{shape[1]}")
        return np.atleast_3d(np.asarray(image.convert("L" if shape[0] == 1 else "RGB"))).transpose(2, 0, 1)
    except (OSError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"row {row} holds no readable image") from error


def as_arrays(images: list[np.ndarray], labels: list[np.ndarray], owners: list[str]) -> Arrays:
    """The pieces of a set, joined. The cache holds numbers only, so ``owners`` become the bytes of a JSON list."""
    ids = np.frombuffer(json.dumps(owners).encode(), np.uint8)
    return {"images": np.concatenate(images), "labels": np.concatenate([np.arange(0), *labels]), "owners": ids}
