"""The names of a study's metrics, and the validation score that it chooses by."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from plfed.metrics.directions import higher_is_better

# Pooled over clients, these reward a personal model for knowing how common a class is at its own client.
RANKING_METRICS = ("auroc", "average_precision")
_OVER_CLIENTS = re.compile("_(mean|worst10)$")


class UnknownMetric(ValueError):
    """The study was asked for a metric that its model does not give."""


def listed_metrics(metric: str | Sequence[str] | None) -> list[str]:
    """The option ``metric`` as a list of short names."""
    names = metric.replace(",", " ").split() if isinstance(metric, str) and "," in metric else metric
    names = [names] if isinstance(names, str) else list(names or ())
    return [re.sub("^(val|test)/personal/", "", name) for name in names if name]


def plain_name(metric: str) -> str:
    """``accuracy``, for ``accuracy_mean`` and ``accuracy_worst10`` too."""
    return _OVER_CLIENTS.sub("", metric)


def scored_metrics(rows: Iterable[Mapping[str, Any]], split: str) -> list[str]:
    """The metrics that summaries, or rows of ``metrics.csv``, hold for a split."""
    prefix = f"{split}/personal/"
    names = [name.removeprefix(prefix) for row in rows for name in row if name.startswith(prefix)]
    return [name for name in dict.fromkeys(names) if not name.endswith(("_mean", "_std", "_worst10", "_undefined"))]


def check_metrics(asked: Sequence[str], known: Sequence[str]) -> None:
    if known and (unknown := [name for name in asked if plain_name(name) not in known]):
        raise UnknownMetric(f"`metric` is {unknown[0]!r}. Choose one of: {', '.join(known)}.")


def leading(metric: str) -> str:
    """The form of a metric that counts most: pooled over samples, or the client mean where pooling misleads."""
    return f"{metric}_mean" if any(name in metric for name in RANKING_METRICS) else metric


def criterion(asked: Sequence[str], known: Sequence[str]) -> str:
    """The full name of the score that chooses settings and rounds."""
    name = next(iter([*asked, *known]), "score")
    return f"val/personal/{leading(name) if name == plain_name(name) else name}"


def direction(summaries: Iterable[Mapping[str, Any]], metric: str) -> int:
    """1 if higher is better, and otherwise -1. Where no run says, the side of the mean with the worst tenth does."""
    for summary in summaries:
        if metric in summary.get("higher_is_better", ()):
            return 1 if summary["higher_is_better"][metric] else -1
        for name in (f"test/personal/{metric}", f"val/personal/{metric}"):
            mean, worst = summary.get(f"{name}_mean"), summary.get(f"{name}_worst10")
            if mean is not None and worst is not None and not math.isclose(mean, worst):
                return 1 if worst < mean else -1
    return 1 if higher_is_better(metric) is not False else -1
