"""Sentiment140: tweets by author."""

import csv
import logging
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from sys import intern
from typing import IO, Any

import numpy as np

from plfed.data.io.files import CURRENT_RULES, MAX_TEXT_BYTES, check_size, decoded, existing, is_stray, visible_files
from plfed.data.partitions import Samples
from plfed.data.sources.leaf import leaf_blocks, leaf_files
from plfed.data.words import Texts, WordDataModule

log = logging.getLogger(__name__)

Tweets = Iterator[tuple[str, str, int]]
_POLARITIES = {"0": 0, "4": 1}
_NEUTRAL = "2"
# The vocabulary of a run of release 0.2.0 was read as UTF-8, with each stray byte as its Windows-1252 letter.
_STORED_LETTERS = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}


class Sent140(WordDataModule):
    """Whether a tweet is negative or positive, with a client an author.

    ``Natural(min_samples=..., num_clients=...)`` as the partition sets a minimum of tweets and a number of authors.

    Args:
        root: The raw training CSV, the zip archive that it comes in, LEAF's JSON, or a folder that holds one of these.
        max_length: The tokens kept of each tweet: 25 in LEAF's benchmark. ``None`` keeps all.
    """

    class_names = ("negative", "positive")

    def __init__(self, root: str | Path = "data", max_length: int | None = 25, **kwargs: Any) -> None:
        super().__init__(max_length=max_length, **kwargs)
        self.root = root

    def load_samples(self) -> tuple[Samples, Samples | None]:
        authors, texts, labels, ends = [], Texts(), [], []
        for tweets in self._splits():
            for author, text, label in tweets:
                authors.append(intern(author))
                texts.append(text)
                labels.append(label)
            ends.append(len(texts))
        return self.from_texts(texts, np.array(labels, dtype=np.int64), authors, ends[0])

    def _splits(self) -> list[Tweets]:
        root = existing(self.root)
        if root.is_file() and root.suffix.lower() != ".json":
            return [_raw_tweets(root, self._rules)]
        for suffix in (".csv", ".zip") if root.is_dir() else ():
            if name := _training_file([file.name for file in visible_files(root, [suffix], recursive=False)]):
                return [_raw_tweets(root / name, self._rules)]
        try:
            return [_leaf_tweets(files) for files in leaf_files(root)]
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{root} holds no Sentiment140 data, and it is not downloaded for you. Set `root` to "
                "training.1600000.processed.noemoticon.csv, to trainingandtestdata.zip or to LEAF's JSON files."
            ) from None


def _training_file(names: list[str]) -> str | None:
    """The only file, or the only one named for training. The official test tweets have other authors."""
    names = names if len(names) == 1 else [name for name in names if "train" in Path(name).name.lower()]
    return names[0] if len(names) == 1 else None


def _raw_tweets(file: Path, rules: int) -> Tweets:
    if file.suffix.lower() != ".zip":
        check_size(file, file.stat().st_size, MAX_TEXT_BYTES)
        yield from _csv_tweets(file.open("rb"), file, rules)
        return
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if name.endswith(".csv") and not is_stray(Path(name).name)]
            if (name := _training_file(names)) is None:
                raise ValueError(f"{file} holds no training CSV. Give Sentiment140's trainingandtestdata.zip.")
            check_size(file / name, archive.getinfo(name).file_size, MAX_TEXT_BYTES)
            yield from _csv_tweets(archive.open(name), file / name, rules)
    except zipfile.BadZipFile as error:
        raise ValueError(f"Cannot read {file}: {error}. Fetch it again.") from None


def _csv_tweets(binary: IO[bytes], file: Path, rules: int) -> Tweets:
    neutral, started = 0, False
    with decoded(binary, file, 2**20, errors="replace") as stream:
        lines: Iterator[str] = stream
        if rules != CURRENT_RULES and not stream.encoding.lower().startswith(("utf-16", "utf-32")):
            stream.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
            lines = (line.translate(_STORED_LETTERS) for line in stream)
        top = list(islice(lines, 150))
        separator = max(",;\t", key=lambda mark: sum(line.lstrip('"')[1:].lstrip('"')[:1] == mark for line in top))
        rows = csv.reader(chain(top, lines), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row in rows:
                polarity = row[0].strip() if row else ""
                if len(row) >= 6 and polarity in _POLARITIES and (author := row[4].strip()) and not any(row[6:]):
                    started = True
                    yield author, row[5], _POLARITIES[polarity]
                elif len(row) >= 6 and polarity == _NEUTRAL:
                    neutral += 1
                # A title or a header may stand above the first tweet.
                elif "".join(row).strip() and (started or polarity.isdigit() or rows.line_num > 20):
                    raise csv.Error(f"found {row!r:.80}")
        except csv.Error as error:
            raise ValueError(
                f"{file}, row {rows.line_num}: {error}. Expected six cells: polarity (0, 2 or 4), id, date, query, "
                "user and text."
            ) from None
    if neutral:
        log.warning("Left out %d neutral tweets.", neutral)


def _leaf_tweets(files: list[Path]) -> Tweets:
    for block in leaf_blocks(files):
        for row, (fields, label) in enumerate(zip(block.x, block.y, strict=True), 1):
            text = fields[4] if isinstance(fields, list) and len(fields) >= 5 else fields
            if not isinstance(text, str) or label not in (0, 1, "0", "1"):
                raise block.error(f"sample {row} is no tweet. `x` has the text at index 4, and `y` is 0 or 1.")
            yield block.client, text, int(label)
