"""torchmetrics' own metrics, computed so that an undefined score is NaN and a macro average skips absent classes.

torchmetrics reports 0 for what it cannot compute, and divides its counts in float32. Here the score is worked out anew
from the metric's state. A subclass with a ``compute`` of its own is left alone.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from plfed.metrics.classification import mean_where
from plfed.metrics.outputs import widest_float
from plfed.metrics.ranking import curve_areas
from plfed.utils.internals import tree_map_only

Counts = tuple[Tensor, Tensor, Tensor, Tensor]
"""True positives, false positives, true negatives and false negatives, with a class in each of the last columns."""

RATIOS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "Accuracy": lambda tp, fp, tn, fn, b: (tp + tn, tp + fp + tn + fn),
    "Precision": lambda tp, fp, tn, fn, b: (tp, tp + fp),
    "Recall": lambda tp, fp, tn, fn, b: (tp, tp + fn),
    "FBetaScore": lambda tp, fp, tn, fn, b: ((1 + b * b) * tp, (1 + b * b) * tp + b * b * fn + fp),
    "JaccardIndex": lambda tp, fp, tn, fn, b: (tp, tp + fp + fn),
    "Specificity": lambda tp, fp, tn, fn, b: (tn, tn + fp),
    "NegativePredictiveValue": lambda tp, fp, tn, fn, b: (tn, tn + fn),
}
AREAS = ("AUROC", "AveragePrecision")
_NAME = re.compile(r"(Binary|Multiclass|Multilabel|)(\w+)")


def stock_kind(metric: Metric, method: str = "compute") -> tuple[str, str]:
    """The task and the name of the torchmetrics class whose ``method`` is in use, as ``("binary", "AUROC")``."""
    owner = next(kind for kind in type(metric).__mro__ if method in vars(kind))
    if not owner.__module__.startswith("torchmetrics.") or not (found := _NAME.fullmatch(owner.__name__)):
        return "", ""
    return found[1].lower(), found[2]


def is_ratio(metric: Metric) -> bool:
    """Whether the score is one ratio of counts for each class, over all samples."""
    return stock_kind(metric)[1] in RATIOS and getattr(metric, "multidim_average", "global") == "global"


def depends_on_batches(metric: Metric) -> bool:
    """Whether the mean of the metric's values on batches is known to differ from its value on all samples."""
    task, name = stock_kind(metric)
    if name == "Accuracy":
        return task == "multiclass" and getattr(metric, "average", None) == "macro"
    return name in (*RATIOS, *AREAS, "R2Score", "MatthewsCorrCoef", "CohenKappa", "PearsonCorrCoef", "SpearmanCorrCoef")


def exact_value(metric: Any) -> Any:
    """The metric's score, or ``None`` if its own ``compute`` is as good."""
    task, name = stock_kind(metric)
    if is_ratio(metric):
        return ratio_score(metric, _counts(metric, task))
    if name in AREAS and task:
        return _area(metric, task, name)
    if name in ("MatthewsCorrCoef", "CohenKappa"):
        return _agreement(metric, name)
    if name == "R2Score":
        return _r2(metric)
    if name in ("MeanAveragePrecision", "MeanIoU"):  # They mark what they cannot compute with -1.
        return tree_map_only(Tensor, _without_marks, type(metric).compute(metric))
    return None


def _without_marks(values: Tensor) -> Tensor:
    return values.where(values != -1, torch.nan) if values.is_floating_point() else values


def _counts(metric: Any, task: str) -> Counts:
    if not hasattr(metric, "confmat"):
        tp, fp, tn, fn = metric.tp, metric.fp, metric.tn, metric.fn
    elif task == "multiclass":
        tp, predictions, targets = metric.confmat.diag(), metric.confmat.sum(0), metric.confmat.sum(1)
        counted = torch.arange(len(tp), device=tp.device) != (
            -1 if metric.ignore_index is None else metric.ignore_index
        )
        fp, tn, fn = (predictions - tp) * counted, targets.sum() - predictions - targets + tp, targets - tp
    else:
        tn, fp, fn, tp = metric.confmat.reshape(-1, 4).unbind(1)
    return torch.stack([tp, fp, tn, fn]).reshape(4, -1).to(widest_float(tp.device)).unbind()  # type: ignore[return-value]


def ratio_score(metric: Any, counts: Counts) -> Tensor:
    """The score of a metric for which :func:`is_ratio` holds. Leading dimensions, such as clients, are kept."""
    (task, name), average = stock_kind(metric), getattr(metric, "average", "micro")
    formula = RATIOS["Recall" if (task, name) == ("multiclass", "Accuracy") else name]
    part, whole = formula(*counts, getattr(metric, "beta", 1))
    if average == "micro":
        part, whole = part.sum(-1), whole.sum(-1)
    each, stand_in = part / whole, getattr(metric, "zero_division", 0)
    if average not in ("macro", "weighted"):
        return each.where(whole != 0, stand_in or torch.nan)
    support = counts[0] + counts[3]
    if name == "Precision":  # Never predicting a class that the client has is a failure, not a gap in its data.
        each, whole = each.where(whole != 0, stand_in), support
    if average == "macro" and task == "multilabel" and name in ("Accuracy", "Specificity", "NegativePredictiveValue"):
        support = whole  # These mean something for a label without positives.
    return mean_where(each, (support if average == "weighted" else support != 0) * (whole != 0))


def is_exact_area(metric: Any) -> bool:
    """Whether the score is the whole area under a curve through every sample."""
    task, name = stock_kind(metric)
    return bool(task) and name in AREAS and metric.thresholds is None and getattr(metric, "max_fpr", None) in (None, 1)


def area_score(metric: Any, scores: Tensor, positive: Tensor, negative: Tensor, owners: Tensor, clients: int) -> Tensor:
    """Each client's score of a metric for which :func:`is_exact_area` holds. The arguments are ``curve_areas``'s."""
    if getattr(metric, "average", "micro") == "micro":
        owners = owners.repeat_interleave(scores.shape[1])
        scores, positive, negative = (tensor.reshape(-1, 1) for tensor in (scores, positive, negative))
    each = curve_areas(scores, positive, negative, owners, clients)[AREAS.index(stock_kind(metric)[1])]
    return _averaged(metric, each, each.new_zeros(each.shape).index_add_(0, owners, positive))


def _averaged(metric: Any, each: Tensor, support: Tensor) -> Tensor:
    average = getattr(metric, "average", "micro")
    if average in (None, "none"):
        return each
    return mean_where(each, ~each.isnan() * (support if average == "weighted" else 1))


def _area(metric: Any, task: str, name: str) -> Tensor:
    if metric.thresholds is not None:
        negatives, positives = metric.confmat[0].reshape(-1, 2, 2).sum(2).unbind(1)
    else:
        labels = dim_zero_cat(metric.target)
        scores = dim_zero_cat(metric.preds).reshape(len(labels), -1).to(widest_float(labels.device))
        if task == "multiclass":
            labels = (labels.unsqueeze(1) == torch.arange(scores.shape[1], device=labels.device)).long()
        labels = labels.reshape(scores.shape)
        counted = labels != (-1 if metric.ignore_index is None or task == "multiclass" else metric.ignore_index)
        positive, negative = (((labels == value) & counted).to(scores.dtype) for value in (1, 0))
        if is_exact_area(metric):
            return area_score(metric, scores, positive, negative, labels.new_zeros(len(labels)).long(), 1)[0]
        negatives, positives = negative.sum(0), positive.sum(0)
    average = getattr(metric, "average", "micro")
    if average == "micro":
        each, negatives, positives = type(metric).compute(metric), negatives.sum(), positives.sum()
    else:
        metric.average = None
        try:
            each = type(metric).compute(metric)
        finally:
            metric.average = average
    defined = (positives > 0) & ((negatives > 0) | (name != "AUROC"))
    return _averaged(metric, each.where(defined, torch.nan).reshape(-1), positives.reshape(-1))


def _agreement(metric: Any, name: str) -> Tensor:
    matrix = metric.confmat.reshape(-1, *metric.confmat.shape[-2:]).sum(0).to(widest_float(metric.confmat.device))
    targets, predictions, total = matrix.sum(1), matrix.sum(0), matrix.sum()
    if name == "CohenKappa":
        classes = torch.arange(len(matrix), device=matrix.device)
        apart = (classes - classes.unsqueeze(1)).abs()
        cost = {"linear": apart, "quadratic": apart.square()}.get(metric.weights, apart > 0)
        return 1 - total * (cost * matrix).sum() / (cost * targets.outer(predictions)).sum()
    in_targets, in_predictions = (total.square() - counts.square().sum() for counts in (targets, predictions))
    value = (total * matrix.trace() - (targets * predictions).sum()) / (in_targets * in_predictions).sqrt()
    return value.where(in_predictions > 0, 0).where(in_targets > 0, torch.nan)  # A constant guess tells nothing.


def _r2(metric: Any) -> Tensor:
    """torchmetrics takes any sum of squares below 0.0001 for zero, whatever the targets' unit."""
    count, squares = metric.total, metric.sum_squared_error.reshape(-1)
    spread = squares - metric.sum_error.reshape(-1).square() / count
    varies = spread > 64 * torch.finfo(spread.dtype).eps * squares
    each = (1 - metric.residual.reshape(-1) / spread).where(varies, torch.nan)
    if metric.multioutput != "raw_values":
        each = mean_where(each, varies * (spread if metric.multioutput == "variance_weighted" else 1))
    freedom = count - metric.adjusted - 1
    return (1 - (1 - each) * (count - 1) / freedom).where(freedom > 0, torch.nan) if metric.adjusted else each
