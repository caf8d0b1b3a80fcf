"""Finds the tables of a folder, and reads from their names whose they are and which hold test rows."""

import logging
import re
from pathlib import Path

from plfed.data.io.files import CURRENT_RULES, FIRST_RULES, existing, is_stray, subfolder, visible_files
from plfed.data.io.tables.sheet import TableFile, refuse, tidy

log = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods")
# Tables go by these too, and so do other texts.
LOOSE_SUFFIXES = (".txt", ".data", ".dat")
SPLIT_ORDER = ("train", "test", "val")
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_UNREAD_SUFFIXES = (".gz", ".zip", ".json", ".jsonl", ".sav", ".dta", ".sas7bdat", ".feather", ".xlsb", ".numbers")
_ABOUT = re.compile(r"read ?me|licen[cs]e|copying|citation|schema|partition", re.IGNORECASE)
_WORD = "|".join(SPLITS)
_NAMED_SPLIT = re.compile(rf"(?:(.+)[ ._-])?({_WORD})|({_WORD})[ ._-](.+)", re.IGNORECASE)


def table_files(path: str | Path, rules: int = CURRENT_RULES, split: str = "train") -> list[TableFile]:
    """The file at ``path``, or the tables in the folder there, each owned by the client of its name or subfolder."""
    if not (folder := existing(path)).is_dir():
        return [TableFile(folder, split=split, owner=tidy(folder.stem))]
    found = [TableFile(file, split=split, owner=tidy(file.stem)) for file in _tables(folder, rules)]
    for site in [] if found else sorted(own for own in folder.iterdir() if own.is_dir() and not is_stray(own.name)):
        found += [TableFile(file, split=split, owner=tidy(site.name)) for file in _tables(site, rules)]
    if not found:
        raise FileNotFoundError(f"{folder} holds no .csv, .tsv, .parquet or .xlsx file. Give each client one.")
    return found


def _tables(folder: Path, rules: int) -> list[Path]:
    found = visible_files(folder, SUFFIXES + LOOSE_SUFFIXES * (rules != FIRST_RULES), recursive=False)
    found = [file for file in found if not (is_loose(file) and _ABOUT.search(file.stem))]
    for file in visible_files(folder, _UNREAD_SUFFIXES, recursive=False):
        if not _ABOUT.search(file.stem) and not any(file.stem in (own.stem, own.name) for own in found):
            refuse(rules, f"Cannot read {file}. If it is a client's table, save it as CSV; otherwise move it away.")
    return found


def is_loose(file: Path) -> bool:
    return file.suffix.lower() in LOOSE_SUFFIXES


def find_splits(path: str | Path, test_path: str | Path | None, by_name: bool, rules: int) -> list[TableFile]:
    """The training files, then the test files, then the validation files.

    With ``by_name``, ``north_test.csv`` beside ``north.csv`` holds north's test rows, and so does ``test/north.csv``
    beside ``train/north.csv``, or ``north/test.csv``. A lone test file that is named after no client has no owner.
    """
    top = existing(path)
    given = [] if test_path is None else table_files(test_path, rules, "test")
    if rules == FIRST_RULES:
        return table_files(top, rules) + given
    if by_name and top.is_dir() and not visible_files(top, SUFFIXES, recursive=False) and subfolder(top, "train"):
        folders = [(folder, split) for name, split in SPLITS.items() if (folder := subfolder(top, name))]
        files = [file for folder, split in folders for file in table_files(folder, rules, split)]
    else:
        files = table_files(top, rules)
    held = {file.path.resolve() for file in given}
    if not (files := [file for file in files if file.path.resolve() not in held]):
        raise ValueError(f"`test_path` is {test_path}, which is all of the training data too. Give other rows.")
    if by_name and all(file.split == "train" for file in files):
        _split_by_name(files, rules)
    files += given
    _pair(files)
    return sorted(files, key=lambda file: SPLIT_ORDER.index(file.split))


def _parts(name: str | None) -> tuple[str, str | None]:
    """A file's name without the word that names a split, and that split."""
    if not (match := _NAMED_SPLIT.fullmatch(name or "")):
        return name or "", None
    return match[1] or match[4] or "", SPLITS[(match[2] or match[3]).lower()]


def _split_by_name(files: list[TableFile], rules: int) -> None:
    """Set test and validation files apart, if one of them has a partner or is called just that. blood_test has none."""
    parts = [_parts(file.owner if _parts(file.owner)[1] else tidy(file.path.stem)) for file in files]
    trained = {base for base, split in parts if split in (None, "train")}
    others = [(file, base, split) for file, (base, split) in zip(files, parts, strict=True) if split in ("val", "test")]
    if trained and any(base in trained or not base for _, base, _ in others):
        for file, _, split in others:
            file.split = split or "test"
        message = "%s: %s are held out, as their names say. If they are clients, set `splits_by_name` to false."
        log.info(message, files[0].path.parent, ", ".join(file.path.name for file, _, _ in others[:5]))
    elif others and len(files) > 1:
        advice = "If so, give it as `test_path`; if it is a client, set `splits_by_name` to false."
        refuse(rules, f"{others[0][0].path} is named as if it held test rows. {advice}")


def _pair(files: list[TableFile]) -> None:
    """Give each test and validation file the client of the training file that it is named after."""
    trained = [file for file in files if file.split == "train"]
    names = {file.owner for file in trained}
    by_base = {_parts(file.owner)[0]: file for file in trained if _parts(file.owner)[0]}
    for split in ("test", "val"):
        own = [file for file in files if file.split == split]
        for file in own:
            base = _parts(file.owner)[0]
            if file.owner not in names and base in by_base:
                file.owner = by_base[base].owner = base
            elif file.owner not in names and len(own) == 1:
                file.owner = None
