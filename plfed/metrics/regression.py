"""The scores of a regression. Targets may be ``[N]`` where outputs are ``[N, 1]``."""

import torch
from torch import Tensor

from plfed.metrics.base import CollectedMetric, SummedMetric, sum_by
from plfed.metrics.outputs import Predictions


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
