"""Trains one client as Lightning's own loop would, for modules that hook into that loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from plfed.client import LocalProgress
from plfed.core.batches import Batch
from plfed.core.precision import INITIAL_LOSS_SCALE, SMALLEST_LOSS_SCALE
from plfed.core.weights import Part, Weights
from plfed.training.batched import Correction, check_part
from plfed.training.differentiation import Differentiator
from plfed.training.executors import Loss, Request, logged_means
from plfed.training.optimization.optimizer_state import OptimizerState
from plfed.training.runtime import Runtime
from plfed.training.streams import BatchStream


class HookedTraining:
    """One call of ``cohort.fit`` on a cohort of one, with real parameters, a real optimizer and every training hook."""

    def __init__(
        self,
        runtime: Runtime,
        differentiate: Differentiator,
        weights: Weights,
        part: Part,
        correction: Correction | None,
        loss: Loss | None,
    ) -> None:
        self._runtime, self._model, self._module = runtime, runtime.model, runtime.model.module
        self._log, self._weights, self._part = differentiate.log, weights, part
        self._correction, self._loss = correction, loss
        self._scale = INITIAL_LOSS_SCALE if runtime.model.precision.scales_loss else 1.0
        self._epoch: int | None = None
        self._samples, self._skipping = 0, False
        self._model.context.client = differentiate.ids[0]

    def run(self, batches: Iterable[Batch], states: dict[str, Any] | None, slot: str) -> None:
        """Take a step for each batch. ``states`` is what the client keeps, or ``None`` if nothing lasts."""
        plan = batches.remaining() if isinstance(batches, BatchStream) else None
        if plan is None and self._model.trainer.counts_steps:
            batches = plan = list(batches)
        if plan == []:
            return
        with self.stepping(states, slot, plan) as step:
            stream = iter(batches)
            for planned in plan or ():  # An epoch begins before its first batch is loaded, as in Lightning.
                self._turn_to(planned)
                step(next(stream))
            for batch in stream:
                step(batch)

    @contextmanager
    def stepping(
        self, states: dict[str, Any] | None, slot: str, plan: list[Batch] | None = None
    ) -> Iterator[Callable[[Batch], None]]:
        """Gives ``step(batch)``. ``plan`` is the batches that it will get, if they are known."""
        model, optimizers = self._model, self._runtime.optimizers
        self._last = {batch.epoch: batch.index for batch in plan or ()}
        self._progress = LocalProgress(len(plan) if plan else model.trainer.steps_an_epoch, only_visit=states is None)
        model.train(self._part)
        model.context.progress = self._progress
        try:
            self._parameters = optimizers.configure_client(self._weights[0], self._progress)
            state = OptimizerState(optimizers, self._progress, self._parameters.tensors)
            state.load(states or {}, slot)
            self._parameters.start(self._part)
            yield self._take
            self._turn_to(None)
            self._parameters.finish()
            if states is not None:
                state.save(states, slot)
        finally:
            model.context.progress = None
            model.modes.keep_changes()
            model.reset_metrics()

    def _turn_to(self, batch: Batch | None) -> None:
        """Get ready for ``batch``, ending and beginning epochs on the way."""
        self._model.context.progress = self._progress
        self._parameters.rebind(self._part)
        if (epoch := None if batch is None else batch.epoch) == self._epoch:
            return
        if self._epoch is not None:
            self._call(max(self._samples, 1), "on_train_epoch_end")
            self._log.end_epoch()
        self._epoch, self._samples, self._skipping = epoch, 0, False
        if batch is not None:
            self._log.begin(batch.rows, batch.epoch)
            self._model.seed(batch.seed(0, "epoch"))
            self._call(batch.size, "on_train_epoch_start")

    def _take(self, batch: Batch) -> None:
        check_part(batch, self._part)
        self._turn_to(batch)
        self._progress.is_last_batch = self._last.get(batch.epoch) == batch.index
        self._model.seed(batch.seed(0, "batch"))
        batch.pieces = [batch.piece(0)]  # One object for all the hooks, which may change it.
        if self._skipping or self._call(batch.size, "on_train_batch_start", batch.piece(0), batch.index) == -1:
            self._skipping = True
            return
        self._step(batch)
        self._samples += batch.size

    def _step(self, batch: Batch) -> None:
        module, progress, returned = self._module, self._progress, dict[str, Any]()

        def closure() -> Tensor | None:
            with torch.enable_grad():
                loss = self._gradients(batch, returned)
            return None if loss is None else loss.detach()

        self._call(batch.size, "optimizer_step", module.current_epoch, batch.index, progress.optimizer, closure)
        progress.step += 1
        trainer = self._model.trainer
        if not trainer.counts_steps or progress.step <= trainer.estimated_stepping_batches:
            for config in progress.schedules:
                if config.interval == "step":
                    config.step(module, batch.index, progress.latest)
        self._call(batch.size, "on_train_batch_end", returned, batch.piece(0), batch.index)

    def _gradients(self, batch: Batch, returned: dict[str, Any]) -> Tensor | None:
        """Leave the batch's gradients on the parameters: unscaled, clipped, and with the algorithm's correction."""
        optimizer, tensors = self._progress.optimizer, self._parameters.tensors
        buffers = deepcopy(self._weights.buffers) if self._scale != 1 else {}
        while True:
            loss = self._backward(batch, returned)
            gradients = [own for name in self._part.params if (own := tensors[name].grad) is not None]
            if not self._overflowed(gradients):
                break
            self._scale /= 4
            for name, buffer in buffers.items():
                self._weights.buffers[name].copy_(buffer)
        for name in tensors.keys() - self._part.names:
            tensors[name].grad = None
        for gradient in gradients if self._scale != 1 else ():
            gradient.div_(self._scale)
        self._call(batch.size, "on_before_optimizer_step", optimizer)
        self._call(batch.size, "configure_gradient_clipping", optimizer, self._runtime.clip_norm, None)
        if self._correction is not None:
            with torch.no_grad():
                term = self._correction(self._weights.select(self._part), batch).expand(1, -1)[0]
            for name, share in self._part.split(term).items():
                if (parameter := tensors[name]).requires_grad:
                    parameter.grad = share.clone() if parameter.grad is None else share + parameter.grad
            self._parameters.rebind(self._part)
        return loss

    def _overflowed(self, gradients: list[Tensor]) -> bool:
        checks = self._model.precision.scales_loss and self._scale > SMALLEST_LOSS_SCALE and gradients
        return bool(checks and not nn.utils.get_total_norm(gradients, float("inf")).isfinite())

    def _backward(self, batch: Batch, returned: dict[str, Any]) -> Tensor | None:
        model, optimizer = self._model, self._progress.optimizer
        request = Request(self._weights, batch, self._part, self._loss)
        extras = {name: rows[0] for name, rows in batch.extras.items()}
        model.seed(batch.seed(0, "step"))
        self._take_logged(batch.size)
        with model.training_pass(batch.size):
            outputs = self._runtime.selector.loop.call(request, batch.piece(0), extras)
        self._take_logged(batch.size)
        loss = outputs.get("loss")
        returned.update(
            {name: v.detach() if isinstance(v, Tensor) else v for name, v in outputs.items() if v is not None}
        )
        if self._loss is not None:
            batch.outputs = {name: value[None] for name, value in returned.items() if name != "loss"}
        self._call(batch.size, "on_before_zero_grad", optimizer)
        self._call(batch.size, "optimizer_zero_grad", self._module.current_epoch, batch.index, optimizer)
        if loss is not None:
            self._record(logged_means(model, batch.size, loss.detach()), batch.size)
            if loss.requires_grad:
                scaled = loss if self._scale == 1 else loss * self._scale
                self._call(batch.size, "on_before_backward", scaled)
                self._call(batch.size, "backward", scaled)
                self._call(batch.size, "on_after_backward")
        self._parameters.collect()
        return loss

    def _call(self, size: int, hook: str, *arguments: Any) -> Any:
        """Call a hook. What it logs counts for ``size`` samples."""
        self._model.context.logged = {}
        with torch.enable_grad():
            result = getattr(self._module, hook)(*arguments)
        if hook in self._runtime.optimizers.hooks or hook == "optimizer_step":
            self._take_logged(size)
            self._parameters.collect()
        return result

    def _take_logged(self, size: int) -> None:
        self._record(logged_means(self._model, size), size)
        self._log.hold(self._model.context, size)
        self._model.context.logged = {}

    def _record(self, values: Mapping[str, Tensor], size: int) -> None:
        for name, value in values.items():
            self._log.record(name, value.detach(), slice(0, 1), size)
            self._progress.latest[f"train/{name}"] = value
