"""Turns a batch of strings into token ids, padded to the batch's own longest text."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from plfed.metrics import IGNORED_LABEL


def is_texts(value: Any) -> bool:
    """Whether ``value`` is a batch of strings."""
    return isinstance(value, tuple | list) and bool(value) and isinstance(value[0], str)


class Tokens:
    """A tokenizer that cuts texts at ``max_length`` and says so. It pads a classifier's on ``side``."""

    def __init__(self, tokenizer: Any, max_length: int, side: str = "right") -> None:
        self.tokenizer, self.max_length, self._side, self._warned = tokenizer, max_length, side, False

    def encode(self, texts: Sequence[str], others: Sequence[str] | None = None) -> dict[str, Tensor]:
        """The inputs of a classifier, for texts or pairs of them."""
        columns = [list(column) for column in (texts, others) if column is not None]
        encoded = self.tokenizer(*columns, verbose=False)
        if max(map(len, encoded["input_ids"])) > self.max_length:
            self._report_cut()
            encoded = self.tokenizer(*columns, truncation=True, max_length=self.max_length)
        if empty := [text for text, ids in zip(texts, encoded["input_ids"], strict=True) if not ids]:
            raise ValueError(f"The text {empty[0]!r} has no tokens, so there is nothing to classify. Leave it out.")
        inputs = {name: _padded(rows, 0, self._side) for name, rows in encoded.items()}
        return inputs | self._masked(encoded["input_ids"], self._side)

    def to_learn(self, prompts: Sequence[str], texts: Sequence[str]) -> tuple[dict[str, Tensor], Tensor]:
        """The inputs and labels of a language model that writes each text after its prompt, which is not learnt.

        A response to a prompt ends in the end token. Where the two are too long, the prompt loses its start, but keeps
        half the room; then the text loses its end.
        """
        rows, labels, end = [], [], self.tokenizer.eos_token_id
        for prompt, before, ids in zip(prompts, self._prompts(prompts), self._ids(texts), strict=True):
            ids += [end] if prompt and end is not None else []
            before = self._last(before, max(self.max_length - len(ids), self.max_length // 2))
            if len(before) + len(ids) > self.max_length:
                self._report_cut()
                ids = ids[: self.max_length - len(before)]
            rows.append(before + ids or [self.tokenizer.pad_token_id])
            labels.append([IGNORED_LABEL] * len(before) + ids or [IGNORED_LABEL])
        return self._masked(rows), _padded(labels, IGNORED_LABEL)

    def to_continue(self, prompts: Sequence[str], room: int) -> dict[str, Tensor]:
        """Prompts of at most ``room`` tokens, padded on the left so that the next token follows each."""
        if not all(rows := [self._last(ids, room) for ids in self._prompts(prompts)]):
            raise ValueError("A prompt is empty. Give each some text to continue.")
        return self._masked(rows, "left")

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def _prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        return [self._start + ids for ids in self._ids(prompts)]

    @cached_property
    def _start(self) -> list[int]:
        """The token that the tokenizer puts before every text, if it puts one."""
        first = self.tokenizer("a")["input_ids"][:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def _last(self, ids: list[int], count: int) -> list[int]:
        if len(ids) <= count:
            return ids
        self._report_cut()
        return self._start + ids[len(ids) - count + len(self._start) :]

    def _masked(self, rows: list[list[int]], side: str = "right") -> dict[str, Tensor]:
        """The mask follows the lengths, not the ids, as the end token may double as padding."""
        mask = _padded([[1] * len(row) for row in rows], 0, side)
        return {"input_ids": _padded(rows, self.tokenizer.pad_token_id, side), "attention_mask": mask}

    def _report_cut(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"Texts of more than {self.max_length} tokens are cut. The model's `max_length` sets this.",
                stacklevel=1,
            )


def _padded(rows: list[list[int]], value: int, side: str = "right") -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, value, side)
