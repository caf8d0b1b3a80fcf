"""What lies between an executor and an optimizer: loss scaling, clipping and falling back to the loop."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plfed.client import LocalProgress
from plfed.core.batches import Batch
from plfed.core.precision import INITIAL_LOSS_SCALE, SMALLEST_LOSS_SCALE
from plfed.data.samples.loaders import TRANSFER_HOOKS
from plfed.training.batching.gradients import as_tensor
from plfed.training.executors import Request, Result
from plfed.training.log import TrainingLog
from plfed.training.runtime import Runtime


class Differentiator:
    """Computes gradients for the clients of one cohort, and keeps what their steps logged."""

    def __init__(self, runtime: Runtime, ids: Sequence[str]) -> None:
        self._model, self._selector = runtime.model, runtime.selector
        self.ids, self._clip_norm, self._hooks = ids, runtime.clip_norm, runtime.optimizers.hooks
        zeros = runtime.layout.initial.params.new_zeros(len(ids))
        self._scales = zeros + INITIAL_LOSS_SCALE if runtime.model.precision.scales_loss else None
        self.log = TrainingLog(zeros)

    def groups(self, batch: Batch) -> Iterator[Batch]:
        """``batch`` in the pieces that its executor can take."""
        if len(batch) == 1 or self._selector.executor(batch) is not self._selector.loop:
            yield batch
            return
        singles = list(batch.singles())
        yield from singles
        batch.outputs = {name: torch.cat([single.outputs[name] for single in singles]) for name in singles[0].outputs}

    def __call__(self, request: Request, clip: bool = True) -> Result:
        batch = request.batch
        if uncalled := [hook for hook in self._hooks if hook not in TRANSFER_HOOKS]:
            self._do_without(uncalled, batch)
        result = self._run(request) if self._scales is None else self._run_scaled(request, self._scales[batch.rows])
        if clip:
            self.clip(result)
        for name, values in result.logged.items():
            self.record(name, values, batch)
        batch.outputs = result.outputs
        return result

    def clip(self, result: Result) -> None:
        """Limit the norm of each client's gradient to the trainer's ``gradient_clip_val``."""
        if self._clip_norm and result.gradients:
            gradients = {name: as_tensor(gradient) for name, gradient in result.gradients.items()}
            norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients.values()]).norm(dim=0)
            factors = (self._clip_norm / (norms + 1e-6)).clamp(max=1)
            result.gradients = {name: g * _by_row(factors, g) for name, g in gradients.items()}

    def record(self, name: str, values: Tensor, batch: Batch) -> None:
        self.log.record(name, values, batch.rows, batch.size)

    def totals(self, kept: Sequence[bool]) -> dict[str, tuple[float, int]]:
        return self.log.totals(kept)

    def _do_without(self, hooks: list[str], batch: Batch) -> None:
        warnings.warn(
            f"This algorithm takes gradients and steps by a rule of its own, so these do not apply to them: "
            f"{', '.join(hooks)}. Steps are counted as if every round had one epoch.",
            stacklevel=1,
        )
        trainer, context = self._model.trainer, self._model.context
        steps = trainer.steps_an_epoch
        context.progress = LocalProgress(steps, step=trainer.steps_in(trainer.current_epoch, steps) + batch.index)

    def _run(self, request: Request) -> Result:
        selector, batch = self._selector, request.batch
        self._model.context.client = self.ids[batch.rows.start]
        executor = selector.executor(batch)
        if executor is selector.loop and len(batch) == 1:
            self.log.begin(batch.rows, batch.epoch)
            result = self._loop(request)
            self.log.hold(self._model.context, batch.size)
            return result
        if executor is not selector.loop:
            try:
                return executor.differentiate(request)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                selector.give_up(batch, error)
        results = []
        for row, single in enumerate(batch.singles()):
            scale = None if request.scale is None else request.scale[row : row + 1]
            results.append(
                self._run(replace(request, weights=request.weights[row : row + 1], batch=single, scale=scale))
            )
        fields = zip(*((result.gradients, result.logged, result.outputs) for result in results), strict=True)
        gradients, logged, outputs = map(_join_rows, fields)
        return Result(gradients, logged, outputs, [set(result.gradients) for result in results])

    def _loop(self, request: Request) -> Result:
        """A step that fails with channels last, as a late call of ``view`` may, is repeated as it is written."""
        loop = self._selector.loop
        if not (loop.channels_last and self._model.attributes.has_own_code):
            return loop.differentiate(request)
        buffers = {name: buffer.clone() for name, buffer in request.weights.buffers.items()}
        try:
            return loop.differentiate(request)
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
        for name, buffer in buffers.items():
            request.weights.buffers[name].copy_(buffer)
        loop.channels_last = False
        return loop.differentiate(request)

    def _run_scaled(self, request: Request, scales: Tensor) -> Result:
        """Where a client's float16 gradients overflow, lower its scale and repeat the step, so that none is skipped."""
        buffers = {name: buffer.clone() for name, buffer in request.weights.buffers.items()}
        while True:
            result = self._run(replace(request, scale=scales))
            gradients = {name: as_tensor(gradient) for name, gradient in result.gradients.items()}
            total = sum((g.reshape(len(g), -1).sum(1) for g in gradients.values()), torch.zeros_like(scales))
            overflowed = ~total.isfinite() & (scales > SMALLEST_LOSS_SCALE)
            if not overflowed.any():
                result.gradients = {name: g / _by_row(scales, g) for name, g in gradients.items()}
                return result
            scales[overflowed] /= 4
            for name, buffer in buffers.items():
                request.weights.buffers[name].copy_(buffer)


def _join_rows(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Clients' tensors as one, with zeros for a client that lacks one, as when its step left a parameter unused."""
    like = {name: tensor for row in rows for name, tensor in row.items()}
    return {name: torch.cat([row.get(name, torch.zeros_like(t)) for row in rows]) for name, t in like.items()}


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))
