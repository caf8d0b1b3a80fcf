"""Takes the calls of ``self.log`` while one client, or the pool of all, is scored."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from plfed.scoring.accumulation import REDUCTIONS, ScoreTable
from plfed.scoring.borrowed_metrics import BorrowedMetrics, was_updated

# What torchmetrics' functions and scikit-learn's say where a class is missing, and the names of the scores concerned.
_LACKS_A_CLASS = re.compile("No (positive|negative) (samples|class)|Only one class")
_CURVE_SCORE = re.compile(r"auc|roc(?![a-z])|auprc|(?<![a-z])m?ap(?![a-z])|av\w*_?prec", re.IGNORECASE)


def score_name(logged: str) -> str:
    return logged.removeprefix("val/").removeprefix("test/")


def reduction_of(reduce_fx: Any) -> str:
    name = getattr(reduce_fx, "__name__", reduce_fx).lower().replace("avg", "mean")
    if name not in REDUCTIONS:
        raise ValueError(
            f"`reduce_fx` is {name}. Choose one of: {', '.join(REDUCTIONS)}. Or log a torchmetrics Metric."
        )
    return name


def as_number(name: str, value: Any) -> Tensor:
    """A logged value as a tensor of its own, with one element."""
    number = value.detach().clone() if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float64)
    if number.numel() != 1:
        raise ValueError(f"`self.log({name!r}, ...)` was given {number.numel()} values. Log one, such as their mean.")
    return number.reshape(1)


class EpochLog:
    """The log of one ``client``, or of the pool if that is ``None``.

    Attributes:
        metrics: The metric objects that were logged and are yet to be computed.
        names: The names that the current batch has logged.
        withheld: What is logged while this is set counts as undefined.
        left_out: The names that were withheld.
    """

    def __init__(self, table: ScoreTable, client: int | None, borrowed: BorrowedMetrics) -> None:
        self._table, self.client, self._borrowed = table, client, borrowed
        self._size, self.withheld = 0, False
        self.left_out: list[str] = []
        self.metrics: dict[str, Metric] = {}
        self.names: set[str] = set()
        self._at_end: dict[str, list[tuple[Tensor, str, int]]] = {}

    def __call__(self, name: str, value: Any, reduce_fx: Any = "mean", batch_size: int | None = None) -> None:
        self.names.add(name := score_name(name))
        if self.withheld:
            self.left_out.append(name)
        if isinstance(value, Metric):
            self.metrics[name] = value
            return
        number, reduction = as_number(name, torch.nan if self.withheld else value), reduction_of(reduce_fx)
        if self._size and self.client is not None:
            if any(value is rough for rough in self._borrowed.batch_values):
                self._table.averaged.add(name)
            weight = self._size if batch_size is None else float(batch_size)
            self._table.add(name, (self.client,), number, reduction, weight)
        else:
            self._at_end.setdefault(name, []).append((number, reduction, 1 if batch_size is None else batch_size))

    def begin_batch(self, size: int) -> None:
        self._size, self.names = size, set()
        self._borrowed.batch_values.clear()

    def compute_metrics(self) -> list[Metric]:
        """Record the metric objects that were logged since the last call, and return them."""
        metrics, self.metrics = self.metrics, {}
        for name, metric in metrics.items():
            result = metric.compute() if was_updated(metric) and not self.withheld else torch.nan
            self._table.add_result(name, self.client, result, metric.higher_is_better)
        return list(metrics.values())

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Record what is logged up to the end of the block, which runs the hooks that end an epoch.

        A function such as ``binary_auroc`` returns 0 where a class is missing, and says so only in a warning.
        """
        self._size = 0
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", _LACKS_A_CLASS.pattern)
            yield
        lacks_class = False
        for warning in caught:
            if _LACKS_A_CLASS.match(str(warning.message)):
                lacks_class = True
            elif (text := str(warning.message)) not in self._table.warnings:
                self._table.warnings.add(text)
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        for name, entries in self._at_end.items():
            result = torch.nan if lacks_class and _CURVE_SCORE.search(name) else _reduced(entries)
            self._table.add_result(name, self.client, result)


def _reduced(entries: list[tuple[Tensor, str, int]]) -> Tensor:
    (first, reduction, _), sizes = entries[0], [size for _, _, size in entries]
    if len(entries) == 1:
        return first
    values = torch.cat([value.cpu().double() for value, _, _ in entries])
    return (
        (values * torch.tensor(sizes)).sum() / sum(sizes) if reduction == "mean" else getattr(torch, reduction)(values)
    )
