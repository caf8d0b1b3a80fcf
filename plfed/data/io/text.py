"""Reads text files however an editor or a spreadsheet saved them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from io import TextIOWrapper
from os import PathLike
from pathlib import Path
from typing import IO

import chardet

from plfed.data.io.files import existing

MAX_TEXT_BYTES = 4 * 2**30
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def read_text(path: str | PathLike[str]) -> str:
    r"""The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, without a byte-order mark and with ``\n`` line ends.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is not text, is cut short or is larger than 4 GiB.
    """
    with opened_text(file := existing_file(path)) as stream:
        text = stream.read()
    if "\0" in text:
        raise _not_text(file, text.count("\n", 0, text.index("\0")) + 1)
    return text.lstrip("\ufeff")


def opened_text(
    file: Path, encoding: str | None = None, start: IO[bytes] | None = None
) -> AbstractContextManager[TextIOWrapper]:
    """A text file to be read as :func:`read_text` does, or in ``encoding``. With ``start``, that piece of it alone."""
    if (size := file.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"{file} holds {size / 2**30:.1f} GiB, and the limit for a text file is 4 GiB. Split it.")
    return decoded(start or file.open("rb"), file, size + 1, errors="replace" if start else "strict", encoding=encoding)


def without_zero_bytes(lines: Iterable[str], file: Path, first: int = 1) -> Iterator[str]:
    """A file's lines from line ``first``. The file is refused at the first sign that it is not text."""
    for number, line in enumerate(lines, first):
        if "\0" in line:
            raise _not_text(file, number)
        yield line


def _not_text(file: Path, line: int) -> ValueError:
    return ValueError(f"{file} is not a text file: line {line} holds a zero byte. Save it as UTF-8 text.")


def existing_file(path: str | PathLike[str]) -> Path:
    """``path`` with ``~`` expanded, if it is a file."""
    if (file := existing(Path(path))).is_dir():
        raise ValueError(f"{file} is a folder. Give the path of a file.")
    return file


@contextmanager
def decoded(
    binary: IO[bytes],
    name: object,
    examined: int = 2**28,
    legacy: Sequence[str] = ("cp1252", "latin-1"),
    errors: str = "strict",
    encoding: str | None = None,
) -> Iterator[TextIOWrapper]:
    """A stream of bytes as text, in ``encoding`` or in the one that its first ``examined`` bytes have. Closes it."""
    with binary:
        encoding = (
            encoding
            or chardet.detect(
                binary.read(examined),
                max_bytes=examined,
                include_encodings=(*UNICODE, *legacy),
                prefer_superset=True,
                no_match_encoding="utf-8",
            )["encoding"]
        )
        binary.seek(0)
        try:
            yield TextIOWrapper(binary, encoding or "utf-8", errors)
        except UnicodeDecodeError as error:
            raise ValueError(f"{name} is broken {error.encoding} text, or not text at all. Save it as UTF-8.") from None
