"""Adds up what the clients of a cohort log while they train."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from plfed.client import StepContext
from plfed.utils.devices import download, has_float64, upload


def is_batch_mean(value: Any, options: Mapping[str, Any], size: int) -> bool:
    """Whether a logged value is simply averaged over the samples, of which its batch has ``size``."""
    return not isinstance(value, Metric) and _reduction(options) == "mean" and options.get("batch_size") in (None, size)


def _reduction(options: Mapping[str, Any]) -> str:
    function = options.get("reduce_fx", "mean")
    return getattr(function, "__name__", function).lower().replace("avg", "mean")


class TrainingLog:
    """A name's figure is its mean over the samples of the round.

    A metric object, or a value with a reduction of its own, is first reduced over each epoch of each client.
    """

    def __init__(self, zeros: Tensor) -> None:
        self._zeros = zeros
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, list[tuple[slice, int]]] = {}
        self._epoch: tuple[slice, int] | None = None
        self._pending: dict[str, list[tuple[Any, Mapping[str, Any], int]]] = defaultdict(list)

    def record(self, name: str, values: Tensor, rows: slice, size: int) -> None:
        if name not in self._sums:
            self._sums[name], self._counts[name] = self._zeros.clone(), []
        self._sums[name][rows].add_(values, alpha=size)
        self._counts[name].append((rows, size))

    def record_scattered(self, name: str, values: Tensor, rows: Sequence[slice], index: Tensor, size: int) -> None:
        """As :meth:`record`, for several runs of ``rows``, which ``index`` lists one by one."""
        if name not in self._sums:
            self._sums[name], self._counts[name] = self._zeros.clone(), []
        self._sums[name].index_add_(0, index, values.to(self._zeros.dtype), alpha=size)
        self._counts[name] += [(own, size) for own in rows]

    def begin(self, rows: slice, epoch: int) -> None:
        """Say whose step, of which epoch, is about to run."""
        if self._pending and self._epoch != (rows, epoch):
            self.end_epoch()
        self._epoch = rows, epoch

    def hold(self, context: StepContext, size: int) -> None:
        """Keep what one client's step logged that cannot be averaged."""
        for name, value in context.logged.items():
            if not is_batch_mean(value, options := context.log_options.get(name, {}), size):
                self._pending[name.removeprefix("train/")].append((value, options, size))

    def end_epoch(self) -> None:
        pending, self._pending = self._pending, defaultdict(list)
        for name, entries in pending.items():
            assert self._epoch is not None
            self.record(name, self._reduce(entries), self._epoch[0], sum(size for *_, size in entries))
        for value, *_ in (entries[-1] for entries in pending.values()):
            if isinstance(value, Metric):
                value.reset()

    def _reduce(self, entries: list[tuple[Any, Mapping[str, Any], int]]) -> Tensor:
        last, options, _ = entries[-1]
        if isinstance(last, Metric):
            return last.compute().to(self._zeros).reshape(())
        values = [as_scalar(value, self._zeros.device) for value, *_ in entries]
        if (reduction := _reduction(options)) != "mean":
            return getattr(torch, reduction)(torch.stack(values))
        sizes = [options.get("batch_size") or size for _, options, size in entries]
        return torch.stack([value * size for value, size in zip(values, sizes, strict=True)]).sum() / sum(sizes)

    def totals(self, kept: Sequence[bool]) -> dict[str, tuple[float, int]]:
        """For each logged name, its sum over the samples of the ``kept`` clients, and their number."""
        self.end_epoch()
        return {
            name: (
                sum(value for value, keep in zip(sums.tolist(), kept, strict=True) if keep),
                sum(size * sum(kept[rows]) for rows, size in self._counts[name]),
            )
            for name, sums in zip(self._sums, download(list(self._sums.values())), strict=True)
        }


def as_scalar(value: Any, device: torch.device) -> Tensor:
    """A logged number as a tensor on ``device``. Filling one, unlike copying, does not make the host wait."""
    if isinstance(value, Tensor):
        return value.reshape(()) if value.device == device else upload(value, device).reshape(())
    return torch.full((), float(value), dtype=torch.float64 if has_float64(device) else None, device=device)
