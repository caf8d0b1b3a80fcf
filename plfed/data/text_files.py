"""Reads text files however an editor or a spreadsheet saved them."""

import codecs
from os import PathLike
from pathlib import Path

MAX_TEXT_BYTES = 4 * 2**30

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What `surrogateescape` makes of each byte that is not UTF-8, mapped to that byte's meaning in Windows-1252.
_WINDOWS = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}


def read_text(path: str | PathLike[str]) -> str:
    r"""The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, without a byte-order mark and with ``\n`` line ends.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is not text, is cut short or is larger than 4 GiB.
    """
    file = existing_file(path)
    if (size := file.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"{file} holds {size / 2**30:.1f} GiB, and the limit for a text file is 4 GiB. Split it.")
    data = file.read_bytes()
    encoding = wide_encoding(data[:4096])
    try:
        text = data.decode(encoding) if encoding else decode(data)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is broken {encoding} at byte {error.start}. Save it again as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{file} is not a text file: line {line} holds a zero byte. Save it as UTF-8 text.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def existing_file(path: str | PathLike[str]) -> Path:
    """``path`` with ``~`` expanded, if it is a file."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise ValueError(f"{file} is a folder. Give the path of a file.")
    if not file.exists():
        raise FileNotFoundError(f"There is no file {file}. Relative paths start at {Path.cwd()}.")
    return file


def decode(data: bytes) -> str:
    """Decode UTF-8, reading any byte that is not valid there as Windows-1252, so that joined files work too."""
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("utf-8", "surrogateescape").translate(_WINDOWS)


def wide_encoding(start: bytes) -> str | None:
    """The UTF-16 or UTF-32 codec of a file that begins with ``start``, or ``None`` if it is in neither."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte of Latin text.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) <= len(start) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
