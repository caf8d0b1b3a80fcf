"""Turns texts into samples: rows of token ids, or the texts as they are for a model that has its own tokenizer.

The only module that imports torchtext.
"""

import hashlib
import html
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from plfed.data.encoded import EncodedDataModule, Rule
from plfed.data.inputs import Inputs
from plfed.data.io.files import check_size
from plfed.data.io.text import decoded, existing_file, read_json, read_text
from plfed.data.partitions import Samples, samples_of
from plfed.utils.checks import check_count, check_optional_count

Tokenizer = Callable[[str], list[str]]

SPECIALS = ("<pad>", "<unk>")
_CHUNK = 1000
_BOUNDARY = "\0"


class WordDataModule(EncodedDataModule):
    """Data whose inputs may be texts, read as words.

    Args:
        tokenizer: torchtext's ``basic_english``, or any function from a text to its tokens.
        max_length: The tokens kept of each text; by default, as many as the longest training text has. Id 0 pads.
        max_words: The most frequent words of the training texts that get an id. All others share id 1.
        min_count: How often a word must occur in the training texts to get an id.
        vectors: A GloVe text file. Only words that it has get an id, and their vectors are the frozen embedding.
        vocabulary: A text file whose first ``max_words`` lines each begin with a word, as a GloVe file's do. These
            get the ids, in place of the training texts' words. Privacy needs it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | str = "basic_english",
        max_length: int | None = None,
        max_words: int = 20_000,
        min_count: int = 1,
        vectors: str | Path | None = None,
        vocabulary: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not callable(tokenizer) and tokenizer != "basic_english":
            raise ValueError(f"`tokenizer` is {tokenizer!r}. Give basic_english, or a function from text to tokens.")
        self.tokenizer, self.vectors, self.vocabulary = tokenizer, vectors, vocabulary
        self.max_length = check_optional_count("max_length", max_length)
        self.max_words = check_count("max_words", max_words)
        self.min_count = check_count("min_count", min_count)

    def from_texts(
        self, texts: "Texts", targets: np.ndarray | None, owners: list[str] | None, training: int, others: Any = None
    ) -> tuple[Samples, Samples | None]:
        """Samples of ``texts``: as they are for a model with a tokenizer, which alone takes pairs or no targets."""
        if self.raw_text:
            self.encoder, labels = None, targets if targets is not None and targets.dtype.kind == "i" else None
            return train_and_test(Samples(TextSamples(texts, others, targets), labels, owners), training)
        if targets is None or others is not None:
            advice = "Use TransformersModel."
            raise ValueError(f"Pairs of texts, and texts without labels, need a model with its own tokenizer. {advice}")
        self.encoder = WordEncoder(texts, self)
        return train_and_test(samples_of(np.arange(len(texts)), targets, owners), training)

    def undeclared(self) -> dict[str, str]:
        found = super().undeclared()
        if self.encoder is not None and not self._rule.get("public_vocabulary"):
            found["its words"] = "give `vocabulary` a file with a word on each line, such as GloVe's"
        if self.encoder is not None and self.max_length is None:
            found["the texts' length"] = "set `max_length`"
        return found

    def read_inputs(self, path: str | Path) -> Inputs:
        """Read new texts, one a line, and encode them as the training data was."""
        self.setup()
        if self.encoder is None and not self.raw_text:
            return super().read_inputs(path)
        texts, names = read_lines(path)
        dataset = list(zip(texts)) if self.raw_text else TensorDataset(encode_words(texts, self._rule, self.tokenizer))
        return Inputs(dataset, names)

    def _describe_reader(self) -> dict[str, Any] | None:
        if self.encoder is None:
            return super()._describe_reader()
        parts = (getattr(self.tokenizer, "__module__", None), self._rule["tokenizer"])
        return {"kind": "words", "tokenizer": ".".join(filter(None, parts))}


class Texts:
    """A growing list of texts in one buffer, at half the memory of as many strings."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._buffer, self._ends = bytearray(), array("q", [0])
        for text in texts:
            self.append(text)

    def append(self, text: str) -> None:
        self._buffer += text.encode(errors="replace")
        self._ends.append(len(self._buffer))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> str:
        return self._buffer[self._ends[row] : self._ends[row + 1]].decode()


class WordEncoder:
    """Encodes ``texts`` by the options of ``data``. Each text is tokenised once, and only if a client holds it."""

    def __init__(self, texts: Texts, data: WordDataModule) -> None:
        self.texts, self.data = texts, data
        self._vectors: dict[str, np.ndarray] | None = None
        # Until there is a vocabulary, words are numbered as they are met. Number 0 is padding.
        self._numbers: dict[str, int] = defaultdict(count(1).__next__)
        self._table, self._done = np.zeros((len(texts), 0), np.int32), np.zeros(len(texts), bool)

    def learn(self, rows: np.ndarray) -> Rule:
        data = self.data
        table = self._numbered(rows, data.max_length)
        name = getattr(data.tokenizer, "__qualname__", None) or str(data.tokenizer).partition(" at 0x")[0]
        rule = {"tokenizer": name, "max_length": table.shape[1]}
        if data.vocabulary is not None:
            return rule | {"vocabulary": _listed_words(data.vocabulary, data.max_words), "public_vocabulary": True}
        uses = np.zeros(len(self._numbers) + 1, dtype=np.int64)
        for chunk in _chunks(rows):
            np.add.at(uses, table[chunk].ravel(), 1)
        uses[[0, *(self._numbers.get(word, 0) for word in SPECIALS)]] = 0
        # Without vectors, no word that is rarer than the last to get an id need be looked at again.
        least = max(data.min_count, 0 if data.vectors else np.sort(uses)[-data.max_words :][0])
        counts = {word: n for word, n in zip(self._numbers, uses[1:].tolist(), strict=True) if n >= least}
        if data.vectors is not None:
            self._vectors = read_vectors(data.vectors, counts)
            counts = {word: counts[word] for word in self._vectors}
        if not counts:
            raise ValueError("No word of the training texts gets an id. Lower `min_count`, or check `tokenizer`.")
        ranked = sorted(counts, key=lambda word: (-counts[word], word))  # This is torchtext's order.
        return rule | {"vocabulary": [*SPECIALS, *ranked[: data.max_words]]}

    def encode(self, rule: Rule, rows: np.ndarray) -> Tensor:
        table = self._numbered(rows, rule["max_length"])
        ids = {word: position for position, word in enumerate(rule["vocabulary"]) if position}
        lookup = np.array([0, *(ids.get(word, 1) for word in self._numbers)], dtype=np.int32)
        for chunk in _chunks(rows):
            table[chunk] = lookup[table[chunk]]
        del self._numbers  # The table holds ids now, so an encoder serves once.
        return torch.from_numpy(table)

    def _numbered(self, rows: np.ndarray, length: int | None) -> np.ndarray:
        """The table of the words' provisional numbers, with at least these rows filled in. ``None`` keeps all words."""
        for chunk in _chunks(rows[~self._done[rows]]):
            texts, tokenizer = [html.unescape(self.texts[row]) for row in chunk.tolist()], self.data.tokenizer
            found = (_checked_tokens(tokenizer(text)) for text in texts) if callable(tokenizer) else _english(texts)
            tokens = [words[:length] for words in found]
            if (width := length or max(map(len, tokens))) > (known := self._table.shape[1]):
                check_size(f"{len(self.texts):,} texts at a `max_length` of {width:,}", 4 * len(self.texts) * width)
                self._table = np.pad(self._table, [(0, 0), (0, width - known)])
            filled = np.arange(self._table.shape[1]) < np.array([len(words) for words in tokens])[:, None]
            block = np.zeros(filled.shape, dtype=np.int32)
            block[filled] = np.fromiter(map(self._numbers.__getitem__, chain.from_iterable(tokens)), np.int32)
            self._table[chunk], self._done[chunk] = block, True
        return self._table

    def details(self, rule: Rule) -> dict[str, Any]:
        words = rule["vocabulary"]
        if self.data.vectors is None:
            return {"vocab_size": len(words)}
        vectors = self._vectors or read_vectors(self.data.vectors, set(words))
        zero = np.zeros_like(next(iter(vectors.values())))
        rows = [zero if word in SPECIALS else vectors.get(word, zero) for word in words]
        return {"vocab_size": len(words), "word_vectors": torch.from_numpy(np.stack(rows))}


def encode_words(texts: Iterable[str], rule: Rule, tokenizer: Tokenizer | str) -> Tensor:
    """New texts as rows of token ids, by the ``rule`` that was learned from the training texts."""
    held = Texts(texts)
    return WordEncoder(held, WordDataModule(tokenizer)).encode(rule, np.arange(len(held)))


def read_lines(path: str | Path) -> tuple[list[str], list[str]]:
    """The texts of a file that holds one a line, and the numbers of their lines."""
    if Path(path).suffix.lower() in (".csv", ".tsv", ".json", ".jsonl"):
        advice = "Give a .txt file, a text a line."
        raise ValueError(f"{path} has fields, which would be read as part of the text. {advice}")
    lines = {str(row): line for row, line in enumerate(read_text(path).split("\n"), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{path} is empty. Give a text on each line.")
    return list(lines.values()), list(lines)


def _listed_words(path: str | Path, most: int) -> list[str]:
    with decoded(existing_file(path).open("rb"), path) as lines:
        words = [line.split()[0] for line in islice(filter(str.strip, lines), most)]
    if not words:
        raise ValueError(f"{path} is empty. Give a word on each line.")
    return list(dict.fromkeys([*SPECIALS, *words]))


def _checked_tokens(tokens: Any) -> list[str]:
    listed = list(tokens) if isinstance(tokens, Iterable) and not isinstance(tokens, str) else None
    if listed is None or (listed and not isinstance(listed[0], str)):
        raise TypeError(f"`tokenizer` returned {tokens!r:.60}. It must return a list of strings.")
    return listed


def _english(texts: list[str]) -> Iterator[list[str]]:
    """basic_english treats each word alone, so one call for many texts gives the same tokens in far less time."""
    try:  # Its `Vectors` and `GloVe` classes switch off HTTPS verification for the whole process: never construct them.
        import torchtext
    except (ImportError, OSError) as error:
        advice = 'Install the extra: pip install ".[text]". Or give a function as `tokenizer`.'
        raise ImportError(f"The basic_english tokenizer needs torchtext 0.6.0. {advice}") from error
    joined = "".join(f"{text.replace(_BOUNDARY, ' ')} {_BOUNDARY} " for text in texts)
    tokens, end = torchtext.data.get_tokenizer("basic_english")(joined), -1
    for _ in texts:
        start, end = end + 1, tokens.index(_BOUNDARY, end + 1)
        yield tokens[start:end]


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))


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
            vector = np.empty(0)
            with suppress(ValueError):
                vector = np.array(numbers, dtype=np.float32)
            if not size or len(vector) != size or not np.isfinite(vector).all():
                expected = f"a word and {size or 'its'} numbers, with spaces between"
                raise ValueError(f"{file}, row {row}: expected {expected}. Give an unpacked GloVe text file.")
            if word in words:
                found.setdefault(word, vector)
    return found


def _read_leaf(file: Path, words: Collection[str]) -> dict[str, np.ndarray]:
    content = read_json(file)
    try:
        rows = {word: row for word, row in zip(content["vocab"], content["emba"], strict=False) if word in words}
        return dict(zip(rows, np.array(list(rows.values()), np.float32), strict=True))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is not LEAF's embs.json, with `vocab` and `emba` ({error!r}).") from None


class TextSamples(Dataset):
    """Texts as they are. A sample is ``(text, target)`` or ``((text, other), target)``.

    Without targets it is ``(prompt, text)``, where a language model learns to write the text. The prompt may be empty.
    """

    def __init__(self, texts: Any, others: Any = None, targets: np.ndarray | None = None) -> None:
        self._texts, self._others, self.targets = texts, others, targets
        digest = hashlib.sha256()
        for row in range(len(texts)):
            digest.update(ascii(self[row]).encode())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        text = self._texts[row]
        if self.targets is None:
            return ("", text) if self._others is None else (text, self._others[row])
        return text if self._others is None else (text, self._others[row]), self.targets[row].item()


def train_and_test(whole: Samples, training: int) -> tuple[Samples, Samples | None]:
    """The first ``training`` samples, to deal, and any further ones as the source's test set."""

    def part(rows: slice) -> Samples:
        own = whole.dataset
        own = TensorDataset(*own[rows]) if type(own) is TensorDataset else Subset(own, range(len(own))[rows])
        return Samples(own, None if whole.labels is None else whole.labels[rows], whole.owners and whole.owners[rows])

    return part(slice(training)), part(slice(training, None)) or None
