"""Reads text files however an editor or a spreadsheet saved them."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from os import PathLike
from pathlib import Path
from typing import IO, Any

from plfed.data.files import existing

MAX_TEXT_BYTES = 4 * 2**30

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WINDOWS = {byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}


def _as_windows(error: Any) -> tuple[str, int]:
    return _WINDOWS[error.object[error.start]], error.start + 1


# A byte that is not valid UTF-8 is read as Windows-1252, so that files joined from both kinds work too.
codecs.register_error("plfed-cp1252", _as_windows)


def read_text(path: str | PathLike[str]) -> str:
    r"""The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, without a byte-order mark and with ``\n`` line ends.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is not text, is cut short or is larger than 4 GiB.
    """
    file = existing_file(path)
    if (size := file.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"{file} holds {size / 2**30:.1f} GiB, and the limit for a text file is 4 GiB. Split it.")
    with decoded(file.open("rb"), file) as stream:
        text = stream.read()
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{file} is not a text file: line {line} holds a zero byte. Save it as UTF-8 text.")
    return text.lstrip("\ufeff")


def existing_file(path: str | PathLike[str]) -> Path:
    """``path`` with ``~`` expanded, if it is a file."""
    if (file := existing(Path(path))).is_dir():
        raise ValueError(f"{file} is a folder. Give the path of a file.")
    return file


@contextmanager
def decoded(binary: IO[bytes], name: object) -> Iterator[IO[str]]:
    """A stream of bytes as text, by the rules of :func:`read_text`, for files too large to hold twice. Closes it."""
    with binary:
        encoding = _wide_encoding(binary.read(4096))
        binary.seek(0)
        try:
            yield TextIOWrapper(binary, encoding or "utf-8-sig", "strict" if encoding else "plfed-cp1252")
        except UnicodeDecodeError:
            raise ValueError(f"{name} is broken {encoding} text, or not text at all. Save it as UTF-8.") from None


def _wide_encoding(start: bytes) -> str | None:
    """The UTF-16 or UTF-32 codec of a file that begins with ``start``, or ``None`` if it is in neither."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte of Latin text.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) <= len(start) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
