"""The names of a study's metrics, and the validation score that it chooses by."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from plfed.metrics.directions import OVER_CLIENTS, higher_is_better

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


def scored_metrics(rows: Iterable[Mapping[str, Any]], split: str) -> list[str]:
    """The metrics that summaries, or rows of ``metrics.csv``, hold for a split."""
    prefix = f"{split}/personal/"
    names = [name.removeprefix(prefix) for row in rows for name in row if name.startswith(prefix)]
    return [name for name in dict.fromkeys(names) if not name.endswith(("_mean", "_std", "_worst10", "_undefined"))]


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


def first_metric(asked: Sequence[str], rows: Sequence[Mapping[str, Any]], split: str) -> str:
    """The study's first metric under its name in ``split``. The default is the first validation score."""
    known = scored_metrics(rows, split)
    wanted = next(iter([*asked, *scored_metrics(rows, "val"), *known]), "score")
    return named_in(known, wanted) or (known[0] if known and not asked else wanted)


def criterion(asked: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    """The full name of the score that chooses settings and rounds."""
    name = first_metric(asked, rows, "val")
    return f"val/personal/{leading(name) if name == plain_name(name) else name}"


def direction(summaries: Sequence[Mapping[str, Any]], metric: str) -> int:
    """1 if higher is better, -1 if lower is, and 0 if nothing says. ``metric`` may be a full name."""
    metric = plain_name(listed_metrics([metric])[0])
    declared = {name: own for summary in summaries for name, own in summary.get("higher_is_better", {}).items()}
    if (higher := declared.get(named_in(list(declared), metric) or "")) is None:
        higher = higher_is_better(metric)
    for summary, name in product(summaries, (f"test/personal/{metric}", f"val/personal/{metric}")):
        if metric not in declared and summary.get(f"{name}_worst10", 0) > summary.get(f"{name}_mean", 0) + 1e-9:
            return -1  # A run outside a study shows a declared direction only by the side of its worst tenth.
    return 0 if higher is None else 1 if higher else -1
