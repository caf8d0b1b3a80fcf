"""The public text sets: Sentiment140's tweets by author, and Shakespeare's plays by speaker."""

import csv
import logging
import re
import textwrap
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from sys import intern
from typing import IO, Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from plfed.data.inputs import Inputs
from plfed.data.io.files import CURRENT_RULES, check_size, existing, is_stray, visible_files
from plfed.data.io.text import MAX_TEXT_BYTES, decoded, read_text
from plfed.data.partitioned import PartitionedDataModule
from plfed.data.partitions import IID, Dirichlet, Samples, Shards, samples_of
from plfed.data.sources.arrays import Block, leaf_blocks, leaf_files
from plfed.data.splits import group_rows
from plfed.data.words import Texts, TextSamples, WordDataModule, read_lines
from plfed.utils.checks import check_count

log = logging.getLogger("plfed")

Tweets = Iterator[tuple[str, str, int]]
Passages = list[tuple[str, str]]
_POLARITIES, _NEUTRAL = {"0": 0, "4": 1}, "2"
# The vocabulary of a run of release 0.2.0 was read as UTF-8, with each stray byte as its Windows-1252 letter.
_STORED_LETTERS = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}
# Printable ASCII, and one class for everything else. A character's token id is its class plus 1, as 0 is padding.
ALPHABET = (*map(chr, range(32, 127)), "<unk>")
SHARED_RUN = 40  # Characters that two passages do not share by chance.
_STRAIGHT = str.maketrans("‘’“”–—\n\t", "''\"\"--  ")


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
            forms = "training.1600000.processed.noemoticon.csv, to trainingandtestdata.zip or to LEAF's JSON files"
            message = f"{root} holds no Sentiment140 data, and it is not downloaded for you. Set `root` to {forms}."
            raise FileNotFoundError(message) from None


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
            expected = "six cells: polarity (0, 2 or 4), id, date, query, user and text"
            raise ValueError(f"{file}, row {rows.line_num}: {error}. Expected {expected}.") from None
    if neutral:
        log.warning("Left out %d neutral tweets.", neutral)


def _leaf_tweets(files: list[Path]) -> Tweets:
    for block in leaf_blocks(files):
        for row, (fields, label) in enumerate(zip(block.x, block.y, strict=True), 1):
            text = fields[4] if isinstance(fields, list) and len(fields) >= 5 else fields
            if not isinstance(text, str) or label not in (0, 1, "0", "1"):
                raise block.error(f"sample {row} is no tweet. `x` has the text at index 4, and `y` is 0 or 1.")
            yield block.client, text, int(label)


class Shakespeare(PartitionedDataModule):
    """Predict the character that follows a window of a speaker's lines.

    Each speaker's text is cut into training, validation and test parts, in that order, and no two parts share a
    character. A model with its own tokenizer gets the text in pieces of up to ``window`` characters, to learn to write.

    Args:
        root: A text file in which a blank line and ``NAME:`` start each speech, LEAF's JSON, the Hugging Face
            Hub's CSV, or a folder that holds one of these.
        window: The characters that a prediction is made from.
        stride: The characters from one window to the next.
    """

    class_names: tuple[str, ...] | None = ALPHABET

    def __init__(self, root: str | Path = "data", window: int = 80, stride: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if type(self.partition) in (IID, Shards, Dirichlet):
            raise ValueError("Dealing overlapping windows at random puts test text in training. Use `Natural`.")
        self.root = root
        self.window, self.stride = check_count("window", window), check_count("stride", stride)
        self.transform, self._details = as_ids, {"vocab_size": len(ALPHABET) + 1}

    def load_samples(self) -> tuple[Samples, Samples | None]:
        self.class_names, self.window_gap = (None, 0) if self.raw_text else (ALPHABET, self.window // self.stride)
        root = existing(self.root)
        files = visible_files(root, [".txt", ".csv"], recursive=False) if root.is_dir() else [root]
        plays = [file for file in files if file.suffix.lower() not in (".json", ".csv")]
        if speeches := _speeches(plays):
            return self._windows(speeches), None
        if tables := [file for file in files if file.suffix.lower() == ".csv"]:
            return self._windows(_passages(block for file in tables for block in _csv_blocks(file))), None
        with suppress(FileNotFoundError):
            if root.is_dir() or root.suffix.lower() == ".json":
                train, test = (_passages(leaf_blocks(split)) for split in leaf_files(root))
                return self._windows(train), self._windows(test) if test else None
        forms = "LEAF's JSON files, or to a text file in which a blank line and `NAME:` start each speech"
        raise ValueError(f"{root} holds no speeches, and they are not downloaded for you. Set `root` to {forms}.")

    def _windows(self, passages: Passages) -> Samples:
        if not self._reopened and (speaker := _overlapping(passages, self.window)):
            cause = f"The windows of {speaker!r} in {self.root} overlap and are not in the text's order"
            raise ValueError(f"{cause}, so test text would be trained on. Give them in order, or the plays as text.")
        if self.raw_text:
            wrap = textwrap.TextWrapper(self.window, break_on_hyphens=False).wrap
            pieces = [(speaker, piece) for speaker, text in passages for piece in wrap(text)]
            dataset = Subset(TextSamples([piece for _, piece in pieces]), range(len(pieces)))
            return Samples(dataset, owners=[speaker for speaker, _ in pieces])
        long = [(speaker, text) for speaker, text in passages if len(text) > self.window]
        if not long:
            raise ValueError(f"No speaker in {self.root} has more than {self.window} characters. Lower `window`.")
        if short := {speaker for speaker, _ in passages} - {speaker for speaker, _ in long}:
            log.warning("Left out %d speakers who have %d characters or fewer.", len(short), self.window)
        views = [sliding_window_view(_token_ids(text), self.window + 1)[:: self.stride] for _, text in long]
        check_size(f"The windows of {self.root}", sum(view.size for view in views))
        inputs = np.concatenate([view[:, :-1] for view in views])
        labels = np.concatenate([view[:, -1] for view in views]).astype(np.int64) - 1
        owners = [speaker for (speaker, _), view in zip(long, views, strict=True) for _ in range(len(view))]
        return samples_of(inputs, labels, owners)

    def preprocessing(self) -> dict[str, Any]:
        if self.raw_text:
            return super().preprocessing()
        return {"input_shape": [self.window], "vocabulary": ["<pad>", *ALPHABET], "class_names": list(ALPHABET)}

    def read_inputs(self, path: str | Path) -> Inputs:
        """Read a text a line, to predict the character after each. A long line is read from its end."""
        texts, names = read_lines(path)
        return Inputs(list(zip(texts)) if self.raw_text else TensorDataset(last_windows(texts, self.window)), names)

    def _describe_reader(self) -> dict[str, Any] | None:
        return {"kind": "texts" if self.raw_text else "characters"}


def last_windows(texts: list[str], window: int) -> Tensor:
    """The token ids of the last ``window`` characters of each text, padded with 0."""
    inputs = np.zeros((len(texts), window), dtype=np.uint8)
    for row, text in zip(inputs, texts, strict=True):
        ids = _token_ids(re.sub(r"\s+", " ", text))[-window:]
        row[: len(ids)] = ids
    return torch.from_numpy(inputs)


def as_ids(stored: Tensor) -> Tensor:
    """Windows are stored as bytes, at an eighth of the memory."""
    return stored.long()


def _token_ids(text: str) -> np.ndarray:
    points = np.frombuffer(text.translate(_STRAIGHT).encode("utf-32-le", "replace"), dtype="<u4")
    return np.where((points >= 32) & (points < 127), points - 31, len(ALPHABET)).astype(np.uint8)


def _speeches(files: list[Path]) -> Passages:
    """Each speaker's speeches, joined in order, with white space reduced to single spaces."""
    words: dict[str, list[str]] = {}
    skipped = 0
    for file in files:
        for block in re.split(r"\n\s*\n", read_text(file).strip()):
            heading, _, speech = block.strip().partition("\n")
            if match := re.fullmatch(r"(\S.{0,60}?)\s*:\s*", heading):
                words.setdefault(match[1], []).extend(speech.split())
            else:
                skipped += 1
    if skipped and words:
        log.warning("Left out %d paragraphs that do not begin with a line `NAME:`.", skipped)
    return [(speaker, " ".join(spoken)) for speaker, spoken in words.items()]


def _csv_blocks(file: Path) -> Iterator[Block]:
    """The Hugging Face Hub's layout, in which spaces at the ends of cells are part of the text."""
    with decoded(file.open("rb"), file) as stream:
        rows = csv.DictReader(stream)
        try:
            for speaker, group in groupby(rows, key=itemgetter("character_id")):
                windows, following = zip(*map(itemgetter("x", "y"), group), strict=True)
                yield Block(file, speaker, windows, following)
        except (KeyError, csv.Error) as error:
            raise ValueError(f"{file}, row {rows.line_num}: {error!r}. Expected `character_id,x,y`.") from None


def _passages(blocks: Iterable[Block]) -> Passages:
    """The texts that stored windows were cut from. A window that does not continue the last starts a new passage."""
    passages: list[tuple[str, list[str]]] = []
    for block in blocks:
        expected = None
        for row, (window, following) in enumerate(zip(block.x, block.y, strict=True), 1):
            if not isinstance(window, str) or not isinstance(following, str) or len(following) != 1:
                raise block.error(f"sample {row} is not a window of text in `x` with one character in `y`.")
            if window != expected:
                passages.append((block.client, [window]))
            passages[-1][1].append(following)
            expected = window[1:] + following
    return [(speaker, "".join(pieces)) for speaker, pieces in passages]


def _overlapping(passages: Passages, gap: int) -> str | None:
    """A speaker whose passages begin within others more than ``gap`` away, more often than a refrain would explain."""
    for speaker, rows in group_rows([speaker for speaker, _ in passages]).items():
        if len(texts := [passages[row][1] for row in rows]) > gap:
            size = min(SHARED_RUN, min(map(len, texts)) - 1)
            holder = {text[i : i + size]: row for row, text in enumerate(texts) for i in range(1, len(text) - size + 1)}
            if sum(abs(holder.get(text[:size], row) - row) > gap for row, text in enumerate(texts)) > len(texts) / 20:
                return speaker
    return None
