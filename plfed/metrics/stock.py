"""torchmetrics' own metrics: what they are updated with, their exact scores, and those of many clients at once.

torchmetrics reports 0 for what it cannot compute, and divides its counts in float32. Here the score is worked out anew
from the metric's state, so that an undefined one is NaN and a macro average skips absent classes. A subclass with a
``compute`` of its own is left alone.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from plfed.metrics import own
from plfed.metrics.outputs import IGNORED_LABEL, OutputFormat, Predictions, widest_float
from plfed.metrics.own import CohortMetric, curve_areas, mean_where
from plfed.utils.internals import tree_map_only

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


def format_for(metric: Metric, form: OutputFormat) -> OutputFormat:
    """``form`` as ``metric`` reads it: its class says what the task is, and it may ignore a label of its own."""
    task, ignored = stock_kind(metric, "update")[0], getattr(metric, "ignore_index", None)
    form = form if ignored is None else replace(form, ignored=ignored)
    if task and (task == "multilabel" or form.task == "regression"):
        return replace(form, task=task)  # type: ignore[arg-type]
    return form


def arguments_for(metric: Metric, output: Any, target: Any, form: OutputFormat | None) -> tuple[Any, Any]:
    """What to update ``metric`` with. A metric that the user wrote gets the output and the target as they are.

    torchmetrics' classifiers get probabilities, since they take a batch of logits for such if all lie in [0, 1].
    """
    task, name = stock_kind(metric, "update")
    if form is None or not name or not isinstance(target, Tensor):
        return output, target
    batch = Predictions(output, target, form := format_for(metric, form))
    if not task or not batch.output.is_floating_point():
        is_regression = type(metric).__module__.startswith("torchmetrics.regression")
        same_size = is_regression and batch.output.numel() == target.numel()
        return batch.output, target.reshape(batch.output.shape).contiguous() if same_size else target
    if getattr(metric, "multidim_average", "global") != "global" or name == "ExactMatch":
        return form.to_probabilities(output), target
    chances, labels = batch.probabilities[0], batch.labels[0].where(~batch.weights[0].isnan(), -1)
    if task == "multilabel":
        return chances[..., 1], labels
    if task == "binary" and chances.shape[2] == 2:
        return chances[..., 1].flatten(), labels.flatten()
    return (chances[:, 0], labels[:, 0]) if chances.shape[1] == 1 else (batch.output, target)


def _is_ratio(metric: Metric) -> bool:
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
    if _is_ratio(metric):
        return _ratio_score(metric, _counts(metric, task))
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


def _counts(metric: Any, task: str) -> Sequence[Tensor]:
    if not hasattr(metric, "confmat"):
        tp, fp, tn, fn = metric.tp, metric.fp, metric.tn, metric.fn
    elif task == "multiclass":
        tp, predictions, targets = metric.confmat.diag(), metric.confmat.sum(0), metric.confmat.sum(1)
        ignored = -1 if metric.ignore_index is None else metric.ignore_index
        counted = torch.arange(len(tp), device=tp.device) != ignored
        fp, tn, fn = (predictions - tp) * counted, targets.sum() - predictions - targets + tp, targets - tp
    else:
        tn, fp, fn, tp = metric.confmat.reshape(-1, 4).unbind(1)
    return torch.stack([tp, fp, tn, fn]).reshape(4, -1).to(widest_float(tp.device)).unbind()


def _ratio_score(metric: Any, counts: Sequence[Tensor]) -> Tensor:
    """A ratio's score from ``tp, fp, tn, fn``, each ``[..., classes]``. Leading dimensions, such as clients, stay."""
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


def _is_exact_area(metric: Any) -> bool:
    """Whether the score is the whole area under a curve through every sample."""
    task, name = stock_kind(metric)
    return bool(task) and name in AREAS and metric.thresholds is None and getattr(metric, "max_fpr", None) in (None, 1)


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
        if _is_exact_area(metric):
            return _Area(metric).score_together(torch.stack([scores, positive, negative], 1))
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


def as_cohort_metric(metric: Any, first: Predictions) -> CohortMetric | None:
    """A metric that gives the scores of ``metric`` for many clients at once, if there is one for such a batch."""
    if isinstance(metric, CohortMetric):
        return metric
    task, name = stock_kind(metric)
    if not stock_kind(metric, "update")[1] or not first.output.is_floating_point():
        return None
    fits = first.output.numel() == first.target.numel()
    if fits and name == "R2Score" and metric.multioutput == "uniform_average" and not metric.adjusted:
        return own.R2()
    if fits and name in ("MeanSquaredError", "MeanAbsoluteError") and metric.num_outputs == 1:
        return own.MAE() if name == "MeanAbsoluteError" else _MSE() if metric.squared else own.RMSE()
    if not task:
        return None
    _, _, labels, classes = first.scores.shape
    wanted = {"multiclass": (1, getattr(metric, "num_classes", 0)), "multilabel": (getattr(metric, "num_labels", 0), 2)}
    if (labels, classes) != wanted.get(task, (1, 2)):
        return None
    plain = getattr(metric, "threshold", 0.5) == 0.5 and getattr(metric, "top_k", 1) == 1
    drops_a_class = name == "JaccardIndex" and metric.ignore_index not in (None, IGNORED_LABEL)
    if _is_ratio(metric) and plain and not drops_a_class:
        return _Ratio(metric)
    return _Area(metric) if _is_exact_area(metric) else None


class _MSE(own.RMSE):
    def score(self, totals: Tensor) -> Tensor:
        return totals[:, 0] / totals[:, 1]


class _Ratio(own.CountedByClass):
    def __init__(self, stock: Metric) -> None:
        super().__init__()
        self.stock = stock

    def score(self, totals: Tensor) -> Tensor:
        samples, is_multiclass = totals[:, 1].sum(2), stock_kind(self.stock)[0] == "multiclass"
        hits, targets, predictions = (totals[:, :, 0, :-1] if is_multiclass else totals[..., 1]).unbind(1)
        counts = hits, predictions - hits, samples - predictions - targets + hits, targets - hits
        return _ratio_score(self.stock, counts)


class _Area(own.CollectedMetric):
    def __init__(self, stock: Metric) -> None:
        super().__init__()
        self.stock = stock

    def measure(self, batch: Predictions) -> Tensor:
        return own.rank_by_class(batch, every_class=stock_kind(self.stock)[0] == "multiclass")

    def score(self, samples: Tensor, owners: Tensor, clients: int) -> Tensor:
        if getattr(self.stock, "average", "micro") == "micro":
            samples, owners = samples.mT.reshape(-1, 3, 1), owners.repeat_interleave(samples.shape[2])
        each = curve_areas(samples, owners, clients)[AREAS.index(stock_kind(self.stock)[1])]
        return _averaged(self.stock, each, own.sum_by(owners, samples[:, 1], clients))
