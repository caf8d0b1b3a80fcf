"""The batched learner, an optimisation: one step for all the clients of a batch, with stacked optimizers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from plfed.core.batches import Batch
from plfed.core.weights import Part, Weights
from plfed.training.batching.gradients import Gradient, as_tensor
from plfed.training.differentiation import Differentiator
from plfed.training.executors import Loss, Request
from plfed.training.optimization.adaptive import AdaptiveStepper
from plfed.training.optimization.steppers import SgdStepper, TorchStepper

Correction = Callable[[Weights, Batch], Tensor]


@dataclass
class Fit:
    """What a learner is asked to train, in place. See ``Cohort.fit``."""

    weights: Weights
    part: Part
    correction: Correction | None
    loss: Loss | None
    name: str

    @property
    def slot(self) -> str:
        """The key of the optimizer's state in a client's record."""
        return f"{self.name}:{self.part.params[:1]}:{self.part.size}"


class BatchedLearner:
    """Trains all rows of ``fit``.

    Attributes:
        taken: The steps that each has taken.
        schedule: The ``StepSchedule``, if the clients have settings of their own at each step.
    """

    def __init__(
        self, fit: Fit, differentiate: Differentiator, stepper: SgdStepper | AdaptiveStepper | TorchStepper
    ) -> None:
        self.differentiate, self.stepper, self.weights, self.part = differentiate, stepper, fit.weights, fit.part
        self.correction, self.loss, self.taken = fit.correction, fit.loss, np.zeros(len(fit.weights.params), np.int64)
        self.schedule: Any = None
        self._requests: dict[tuple[int, int], Request] = {}

    def take(self, batch: Batch) -> None:
        check_part(batch, self.part)
        for group in self.differentiate.groups(batch):
            result, term = self.differentiate(self._request(group)), self.term(group)
            if result.used is None:
                self.step(group.rows, result.gradients, term)
            for position, names in enumerate(result.used or ()):
                own, row = slice(position, position + 1), group.rows.start + position
                gradients = {name: as_tensor(result.gradients[name])[own] for name in names}
                self.step(slice(row, row + 1), gradients, None if term is None else term[own])

    def step(self, rows: slice, gradients: Mapping[str, Gradient], correction: Tensor | None) -> None:
        self.stepper.step(rows, gradients, correction, self.schedule and self.schedule.at(rows, self.taken))
        self.taken[rows] += 1

    def term(self, batch: Batch) -> Tensor | None:
        """The correction for the clients of ``batch``, at their present weights."""
        if self.correction is None:
            return None
        return self.correction(self._request(batch).weights.select(self.part), batch).expand(len(batch), -1)

    def _request(self, batch: Batch) -> Request:
        if (span := (batch.rows.start, batch.rows.stop)) not in self._requests:
            self._requests[span] = Request(self.weights[batch.rows], batch, self.part, self.loss)
        self._requests[span].batch = batch
        return self._requests[span]


def check_part(batch: Batch, part: Part) -> None:
    if batch.holds_features and part.params != part.resolve("head").params:
        raise ValueError('Feature batches can train the head alone. Pass `part="head"`, or use `cohort.batches`.')
