"""The scores of a classifier.

Outputs are ``[N, classes, ...]``, one value a target for two classes, or ``[N, labels]`` for several labels at once.
A mean over classes or labels covers those that occur in the targets.
"""

import torch
from torch import Tensor

from plfed.metrics.base import CollectedMetric, SummedMetric
from plfed.metrics.outputs import Predictions
from plfed.metrics.ranking import curve_areas
from plfed.utils.checks import check_choice


class Accuracy(SummedMetric):
    """The share of targets whose class is the most probable one. Each label of a multi-label target counts as one.

    >>> Accuracy()(torch.tensor([[2.0, 1], [0, 3], [1, 0], [0, 1]]), torch.tensor([0, 1, 1, -100])).item()
    0.6666666666666666
    """

    higher_is_better, power = True, 1

    def measure(self, batch: Predictions) -> Tensor:
        return torch.stack([batch.weights * (batch.predicted == batch.labels), batch.weights], 1).sum((2, 3))

    def score(self, totals: Tensor) -> Tensor:
        return totals[:, 0] / totals[:, 1]


def count_by_class(batch: Predictions) -> Tensor:
    """``[clients, 3, L, K + 1]``: each class's hits, targets and predictions. The last is any that the model lacks."""
    classes = batch.scores.shape[3]
    labels, weights = batch.labels.clamp(0, classes), batch.weights
    values = torch.stack([weights * (batch.predicted == labels), weights, weights], 1).mT
    bins = torch.stack([labels, labels, batch.predicted], 1).mT
    return values.new_zeros(*values.shape[:3], classes + 1).scatter_add_(3, bins, values)


class BalancedAccuracy(SummedMetric):
    """The mean over classes of the recall, which is the share of a class's samples that are predicted as it."""

    higher_is_better = True

    def measure(self, batch: Predictions) -> Tensor:
        return count_by_class(batch)

    def score(self, totals: Tensor) -> Tensor:
        hits, targets, _ = totals.unbind(1)
        return mean_where(mean_where(hits / targets, targets != 0), targets.sum(2) != 0)


class F1(SummedMetric):
    """2·hits / (targets + predictions): of the ``positive`` one of two classes, and otherwise the mean over them."""

    higher_is_better = True

    def __init__(self, positive: int = 1) -> None:
        super().__init__()
        self.positive = check_choice("positive", positive, (0, 1))

    def measure(self, batch: Predictions) -> Tensor:
        return count_by_class(batch)

    def score(self, totals: Tensor) -> Tensor:
        two_classes = totals.shape[3] == 3
        hits, targets, predictions = (totals[..., self.positive] if two_classes else totals[:, :, 0]).unbind(1)
        each = 2 * hits / (targets + predictions)
        return each[:, 0] if each.shape[1] == 1 else mean_where(each, targets != 0)


class CalibrationError(SummedMetric):
    """The expected gap between confidence and accuracy, over equally wide bins of the predicted class's probability."""

    higher_is_better = False

    def __init__(self, bins: int = 15) -> None:
        super().__init__()
        self.bins = bins

    def measure(self, batch: Predictions) -> Tensor:
        confidence, weights = batch.probabilities.amax(3).flatten(1), batch.weights.flatten(1)
        gaps = weights * (confidence - (batch.predicted == batch.labels).flatten(1).to(confidence))
        bins = (confidence * self.bins).long().clamp(0, self.bins - 1)
        binned = gaps.new_zeros(len(gaps), self.bins).scatter_add_(1, bins, gaps)
        return torch.cat([binned, weights.sum(1, keepdim=True)], 1)

    def score(self, totals: Tensor) -> Tensor:
        return totals[:, :-1].abs().sum(1) / totals[:, -1]


def rank_by_class(batch: Predictions, every_class: bool = False) -> Tensor:
    """``[clients, M, 3, columns]``: the scores, positives and negatives that ``curve_areas`` takes.

    Two classes give one column for each label, unless ``every_class`` is wanted.
    """
    scores, from_logits = batch.scores, not batch.form.probabilities
    if scores.shape[3] == 2 and not every_class:  # Logits keep an order that probabilities near 1 would lose.
        scores, positive = scores[..., 1] - from_logits * scores[..., 0], batch.labels == 1
    else:
        positive = batch.labels == torch.arange(scores.shape[3], device=scores.device)
        scores = (scores.log_softmax(3) if from_logits else scores)[:, :, 0]
    return torch.stack([scores, batch.weights * positive, batch.weights * ~positive], 2)


class _CurveArea(CollectedMetric):
    higher_is_better = True

    def measure(self, batch: Predictions) -> Tensor:
        return rank_by_class(batch)

    def _areas(self, samples: Tensor, owners: Tensor, clients: int) -> tuple[Tensor, Tensor]:
        scores, positive, negative = samples.unbind(1)
        return curve_areas(scores, positive, negative, owners, clients)


class AUROC(_CurveArea):
    """The area under the ROC curve, of each class against the rest. It needs a positive and a negative sample."""

    def score(self, samples: Tensor, owners: Tensor, clients: int) -> Tensor:
        return self._areas(samples, owners, clients)[0].nanmean(1)


class AveragePrecision(_CurveArea):
    """The area under the steps of the precision-recall curve, of each class against the rest.

    Of two classes it is that of the ``positive`` one, which needs a sample.
    """

    def __init__(self, positive: int = 1) -> None:
        super().__init__()
        self.positive = check_choice("positive", positive, (0, 1))

    def measure(self, batch: Predictions) -> Tensor:
        ranked = rank_by_class(batch)
        if self.positive or batch.scores.shape[3] != 2:
            return ranked
        scores, ones, zeros = ranked.unbind(2)
        return torch.stack([-scores, zeros, ones], 2)

    def score(self, samples: Tensor, owners: Tensor, clients: int) -> Tensor:
        return self._areas(samples, owners, clients)[1].nanmean(1)


def mean_where(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean along the last dimension. A value of no weight may be NaN."""
    return (values * weights).where(weights != 0, 0).sum(-1) / weights.sum(-1)
