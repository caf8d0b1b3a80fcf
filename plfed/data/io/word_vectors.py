"""Reads word vectors in GloVe's text format."""

from collections.abc import Collection
from itertools import chain
from pathlib import Path

import numpy as np

from plfed.data.io.text import decoded, existing_file, read_json


def read_vectors(path: str | Path, words: Collection[str]) -> dict[str, np.ndarray]:
    """The vectors that a GloVe or word2vec text file, or LEAF's ``embs.json``, has for ``words``."""
    file = existing_file(path)
    found = _read_leaf(file, words) if file.suffix.lower() == ".json" else _read_glove(file, words)
    if not found:
        raise ValueError(f"{file} has a vector for no word of the training texts. Check its language and letter case.")
    return found


def _read_glove(file: Path, words: Collection[str]) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    starts = {word.partition(" ")[0] for word in words}
    with decoded(file.open("rb"), file) as stream:
        # Tokens may be or contain white space, so only ASCII spaces separate, and the numbers are counted from the end.
        lines = ((row, line) for row, text in enumerate(stream, 1) if (line := text.rstrip("\n ").replace("\t", " ")))
        first = next(lines, (1, ""))
        if len(fields := first[1].split(" ")) == 2 and all(map(str.isdecimal, fields)):  # word2vec's count and size.
            first = next(lines, (2, ""))
        size = first[1].count(" ")
        for row, line in chain([first], lines):
            if line[: line.find(" ")] not in starts and row != first[0]:
                continue
            word, *numbers = line.rsplit(" ", size)
            try:
                vector = np.array(numbers, dtype=np.float32)
                if not size or len(vector) != size or not np.isfinite(vector).all():
                    raise ValueError
            except ValueError:
                raise ValueError(
                    f"{file}, row {row}: expected a word and {size or 'its'} numbers, with spaces between. Give an "
                    "unpacked GloVe text file."
                ) from None
            if word in words:
                found.setdefault(word, vector)
    return found


def _read_leaf(file: Path, words: Collection[str]) -> dict[str, np.ndarray]:
    content = read_json(file)
    try:
        pairs = [(word, row) for word, row in zip(content["vocab"], content["emba"], strict=False) if word in words]
        return dict(zip((word for word, _ in pairs), np.array([row for _, row in pairs], np.float32), strict=True))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is not LEAF's embs.json, with `vocab` and `emba` ({error!r}).") from None
