"""Gives a model's output to torchmetrics' own metrics, and scores the common ones for many clients at once."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from plfed.metrics.base import CohortMetric, CollectedMetric, SummedMetric
from plfed.metrics.classification import count_by_class, rank_by_class
from plfed.metrics.outputs import IGNORED_LABEL, OutputFormat, Predictions
from plfed.metrics.regression import MAE, R2, RMSE
from plfed.metrics.stock import area_score, is_exact_area, is_ratio, ratio_score, stock_kind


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


def as_cohort_metric(metric: Any, first: Predictions) -> CohortMetric | None:
    """A metric that gives the scores of ``metric`` for many clients at once, if there is one for such a batch."""
    if isinstance(metric, CohortMetric):
        return metric
    task, name = stock_kind(metric)
    if not stock_kind(metric, "update")[1] or not first.output.is_floating_point():
        return None
    if not task:
        return _for_numbers(metric, name) if first.output.numel() == first.target.numel() else None
    _, _, labels, classes = first.scores.shape
    wanted = {"multiclass": (1, getattr(metric, "num_classes", 0)), "multilabel": (getattr(metric, "num_labels", 0), 2)}
    if (labels, classes) != wanted.get(task, (1, 2)):
        return None
    plain = getattr(metric, "threshold", 0.5) == 0.5 and getattr(metric, "top_k", 1) == 1
    if is_ratio(metric) and plain and not (name == "JaccardIndex" and metric.ignore_index not in (None, IGNORED_LABEL)):
        return _Ratio(metric)
    return _Area(metric) if is_exact_area(metric) else None


def _for_numbers(metric: Any, name: str) -> CohortMetric | None:
    if name == "R2Score":
        return R2() if metric.multioutput == "uniform_average" and not metric.adjusted else None
    if name not in ("MeanSquaredError", "MeanAbsoluteError") or metric.num_outputs != 1:
        return None
    return MAE() if name == "MeanAbsoluteError" else _MSE() if metric.squared else RMSE()


class _MSE(RMSE):
    def score(self, totals: Tensor) -> Tensor:
        return totals[:, 0] / totals[:, 1]


class _Ratio(SummedMetric):
    def __init__(self, stock: Metric) -> None:
        super().__init__()
        self.stock, self._multiclass = stock, stock_kind(stock)[0] == "multiclass"

    def measure(self, batch: Predictions) -> Tensor:
        return count_by_class(batch)

    def score(self, totals: Tensor) -> Tensor:
        samples = totals[:, 1].sum(2)
        hits, targets, predictions = (totals[:, :, 0, :-1] if self._multiclass else totals[..., 1]).unbind(1)
        return ratio_score(
            self.stock, (hits, predictions - hits, samples - predictions - targets + hits, targets - hits)
        )


class _Area(CollectedMetric):
    def __init__(self, stock: Metric) -> None:
        super().__init__()
        self.stock, self._multiclass = stock, stock_kind(stock)[0] == "multiclass"

    def measure(self, batch: Predictions) -> Tensor:
        return rank_by_class(batch, self._multiclass)

    def score(self, samples: Tensor, owners: Tensor, clients: int) -> Tensor:
        scores, positive, negative = samples.unbind(1)
        return area_score(self.stock, scores, positive, negative, owners, clients)
