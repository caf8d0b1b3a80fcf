"""Decodes the files that public image sets come in, to uint8 ``images`` ``[N, C, H, W]`` and int64 ``labels``."""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from plfed.data.io.cache import Arrays
from plfed.data.io.files import check_size, unpickle_arrays


def read_idx(file: Path) -> np.ndarray:
    """An array of bytes in the idx format, compressed or not, whatever the file is called."""
    with file.open("rb") as raw:
        compressed = raw.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(file) if compressed else file.open("rb") as stream:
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
    return {"images": np.concatenate(images), "labels": np.concatenate(labels)}


def read_parquet(files: Sequence[Path], shape: tuple[int, ...], label: str, owner: str | None = None) -> Arrays:
    """The Hugging Face Hub's layout: images in ``img`` or ``image``, and the columns ``label`` and ``owner``."""
    import pyarrow
    from pyarrow import parquet

    for file in files:  # Shards are named like train-00000-of-00005.
        if (match := re.search(r"-\d+-of-(\d+)", file.name)) and int(match[1]) != len(files):
            found = f"{file.name} is one of {int(match[1])} files, but {file.parent} has {len(files)}."
            raise FileNotFoundError(f"{found} Complete the set.")
    images, labels = [], []
    owners: list[str] = []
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
                labels += batch[label].cast(pyarrow.int64()).to_pylist()
                owners += map(str, batch[owner].to_pylist()) if owner else []
        except (ValueError, OSError, pyarrow.ArrowException) as error:
            raise ValueError(f"Cannot read {file}: {error}. Check that it is this data set's, and whole.") from error
        images.append(pixels)
    arrays = {"images": np.concatenate(images), "labels": np.array(labels, np.int64)}
    return arrays | {"owners": pack_ids(owners)} if owner else arrays


def _decode(content: bytes, shape: tuple[int, ...], row: int) -> np.ndarray:
    try:
        image = Image.open(io.BytesIO(content))
        if image.size != (shape[2], shape[1]):
            raise ValueError(f"the image in row {row} is {image.width}×{image.height}, not {shape[2]}×{shape[1]}")
        return np.atleast_3d(np.asarray(image.convert("L" if shape[0] == 1 else "RGB"))).transpose(2, 0, 1)
    except (OSError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"row {row} holds no readable image") from error


def pack_ids(ids: list[str]) -> np.ndarray:
    """Client ids as an array that the cache can hold."""
    return np.frombuffer(json.dumps(ids).encode(), np.uint8)


def unpack_ids(packed: np.ndarray) -> list[str]:
    return json.loads(packed.tobytes())
