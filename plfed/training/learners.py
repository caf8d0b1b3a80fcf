"""The local training loop: an optimizer's step for each batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from plfed.core.batches import Batch
from plfed.core.weights import Part, Weights
from plfed.training.batched import Correction, Steps
from plfed.training.differentiation import Differentiator
from plfed.training.eager import HookedTraining
from plfed.training.executors import Loss
from plfed.training.runtime import Runtime
from plfed.training.short_batches import ShortBatches
from plfed.training.streams import BatchStream

__all__ = ["Correction", "LocalTraining"]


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
        if isinstance(batches, BatchStream) and loss is None:
            self._skip_frozen_body(batches)
        with self._steps(weights, part, correction, loss, name) as steps:
            if isinstance(batches, BatchStream) and steps.can_merge:
                ShortBatches(self._runtime, steps).run(batches)
            else:
                for batch in batches:
                    steps.take(batch)

    @contextmanager
    def stepping(
        self, weights: Weights, part: Part, correction: Correction | None, loss: Loss | None, name: str
    ) -> Iterator[Callable[[Batch], None]]:
        """Gives ``step(batch)``, which takes one step of an optimizer that lasts as long as the block."""
        if self._runtime.optimizers.hooks:
            with self._hooked(weights, part, correction, loss).stepping(self._own_states, _slot(name, part)) as step:
                yield step
        else:
            with self._steps(weights, part, correction, loss, name) as steps:
                yield steps.take

    @contextmanager
    def _steps(
        self, weights: Weights, part: Part, correction: Correction | None, loss: Loss | None, name: str
    ) -> Iterator[Steps]:
        stepper, slot = self._runtime.optimizers.stepper(weights, part), _slot(name, part)
        for row, states in enumerate(self.optimizer_states or ()):
            if slot in states:
                stepper.load_state_dict(row, states[slot])
        yield Steps(self.differentiate, stepper, weights, part, correction, loss)
        for row, states in enumerate(self.optimizer_states or ()):
            states[slot] = stepper.state_dict(row)
        self.differentiate.log.end_epoch()

    def _skip_frozen_body(self, batches: BatchStream) -> None:
        """Serve features in place of samples, unless the whole run reads fewer samples than the clients have."""
        frozen, trainer = self._runtime.frozen_features, self._runtime.model.trainer
        if frozen.applies and self._runtime.loader.data.augment is None:
            read = sum(len(batch) * batch.size for batch in batches.remaining())
            if trainer.steps_in(trainer.max_rounds or 1, read) >= sum(batches.samples.sizes):
                batches.samples = frozen(batches.samples, "training_step") or batches.samples

    def _hooked(self, weights: Weights, part: Part, correction: Correction | None, loss: Loss | None) -> HookedTraining:
        return HookedTraining(self._runtime, self.differentiate, weights, part, correction, loss)

    @property
    def _own_states(self) -> dict[str, Any] | None:
        return self.optimizer_states[0] if self.optimizer_states else None


def _slot(name: str, part: Part) -> str:
    """The key of an optimizer's state in a checkpoint."""
    return f"{name}:{part.params[:1]}:{part.size}"
