"""The local training loop: an optimizer's step for each batch."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from plfed.engine.execution.batches import Batch
from plfed.engine.execution.differentiation import Differentiator
from plfed.engine.execution.executors import Loss, Request
from plfed.engine.execution.gradients import Gradient
from plfed.engine.execution.runtime import Runtime
from plfed.engine.model.weights import Part, Weights

Correction = Callable[[Weights, Batch], Tensor]


class LocalTraining:
    """Trains the clients of one cohort. ``optimizer_states`` holds what each keeps between visits, if anything."""

    def __init__(
        self,
        runtime: Runtime,
        ids: Sequence[str],
        datasets: Sequence[Any],
        optimizer_states: list[dict[str, Any]] | None,
    ) -> None:
        self._runtime, self._datasets, self.optimizer_states = runtime, datasets, optimizer_states
        self.differentiate = Differentiator(runtime, ids)

    def fit(
        self,
        weights: Weights,
        batches: Iterable[Batch],
        part: Part,
        correction: Correction | None,
        loss: Loss | None,
        name: str,
    ) -> None:
        stepper = self._runtime.optimizers.stepper(weights, part)
        slot = f"{name}:{part.params[:1]}:{part.size}"
        for row, states in enumerate(self.optimizer_states or ()):
            if slot in states:
                stepper.load_state_dict(row, states[slot])

        requests: dict[tuple[int, int], Request] = {}

        def compute(batch: Batch) -> tuple[dict[str, Gradient], Tensor | None, Tensor | None]:
            if (span := (batch.rows.start, batch.rows.stop)) not in requests:
                requests[span] = Request(weights[batch.rows], batch, part, loss)
            request = requests[span]
            request.batch = batch
            result = self.differentiate(request)
            term = correction(request.weights.select(part), batch).expand(len(batch), -1) if correction else None
            return result.gradients, term, result.logged.get("loss")

        for batch in batches:
            _check_part(batch, part)
            for group in self.differentiate.groups(batch):
                stepper.step(group.rows, partial(compute, group))
        for row, states in enumerate(self.optimizer_states or ()):
            states[slot] = stepper.state_dict(row)


def _check_part(batch: Batch, part: Part) -> None:
    if batch.holds_features and part is not part.resolve("head"):
        raise ValueError('Feature batches can train the head alone. Pass `part="head"`, or use `cohort.batches`.')
