"""How a table's file is written: what the user says about it, and what its cells showed."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from plfed.data.io.files import CURRENT_RULES
from plfed.utils.checks import check_choice

MIXED = "mixed"

# The separator, and by column the decimal mark and the date format, as {"decimal": {"weight": ","}, ...}.
Shown = dict[str, dict[str, str]]


@dataclass(frozen=True)
class FileFormat:
    """The options of :class:`plfed.data.Table` that concern one file. ``None`` leaves the choice to the file."""

    encoding: str | None = None
    separator: str | None = None
    quoting: bool | None = None
    column_names: Sequence[str] | None = None
    sheet: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    skip_notes: bool = True

    def __post_init__(self) -> None:
        check_choice("decimal", self.decimal, (".", ",", None))
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise ValueError(f"`separator` is {self.separator!r}. Give one character such as ';', or the word tab.")
        if isinstance(self.column_names, str):
            raise TypeError(f"`column_names` is {self.column_names!r}. Give a list, as in [age, sex, label].")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise ValueError(f"`encoding` is {self.encoding!r}. Give a name such as utf-8 or cp1251.") from None

    def updated(self, options: Mapping[str, Any]) -> "FileFormat":
        """This format with ``options`` on top."""
        if unknown := [name for name in options if name not in OPTIONS]:
            raise ValueError(f"A file's format has no option {unknown[0]!r}. Choose from: {', '.join(OPTIONS)}.")
        return replace(self, **options)

    def for_names(self, names: Iterable[str], formats: Mapping[str, Mapping[str, Any]]) -> "FileFormat":
        """This format with the options on top that ``formats`` has under any of ``names``."""
        return self.updated({key: value for name in names for key, value in formats.get(name, {}).items()})


OPTIONS = tuple(option.name for option in fields(FileFormat))


@dataclass
class TableFile:
    """One file, and what became known in reading it.

    Attributes:
        split: ``train``, ``val`` or ``test``.
        owner: The client that the file's name stands for, if any.
        layout: How the file was cut into cells, in words.
        shown: What its cells settled.
        expected: What the training files settled, to be used where this file's own cells leave a doubt.
    """

    path: Path
    format: FileFormat = field(default_factory=FileFormat)
    split: str = "train"
    owner: str | None = None
    layout: list[str] = field(default_factory=list)
    shown: Shown = field(default_factory=lambda: {"separator": {}, "decimal": {}, "date_format": {}})
    expected: Shown = field(default_factory=dict)

    @property
    def separator(self) -> str | None:
        return self.shown["separator"].get("")

    @property
    def names(self) -> list[str]:
        """What the user may call the file, from the most general to the most exact."""
        return [*filter(None, [self.owner]), self.path.stem, self.path.name]

    def describe(self) -> str:
        """In words, how the file was read."""
        marks = sorted(set(self.shown["decimal"].values()) - {MIXED})
        words = [f"decimal {'point' if mark == '.' else 'comma'}" for mark in marks]
        words += [f"dates as {own}" for own in dict.fromkeys(self.shown["date_format"].values())]
        role = [] if self.split == "train" else ["test rows" if self.split == "test" else "validation rows"]
        return ", ".join([*role, *self.layout, *words])


def refuse(rules: int, message: str) -> None:
    """Refuse what may be misread. A stored run whose ``rules`` let it pass goes on reading as it did."""
    if rules == CURRENT_RULES:
        raise ValueError(message)


def agreed(values: Iterable[str | None]) -> str | None:
    """The one value that is known, ``MIXED`` if there are several, and ``None`` if there is none."""
    known = {value for value in values if value is not None}
    return MIXED if len(known) > 1 else next(iter(known), None)


def summarize(files: Sequence[TableFile], earlier: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What the files have in ``common``, over an ``earlier`` summary; and if they differ, the ``files`` by name."""
    common: Shown = {}
    for aspect in ("separator", "decimal", "date_format"):
        keys = dict.fromkeys(key for file in files for key in file.shown[aspect])
        own = {key: agreed(file.shown[aspect].get(key) for file in files) or MIXED for key in keys}
        common[aspect] = expectation(earlier or {}, None).get(aspect, {}) | own
    differ = any(MIXED in values.values() for values in common.values())
    return {"common": common, "files": {file.owner or file.path.stem: file.shown for file in files if differ}}


def expectation(summary: Mapping[str, Any], name: str | None) -> Shown:
    """What to expect of a new file from the client ``name``, given the training files' :func:`summarize`."""
    own = summary.get("files", {}).get(name, {})
    return {aspect: values | own.get(aspect, {}) for aspect, values in summary.get("common", {}).items()}
