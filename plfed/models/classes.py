"""What a ready model makes of its targets: one class or several labels, and each one's weight in the loss."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plfed.data.info import DataInfo
from plfed.metrics import OF_ONE_CLASS
from plfed.utils.checks import check_choice, check_positive

log = logging.getLogger("plfed")

ClassWeights = str | list[float] | dict[str, float]


def read_labels(info: DataInfo, multilabel: bool | None, wants_classes: bool) -> tuple[DataInfo, bool]:
    """``info`` with a class for each column of one-hot or multi-label targets, and whether they are multi-label.

    A single column of 0.0 and 1.0, or targets whose scale the data states, stay numbers unless the model
    ``wants_classes``.
    """
    targets = info.targets
    if targets is None or len(targets.shape) > 1:
        return info, bool(multilabel)
    if multilabel:
        if targets.indicators is None:
            raise ValueError("`multilabel` is set, and the targets hold values other than 0 and 1. Leave it out.")
        return replace(info, num_classes=targets.width), True
    if targets.width == 1:
        binary = info.num_classes is None and wants_classes and targets.indicators == "binary"
        return replace(info, num_classes=2) if binary else info, False
    if (info.target_mean is not None and not wants_classes) or targets.indicators is None:
        return info, False
    several = targets.indicators == "multilabel"
    if several and multilabel is False:
        if info.num_classes is not None:
            raise ValueError("`multilabel` is false, and a target has several labels or none. Leave it out.")
        return info, False
    if multilabel is None:
        reading = f"{targets.width} labels" if several else "one-hot classes"
        other = "false" if several else "true"
        log.info(
            "The targets are rows of 0 and 1, and are read as %s. The model's `multilabel=%s` or `metrics=[rmse]` "
            "changes that.",
            *(reading, other),
        )
    return replace(info, num_classes=targets.width), several


def check_class_weights(weights: Any) -> ClassWeights | None:
    """``balanced``, or positive numbers in a list or by class name."""
    if weights is None or (isinstance(weights, str) and weights == "balanced"):
        return weights
    if isinstance(weights, Mapping):
        return {str(name): check_positive(f"class_weights[{name!r}]", weight) for name, weight in weights.items()}
    listed = weights.tolist() if hasattr(weights, "tolist") else weights
    if not isinstance(listed, list | tuple) or not listed:
        raise ValueError(f"`class_weights` is {weights!r}. Give `balanced`, a list of weights or a dict by class name.")
    return [check_positive(f"class_weights[{position}]", weight) for position, weight in enumerate(listed)]


def weigh_classes(weights: ClassWeights, info: DataInfo, multilabel: bool) -> Tensor:
    """A weight for each class, or for the positives of each label. One that is not named, or has no sample, gets 1.

    Balanced, every class has the same total weight, and a label's positives weigh as much as its negatives.
    """
    classes = info.num_classes or 0
    if isinstance(weights, list):
        if len(weights) != classes:
            raise ValueError(f"`class_weights` has {len(weights)} values. Give one for each of the {classes} classes.")
        return torch.tensor(weights, dtype=torch.float64)
    if isinstance(weights, dict):
        names = [*(info.class_names or ()), *map(str, range(len(info.class_names or ()), classes))]
        if unknown := [name for name in weights if name not in names]:
            raise ValueError(f"`class_weights` names {unknown[0]!r}, which is no class. They begin {names[:10]}.")
        return torch.tensor([weights.get(name, 1.0) for name in names], dtype=torch.float64)
    if info.targets is None:
        raise ValueError("Balanced `class_weights` are counted in the data. Build the model with `data.info`.")
    if multilabel:
        negatives, positives = info.targets.label_counts().double()
        return (negatives / positives).where(negatives * positives > 0, 1)
    counts = info.targets.class_counts(classes).double()
    return (counts.sum() / (counts.count_nonzero() * counts)).where(counts > 0, 1)


def find_positive(name: str | int | None, info: DataInfo, metrics: Collection[str]) -> int:
    """The index of the class that F1 and average precision describe, where there are two."""
    names = info.class_names or ("0", "1")
    if name is None:
        if info.num_classes == 2 and names != ("0", "1") and (concerned := [m for m in metrics if m in OF_ONE_CLASS]):
            message = "The positive class of %s is %r. The model's `positive_class` changes that."
            log.info(message, " and ".join(concerned), names[-1])
        return 1
    if info.num_classes != 2:
        raise ValueError("`positive_class` chooses one of two classes, and the data does not have two. Leave it out.")
    return names.index(check_choice("positive_class", str(name), names))
