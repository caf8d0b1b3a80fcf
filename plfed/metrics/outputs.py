"""What a model's output means, and the one arrangement of it that metrics and predictions work on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from plfed.utils.devices import has_float64
from plfed.utils.internals import tree_leaves

IGNORED_LABEL = -100
OUTPUT_KINDS = ("logits", "probabilities", "multilabel_logits", "multilabel_probabilities", "numbers")
Task = Literal["multiclass", "binary", "multilabel", "regression"]


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """``tensor`` in float64, where it holds floats and its device has that type."""
    return tensor.to(widest_float(tensor.device)) if tensor.is_floating_point() else tensor


def tensors_in(output: Any) -> list[Tensor]:
    """The tensors of an output, however they are nested."""
    return [output] if isinstance(output, Tensor) else [x for x in tree_leaves(output) if isinstance(x, Tensor)]


@dataclass(frozen=True)
class OutputFormat:
    """How to read a model's output.

    Attributes:
        task: A ``binary`` output is one value for each target, and a ``multilabel`` output is one for each label.
        probabilities: Whether the values are probabilities. Otherwise they are logits, or log-probabilities.
        position: Which tensor is the prediction, where the output holds several.
        class_axis: The dimension that runs over the classes or the labels.
        ignored: The label that is not counted, beside -100.
    """

    task: Task
    probabilities: bool = False
    position: int = 0
    class_axis: int = 1
    ignored: int = IGNORED_LABEL

    @classmethod
    def by_shapes(cls, output: Any, target: Any) -> "OutputFormat | None":
        """The format that shapes alone suggest, for the first tensor that fits the target. Values count as logits."""
        for position, tensor in enumerate(tensors_in(output) if isinstance(target, Tensor) else ()):
            if (found := cls._fitting(tensor, target)) is not None:
                return replace(found, position=position)
        return None

    @classmethod
    def _fitting(cls, output: Tensor, target: Tensor) -> "OutputFormat | None":
        if not output.ndim or output.shape[:1] != target.shape[:1]:
            return None
        if output.numel() == target.numel():
            if output.ndim == 1 or output.shape[1] == 1 or not output.is_floating_point():
                return cls("binary")
            return cls("multiclass" if target.is_floating_point() and output.shape == target.shape else "multilabel")
        for axis in (1, -1) if output.ndim > 1 and output.is_floating_point() else ():
            if output.select(axis, 0).squeeze().shape == target.squeeze().shape:
                return cls("multiclass", class_axis=axis)
        return None

    def pick(self, output: Any) -> Tensor:
        """The tensor that is the prediction."""
        return tensors_in(output)[self.position]

    def to_probabilities(self, output: Any) -> Tensor:
        """The prediction as probabilities, in its own shape: of each class, or of each label being 1."""
        values = widened(self.pick(output))
        if self.probabilities or not values.is_floating_point():
            return values
        return values.softmax(self.class_axis) if self.task == "multiclass" else values.sigmoid()


class Predictions:
    """The outputs and targets of one batch for each of ``clients``, joined along their first dimension.

    Every classification is arranged as L choices among K classes: a class index is one choice among K, and L labels
    are L choices between two. A client has M of those, which are its samples, or their pixels or tokens.
    """

    def __init__(self, output: Any, target: Tensor, form: OutputFormat, clients: int = 1) -> None:
        self.output, self.target, self.form, self.clients = form.pick(output), target, form, clients

    @cached_property
    def scores(self) -> Tensor:
        """Each class's logit or probability, ``[clients, M, L, K]``."""
        if not self.output.is_floating_point():
            raise TypeError("The model's output is whole numbers, which only `accuracy` can score. Return logits.")
        values = self._columns(widened(self.output))
        if self.form.task == "multiclass":
            return values.unsqueeze(2)
        return torch.stack([1 - values if self.form.probabilities else torch.zeros_like(values), values], 3)

    @cached_property
    def probabilities(self) -> Tensor:
        """``[clients, M, L, K]``."""
        return self.scores if self.form.probabilities else self.scores.softmax(3)

    @cached_property
    def predicted(self) -> Tensor:
        """The most probable classes, ``[clients, M, L]``."""
        values = self._columns(self.output)
        if not values.is_floating_point():
            return values.long()
        if self.form.task == "multiclass":
            return values.max(2, keepdim=True).indices
        return (values > (0.5 if self.form.probabilities else 0)).long()

    @cached_property
    def labels(self) -> Tensor:
        """The true classes, ``[clients, M, L]``. Of one-hot or soft targets, the most probable."""
        return self._given.long()

    @cached_property
    def weights(self) -> Tensor:
        """``[clients, M, L]``: 1 for a label, 0 for an ignored one, and NaN for a target that is no label at all."""
        given, labels = self._given, self.labels
        ignored = (labels == IGNORED_LABEL) | (labels == self.form.ignored)
        weights = (~ignored).to(widest_float(labels.device))
        if self.form.task != "multiclass" and self.output.is_floating_point():
            return weights.where(ignored | (given == 0) | (given == 1), torch.nan)
        if self.form.task == "multiclass" and self.target.numel() == self.output.numel():
            shares = self._columns(self.target.reshape(self.output.shape)).to(weights)
            total = shares.sum(2, keepdim=True)
            is_label = (((total - 1).abs() < 0.01) | (total == 0)) & (shares.amin(2, keepdim=True) >= 0)
            return (weights * (total != 0)).where(is_label, torch.nan)
        weights = weights * (labels >= 0)
        return weights.where(given == labels, torch.nan) if given.is_floating_point() else weights

    @cached_property
    def numbers(self) -> tuple[Tensor, Tensor]:
        """The output and the target of a regression, each ``[clients, samples, values]``."""
        if self.output.numel() != self.target.numel():
            shapes = f"{list(self.output.shape)} for targets of shape {list(self.target.shape)}"
            raise ValueError(f"A regression's score needs an output for each target, and the model gives {shapes}.")
        shape, dtype = (self.clients, len(self.output) // self.clients, -1), widest_float(self.output.device)
        return self.output.to(dtype).reshape(shape), self.target.to(dtype).reshape(shape)

    @cached_property
    def _given(self) -> Tensor:
        if self.target.numel() != self.output.numel():
            return self.target.reshape(self.clients, -1, 1)
        columns = self._columns(self.target.reshape(self.output.shape))
        return (columns * 1).argmax(2, keepdim=True) if self.form.task == "multiclass" else columns

    def _columns(self, tensor: Tensor) -> Tensor:
        if self.form.task == "binary" or tensor.ndim == 1:
            return tensor.reshape(self.clients, -1, 1)
        return tensor.movedim(self.form.class_axis, -1).reshape(self.clients, -1, tensor.shape[self.form.class_axis])
