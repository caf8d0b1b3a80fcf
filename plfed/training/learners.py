"""Hands a cohort's training to one of the two learners."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby
from typing import Any

import torch

from plfed.client import Fallback
from plfed.core.batches import Batch, Work
from plfed.training.batched import BatchedLearner, Differentiator, Fit, ShortBatches
from plfed.training.deferred_metrics import deferring
from plfed.training.eager import EagerLearner
from plfed.training.loader import BatchStream, count_steps
from plfed.training.optimization.client_optimizers import StepSchedule
from plfed.training.runtime import Runtime


class LocalTraining:
    """Trains the clients of one cohort.

    Attributes:
        optimizer_states: What each keeps of its optimizers between visits, or ``None`` if nothing lasts.
        steps: The steps that each has taken, by the slot of the optimizer.
    """

    def __init__(
        self,
        runtime: Runtime,
        ids: Sequence[str],
        datasets: Sequence[Any],
        optimizer_states: list[dict[str, Any]] | None,
        steps: list[dict[str, int]],
    ) -> None:
        self._runtime, self._ids, self._datasets = runtime, ids, datasets
        self.optimizer_states, self.steps = optimizer_states, steps
        self.differentiate = Differentiator(runtime, ids)

    def fit(self, fit: Fit, batches: Iterable[Batch]) -> None:
        if not isinstance(batches, BatchStream):
            plan = list(batches) if self._runtime.model.trainer.counts_steps else None
            with self.stepping(fit, plan) as step:
                for batch in batches if plan is None else plan:
                    step(batch)
            return
        if fit.loss is None:
            self._skip_frozen_body(batches)
        if self._is_batched(batches.samples.holds_features):
            with self._batched(fit, batches.remaining) as learner:
                ShortBatches(self._runtime, learner).run(batches)
            return
        plan = batches.remaining()
        if any(len(batch) > 1 for batch in plan) or (rows := [own.rows.start for own in plan]) != sorted(rows):
            self.fit(fit, chain(batches))
        else:
            self._in_turn(fit, batches, plan)

    @contextmanager
    def stepping(self, fit: Fit, plan: list[Batch] | None = None) -> Iterator[Callable[[Batch], None]]:
        """Gives ``step(batch)``, which takes one step of optimizers that last as long as the block."""
        batched: list[BatchedLearner] = []
        eager: dict[int, EagerLearner] = {}

        def step(batch: Batch) -> None:
            if not (batched or eager) and self._is_batched(batch.holds_features):
                batched.append(learners.enter_context(self._batched(fit, lambda: plan)))
            if batched:
                return batched[0].take(batch)
            for single in (singles := list(batch.singles())):
                if (row := single.rows.start) not in eager:
                    eager[row] = learners.enter_context(self._eager(fit, row, plan))
                with eager[row].active():
                    eager[row].take(single)
            batch.outputs = {name: torch.cat([own.outputs[name] for own in singles]) for name in singles[0].outputs}

        with ExitStack() as learners:
            yield step
            for learner in eager.values():
                with learner.active():
                    learner.finish()

    def _is_batched(self, features: bool) -> bool:
        """Gradients that are made in a way of their own, as private ones are, need the stacked optimizers too."""
        selector = self._runtime.selector
        return (
            type(self.differentiate) is not Differentiator or selector.executor_of_many(features) is not selector.loop
        )

    def _in_turn(self, fit: Fit, batches: BatchStream, plan: list[Batch]) -> None:
        """Each client takes all its steps without a break, as nothing of the algorithm's runs in between."""
        for row, planned in groupby(plan, lambda batch: batch.rows.start):
            with self._eager(fit, row, own := list(planned)) as learner, learner.active():
                for batch in own:
                    learner.turn_to(batch)  # An epoch begins before its first batch is loaded, as in Lightning.
                    learner.take(next(batches))
                learner.finish()

    @contextmanager
    def _eager(self, fit: Fit, row: int, plan: list[Batch] | None) -> Iterator[EagerLearner]:
        runtime, client, steps = self._runtime, self._ids[row], self.steps[row]
        batches: list[Batch] | int = [batch for batch in plan or () if batch.rows.start <= row < batch.rows.stop]
        loader, round = runtime.loader, runtime.model.rounds.current
        batches = batches or count_steps(loader, client, self._datasets[row], Work(epochs=1), round)
        kept = self.optimizer_states[row] if self.optimizer_states else None
        learner = EagerLearner(runtime, fit, row, client, self.differentiate.log, kept, steps.get(fit.slot, 0), batches)
        yield learner
        steps[fit.slot] = learner.progress.step

    @contextmanager
    def _batched(self, fit: Fit, plan: Callable[[], list[Batch] | None]) -> Iterator[BatchedLearner]:
        optimizers, slot = self._runtime.optimizers, fit.slot
        stepper, kept = optimizers.stepper(fit.weights, fit.part), optimizers.keep_state and self.optimizer_states
        for row, states in enumerate(kept or ()):
            if slot in states:
                stepper.load_state_dict(row, states[slot])
        learner = BatchedLearner(fit, self.differentiate, stepper)
        if optimizers.stacks_schedule:
            if (batches := plan()) is None:
                raise Fallback("it uses a scheduler of steps")
            before = [steps.get(slot, 0) for steps in self.steps]
            learner.schedule = StepSchedule(optimizers, slot, batches, self.optimizer_states, before)
        with deferring(self._runtime.model, type(self.differentiate) is Differentiator) as metrics:
            yield learner
        if metrics is not None:
            metrics.settle(self.differentiate.log, self.optimizer_states)
        for row, states in enumerate(kept or ()):
            states[slot] = stepper.state_dict(row)
        for steps, taken in zip(self.steps, learner.taken.tolist(), strict=True):
            steps[slot] = steps.get(slot, 0) + taken
        self.differentiate.log.end_epoch()

    def _skip_frozen_body(self, batches: BatchStream) -> None:
        """Serve features in place of samples, unless the whole run reads fewer samples than the clients have."""
        frozen, trainer = self._runtime.frozen_features, self._runtime.model.trainer
        if frozen.applies and self._runtime.loader.data.augment is None:
            read = sum(len(batch) * batch.size for batch in batches.remaining())
            if trainer.steps_in(trainer.max_rounds or 1, read) >= sum(batches.samples.sizes):
                batches.samples = frozen(batches.samples, "training_step") or batches.samples
