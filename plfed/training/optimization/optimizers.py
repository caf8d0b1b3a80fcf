"""The module's optimizer and schedule, applied to rows of a cohort."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer, SparseAdam

from plfed.client import LocalProgress
from plfed.core.weights import Part, Weights
from plfed.training.module.binding import BoundModule
from plfed.training.module.hooks import training_hooks
from plfed.training.optimization.adaptive import AdaptiveStepper, is_adaptive
from plfed.training.optimization.parameters import Parameters
from plfed.training.optimization.schedulers import SchedulerConfig, parse_optimizers
from plfed.training.optimization.steppers import SgdStepper, TorchStepper
from plfed.utils.internals import has_step_hooks


class OptimizerFactory:
    """Makes clients' optimizers with the current round's settings. A scheduler of epochs steps once a round, for all.

    Attributes:
        hooks: What the module uses that needs Lightning's own loop for each client. Mostly there is nothing.
        history: The figures of each round that the schedulers have been stepped past.
    """

    def __init__(self, model: BoundModule, plain_steps: bool, keep_state: bool) -> None:
        self.model, self._plain_steps, self.keep_state = model, plain_steps, keep_state
        self.template, self._schedules, params = self._configure(model.layout.initial.clone())
        self.history: list[Mapping[str, Any]] = []
        names = {id(param): name for name, param in params.items()}
        self._groups = {names[id(p)]: g for g in self.template.param_groups for p in g["params"] if id(p) in names}
        held = (p for group in self.template.param_groups for p in group["params"])
        self._positions = {names[id(p)]: position for position, p in enumerate(held) if id(p) in names}
        if not self._groups:
            raise ValueError("The optimizer holds none of the model's parameters. Create it in `configure_optimizers`.")
        closure = inspect.signature(type(self.template).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self._steps_schedule = any(config.interval == "step" for config in self._schedules)
        if self._steps_schedule and plain_steps:
            warnings.warn(
                "This algorithm needs one learning rate for a whole round, so the scheduler is stepped once a round, "
                "whatever its `interval`.",
                stacklevel=1,
            )
        self.hooks = self._find_hooks()
        self.has_client_state = keep_state or bool(self.hooks)
        self._refresh()

    def _find_hooks(self) -> list[str]:
        with self.model.as_given():
            hooks = training_hooks(self.model.module)
        self.model.trainer.counts_steps |= "estimated_stepping_batches" in hooks or "num_training_batches" in hooks
        own = {
            "estimated_stepping_batches": self.model.trainer.counts_steps and not hooks,
            "a scheduler of steps": self._steps_schedule,
            "a hook on the optimizer": has_step_hooks(self.template),
            "SparseAdam": isinstance(self.template, SparseAdam),
        }
        return hooks + [name for name, used in own.items() if used and not self._plain_steps]

    def _configure(self, weights: Weights) -> tuple[Optimizer, list[SchedulerConfig], dict[str, nn.Parameter]]:
        params = Parameters(self.model, weights).tensors
        return *parse_optimizers(self.model.module.configure_optimizers()), params

    def _refresh(self) -> None:
        initial = self.model.layout.initial
        rates = [float(self._groups[name]["lr"]) if name in self._groups else 0.0 for name in initial.part.params]
        self.lr = initial.params.new_full((), rates[0])
        if len(set(rates)) > 1:
            self.lr = torch.cat(
                [initial.params.new_full((w,), r) for r, w in zip(rates, initial.part.widths, strict=True)]
            )

    def advance(self, metrics: Mapping[str, float]) -> None:
        """Move on to the next round, after one that gave ``metrics``."""
        for config in self._schedules:
            if config.interval == "epoch" or self._plain_steps:
                config.step(self.model.module, len(self.history), metrics)
        self.history.append(metrics)
        self.model.trainer.last_round = metrics
        self._refresh()

    @property
    def schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._schedules]

    @property
    def scheduler(self) -> Any:
        return self._schedules[0].scheduler if self._schedules else None

    @property
    def is_plain(self) -> bool:
        """Whether a step is the gradient times the learning rate, and nothing else."""
        return self._is_simple_sgd and not any(g["momentum"] or g["weight_decay"] for g in self._groups.values())

    @property
    def keeps_velocities(self) -> bool:
        """Whether a client's state is SGD's velocities by name, rather than a torch optimizer's own state."""
        return self._plain_steps or self._is_simple_sgd

    @property
    def _is_simple_sgd(self) -> bool:
        unusual = ("nesterov", "dampening", "maximize")
        return type(self.template) is SGD and not any(g[key] for g in self.template.param_groups for key in unusual)

    def stepper(self, weights: Weights, part: Part) -> SgdStepper | AdaptiveStepper | TorchStepper:
        """A fresh optimizer of ``part`` for each row of ``weights``."""
        if not self.keeps_velocities and is_adaptive(self.template):
            return AdaptiveStepper(weights, part, self.template, self._groups, self._positions)
        if not self.keeps_velocities:
            return TorchStepper([self._optimizer(weights[row]) for row in range(len(weights.params))], part)
        plain = self._plain_steps
        settings = {
            name: (float(group["lr"]), 0 if plain else group["momentum"], 0 if plain else group["weight_decay"])
            for name, group in self._groups.items()
            if name in part.names
        }
        return SgdStepper(weights, part, settings)

    def configure_client(self, weights: Weights, progress: LocalProgress) -> Parameters:
        """Give ``progress`` a fresh optimizer and schedulers of one model, ``weights``, which is left bound."""
        parameters = Parameters(self.model, weights)
        if self._plain_steps:
            groups = [{"params": [parameters.tensors[n]], "lr": float(g["lr"])} for n, g in self._groups.items()]
            progress.optimizer = SGD(groups)
        else:
            progress.optimizer, progress.schedules = parse_optimizers(self.model.module.configure_optimizers())
        return parameters

    def _optimizer(self, weights: Weights) -> tuple[Optimizer, dict[str, nn.Parameter]]:
        optimizer, _, params = self._configure(weights)
        for group, current in zip(optimizer.param_groups, self.template.param_groups, strict=True):
            group.update({key: value for key, value in current.items() if key != "params"})
        return optimizer, params
