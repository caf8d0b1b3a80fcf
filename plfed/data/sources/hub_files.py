"""Finds and opens the splits of a Hugging Face data set."""

import re
from pathlib import Path
from typing import Any

from plfed.data.io.files import FIRST_RULES, visible_files
from plfed.data.io.tables.sheet import TableFile
from plfed.utils.checks import import_extra

_READERS = {".parquet": "from_parquet", ".json": "from_json", ".jsonl": "from_json", ".arrow": "from_file"}
_TABLES = (".csv", ".tsv")
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


def plain_tables(path: Path, split: str, test_split: str | None, rules: int) -> list[TableFile]:
    """The files to read, if ``path`` is a table, or a folder of tables that are named after their splits."""
    if path.suffix.lower() in (*_TABLES, ".xlsx"):
        return [TableFile(path)]
    if rules == FIRST_RULES or not path.is_dir() or visible_files(path, [*_READERS, ".png", ".jpg", ".jpeg"]):
        return []
    splits: dict[str, list[Path]] = {}
    for file in visible_files(path, _TABLES, recursive=False):
        splits.setdefault(_split_named(file.stem), []).append(file)
    if "train" not in splits:
        return []
    chosen = _chosen(path, list(splits), _split_named(split), test_split and _split_named(test_split))
    return [
        TableFile(file, split=role)
        for role, own in zip(("train", "test"), chosen, strict=False)
        for file in splits[own]
    ]


def _split_named(name: str) -> str:
    """The split that a name mentions, as the library calls it; or else the name."""
    words = set(re.split(r"[-._ \d]+", name.lower()))
    return next((split for split, known in _SPLIT_WORDS.items() if words & set(known.split("|"))), name)


def _chosen(path: str | Path, splits: list[str], split: str, test_split: str | None) -> list[str]:
    """The split to deal, and the one to test on if the set has it."""
    for own in (split, test_split):
        if own not in splits and (own == split or own not in (None, "test")):
            raise ValueError(f"{path} has no split {own!r}. Choose one of: {', '.join(splits)}.")
    return [own for own in dict.fromkeys((split, test_split)) if own in splits]


def load_rows(
    path: str | Path, name: str | None, revision: str | None, split: str, test_split: str | None
) -> tuple[Any, int]:
    """The training rows followed by any test rows, and the number of the former."""
    local, datasets = Path(path).expanduser(), import_extra("datasets", "hub", "HuggingFace")
    if not local.exists() and (
        local.suffix.lower() in _READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(path))
    ):
        raise FileNotFoundError(f"{path} is no file or folder, nor a Hub id such as owner/name.")
    if local.is_file() and local.suffix.lower() not in _READERS:
        raise ValueError(f"Cannot read {local}. Give a .parquet, .jsonl, .json, .arrow or .csv file, or a folder.")
    try:
        if local.is_file():
            loaded = getattr(datasets.Dataset, _READERS[local.suffix.lower()])(str(local))
        elif (local / "dataset_dict.json").exists() or (local / "state.json").exists():
            loaded = datasets.load_from_disk(str(local))
        else:
            loaded = datasets.load_dataset(str(local if local.exists() else path), name, revision=revision)
    except (
        datasets.exceptions.DatasetsError,
        datasets.exceptions.DatasetBuildError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        raise ValueError(
            f"Cannot load {path}: {error.__cause__ or error}. Check the path, or the id and the connection."
        ) from error
    splits = loaded if isinstance(loaded, dict) else {split: loaded}
    chosen = [splits[own] for own in _chosen(path, list(splits), split, test_split)]
    return datasets.concatenate_datasets(chosen), len(chosen[0])
