"""LEAF's JSON files: ``{"users": [...], "user_data": {id: {"x": [...], "y": [...]}}}``."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from plfed.data.arrays import ArrayDataModule, Block, as_numbers
from plfed.data.io.files import existing, read_json, subfolder, tidy_name, visible_files
from plfed.data.partitions import Samples


class LEAF(ArrayDataModule):
    """Numeric data in LEAF's format: one JSON file, a folder of them, or a folder with ``train`` and ``test``."""

    def load_samples(self) -> tuple[Samples, Samples | None]:
        train, test = leaf_files(self.path)
        return self._join(map(_numeric, leaf_blocks(train)), map(_numeric, leaf_blocks(test)))


def leaf_files(path: str | Path) -> tuple[list[Path], list[Path]]:
    """The training files and the test files, if there are any, at a path that is or holds LEAF data."""
    path = existing(path)
    if path.is_file():
        return [path], []
    for folder in filter(None, (path, subfolder(path, "data"))):
        train, test = (_json_files(subfolder(folder, split)) for split in ("train", "test"))
        if train:
            return train, test
        files = _json_files(folder) or _json_files(subfolder(folder, "all_data"))
        train, test = ([file for file in files if _names_split(file, split)] for split in ("train", "test"))
        if train and test and (unsure := [file for file in files if (file in train) == (file in test)]):
            raise ValueError(f"Is {unsure[0]} training or test data? Move the files into folders `train` and `test`.")
        if files:
            return (train, test) if train and test else (files, [])
    raise FileNotFoundError(f"{path} holds no LEAF data. Give a .json file, or a folder with `train` and `test`.")


def leaf_blocks(files: Iterable[Path]) -> Iterator[Block]:
    """Each user's ``x`` and ``y`` as lists of one length, a file at a time. ``num_samples`` is not trusted."""
    for file in files:
        content = _fields(read_json(file))
        if not isinstance(users := content.get("user_data"), dict):
            raise ValueError(f"{file} is not LEAF data: it has no object `user_data`. Move it, or give another path.")
        listed = content.get("users")
        if isinstance(listed, list) and (absent := set(map(tidy_name, listed)) - set(map(tidy_name, users))):
            raise ValueError(f"{file} lists the user {min(absent)!r} in `users`, but not in `user_data`. Correct it.")
        for user, samples in users.items():
            fields = _fields(samples)
            block = Block(file, tidy_name(user), fields.get("x"), fields.get("y"))
            if not isinstance(block.x, list) or not isinstance(block.y, list):
                raise block.error("`x` and `y` must both be lists, with an item for each sample.")
            if len(block.x) != len(block.y):
                raise block.error(f"`x` has {len(block.x)} samples and `y` has {len(block.y)}. Give a `y` for each.")
            if block.x:
                yield block


def _numeric(block: Block) -> Block:
    first = block.x[0]
    try:
        return block._replace(x=as_numbers(block, "x"))
    except ValueError:
        if isinstance(first, str) or (isinstance(first, list) and first and all(isinstance(v, str) for v in first)):
            raise block.error("`x` is text. Read LEAF's text sets with `Shakespeare` or `Sent140`.") from None
        raise


def _json_files(folder: Path | None) -> list[Path]:
    return [] if folder is None else visible_files(folder, [".json"], recursive=False)


def _names_split(file: Path, split: str) -> bool:
    return re.search(rf"(?<![a-z])(my)?{split}", file.stem.lower()) is not None


def _fields(value: Any) -> dict[str, Any]:
    return {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
