"""The two ways in which a metric scores many clients at once: from sums, or from every sample."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from plfed.metrics.outputs import OutputFormat, Predictions


class CohortMetric(Metric):
    """A metric that scores many clients at once, and is also an ordinary torchmetric. An undefined score is NaN.

    Attributes:
        for_classes: Whether it scores a classification, or else a regression.
    """

    full_state_update = False
    for_classes = True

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


def sum_by(owners: Tensor, values: Tensor, clients: int) -> Tensor:
    """The sum of each client's rows of ``values``."""
    return values.new_zeros(clients, *values.shape[1:]).index_add_(0, owners, values)
