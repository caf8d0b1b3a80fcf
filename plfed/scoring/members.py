"""Joins the scores of a group's members."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from plfed.scoring.accumulation import COMPUTED, REDUCTIONS, Column, ScoreTable
from plfed.scoring.borrowed_metrics import compute_together
from plfed.scoring.configured_metrics import score_pieces


def join_members(members: Sequence[tuple[dict[str, Column], dict[str, Any]]]) -> dict[str, Column]:
    """Each score over all clients that have it, from every member's columns and its table's ``pools``.

    A computed score is pooled only if each of those members has the samples' state, in a metric of the same class.
    """
    if len(members) == 1:
        return members[0][0]
    table, joined = ScoreTable(), {}
    for name in dict.fromkeys(name for _, pools in members for name in pools):
        having = [pools for found, pools in members if any(f"{key}_".startswith(f"{name}_") for key in found)]
        if all(name in pools for pools in having) and len({type(pools[name][0]) for pools in having}) == 1:
            metrics, pieces = zip(*(pools[name] for pools in having), strict=True)
            result = compute_together(metrics) if pieces[0] is None else score_pieces(metrics[0], [*chain(*pieces)])
            table.add_result(name, None, result)
    for name in dict.fromkeys(name for found, _ in members for name in found):
        first, *_ = columns = [found[name] for found, _ in members if name in found]
        clients, values = (np.concatenate([getattr(c, key) for c in columns]) for key in ("clients", "values"))
        pooled, figures = table.pooled.get(name), np.array([column.pooled for column in columns], float)
        if first.reduction != COMPUTED and all(column.reduction == first.reduction for column in columns):
            mean = np.average(figures, weights=[column.weight for column in columns])
            pooled = float(mean if first.reduction == "mean" else REDUCTIONS[first.reduction].reduce(figures))
        elif pooled is not None and np.isnan(pooled):
            pooled = None
        order, undefined = clients.argsort(), sum(column.undefined for column in columns)
        joined[name] = Column(clients[order], values[order], first.higher, pooled, undefined)
    return joined
