"""One step for each batch: its gradients, the algorithm's correction, and the optimizer."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from plfed.core.batches import Batch
from plfed.core.weights import Part, Weights
from plfed.training.batching.gradients import Gradient, as_tensor
from plfed.training.differentiation import Differentiator
from plfed.training.executors import Loss, Request, Result
from plfed.training.optimization.adaptive import AdaptiveStepper
from plfed.training.optimization.steppers import SgdStepper, TorchStepper

Correction = Callable[[Weights, Batch], Tensor]


class Steps:
    """Trains ``part`` of a cohort's ``weights`` in place."""

    def __init__(
        self,
        differentiate: Differentiator,
        stepper: SgdStepper | AdaptiveStepper | TorchStepper,
        weights: Weights,
        part: Part,
        correction: Correction | None,
        loss: Loss | None,
    ) -> None:
        self.differentiate, self.stepper, self.weights, self.part = differentiate, stepper, weights, part
        self.correction, self.loss = correction, loss
        self._requests: dict[tuple[int, int], Request] = {}

    @property
    def can_merge(self) -> bool:
        """Whether the gradients of several batches may be computed ahead of their steps."""
        return not isinstance(self.stepper, TorchStepper)

    def take(self, batch: Batch) -> None:
        check_part(batch, self.part)
        for group in self.differentiate.groups(batch):
            if isinstance(self.stepper, TorchStepper) and len(group) == 1:
                self.stepper.step_with(group.rows, partial(self._closure, group))
                continue
            result, term = self._compute(group)
            if result.used is None:
                self.stepper.step(group.rows, result.gradients, term)
            for position, names in enumerate(result.used or ()):
                own, row = slice(position, position + 1), group.rows.start + position
                gradients = {name: as_tensor(result.gradients[name])[own] for name in names}
                self.stepper.step(slice(row, row + 1), gradients, None if term is None else term[own])

    def term(self, batch: Batch) -> Tensor | None:
        """The correction for the clients of ``batch``, at their present weights."""
        if self.correction is None:
            return None
        return self.correction(self._request(batch).weights.select(self.part), batch).expand(len(batch), -1)

    def _closure(self, batch: Batch) -> tuple[Mapping[str, Gradient], Tensor | None, Tensor | None]:
        result, term = self._compute(batch)
        return result.gradients, term, result.logged.get("loss")

    def _compute(self, batch: Batch) -> tuple[Result, Tensor | None]:
        return self.differentiate(self._request(batch)), self.term(batch)

    def _request(self, batch: Batch) -> Request:
        if (span := (batch.rows.start, batch.rows.stop)) not in self._requests:
            self._requests[span] = Request(self.weights[batch.rows], batch, self.part, self.loss)
        self._requests[span].batch = batch
        return self._requests[span]


def check_part(batch: Batch, part: Part) -> None:
    if batch.holds_features and part.params != part.resolve("head").params:
        raise ValueError('Feature batches can train the head alone. Pass `part="head"`, or use `cohort.batches`.')
