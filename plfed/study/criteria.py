"""The names of a study's metrics, and the validation score that it chooses by."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from plfed.metrics.directions import OVER_CLIENTS, higher_is_better
from plfed.runs.csv_files import columns_of

# Pooled over clients, these reward a personal model for knowing how common a class is at its own client.
RANKING_METRICS = ("auroc", "average_precision")
_SPLIT = re.compile("^(val|valid|validation|test)[_/]|[_/](val|test)$")


class UnknownMetric(ValueError):
    """The study was asked for a metric that its model does not give, or whose direction is not known."""


def listed_metrics(metric: str | Sequence[str] | None) -> list[str]:
    """The option ``metric`` as a list of short names."""
    names = metric.replace(",", " ").split() if isinstance(metric, str) and "," in metric else metric
    names = [names] if isinstance(names, str) else list(names or ())
    return [re.sub("^(val|test)/personal/", "", name) for name in names if name]


def plain_name(metric: str) -> str:
    """``accuracy``, for ``accuracy_mean`` and ``accuracy_worst10`` too."""
    return OVER_CLIENTS.sub("", metric)


def metric_title(metric: str) -> str:
    """A metric's name within a sentence."""
    return metric.upper() if metric in ("rmse", "mae", "mse", "ece", "auroc", "f1", "r2") else metric.replace("_", " ")


def named_in(known: Sequence[str], metric: str) -> str | None:
    """``metric`` under its name among the ``known``, as one score may be logged as ``val_loss`` and ``test_loss``."""
    plain = plain_name(metric)
    alike = [name for name in known if _SPLIT.sub("", name) == _SPLIT.sub("", plain)]
    return metric if plain in known else alike[0] + metric.removeprefix(plain) if alike else None


def check_metrics(asked: Sequence[str], known: Sequence[str]) -> None:
    if known and (unknown := [name for name in asked if named_in(known, name) is None]):
        raise UnknownMetric(f"`metric` is {unknown[0]!r}. Choose one of: {', '.join(known)}.")


def leading(metric: str) -> str:
    """The form of a metric that counts most: pooled over samples, or the client mean where pooling misleads."""
    return f"{metric}_mean" if any(name in metric for name in RANKING_METRICS) else metric


class Scores:
    """The metrics that summaries, or rows of ``metrics.csv``, hold, beside those that a study ``asked`` for.

    Attributes:
        known: The metrics of ``val`` and of ``test``.
        split: The split that is reported: ``test``, unless only ``val`` has scores.
        first: The study's first metric under its name in each split. The default is the first validation score.
        criterion: The full name of the score that chooses settings and rounds.
    """

    def __init__(self, rows: Sequence[Mapping[str, Any]], asked: Sequence[str] = ()) -> None:
        self._rows, self.known, self.first = rows, dict[str, list[str]](), dict[str, str]()
        columns = [name for name in columns_of(rows) if not name.endswith(("_mean", "_std", "_worst10", "_undefined"))]
        for split in ("val", "test"):
            prefix = f"{split}/personal/"
            self.known[split] = known = [name.removeprefix(prefix) for name in columns if name.startswith(prefix)]
            wanted = next(iter([*asked, *self.known["val"], *known]), "score")
            self.first[split] = named_in(known, wanted) or (known[0] if known and not asked else wanted)
        self.split, name = "val" if self.known["val"] and not self.known["test"] else "test", self.first["val"]
        self.criterion = f"val/personal/{leading(name) if name == plain_name(name) else name}"

    def direction(self, metric: str) -> int:
        """1 if higher is better, -1 if lower is, and 0 if nothing says. ``metric`` may be a full name."""
        metric = plain_name(listed_metrics([metric])[0])
        declared = {name: own for row in self._rows for name, own in row.get("higher_is_better", {}).items()}
        if (higher := declared.get(named_in(list(declared), metric) or "")) is None:
            higher = higher_is_better(metric)
        for row, name in product(self._rows, (f"test/personal/{metric}", f"val/personal/{metric}")):
            if metric not in declared and row.get(f"{name}_worst10", 0) > row.get(f"{name}_mean", 0) + 1e-9:
                return -1  # A run outside a study shows a declared direction only by the side of its worst tenth.
        return 0 if higher is None else 1 if higher else -1
