"""What a client whose module hooks into training keeps of its optimizer and schedulers between visits."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor

from plfed.client import LocalProgress
from plfed.training.optimization.optimizers import OptimizerFactory
from plfed.utils.internals import tree_leaves


class OptimizerState:
    """The count of steps, the learning rates and the schedules always last. Moments last if the trainer keeps them.

    Only what differs from a fresh optimizer is stored, which leaves out the functions that a scheduler may hold.
    """

    def __init__(self, factory: OptimizerFactory, progress: LocalProgress, parameters: Mapping[str, Tensor]) -> None:
        self._factory, self._progress, self._parameters = factory, progress, parameters
        self._fresh = deepcopy(self._settings())

    def load(self, states: Mapping[str, Any], slot: str) -> None:
        """Take up the state of the last visit, and step the schedulers for the rounds that have passed since."""
        optimizer, schedules = self._progress.optimizer, self._progress.schedules
        if slot in states and self._factory.keeps_velocities:
            for name, velocity in states[slot].items():
                optimizer.state[self._parameters[name]]["momentum_buffer"] = velocity
        elif slot in states:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": states[slot]})
        saved = states.get(f"{slot}:progress", {"step": 0, "rounds": 0, "changes": [{}] * len(self._fresh)})
        self._progress.step, groups = saved["step"], len(optimizer.param_groups)
        for group, changes in zip(optimizer.param_groups, saved["changes"], strict=False):
            group.update(changes)
        for config, changes in zip(schedules, saved["changes"][groups:], strict=False):
            fresh = config.scheduler.state_dict()
            config.scheduler.load_state_dict(_like(fresh, fresh | changes))
        for index in range(saved["rounds"], len(self._factory.history)):
            for config in schedules:
                if config.interval == "epoch":
                    config.step(self._factory.model.module, index, self._factory.history[index])

    def save(self, states: dict[str, Any], slot: str) -> None:
        optimizer = self._progress.optimizer
        if self._factory.keep_state and self._factory.keeps_velocities:
            own = {name: optimizer.state.get(p, {}).get("momentum_buffer") for name, p in self._parameters.items()}
            states[slot] = {name: v.to_dense() for name, v in own.items() if v is not None}
        elif self._factory.keep_state:
            states[slot] = optimizer.state_dict()["state"]
        changes = [
            {key: value for key, value in now.items() if key not in fresh or _differs(value, fresh[key])}
            for now, fresh in zip(self._settings(), self._fresh, strict=True)
        ]
        states[f"{slot}:progress"] = {
            "step": self._progress.step,
            "rounds": len(self._factory.history),
            "changes": changes,
        }

    def _settings(self) -> list[dict[str, Any]]:
        """The parameter groups, and then the schedulers' states."""
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self._progress.optimizer.param_groups]
        own = groups + [config.scheduler.state_dict() for config in self._progress.schedules]
        return [{key: value for key, value in settings.items() if _is_plain(value)} for settings in own]


def _like(fresh: Any, stored: Any) -> Any:
    """``stored`` in the containers of ``fresh``, as a ``Counter`` of milestones comes back as a plain dict."""
    if isinstance(fresh, dict) and isinstance(stored, dict):
        return type(fresh)({key: _like(fresh.get(key), value) for key, value in stored.items()})
    if isinstance(fresh, list) and isinstance(stored, list) and len(fresh) == len(stored):
        return list(map(_like, fresh, stored))
    return stored


def _is_plain(value: Any) -> bool:
    return all(
        leaf is None or isinstance(leaf, bool | int | float | str | Tensor | Mapping) for leaf in tree_leaves(value)
    )


def _differs(value: Any, fresh: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)) or value != fresh
