"""Reads what ``configure_optimizers`` returns, and makes clients' optimizers with the round's settings."""

import inspect
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from torch.optim import SGD, Optimizer, SparseAdam
from torch.optim.lr_scheduler import ReduceLROnPlateau

from plfed.client import ClientModule, Fallback
from plfed.core.algorithm import Algorithm
from plfed.core.weights import Part, Weights
from plfed.data.samples.loaders import TRANSFER_HOOKS
from plfed.training.module.binding import BoundModule
from plfed.training.module.snapshot import Changes, Snapshot
from plfed.training.module.stand_in import TRAINING_HOOKS
from plfed.training.module.storable import is_storable
from plfed.training.optimization.steppers import AdaptiveStepper, Place, SgdStepper, TorchStepper, is_adaptive
from plfed.utils.internals import has_step_hooks, note_step

_STEP_SCHEDULE = "a scheduler of steps"
_SGD_OPTIONS = ("momentum", "weight_decay", "nesterov", "dampening", "maximize")


@dataclass
class SchedulerConfig:
    """A scheduler with Lightning's options for it. An ``interval`` of ``"epoch"`` is a round."""

    scheduler: Any
    monitor: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    strict: bool = True

    def step(self, module: ClientModule, index: int, scores: Mapping[str, Any], validates: bool = True) -> None:
        """Step, if the round or batch ``index``, from 0, is one to step after. ``scores`` are that one's."""
        if (index + 1) % self.frequency:
            return
        value = None
        if isinstance(self.scheduler, ReduceLROnPlateau) and (value := self._monitored(scores, validates)) is None:
            return
        note_step(getattr(self.scheduler, "optimizer", self))
        module.lr_scheduler_step(self.scheduler, value)

    def _monitored(self, scores: Mapping[str, Any], validates: bool) -> float | None:
        monitor = self.monitor or "train/loss"
        allowed = [name for name in scores if not name.startswith("test/")]
        if name := next((name for name in full_names(monitor) if name in allowed), None):
            return float(scores[name])
        if validates and self.interval == "epoch" and not any(name.startswith("val/") for name in scores):
            return None  # That round was not scored.
        if self.strict:
            hint = "" if validates else "; or give the run validation data"
            raise ValueError(f"The scheduler monitors {monitor!r}. Choose one of: {', '.join(allowed)}{hint}.")
        warnings.warn(f"The scheduler is not stepped, as there is no score named {monitor!r}.", stacklevel=1)
        return None


def full_names(monitor: str) -> list[str]:
    """The columns that ``monitor`` may stand for: it is a full name, or the one that the module logged."""
    names = ["val/personal/" + monitor.removeprefix("val/"), "train/" + monitor.removeprefix("train/")]
    return [monitor, *names, *(name.removesuffix("_epoch") for name in names)]


def parse_optimizers(configured: Any) -> tuple[list[Optimizer], list[SchedulerConfig]]:
    """The optimizers and their schedulers, from any of the forms that ``configure_optimizers`` may return."""
    entries, schedulers = _as_list(configured), []
    if len(entries) == 2 and isinstance(entries[0], tuple | list):
        entries, schedulers = list(entries[0]), [_config(own, None) for own in _as_list(entries[1])]
    optimizers = [entry.get("optimizer") if isinstance(entry, Mapping) else entry for entry in entries] or [None]
    for entry in entries:
        if isinstance(entry, Mapping) and entry.get("lr_scheduler") is not None:
            schedulers += [_config(own, entry.get("monitor")) for own in _as_list(entry["lr_scheduler"])]
    if wrong := [type(own).__name__ for own in optimizers if not isinstance(own, Optimizer)]:
        raise TypeError(f"`configure_optimizers` gave {wrong[0]}. Return a torch optimizer.")
    return cast(list[Optimizer], optimizers), schedulers


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _config(given: Any, monitor: str | None) -> SchedulerConfig:
    options = given if isinstance(given, Mapping) else {"scheduler": given}
    config = SchedulerConfig(**{key: options[key] for key in SchedulerConfig.__annotations__ if key in options})
    config.monitor = config.monitor or monitor or getattr(config.scheduler, "monitor", None)
    if config.interval not in ("epoch", "step"):
        raise ValueError(f"The scheduler's `interval` is {config.interval!r}. Choose one of: epoch, step.")
    return config


class OptimizerFactory:
    """Makes clients' optimizers with the current round's settings. A scheduler of epochs steps once a round, for all.

    Attributes:
        hooks: What the module uses that needs Lightning's own loop for each client. Mostly there is nothing.
        sets_attributes: Whether ``configure_optimizers`` changes the module.
        stacks_schedule: Whether a scheduler of steps is among them, which the batched learner can follow too.
        is_plain: Whether a step is the gradient times the learning rate, and nothing else.
        keeps_velocities: Whether a client's state is SGD's velocities by name, rather than a torch optimizer's own.
        strict: Whether what an algorithm would leave out is refused. A stored run may have done without it.
        history: The figures of each round that the schedulers have been stepped past.
    """

    def __init__(self, model: BoundModule, algorithm: Algorithm, keep_state: bool) -> None:
        self.model, self.keep_state = model, keep_state
        self.plain_steps, self.strict = algorithm.callback.plain_steps, algorithm._refuses_idle_settings
        self.history: list[Mapping[str, Any]] = []
        made = model.prepare(self._configure_template)
        self.template, self.sets_attributes = self._templates[0], bool(made)
        names = {id(own): name for name, own in model.originals.items() if name in model.layout.whole.params}
        groups = [group for optimizer in self._templates for group in optimizer.param_groups]
        held = [(id(p), group, number) for number, group in enumerate(groups) for p in group["params"]]
        self._places = {names[key]: Place(group, n, i) for i, (key, group, n) in enumerate(held) if key in names}
        self._groups = {name: place.group for name, place in self._places.items()}
        if not self._groups:
            raise ValueError("The optimizer holds none of the model's parameters. Create it in `configure_optimizers`.")
        used = {key for group in self._groups.values() for key in _SGD_OPTIONS if group.get(key)}
        is_sgd = all(type(own) is SGD for own in self._templates) and used <= {"momentum", "weight_decay"}
        self.is_plain, self.keeps_velocities = is_sgd and not used, is_sgd or self.plain_steps
        self.schedulers = [config.scheduler for config in self._schedules]
        closure = inspect.signature(type(self.template).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self._steps_schedule = any(config.interval == "step" for config in self._schedules)
        if self._steps_schedule and self.plain_steps and self.strict:
            raise ValueError(
                'This algorithm needs one learning rate for a whole round, and the scheduler\'s `interval` is "step". '
                'Make it "epoch", or choose another algorithm, such as FedAvg or Ditto.'
            )
        self._first_flags = dict(model.own.get("trainable", {}))
        self.hooks = self._find_hooks(made)
        watches = any(isinstance(own.scheduler, ReduceLROnPlateau) for own in self._schedules if own.interval == "step")
        self.stacks_schedule = _STEP_SCHEDULE in self.hooks and not (watches or "lr_scheduler_step" in model.hooks)
        self._refresh()

    def _configure_template(self) -> None:
        module = self.model.module
        self._templates, self._schedules = parse_optimizers(module.configure_optimizers())
        if module.automatic_optimization and len(self._templates) > 1:
            raise ValueError(
                f"`configure_optimizers` gave {len(self._templates)} optimizers. As in Lightning, that needs "
                "`self.automatic_optimization = False`. Or return one, with parameter groups."
            )

    def _find_hooks(self, made: Changes) -> list[str]:
        model = self.model
        always = {
            "manual optimization": not model.module.automatic_optimization,
            "accumulate_grad_batches": model.trainer.accumulate_grad_batches > 1,
        }
        of_optimizer = {
            "estimated_stepping_batches": model.trainer.counts_steps and not self._steps_schedule,
            _STEP_SCHEDULE: self._steps_schedule,
            "a hook on the optimizer": has_step_hooks(self.template),
            "an attribute that holds its optimizer": not is_storable(list(made.values()), Snapshot({})),
            "SparseAdam": isinstance(self.template, SparseAdam),
        }
        found = always | ({} if self.plain_steps else of_optimizer)
        hooks = [hook for hook in model.hooks.among(TRAINING_HOOKS) if hook not in TRANSFER_HOOKS]
        return hooks + [name for name, used in found.items() if used]

    def _refresh(self) -> None:
        whole, params = self.model.layout.whole, self.model.layout.initial.params
        rates = [float(self._groups[name]["lr"]) if name in self._groups else 0.0 for name in whole.params]
        self.lr = params.new_full((), rates[0])
        if len(set(rates)) > 1:
            self.lr = torch.cat([params.new_full((w,), rate) for rate, w in zip(rates, whole.widths, strict=True)])

    def advance(self, metrics: Mapping[str, float]) -> None:
        """Move on to the next round, after one that gave ``metrics``."""
        for config in self._schedules:
            if (config.interval == "epoch" or self.plain_steps) and self.model.module.automatic_optimization:
                with self.model.attached() if self.sets_attributes else nullcontext():
                    config.step(self.model.module, len(self.history), metrics, self.model.trainer.validates)
        self.history.append(metrics)
        self.model.trainer.last_round = metrics
        self._refresh()

    def stepper(self, weights: Weights, part: Part) -> SgdStepper | AdaptiveStepper | TorchStepper:
        """A fresh optimizer of ``part`` for each row of ``weights``."""
        places = {name: self._places[name] for name in part.params if name in self._places}
        if self.keeps_velocities:
            return SgdStepper(weights, part, places, self.plain_steps)
        if is_adaptive(self.template):
            return AdaptiveStepper(weights, part, places, type(self.template))
        return TorchStepper([self._optimizer(weights[row]) for row in range(len(weights.params))], part)

    def configure_client(self) -> tuple[list[Optimizer], list[SchedulerConfig]]:
        """Fresh optimizers and schedulers, made with the layers frozen that were so when the run began."""
        model = self.model
        for name in model.layout.whole.params:
            model.originals[name].requires_grad = self._first_flags.get(name, True)
        for name in model.own.get("trainable", {}).keys() - set(model.layout.whole.params):
            model.originals[name].requires_grad = False
        optimizers, schedules = parse_optimizers(model.module.configure_optimizers())
        model.set_flags(model.layout.whole, again=True)
        if self.plain_steps:
            return [SGD([{"params": group["params"]} for group in own.param_groups]) for own in optimizers], []
        return optimizers, schedules

    def share_settings(self, optimizers: list[Optimizer]) -> None:
        """Give a client's fresh optimizers this round's settings."""
        for optimizer, template in zip(optimizers, self._templates, strict=False):
            for group, current in zip(optimizer.param_groups, template.param_groups, strict=False):
                keys = {"lr"} if self.plain_steps else current.keys() - {"params"}
                group.update({key: current[key] for key in keys})

    def _optimizer(self, weights: Weights) -> tuple[Optimizer, dict[str, nn.Parameter]]:
        # `data` gives each tensor a version counter of its own, so that one may be changed in place during a pass.
        params = {name: nn.Parameter(view.data) for name, view in weights.part.split(weights.params).items()}
        with self.model.rehearsal() if self.sets_attributes else nullcontext():
            self.model.bind(params)
            (optimizer,), _ = parse_optimizers(self.model.module.configure_optimizers())
        self.model.unbind()
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if any(self.model.originals[name] in held for name in self._places):
            raise Fallback("it keeps references of its own to its parameters")
        self.share_settings([optimizer])
        return optimizer, params
