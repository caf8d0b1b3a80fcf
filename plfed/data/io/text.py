"""Reads text files however an editor or a spreadsheet saved them."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

import chardet

from plfed.data.io.files import existing

MAX_TEXT_BYTES = 4 * 2**30
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "latin-1")
_detect = partial(chardet.detect, include_encodings=_ENCODINGS, no_match_encoding="utf-8", prefer_superset=True)


def read_text(path: str | Path) -> str:
    r"""The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, without a byte-order mark and with ``\n`` line ends.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is not text, is cut short or is larger than 4 GiB.
    """
    return text_and_encoding(existing_file(path))[0]


def read_json(path: str | Path) -> Any:
    """The contents of a JSON file, in which no object has a key twice."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise ValueError(f"the key {key!r} occurs twice in one object")
        return found

    text = read_text(path)
    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Correct it, or fetch or write it again.") from None


def text_and_encoding(file: Path, encoding: str | None = None) -> tuple[str, str]:
    """What :func:`read_text` gives, or the text in ``encoding``; and the encoding's name."""
    if (size := file.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"{file} holds {size / 2**30:.1f} GiB, and the limit for a text file is 4 GiB. Split it.")
    with decoded(file.open("rb"), file, size + 1, encoding=encoding) as stream:
        text = stream.read()
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{file} is not a text file: line {line} holds a zero byte. Save it as UTF-8 text.")
    return text.lstrip("\ufeff"), stream.encoding.lower()


def existing_file(path: str | Path) -> Path:
    """``path`` with ``~`` expanded, if it is a file."""
    if (file := existing(path)).is_dir():
        raise ValueError(f"{file} is a folder. Give the path of a file.")
    return file


@contextmanager
def decoded(
    binary: IO[bytes], name: object, examined: int = 2**28, errors: str = "strict", encoding: str | None = None
) -> Iterator[TextIOWrapper]:
    """A stream of bytes as text, in ``encoding`` or in the one that its first ``examined`` bytes have. Closes it."""
    with binary:
        if encoding is None:
            encoding = _detect(binary.read(examined), max_bytes=examined)["encoding"]
            binary.seek(0)
        try:
            yield TextIOWrapper(binary, encoding or "utf-8", errors)
        except UnicodeDecodeError as error:
            raise ValueError(f"{name} is broken {error.encoding} text, or not text at all. Save it as UTF-8.") from None
