"""What lies between an executor and an optimizer: loss scaling and clipping."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plfed.client import LocalProgress
from plfed.core.batches import Batch
from plfed.training.batching.gradients import as_tensor
from plfed.training.executors import Request, Result, as_fallback
from plfed.training.log import TrainingLog
from plfed.training.optimization.loss_scale import LossScale
from plfed.training.runtime import Runtime


class Differentiator:
    """Computes gradients for the clients of one cohort, and keeps what their steps logged."""

    def __init__(self, runtime: Runtime, ids: Sequence[str]) -> None:
        self._model, self._selector = runtime.model, runtime.selector
        self.ids, self._clip_norm = ids, runtime.clip_norm
        zeros = runtime.layout.initial.params.new_zeros(len(ids))
        self._scale = LossScale(runtime.model, zeros)
        self._scales = self._scale.values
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
        result = self._run(request) if self._scales is None else self._run_scaled(request, self._scales[batch.rows])
        if clip:
            self.clip(result)
        for name, values in result.logged.items():
            self.record(name, values, batch)
        if self._model.deferred:
            owners = [(row, batch.epoch) for row in range(batch.rows.start, batch.rows.stop)]
            self._model.deferred.add(result.outputs, owners, batch.size)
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

    def _run(self, request: Request) -> Result:
        selector, batch, model = self._selector, request.batch, self._model
        if (executor := selector.executor(batch)) is not selector.loop:
            try:
                return executor.differentiate(request)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise as_fallback(error) from error
        if len(batch) == 1:
            model.turn_to(self.ids[batch.rows.start])
            if selector.one_at_a_time:  # Without an optimizer, steps are counted as if every round had one epoch.
                steps = model.trainer.steps_an_epoch
                done = model.trainer.steps_in(model.trainer.current_epoch, steps)
                model.context.progress = LocalProgress(steps, steps, step=done + batch.index)
            self.log.begin(batch.rows, batch.epoch)
            result = executor.differentiate(request)
            self.log.hold(model.context, batch.size)
            return result
        results = []
        for row, single in enumerate(batch.singles()):
            scale = None if request.scale is None else request.scale[row : row + 1]
            results.append(
                self._run(replace(request, weights=request.weights[row : row + 1], batch=single, scale=scale))
            )
        fields = zip(*((result.gradients, result.logged, result.outputs) for result in results), strict=True)
        gradients, logged, outputs = map(_join_rows, fields)
        return Result(gradients, logged, outputs, [set(result.gradients) for result in results])

    def _run_scaled(self, request: Request, scales: Tensor) -> Result:
        """Where a client's float16 gradients overflow, lower its scale and repeat the step, so that none is skipped."""
        buffers = {name: buffer.clone() for name, buffer in request.weights.buffers.items()}
        while True:
            result = self._run(replace(request, scale=scales))
            gradients = {name: as_tensor(gradient) for name, gradient in result.gradients.items()}
            if not self._scale.lower(request.batch.rows, gradients.values()):
                result.gradients = {name: g / _by_row(scales, g) for name, g in gradients.items()}
                return result
            for name, buffer in buffers.items():
                request.weights.buffers[name].copy_(buffer)


def _join_rows(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Clients' tensors as one, with zeros for a client that lacks one, as when its step left a parameter unused."""
    like = {name: tensor for row in rows for name, tensor in row.items()}
    return {name: torch.cat([row.get(name, torch.zeros_like(t)) for row in rows]) for name, t in like.items()}


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))
