"""Schedulers that step at every batch, for the batched learner: each client's settings are worked out beforehand."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plfed.client import Fallback, LocalProgress
from plfed.core.batches import Batch
from plfed.training.optimization.client_optimizers import ClientOptimizers
from plfed.training.optimization.optimizers import OptimizerFactory
from plfed.utils.seeding import rng_state

_VARYING = ("lr", "momentum", "betas")


class StepSchedule:
    """The module's own schedulers run through a visit, once for all clients that stand at the same point.

    Args:
        plan: The visit's batches.
        kept: What each client keeps of its optimizers, which is brought to the visit's end; or ``None``.
        steps: The steps that each has taken before.
    """

    def __init__(
        self,
        factory: OptimizerFactory,
        slot: str,
        plan: Sequence[Batch],
        kept: Sequence[dict[str, Any]] | None,
        steps: Sequence[int],
    ) -> None:
        self._factory, self._slot, key = factory, slot, f"{slot}:progress"
        indices: list[list[int]] = [[] for _ in steps]
        for batch in plan:
            for own in indices[batch.rows]:
                own.append(batch.index)
        # By client, step and parameter group: the learning rate, and the momentum or Adam's first beta.
        self._table = np.zeros((len(steps), max(map(len, indices)), len(factory.template.param_groups), 2))
        found: dict[str, tuple[Any, dict[str, Any] | None]] = {}
        before = rng_state(factory.model.device)
        for row in (row for row, own in enumerate(indices) if own):
            state = None if kept is None else {name: own for name, own in kept[row].items() if name == key}
            if (point := repr((steps[row], indices[row], state))) not in found:
                found[point] = self._run(steps[row], indices[row], state), state
            self._table[row, : len(indices[row])], state = found[point]
            if kept is not None and state:
                kept[row][key] = state[key]
        if rng_state(factory.model.device) != before:
            raise Fallback("its scheduler draws random numbers")

    def at(self, rows: slice, taken: np.ndarray) -> np.ndarray:
        """The settings for the next step of ``rows``, as ``[groups, 2, clients]``."""
        return self._table[np.arange(rows.start, rows.stop), taken[rows]].transpose(1, 2, 0)

    def _run(self, step: int, indices: list[int], kept: dict[str, Any] | None) -> list[Any]:
        model, progress = self._factory.model, LocalProgress(len(indices), len(indices), kept is None, step)
        model.context.stage, model.context.progress, model.context.stacked = "train", progress, True
        try:
            optimizers, found = ClientOptimizers(self._factory, progress, kept, self._slot), []
            for index in indices:
                pairs = zip(progress.optimizers[0].param_groups, self._factory.template.param_groups, strict=True)
                found.append([_settings(*pair) for pair in pairs])
                optimizers.count_step(index)
            optimizers.finish()
        finally:
            model.context.progress, model.context.stacked = None, False
        return found


def _settings(group: dict[str, Any], template: dict[str, Any]) -> tuple[float, float]:
    first, *others = group.get("betas") or [group.get("momentum", 0)]
    changed = [key for key in group.keys() & template.keys() - {"params", *_VARYING} if group[key] != template[key]]
    if others != list(template.get("betas", ()))[1:] or bool(first) != bool(
        template.get("betas") or template.get("momentum")
    ):
        changed.append("momentum")
    if changed := [key for key in changed if not key.endswith("_lr")]:
        raise Fallback(f"its scheduler changes `{changed[0]}`")
    return float(group["lr"]), float(first)
