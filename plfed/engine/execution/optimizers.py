"""The module's optimizer and schedule, applied to rows of a cohort."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from plfed.engine.execution.gradients import Gradient, Outer, as_tensor
from plfed.engine.model.binding import BoundModule
from plfed.engine.model.weights import Part, Weights

Gradients = Callable[[], tuple[dict[str, Gradient], Tensor | None, Tensor | None]]
"""Computes the gradients of the current weights, the correction to add to them, and the loss."""


class OptimizerFactory:
    """Makes clients' optimizers with the current round's settings. The scheduler steps once a round, for all."""

    def __init__(self, model: BoundModule, plain_steps: bool, keep_state: bool) -> None:
        self.model, self._plain_steps, self.has_client_state = model, plain_steps, keep_state
        initial = model.layout.initial.clone()
        self.template, self.scheduler, self._monitor, params = self._configure(initial)
        names = {id(param): name for name, param in params.items()}
        self._groups = {names[id(p)]: g for g in self.template.param_groups for p in g["params"] if id(p) in names}
        if not self._groups:
            raise ValueError("The optimizer holds none of the model's parameters. Create it in `configure_optimizers`.")
        closure = inspect.signature(type(self.template).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self._refresh()

    def _configure(self, weights: Weights) -> tuple[Optimizer, Any, str, dict[str, nn.Parameter]]:
        params = {name: nn.Parameter(view) for name, view in weights.part.split(weights.params).items()}
        self.model.bind(params)
        return *parse_optimizers(self.model.module.configure_optimizers()), params

    def _refresh(self) -> None:
        initial = self.model.layout.initial
        rates = [float(self._groups[name]["lr"]) if name in self._groups else 0.0 for name in initial.part.params]
        self.lr = initial.params.new_tensor(rates[0])
        if len(set(rates)) > 1:
            self.lr = torch.cat(
                [initial.params.new_full((w,), r) for r, w in zip(rates, initial.part.widths, strict=True)]
            )

    def advance(self, metrics: Mapping[str, float]) -> None:
        """Move on to the next round, after one that gave ``metrics``."""
        if self.scheduler is None:
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*before `optimizer.step")
            if not isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step()
            elif self._monitor in metrics and not self._monitor.startswith("test/"):
                self.scheduler.step(metrics[self._monitor])
            elif not self._monitor.startswith("val/") or any(name.startswith("val/") for name in metrics):
                allowed = ", ".join(name for name in metrics if not name.startswith("test/"))
                raise ValueError(f"The scheduler monitors {self._monitor!r}. Choose one of: {allowed}.")
        self._refresh()

    @property
    def is_plain(self) -> bool:
        """Whether a step is the gradient times the learning rate, and nothing else."""
        return self._is_simple_sgd and not any(g["momentum"] or g["weight_decay"] for g in self._groups.values())

    @property
    def _is_simple_sgd(self) -> bool:
        unusual = ("nesterov", "dampening", "maximize")
        return type(self.template) is SGD and not any(g[key] for g in self.template.param_groups for key in unusual)

    def stepper(self, weights: Weights, part: Part) -> "SgdStepper | TorchStepper":
        """A fresh optimizer of ``part`` for each row of ``weights``."""
        if not (plain := self._plain_steps) and not self._is_simple_sgd:
            return TorchStepper([self._optimizer(weights[row]) for row in range(len(weights.params))], part)
        settings = {
            name: (float(group["lr"]), 0 if plain else group["momentum"], 0 if plain else group["weight_decay"])
            for name, group in self._groups.items()
            if name in part.names
        }
        return SgdStepper(weights, part, settings)

    def _optimizer(self, weights: Weights) -> tuple[Optimizer, dict[str, nn.Parameter]]:
        optimizer, _, _, params = self._configure(weights)
        for group, current in zip(optimizer.param_groups, self.template.param_groups, strict=True):
            group.update({key: value for key, value in current.items() if key != "params"})
        return optimizer, params


def parse_optimizers(configured: Any) -> tuple[Optimizer, Any, str]:
    """The optimizer, scheduler and monitored score in any of the forms that ``configure_optimizers`` may return."""
    scheduler = monitor = None
    if isinstance(configured, tuple | list) and len(configured) == 2 and isinstance(configured[0], tuple | list):
        configured, scheduler = configured[0], _only(configured[1], "schedulers")
    if isinstance(configured, tuple | list):
        configured = _only(configured, "optimizers")
    if isinstance(configured, Mapping):
        configured, scheduler, monitor = (configured.get(key) for key in ("optimizer", "lr_scheduler", "monitor"))
    if isinstance(scheduler, Mapping):
        if scheduler.get("interval", "epoch") == "step" or scheduler.get("frequency", 1) != 1:
            warnings.warn(
                "The scheduler is stepped once a round, whatever its `interval` and `frequency`.", stacklevel=1
            )
        scheduler, monitor = scheduler["scheduler"], scheduler.get("monitor", monitor)
    if not isinstance(configured, Optimizer):
        raise TypeError(f"`configure_optimizers` gave {type(configured).__name__}. Return a torch optimizer.")
    return configured, scheduler, str(monitor or getattr(scheduler, "monitor", "train/loss"))


def _only(items: Any, what: str) -> Any:
    if len(items) > 1:
        raise ValueError(
            f"`configure_optimizers` gave {len(items)} {what}. Return one, with parameter groups if needed."
        )
    return items[0] if items else None


class SgdStepper:
    """``torch.optim.SGD``, with momentum and weight decay, on any consecutive rows at once."""

    def __init__(self, weights: Weights, part: Part, settings: dict[str, tuple[float, float, float]]) -> None:
        self._part, self._settings = part, settings
        self._params = weights.part.split(weights.params)
        self._views: dict[tuple[int, int], list[dict[str, Tensor]]] = {}
        self._velocity = {n: torch.zeros_like(self._params[n]) for n, (_, momentum, _) in settings.items() if momentum}

    def step(self, rows: slice, compute: Gradients) -> None:
        gradients, correction, _ = compute()
        corrections = {} if correction is None else self._part.split(correction)
        if (span := (rows.start, rows.stop)) not in self._views:
            self._views[span] = [{n: t[rows] for n, t in own.items()} for own in (self._params, self._velocity)]
        params, velocities = self._views[span]
        for name, (lr, momentum, decay) in self._settings.items():
            terms = [term for term in (gradients.get(name), corrections.get(name)) if term is not None]
            if not terms:
                continue
            param = params[name]
            if not momentum:
                _accumulate(param, 1 - lr * decay, -lr, terms)
                continue
            velocity = velocities[name]
            _accumulate(velocity, momentum, 1.0, terms)
            if decay:
                velocity.add_(param, alpha=decay)
            param.add_(velocity, alpha=-lr)

    def state_dict(self, row: int) -> dict[str, Any]:
        return {name: velocity[row] for name, velocity in self._velocity.items()}

    def load_state_dict(self, row: int, state: Mapping[str, Any]) -> None:
        for name in self._velocity.keys() & state.keys():
            self._velocity[name][row] = state[name]


def _accumulate(target: Tensor, keep: float, factor: float, terms: list[Gradient]) -> None:
    """``target ← keep · target + factor · Σ terms``, in place."""
    for term in terms:
        if isinstance(term, Outer):
            target.baddbmm_(term.delta.mT, term.inputs, beta=keep, alpha=factor)
        elif factor == 1:
            torch.add(term, target, alpha=keep, out=target)
        else:
            (target if keep == 1 else target.mul_(keep)).add_(term, alpha=factor)
        keep = 1


class TorchStepper:
    """Any optimizer, with an instance for each client, so that it need not work element by element."""

    def __init__(self, optimizers: list[tuple[Optimizer, dict[str, nn.Parameter]]], part: Part) -> None:
        self._optimizers, self._part = optimizers, part

    def step(self, rows: slice, compute: Gradients) -> None:
        optimizers = self._optimizers[rows]

        def closure() -> Any:
            with torch.no_grad():
                gradients, correction, loss = compute()
                totals = {name: as_tensor(gradient) for name, gradient in gradients.items()}
                for name, term in ({} if correction is None else self._part.split(correction)).items():
                    totals[name] = totals[name] + term if name in totals else term.clone()
                for row, (_, params) in enumerate(optimizers):
                    for name in self._part.params:
                        params[name].grad = totals[name][row].contiguous() if name in totals else None
            return loss

        optimizers[0][0].step(closure)  # The closure computes the gradients of every row.
        for optimizer, _ in optimizers[1:]:
            optimizer.step()

    def state_dict(self, row: int) -> dict[str, Any]:
        return self._optimizers[row][0].state_dict()["state"]

    def load_state_dict(self, row: int, state: Mapping[str, Any]) -> None:
        optimizer = self._optimizers[row][0]
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
