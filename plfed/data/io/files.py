"""Finding, naming and safely opening the files that data comes in."""

import os
import pickle
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np

MAX_DECODED_BYTES = 16 * 2**30
# The rules by which files are read decide the samples, so a stored run names the version that its own files need.
FIRST_RULES, CURRENT_RULES = 1, 3


def natural_key(name: str) -> tuple[list[Any], str]:
    """A sort key that puts ``client2`` before ``client10``."""
    pieces: list[Any] = re.split(r"([0-9]{1,30})", name)
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, name


def tidy_name(name: object) -> str:
    """An id or a class's name without surrounding spaces, and with accents in one form however a system stores them."""
    return unicodedata.normalize("NFC", str(name)).strip()


def existing(path: str | Path) -> Path:
    """``path`` with ``~`` expanded, if there is something there."""
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path} (the working folder is {Path.cwd()}).")
    return path


def is_stray(name: str) -> bool:
    """Whether a file or folder is one that systems and editors leave behind, such as ``.DS_Store``."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir")


def subfolder(folder: Path, name: str) -> Path | None:
    """The folder in ``folder`` that is called ``name`` in any letter case, if there is one."""
    return next((child for child in sorted(folder.iterdir()) if child.name.lower() == name and child.is_dir()), None)


def visible_files(folder: Path, suffixes: Collection[str], recursive: bool = True) -> list[Path]:
    """The files under ``folder`` with one of ``suffixes`` in any letter case, in natural order, without stray ones."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        above = {step.resolve() for step in (Path(parent), *Path(parent).parents)}  # A link to these would never end.
        below = [name for name in folders if recursive and not is_stray(name)]
        folders[:] = [name for name in below if Path(parent, name).resolve() not in above]
        found += [Path(parent, name) for name in names if name.lower().endswith(tuple(suffixes)) and not is_stray(name)]
    return sorted(found, key=lambda file: natural_key(file.as_posix()))


def check_size(what: object, size: int, limit: int = MAX_DECODED_BYTES) -> None:
    """Refuse, before reading it, what would take more than ``limit`` bytes."""
    if size > limit:
        advice = "Use a part of it, or give lazy datasets to `FederatedDataModule.from_clients`."
        raise ValueError(f"{what} would take {size / 2**30:,.1f} GiB, and the limit is {limit / 2**30:g} GiB. {advice}")


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy.core.multiarray", "scalar"): np.int64(0).__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): np.empty(1).__reduce_ex__(5)[0],
            ("_codecs", "encode"): lambda text, encoding: text.encode("latin1"),
        }
        if (key := (module.replace("numpy._core", "numpy.core"), name)) not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only NumPy arrays are admitted")
        return allowed[key]


def unpickle_arrays(stream: IO[bytes], source: object) -> Any:
    """Read a pickle that holds nothing but NumPy arrays and plain containers. No other code can be run by it."""
    try:
        return _ArrayUnpickler(stream, encoding="latin1").load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(f"Cannot read {source}: {error}. Fetch or write the file again.") from error
