"""The base of data whose raw inputs, such as cells or words, become tensors by a rule learned from training samples."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from plfed.data.partitioned import PartitionedDataModule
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

    ``load_samples`` sets ``encoder``, and gives its row numbers as inputs. Without an encoder, inputs stay as they are.
    """

    encoder: Encoder | None = None
    _rule: Rule
    _pinned: Rule | None = None
    _scales_targets = True
    _schema: Schema | None = None
    _has_rules = True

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
        self._rule, self._details = {}, {}
        if self.encoder is None:
            return
        if self._pinned is not None:
            self._rule = self._pinned["rule"]
        else:
            _, numbers, targets = _held_rows(self.clients.train.values())
            self._rule = self.encoder.learn(numbers.numpy())
            if targets.is_floating_point() and self._scales_targets:
                mean, std = standardisation(targets.numpy())
                if self._schema is not None:
                    mean, std = (np.array([self._schema.label[key]]) for key in ("mean", "std"))
                self._rule |= {"target_mean": mean.tolist(), "target_std": std.tolist()}
            self._rule |= {} if self._schema is None else {"schema": self._schema.declared}
        splits = (split for group in self._all_clients for split in vars(group).values())
        roots, held, _ = _held_rows(dataset for split in splits for dataset in split.values())
        encoded = self.encoder.encode(self._rule, held.numpy())
        for root in roots:
            numbers, *rest = root.tensors
            in_a_row = bool((numbers.diff() == 1).all())
            root.tensors = (encoded[numbers[0] : numbers[-1] + 1] if in_a_row else encoded[numbers], *rest)
        scale = {key: tuple(self._rule[key]) for key in ("target_mean", "target_std") if key in self._rule}
        self._details = self.encoder.details(self._rule) | scale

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


def _held_rows(datasets: Iterable[Any]) -> tuple[list[TensorDataset], Tensor, Tensor]:
    """The datasets that underlie nested subsets, and the row numbers and targets that those take, in rising order."""
    found: dict[TensorDataset, list[np.ndarray]] = {}
    for dataset in datasets:
        rows = np.arange(len(dataset))
        while isinstance(dataset, Subset):
            rows, dataset = np.asarray(dataset.indices, dtype=np.int64)[rows], dataset.dataset
        found.setdefault(dataset, []).append(rows)
    numbers, targets = zip(*(root[np.sort(np.concatenate(own))] for root, own in found.items()), strict=True)
    return list(found), torch.cat(numbers), torch.cat(targets)
