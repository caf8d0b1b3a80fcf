"""Texts as they are, for a model that has its own tokenizer.

A sample is ``(text, target)`` or ``((text, other), target)``. For a language model it is ``(prompt, text)``, where the
text is what the model learns to write and the prompt may be empty, or else the text alone.
"""

import hashlib
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from plfed.data.partitions import Samples


class TextSamples(Dataset):
    """Texts, each with a second text or a target or both. Without targets they are for a language model."""

    def __init__(self, texts: Any, others: Any = None, targets: np.ndarray | None = None) -> None:
        self._texts, self._others, self._targets = texts, others, targets
        digest = hashlib.sha256()
        for row in range(len(texts)):
            digest.update(ascii(self[row]).encode())
        self.fingerprint = digest.hexdigest()

    @property
    def targets(self) -> Any:
        return () if self._targets is None else self._targets

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        text = self._texts[row]
        if self._targets is None:
            return ("", text) if self._others is None else (text, self._others[row])
        target = self._targets[row]
        return text if self._others is None else (text, self._others[row]), target.item()


def text_samples(
    texts: Any, others: Any, targets: np.ndarray | None, owners: Sequence[str] | None, training: int
) -> tuple[Samples, Samples | None]:
    """The first ``training`` texts as samples to deal, and any further ones as the source's test set."""
    dataset = TextSamples(texts, others, targets)
    labels = targets if targets is not None and targets.dtype.kind == "i" else None

    def samples(rows: slice) -> Samples:
        subset = Subset(dataset, range(len(dataset))[rows])
        return Samples(subset, None if labels is None else labels[rows], owners and owners[rows])

    return samples(slice(training)), samples(slice(training, None)) if training < len(dataset) else None


def passage_samples(passages: Sequence[tuple[str, str]], length: int) -> Samples:
    """Each owner's text for a language model, cut between words into pieces of at most ``length`` characters."""
    pieces = [
        (owner, piece) for owner, text in passages for piece in textwrap.wrap(text, length, break_on_hyphens=False)
    ]
    return text_samples([piece for _, piece in pieces], None, None, [owner for owner, _ in pieces], len(pieces))[0]


def is_text_to_write(sample: Any) -> bool:
    """Whether a sample is for a language model: its target is a text, or it is a text alone."""
    return isinstance(sample[-1] if isinstance(sample, tuple | list) and sample else sample, str)
