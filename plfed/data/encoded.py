"""The base of data whose raw inputs, such as cells or words, become tensors by a rule learned from training samples."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from plfed.data.info import DataInfo
from plfed.data.partitioned import PartitionedDataModule
from plfed.data.partitions import Samples
from plfed.data.schema import Schema, SchemaLike

Rule = dict[str, Any]


class Encoder(Protocol):
    """Holds a source's raw inputs. What it learns from them is a rule in JSON's types, which can be stored."""

    def learn(self, rows: np.ndarray) -> Rule:
        """The rule that these rows, and no others, give."""

    def encode(self, rule: Rule, rows: np.ndarray) -> Tensor:
        """The model's inputs, a row for each raw one. Only ``rows`` need be filled in."""

    def details(self, rule: Rule) -> dict[str, Any]:
        """The fields of :class:`DataInfo` that the rule settles."""


class EncodedDataModule(PartitionedDataModule):
    """Deals row numbers to the clients, and puts encoded inputs in their place once the splits are final.

    ``load_samples`` sets ``encoder`` and returns :meth:`numbered` samples. Without an encoder, inputs stay as they are.
    """

    encoder: Encoder | None = None
    _rule: Rule
    _pinned: Rule | None = None
    _scales_targets = True
    _schema: Schema | None = None
    _has_rules = True

    def numbered(self, targets: np.ndarray, owners: list[str] | None, training: int) -> tuple[Samples, Samples | None]:
        """The encoder's rows as samples: the first ``training`` to deal, and any others as the source's test set."""
        parts = np.s_[:training, training:]
        train, test = (self.numbered_part(targets, rows, owners and owners[rows]) for rows in parts)
        return train, test if len(test) else None

    @staticmethod
    def numbered_part(
        targets: np.ndarray, rows: slice, owners: list[str] | None, positions: np.ndarray | None = None
    ) -> Samples:
        """Some of the encoder's rows as samples. ``targets`` are those of all rows."""
        dataset = TensorDataset(torch.arange(len(targets))[rows], torch.from_numpy(targets[rows]))
        return Samples(dataset, targets[rows] if targets.dtype.kind == "i" else None, owners, positions)

    def known_task(self, task: Any) -> tuple[Any, list[str] | None]:
        """The task, which if ``auto`` is that of the run whose state was loaded, and that run's classes."""
        if self._pinned is None:
            return task, None
        classes = self._pinned["class_names"]
        return task if task != "auto" else "classification" if classes else "regression", classes

    def _read_schema(self, given: SchemaLike | None, label: str | None) -> None:
        """Take up the schema that was ``given``, or else that of the run whose state was loaded."""
        source = self._pinned["rule"].get("schema") if given is None and self._pinned else given
        self._schema = None if source is None or label is None else Schema(source, label)

    def fit_preprocessing(self) -> None:
        self._rule = {}
        if self.encoder is None:
            return
        groups = [self.clients] if self.newcomers is None else [self.clients, self.newcomers]
        held = _rows_by_root([item for group in groups for split in vars(group).values() for item in split.values()])
        if self._pinned is not None:
            self._rule = self._pinned["rule"]
        else:
            numbers, targets = _joined(_rows_by_root(self.clients.train.values()))
            self._rule = self.encoder.learn(numbers.numpy())
            if targets.is_floating_point() and self._scales_targets:
                mean, std = standardisation(targets.numpy())
                if self._schema is not None:
                    mean, std = (np.array([self._schema.label[key]]) for key in ("mean", "std"))
                self._rule |= {"target_mean": mean.tolist(), "target_std": std.tolist()}
            self._rule |= {} if self._schema is None else {"schema": self._schema.declared}
        encoded = self.encoder.encode(self._rule, _joined(held)[0].numpy())
        for root in held:
            numbers, *rest = root.tensors
            in_a_row = bool((numbers.diff() == 1).all())
            root.tensors = (encoded[numbers[0] : numbers[-1] + 1] if in_a_row else encoded[numbers], *rest)

    @cached_property
    def info(self) -> DataInfo:
        """The shape of the task, with the targets' scale or the vocabulary."""
        plain = super().info
        details = {} if self.encoder is None else self.encoder.details(self._rule)
        details |= {key: tuple(self._rule[key]) for key in ("target_mean", "target_std") if key in self._rule}
        return replace(plain, **details)

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | self._rule

    def state_dict(self) -> dict[str, Any]:
        """What was learned from the training samples, in JSON's types."""
        self.setup()
        return {"rule": self._rule, "class_names": self.class_names and list(self.class_names), "rules": self._rules}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Encode as another run's data was, rather than learn again: what new clients need in order to share a body."""
        if state_dict and (self._seed_in_use is None or state_dict != self.state_dict()):
            self._pinned = state_dict
            self._forget_setup()


def standardisation(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each column. That of a constant column is 1."""
    values = values.astype(float)
    return values.mean(0), np.where(np.ptp(values, axis=0) > 0, values.std(0), 1.0)


def _joined(rows: dict[TensorDataset, Tensor]) -> list[Tensor]:
    """The row numbers and the targets of these rows."""
    return [torch.cat(pieces) for pieces in zip(*(root[own] for root, own in rows.items()), strict=True)]


def _rows_by_root(datasets: Iterable[Any]) -> dict[TensorDataset, Tensor]:
    """The rows, in rising order, that nested subsets take from each underlying dataset."""
    found: dict[TensorDataset, list[np.ndarray]] = {}
    for dataset in datasets:
        rows = np.arange(len(dataset))
        while isinstance(dataset, Subset):
            rows, dataset = np.asarray(dataset.indices, dtype=np.int64)[rows], dataset.dataset
        found.setdefault(dataset, []).append(rows)
    return {root: torch.from_numpy(np.sort(np.concatenate(rows))) for root, rows in found.items()}
