"""What lies between an executor and an optimizer: loss scaling, clipping and falling back to the loop."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plfed.engine.execution.batches import Batch
from plfed.engine.execution.executors import Request, Result
from plfed.engine.execution.gradients import as_tensor
from plfed.engine.execution.runtime import Runtime
from plfed.engine.model.precision import INITIAL_LOSS_SCALE, SMALLEST_LOSS_SCALE


class Differentiator:
    """Computes gradients for the clients of one cohort, and keeps what their steps logged."""

    def __init__(self, runtime: Runtime, ids: Sequence[str]) -> None:
        self._model, self._selector = runtime.model, runtime.selector
        self._ids, self._clip_norm = ids, runtime.clip_norm
        initial = runtime.layout.initial.params
        self._zeros = initial.new_zeros(len(ids))
        self._scales = self._zeros + INITIAL_LOSS_SCALE if runtime.model.precision.scales_loss else None
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, list[tuple[slice, int]]] = {}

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
        if clip and self._clip_norm and result.gradients:
            gradients = {name: as_tensor(gradient) for name, gradient in result.gradients.items()}
            norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients.values()]).norm(dim=0)
            factors = (self._clip_norm / (norms + 1e-6)).clamp(max=1)
            result.gradients = {name: g * _by_row(factors, g) for name, g in gradients.items()}
        for name, values in result.logged.items():
            self.record(name, values, batch)
        batch.outputs = result.outputs
        return result

    def record(self, name: str, values: Tensor, batch: Batch) -> None:
        if name not in self._sums:
            self._sums[name], self._counts[name] = self._zeros.clone(), []
        self._sums[name][batch.rows].add_(values, alpha=batch.size)
        self._counts[name].append((batch.rows, batch.size))

    def totals(self, kept: Sequence[bool]) -> dict[str, tuple[float, int]]:
        """For each logged name, its sum over the samples of the ``kept`` clients, and their number."""
        return {
            name: (
                sum(value for value, keep in zip(sums.tolist(), kept, strict=True) if keep),
                sum(size * sum(kept[rows]) for rows, size in self._counts[name]),
            )
            for name, sums in self._sums.items()
        }

    def _run(self, request: Request) -> Result:
        selector, batch = self._selector, request.batch
        self._model.context.client = self._ids[batch.rows.start]
        executor = selector.executor(batch)
        if executor is selector.loop and len(batch) == 1:
            return executor.differentiate(request)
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
        return Result(*map(_join_rows, fields))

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
