"""The local training loop: an optimizer's step for each batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from plfed.engine.execution.batches import Batch
from plfed.engine.execution.differentiation import Differentiator
from plfed.engine.execution.executors import Loss, Request
from plfed.engine.execution.gradients import Gradient
from plfed.engine.execution.hooked import Correction, HookedTraining
from plfed.engine.execution.runtime import Runtime
from plfed.engine.model.weights import Part, Weights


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
        if self._runtime.optimizers.hooks:
            self._hooked(weights, part, correction, loss).run(batches, self._own_states, _slot(name, part))
            return
        with self.stepping(weights, part, correction, loss, name) as step:
            for batch in batches:
                step(batch)

    @contextmanager
    def stepping(
        self, weights: Weights, part: Part, correction: Correction | None, loss: Loss | None, name: str
    ) -> Iterator[Callable[[Batch], None]]:
        """Gives ``step(batch)``, which takes one step of an optimizer that lasts as long as the block."""
        slot = _slot(name, part)
        if self._runtime.optimizers.hooks:
            with self._hooked(weights, part, correction, loss).stepping(self._own_states, slot) as hooked_step:
                yield hooked_step
            return
        stepper = self._runtime.optimizers.stepper(weights, part)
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

        def step(batch: Batch) -> None:
            _check_part(batch, part)
            for group in self.differentiate.groups(batch):
                stepper.step(group.rows, partial(compute, group))

        yield step
        for row, states in enumerate(self.optimizer_states or ()):
            states[slot] = stepper.state_dict(row)
        self.differentiate.log.end_epoch()

    def _hooked(self, weights: Weights, part: Part, correction: Correction | None, loss: Loss | None) -> HookedTraining:
        return HookedTraining(self._runtime, self.differentiate, weights, part, correction, loss)

    @property
    def _own_states(self) -> dict[str, Any] | None:
        return self.optimizer_states[0] if self.optimizer_states else None


def _slot(name: str, part: Part) -> str:
    """The key of an optimizer's state in a checkpoint."""
    return f"{name}:{part.params[:1]}:{part.size}"


def _check_part(batch: Batch, part: Part) -> None:
    if batch.holds_features and part is not part.resolve("head"):
        raise ValueError('Feature batches can train the head alone. Pass `part="head"`, or use `cohort.batches`.')
