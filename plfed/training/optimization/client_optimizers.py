"""One client's own optimizers and schedulers, and what it keeps of them between visits."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from plfed.client import Fallback, LocalProgress
from plfed.core.batches import Batch
from plfed.training.module.snapshot import Changes, Snapshot, label, package_of
from plfed.training.module.storable import decode, encode, is_storable
from plfed.training.optimization.optimizers import OptimizerFactory
from plfed.utils.internals import tree_leaves, tree_map_only
from plfed.utils.seeding import rng_state

Kept = dict[str, Any]


class ClientOptimizers:
    """Gives ``progress`` fresh optimizers and schedulers, in the state that the client has ``kept`` under ``slot``.

    Learning rates, schedules and metrics always last. Moments and gradients last if the trainer keeps them. Only what
    differs from a fresh optimizer is stored, which leaves out the functions that a scheduler may hold.
    """

    def __init__(self, factory: OptimizerFactory, progress: LocalProgress, kept: Kept | None, slot: str) -> None:
        self._factory, self._model, self._progress = factory, factory.model, progress
        self._kept, self._slot = kept, slot
        self._lent: tuple[Snapshot, Changes, Snapshot] | None = None
        self._configure()
        self._lengths = [len(optimizer.param_groups) for optimizer in progress.optimizers]
        self._fresh = deepcopy(self._settings()) if self._model.has_own_code or self._model.keeps_scores else None
        # A scheduler of the user's may hold arrays, objects or other schedulers, which are followed as a module's are.
        schedulers = {str(position): own.scheduler for position, own in enumerate(progress.schedules)}
        unusual = {name: own for name, own in schedulers.items() if _is_unusual(own)}
        self._unusual = Snapshot(unusual, self._model.given.paths) if unusual else None
        self._load(kept or {})

    def _configure(self) -> None:
        """An attribute that holds the new optimizer, as a scheduler does, is the module's for this visit alone."""
        factory, model, progress = self._factory, self._model, self._progress
        before = model.snapshot() if factory.sets_attributes else None
        progress.optimizers, progress.schedules = factory.configure_client()
        if before is None:
            return
        made = before.changes()
        lent = {key: value for key, value in made.items() if not is_storable(value, before)}
        if progress.step:  # Lightning would not have set the others again.
            before.apply(before.earlier({key: None for key in made if key not in lent}))
        self._lent = before, before.earlier(lent), Snapshot({label(*key): v for key, v in lent.items()}, before.paths)

    def _load(self, kept: Mapping[str, Any]) -> None:
        factory, model, slot = self._factory, self._model, self._slot
        optimizers, schedules = self._progress.optimizers, self._progress.schedules
        saved = kept.get(f"{slot}:progress", {})
        for position, names, settings in saved.get("groups", ()):
            optimizers[position].add_param_group({"params": [model.originals[name] for name in names], **settings})
        for position, optimizer in enumerate(optimizers):
            if (state := kept.get(f"{slot}:{position}" if position else slot)) and factory.keeps_velocities:
                for name, velocity in state.items():
                    optimizer.state[model.originals[name]]["momentum_buffer"] = velocity
            elif state:
                optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        for name, gradient in saved.get("gradients", {}).items():
            model.originals[name].grad = gradient
        model.load_metrics(kept)
        if self._fresh is None:  # Nothing of the user's can have changed the settings that the round gives everyone.
            factory.share_settings(optimizers)
            return
        for key, snapshot in self._followed().items():
            stored = {name: tensor.cpu() for name, tensor in saved.get(key, {}).items()}
            snapshot.apply(decode(stored, snapshot, model.device))
        changes = iter(saved.get("changes", ()))
        for group, own in zip(self._groups(), changes, strict=False):
            group.update(own)
        for config, own in zip(schedules, changes, strict=False):
            fresh = config.scheduler.state_dict()
            config.scheduler.load_state_dict(_like(fresh, fresh | own))
        if factory.plain_steps:
            factory.share_settings(optimizers)
        for index in range(saved.get("rounds", 0), len(factory.history)):
            scores = kept.get("scores", {}).get(index + 1) if model.keeps_scores else factory.history[index]
            for config in schedules if model.module.automatic_optimization else ():
                if config.interval == "epoch" and (scores or not isinstance(config.scheduler, ReduceLROnPlateau)):
                    config.step(model.module, index, scores or {}, model.trainer.validates)

    def count_step(self, index: int) -> None:
        """Move on, after the optimizer's step for the batch ``index``."""
        progress = self._progress
        progress.step += 1
        for config in progress.schedules:
            if config.interval == "step" and self._model.trainer.is_within_schedule(progress.step):
                config.step(self._model.module, index, progress.latest)

    def finish(self) -> None:
        if self._kept is not None:
            self._save(self._kept)
        if self._lent is not None:
            self._lent[0].apply(self._lent[1])
        self._model.check_alone()
        self._model.save_metrics({} if self._kept is None else self._kept)

    def _save(self, kept: Kept) -> None:
        factory, model, slot = self._factory, self._model, self._slot
        names = {tensor: name for name, tensor in model.originals.items()}
        for position, optimizer in enumerate(self._progress.optimizers if factory.keep_state else ()):
            state = optimizer.state_dict()["state"]
            if factory.keeps_velocities:
                velocities = {names[p]: own.get("momentum_buffer") for p, own in optimizer.state.items()}
                state = {name: velocity.to_dense() for name, velocity in velocities.items() if velocity is not None}
            kept[f"{slot}:{position}" if position else slot] = state
        if self._fresh is None:
            return
        saved: dict[str, Any] = {"groups": []}
        for position, (optimizer, length) in enumerate(zip(self._progress.optimizers, self._lengths, strict=True)):
            for group in optimizer.param_groups[length:]:
                saved["groups"].append((position, [names[p] for p in group["params"]], _plain(group)))
        changes = [
            {key: value for key, value in now.items() if key not in fresh or _differs(value, fresh[key])}
            for now, fresh in zip(self._settings(), self._fresh, strict=True)
        ]
        saved |= {"changes": any(changes) and changes, "rounds": self._progress.schedules and len(factory.history)}
        saved |= {key: encode(snapshot.changes(), snapshot) for key, snapshot in self._followed().items()}
        if factory.keep_state and not (model.module.automatic_optimization or model.trainer.validates):
            # Lightning drops the gradients before it validates.
            saved["gradients"] = {name: p.grad.to_dense() for p, name in names.items() if p.grad is not None}
        kept.pop(f"{slot}:progress", None)
        if saved := {key: value for key, value in saved.items() if value}:
            kept[f"{slot}:progress"] = saved

    def _followed(self) -> dict[str, Snapshot]:
        found = {"attributes": self._lent and self._lent[2], "schedulers": self._unusual}
        return {key: snapshot for key, snapshot in found.items() if snapshot}

    def _groups(self) -> list[dict[str, Any]]:
        """The parameter groups that ``configure_optimizers`` made."""
        pairs = zip(self._progress.optimizers, self._lengths, strict=True)
        return [group for optimizer, length in pairs for group in optimizer.param_groups[:length]]

    def _settings(self) -> list[dict[str, Any]]:
        """Those groups' settings, and then the schedulers' states."""
        return list(map(_plain, self._groups() + [own.scheduler.state_dict() for own in self._progress.schedules]))


def _is_unusual(scheduler: Any) -> bool:
    return package_of(scheduler) != "torch" or not _is_plain(scheduler.state_dict())


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: value for key, value in settings.items() if key != "params" and _is_plain(value)}
    others = {key: value for key, value in settings.items() if key != "params" and key not in found}
    numbers = tree_map_only(np.generic, np.generic.item, others) if others else {}
    return found | {key: value for key, value in numbers.items() if _is_plain(value)}


def _like(fresh: Any, stored: Any) -> Any:
    """``stored`` in the containers of ``fresh``, as a ``Counter`` of milestones comes back as a plain dict."""
    if isinstance(fresh, dict) and isinstance(stored, dict):
        return type(fresh)({key: _like(fresh.get(key), value) for key, value in stored.items()})
    if isinstance(fresh, list) and isinstance(stored, list) and len(fresh) == len(stored):
        return list(map(_like, fresh, stored))
    return stored


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str | Tensor | Mapping)


def _differs(value: Any, fresh: Any) -> bool:
    leaves = () if isinstance(value, bool | int | float | None) else tree_leaves(value)
    return any(isinstance(leaf, Tensor) for leaf in leaves) or value != fresh


class StepSchedule:
    """The module's own schedulers run through a visit's ``plan``, once for all clients that stand at the same point.

    Each has taken ``steps`` before. What it has ``kept`` of its schedulers is brought to the visit's end.
    """

    def __init__(
        self, factory: OptimizerFactory, slot: str, plan: list[Batch], kept: list[Kept] | None, steps: list[int]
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

    def _run(self, step: int, indices: list[int], kept: Kept | None) -> list[Any]:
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
    fixed = group.keys() & template.keys() - {"params", "lr", "momentum", "betas"}
    changed = [key for key in fixed if group[key] != template[key] and not key.endswith("_lr")]
    betas = list(template.get("betas", ()))
    if changed or others != betas[1:] or bool(first) != bool(betas or template.get("momentum")):
        raise Fallback(f"its scheduler changes `{min(changed, default='momentum')}`")
    return float(group["lr"]), float(first)
