"""plfed's own metrics, which score many clients at once: from sums, or from every sample.

A classifier's outputs are ``[N, classes, ...]``, one value a target for two classes, or ``[N, labels]`` for several
labels at once. A mean over classes or labels covers those that occur in the targets. A regression's targets may be
``[N]`` where its outputs are ``[N, 1]``.
"""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from plfed.metrics.outputs import OutputFormat, Predictions
from plfed.utils.checks import check_choice

_VALUES_AT_ONCE = 2**21


class CohortMetric(Metric):
    """A metric that scores many clients at once, and is also an ordinary torchmetric. An undefined score is NaN."""

    full_state_update = False
    for_classes = True  # Or else it scores a regression.

    def update(self, output: Any, target: Any) -> None:
        """Add a batch of logits or numbers. Shapes tell the task; a target that nothing fits is not counted."""
        if (form := OutputFormat.by_shapes(output, target)) is not None:
            self._keep(self.measure(Predictions(output, target, form))[0])

    @abstractmethod
    def measure(self, batch: Predictions) -> Tensor:
        """What the score needs of a batch, with a row a client."""

    @abstractmethod
    def _keep(self, measured: Tensor) -> None: ...


class SummedMetric(CohortMetric):
    """A metric that is a function of sums over samples."""

    totals: Tensor
    power = 0  # If not 0, the totals are a sum and a count, and the score is that root of their ratio.

    def __init__(self) -> None:
        super().__init__()
        self.add_state("totals", torch.tensor(0), dist_reduce_fx="sum")

    @abstractmethod
    def score(self, totals: Tensor) -> Tensor:
        """Each client's score from its row of summed measurements."""

    def compute(self) -> Tensor:
        return self.score(self.totals.unsqueeze(0))[0] if self.totals.ndim else torch.tensor(torch.nan)

    def _keep(self, measured: Tensor) -> None:
        self.totals = self.totals + measured


class CollectedMetric(CohortMetric):
    """A metric that needs all samples at once. Its measurements are ``[clients, samples, ...]``."""

    samples: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("samples", [], dist_reduce_fx="cat")

    @abstractmethod
    def score(self, samples: Tensor, owners: Tensor, clients: int) -> Tensor:
        """Each client's score from everyone's measured ``samples``, of which ``owners`` gives each one's client."""

    def score_together(self, samples: Tensor) -> Tensor:
        """The one score of all ``samples``."""
        return self.score(samples, samples.new_zeros(len(samples), dtype=torch.long), 1)[0]

    def compute(self) -> Tensor:
        return self.score_together(dim_zero_cat(self.samples)) if len(self.samples) else torch.tensor(torch.nan)

    def _keep(self, measured: Tensor) -> None:
        self.samples.append(measured)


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


class CountedByClass(SummedMetric):
    def measure(self, batch: Predictions) -> Tensor:
        """``[clients, 3, L, K + 1]``: each class's hits, targets and predictions. The last is any the model lacks."""
        classes = batch.scores.shape[3]
        labels, weights = batch.labels.clamp(0, classes), batch.weights
        values = torch.stack([weights * (batch.predicted == labels), weights, weights], 1).mT
        bins = torch.stack([labels, labels, batch.predicted], 1).mT
        return values.new_zeros(*values.shape[:3], classes + 1).scatter_add_(3, bins, values)


class BalancedAccuracy(CountedByClass):
    """The mean over classes of the recall, which is the share of a class's samples that are predicted as it."""

    higher_is_better = True

    def score(self, totals: Tensor) -> Tensor:
        hits, targets, _ = totals.unbind(1)
        return mean_where(mean_where(hits / targets, targets != 0), targets.sum(2) != 0)


class F1(CountedByClass):
    """2·hits / (targets + predictions): of the ``positive`` one of two classes, and otherwise the mean over them."""

    higher_is_better = True

    def __init__(self, positive: int = 1) -> None:
        super().__init__()
        self.positive = check_choice("positive", positive, (0, 1))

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
    """``[clients, M, 3, columns]``: the samples as :func:`curve_areas` takes them.

    Two classes give one column for each label, unless ``every_class`` is wanted.
    """
    scores, from_logits = batch.scores, not batch.form.probabilities
    if scores.shape[3] == 2 and not every_class:  # Logits keep an order that probabilities near 1 would lose.
        scores, positive = scores[..., 1] - from_logits * scores[..., 0], batch.labels == 1
    else:
        positive = batch.labels == torch.arange(scores.shape[3], device=scores.device)
        scores = (scores.log_softmax(3) if from_logits else scores)[:, :, 0]
    return torch.stack([scores, batch.weights * positive, batch.weights * ~positive], 2)


class AUROC(CollectedMetric):
    """The area under the ROC curve, of each class against the rest. It needs a positive and a negative sample."""

    higher_is_better = True

    def measure(self, batch: Predictions) -> Tensor:
        return rank_by_class(batch)

    def score(self, samples: Tensor, owners: Tensor, clients: int) -> Tensor:
        return curve_areas(samples, owners, clients)[0].nanmean(1)


class AveragePrecision(CollectedMetric):
    """The area under the steps of the precision-recall curve, of each class against the rest.

    Of two classes it is that of the ``positive`` one, which needs a sample.
    """

    higher_is_better = True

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
        return curve_areas(samples, owners, clients)[1].nanmean(1)


class _MeanError(SummedMetric):
    higher_is_better = False
    for_classes = False

    def measure(self, batch: Predictions) -> Tensor:
        errors = torch.sub(*batch.numbers).flatten(1)
        sums = errors.abs().pow(self.power).sum(1)
        return torch.stack([sums, torch.full_like(sums, errors.shape[1])], 1)

    def score(self, totals: Tensor) -> Tensor:
        return (totals[:, 0] / totals[:, 1]).pow(1 / self.power)


class RMSE(_MeanError):
    """The root of the mean squared error, over all values of all targets."""

    power = 2


class MAE(_MeanError):
    """The mean absolute error, over all values of all targets."""

    power = 1


class R2(CollectedMetric):
    """1 − Σ (target − output)² / Σ (target − its mean)², averaged over the target's values that are not constant.

    >>> R2()(torch.tensor([1.0, 2, 4]), torch.tensor([1.0, 2, 3])).item()
    0.5
    """

    higher_is_better = True
    for_classes = False

    def measure(self, batch: Predictions) -> Tensor:
        return torch.stack(batch.numbers, 2)

    def score(self, samples: Tensor, owners: Tensor, clients: int) -> Tensor:
        output, target = samples.unbind(1)
        # Counted from the client's least target, a constant has a spread of exactly 0, and an offset costs no digits.
        index, least = owners.unsqueeze(1).expand_as(target), target.new_zeros(clients, target.shape[1])
        shifted = target - least.scatter_reduce_(0, index, target, "amin", include_self=False)[owners]
        mean = sum_by(owners, shifted, clients) / sum_by(owners, torch.ones_like(shifted), clients)
        spread = sum_by(owners, (shifted - mean[owners]).square(), clients)
        each = 1 - sum_by(owners, (target - output).square(), clients) / spread
        return each.where(spread > 0, 0).sum(1) / (spread > 0).sum(1)


def sum_by(owners: Tensor, values: Tensor, clients: int) -> Tensor:
    """The sum of each client's rows of ``values``."""
    return values.new_zeros(clients, *values.shape[1:]).index_add_(0, owners, values)


def mean_where(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean along the last dimension. A value of no weight may be NaN."""
    return (values * weights).where(weights != 0, 0).sum(-1) / weights.sum(-1)


def curve_areas(samples: Tensor, owners: Tensor, clients: int) -> tuple[Tensor, Tensor]:
    """AUROC and average precision, each ``[clients, classes]``, exactly, and NaN where they are undefined.

    AUROC is the chance that a positive scores above a negative, with half for a tie. Average precision is the mean,
    over the positives, of the precision among the samples that score at least as high.

    ``samples`` is ``[N, 3, classes]``: a score, in any scale that keeps the order; 1.0 if the sample is of the class;
    and 1.0 if it is not. An ignored sample is neither. ``owners`` gives each sample's client.

    >>> samples = torch.tensor([[1.0, 0, 1], [2, 1, 0], [3, 0, 1], [4, 1, 0]]).unsqueeze(2)
    >>> curve_areas(samples, torch.zeros(4, dtype=torch.long), 1)
    (tensor([[0.7500]]), tensor([[0.8333]]))
    """
    chunks = samples.permute(1, 2, 0).split(max(1, _VALUES_AT_ONCE // max(len(samples), 1)), 1)
    roc, precision = zip(*(_areas(chunk, owners, clients) for chunk in chunks), strict=True)
    return torch.cat(roc).T, torch.cat(precision).T


def _areas(chunk: Tensor, owners: Tensor, clients: int) -> tuple[Tensor, Tensor]:
    scores, positive, negative = chunk
    order = scores.contiguous().argsort(dim=1, descending=True)
    if clients > 1:
        order = order.gather(1, owners[order].argsort(dim=1, stable=True))
    scores, owners = scores.gather(1, order), owners[order]
    positive, negative = positive.gather(1, order).where(~scores.isnan(), torch.nan), negative.gather(1, order)
    starts = (scores != scores.roll(1, 1)) | (owners != owners.roll(1, 1))
    starts[:, :1] = False
    ties = starts.cumsum(1)

    def by_client(values: Tensor) -> Tensor:
        return values.new_zeros(len(values), clients).scatter_add_(1, owners, values)

    def counted(members: Tensor) -> tuple[Tensor, Tensor]:
        """For each sample, the members of its own client that score at least as high, and those that tie with it."""
        members = members.nan_to_num(0)  # One client's NaN must not reach the running sums of the next.
        tied, totals = torch.zeros_like(members).scatter_add_(1, ties, members), by_client(members)
        earlier_clients = (totals.cumsum(1) - totals).gather(1, owners)
        return tied.cumsum(1).gather(1, ties) - earlier_clients, tied.gather(1, ties)

    (hits, tied_hits), (false_alarms, _), positives = counted(positive), counted(negative), by_client(positive)
    roc = by_client(negative * (hits - tied_hits / 2)) / (positives * by_client(negative))
    return roc, by_client(positive * hits / (hits + false_alarms).clamp(min=1)) / positives
