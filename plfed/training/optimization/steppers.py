"""Optimizers that step rows of a cohort, and the gradients that they take."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from plfed.core.weights import Part, Weights
from plfed.utils.devices import upload

SMALLEST_TAPPED = 8192  # Values in a weight. For fewer, the tap costs more than it saves.
_UNUSUAL = ("amsgrad", "centered", "maximize", "differentiable")


class Outer(NamedTuple):
    """A linear layer's weight gradient, ``deltaᵀ inputs``, left unmultiplied so that a step can add it in one pass."""

    delta: Tensor
    inputs: Tensor


Gradient = Tensor | Outer


def as_tensor(gradient: Gradient) -> Tensor:
    return torch.bmm(gradient.delta.mT, gradient.inputs) if isinstance(gradient, Outer) else gradient


def multiplied_if_small(gradient: Any) -> Any:
    """Multiplying into a cohort's rows saves a copy but goes client by client, so it pays only for large layers."""
    if isinstance(gradient, Outer) and gradient.delta.shape[-1] * gradient.inputs.shape[-1] < SMALLEST_TAPPED:
        return as_tensor(gradient)
    return gradient


class Place(NamedTuple):
    """Where an optimizer holds a parameter: in this ``group``, which has that ``number``, and at which ``position``."""

    group: dict[str, Any]
    number: int
    position: int


class SgdStepper:
    """``torch.optim.SGD``, with momentum and weight decay unless it is ``plain``, on any consecutive rows at once.

    In each stepper, ``own`` is what ``StepSchedule.at`` gives, where the clients have settings of their own.
    """

    def __init__(self, weights: Weights, part: Part, places: Mapping[str, Place], plain: bool) -> None:
        self._part, self._places, self._params = part, places, weights.part.split(weights.params)
        self._settings = {
            name: (float(group["lr"]), 0 if plain else group["momentum"], 0 if plain else group["weight_decay"])
            for name, (group, _, _) in places.items()
        }
        self._views: dict[tuple[int, int], list[dict[str, Tensor]]] = {}
        self._velocity = {n: torch.zeros_like(self._params[n]) for n, (_, beta, _) in self._settings.items() if beta}

    def step(self, rows: slice, gradients: Mapping[str, Gradient], correction: Tensor | None, own: Any = None) -> None:
        corrections = {} if correction is None else self._part.split(correction)
        if (span := (rows.start, rows.stop)) not in self._views:
            self._views[span] = [{n: t[rows] for n, t in own.items()} for own in (self._params, self._velocity)]
        params, velocities = self._views[span]
        own = None if own is None else by_row(own, next(iter(params.values())))
        for name, (lr, momentum, decay) in self._settings.items():
            terms = [term for term in (gradients.get(name), corrections.get(name)) if term is not None]
            if not terms:
                continue
            param = params[name]
            if own is not None:
                rate, kept = own[self._places[name].number].view(2, -1, *[1] * (param.dim() - 1))
                change = sum(map(as_tensor, terms[1:]), as_tensor(terms[0]))
                change = change.add(param, alpha=decay) if decay else change
                param.addcmul_(velocities[name].mul_(kept).add_(change) if momentum else change, rate, value=-1)
            elif momentum:
                _accumulate(velocity := velocities[name], momentum, 1.0, terms)
                param.add_(velocity.add_(param, alpha=decay) if decay else velocity, alpha=-lr)
            else:
                _accumulate(param, 1 - lr * decay, -lr, terms)

    def state_dict(self, row: int) -> dict[str, Any]:
        return {name: velocity[row] for name, velocity in self._velocity.items()}

    def load_state_dict(self, row: int, state: Mapping[str, Any]) -> None:
        for name in self._velocity.keys() & state.keys():
            self._velocity[name][row] = state[name]


def by_row(values: np.ndarray, like: Tensor) -> Tensor:
    """Values whose last dimension is the clients, as columns beside ``like``."""
    return upload(torch.from_numpy(np.ascontiguousarray(values)[..., None]).to(like.dtype), like.device)


def _accumulate(target: Tensor, keep: float, factor: float, terms: list[Gradient]) -> None:
    """``target ← keep · target + factor · Σ terms``, in place."""
    for term in map(multiplied_if_small, terms):
        if isinstance(term, Outer):
            target.baddbmm_(term.delta.mT, term.inputs, beta=keep, alpha=factor)
        elif factor == 1:
            torch.add(term, target, alpha=keep, out=target)
        else:
            (target if keep == 1 else target.mul_(keep)).add_(term, alpha=factor)
        keep = 1


def _totals(gradients: Mapping[str, Gradient], correction: Tensor | None, part: Part) -> dict[str, Tensor]:
    totals = {name: as_tensor(gradient) for name, gradient in gradients.items()}
    corrections = {} if correction is None else part.split(correction)
    return totals | {name: totals[name] + own if name in totals else own.clone() for name, own in corrections.items()}


@dataclass
class TorchStepper:
    """Any optimizer, with an instance for each client, so that it need not work element by element."""

    optimizers: list[tuple[Optimizer, dict[str, nn.Parameter]]]
    part: Part

    def step(self, rows: slice, gradients: Mapping[str, Gradient], correction: Tensor | None, own: Any = None) -> None:
        totals = _totals(gradients, correction, self.part)
        for row, (optimizer, params) in enumerate(self.optimizers[rows]):
            for name in self.part.params:
                params[name].grad = totals[name][row].contiguous() if name in totals else None
            settings = () if own is None else own[..., row].tolist()
            for group, (lr, first) in zip(optimizer.param_groups, settings, strict=own is not None):
                group["lr"] = lr
                group.update({"betas": (first, *group["betas"][1:])} if "betas" in group else {"momentum": first})
            optimizer.step()

    def state_dict(self, row: int) -> dict[str, Any]:
        return self.optimizers[row][0].state_dict()["state"]

    def load_state_dict(self, row: int, state: Mapping[str, Any]) -> None:
        optimizer = self.optimizers[row][0]
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def is_adaptive(optimizer: Optimizer) -> bool:
    """Whether :class:`AdaptiveStepper` takes the same steps as ``optimizer``."""
    is_usual = not any(group.get(key) for group in optimizer.param_groups for key in _UNUSUAL)
    return type(optimizer) in (Adam, AdamW, RMSprop) and is_usual


class AdaptiveStepper:
    """Steps any consecutive rows at once. A client's state has the form of the torch optimizer's own."""

    def __init__(self, weights: Weights, part: Part, places: Mapping[str, Place], kind: type) -> None:
        self._weights, self._part, self._places, self._kind = weights, part, places, kind
        keys = ("momentum_buffer", "square_avg") if kind is RMSprop else ("exp_avg", "exp_avg_sq")
        self._moments = {key: torch.zeros_like(weights.params) for key in keys}
        self._named = {key: weights.part.split(moment) for key, moment in self._moments.items()}
        self._counts = {name: np.zeros(len(weights.params), dtype=np.int64) for name in places}
        self._spans: dict[tuple[str, ...], list[Part]] = {}
        self._in_step = True

    def step(self, rows: slice, gradients: Mapping[str, Gradient], correction: Tensor | None, own: Any = None) -> None:
        totals, weights = _totals(gradients, correction, self._part), self._weights
        for span in self._find_spans(tuple(name for name in self._places if name in totals)):
            for name in span.params:
                self._counts[name][rows] += 1
            gradient = torch.cat([totals[name].reshape(rows.stop - rows.start, -1) for name in span.params], 1)
            tensors = (tensor[rows, weights.part.columns(span)] for tensor in (weights.params, *self._moments.values()))
            group, number, _ = self._places[first := span.params[0]]
            settings = None if own is None else own[number]
            if self._kind is RMSprop:
                _rmsprop(group, settings, gradient, *tensors)
            else:
                self._adam(group, settings, self._counts[first][rows], gradient, *tensors)

    def _find_spans(self, names: tuple[str, ...]) -> list[Part]:
        """Neighbours in one group are stepped together for as long as every step has been for the same parameters."""
        whole = self._weights.part
        self._in_step &= not self._spans or names in self._spans
        if not self._in_step:
            return [whole.of([name]) for name in names]
        if names not in self._spans:  # Along a run of neighbours, the number of others before each stays the same.
            runs = groupby(names, lambda n: (self._places[n].number, whole.params.index(n) - names.index(n)))
            self._spans[names] = [whole.of(run) for _, run in runs]
        return self._spans[names]

    def _adam(self, group: dict[str, Any], own: Any, counts: Any, gradient: Tensor, *tensors: Tensor) -> None:
        (params, mean, square), (beta1, beta2) = tensors, map(float, group["betas"])
        (lr, beta1), decay = (float(group["lr"]), beta1) if own is None else own, group["weight_decay"]
        # η m̂ / (√v̂ + ε) is m / (a √v + b), where a and b depend on a client's rate and count of steps alone.
        first = (1 - beta1**counts) / np.where(lr == 0, 1e-30, lr)
        factors = [first / np.sqrt(1 - beta2**counts), first * group["eps"]]
        a, b, *others = by_row(np.stack(factors if own is None else [*factors, 1 - lr * decay, 1 - beta1]), params)
        shrink, rate = others or (1 - lr * decay, 1 - beta1)
        if decay and (self._kind is AdamW or group.get("decoupled_weight_decay")):
            params.mul_(shrink)
        elif decay:
            gradient.add_(params, alpha=decay)
        mean.lerp_(gradient, rate)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        params.addcdiv_(mean, torch.addcmul(b, torch.sqrt(square, out=gradient), a, out=gradient), value=-1)

    def state_dict(self, row: int) -> dict[int, Any]:
        return {
            self._places[name].position: {"step": torch.tensor(float(counts[row]))}
            | {key: own[name][row] for key, own in self._named.items() if self._holds(name, key)}
            for name, counts in self._counts.items()
            if counts[row]
        }

    def load_state_dict(self, row: int, state: Mapping[Any, Any]) -> None:
        for name, counts in self._counts.items():
            if own := state.get(self._places[name].position):
                counts[row] = int(own["step"])
                for key in self._named.keys() & own.keys():
                    self._named[key][name][row] = own[key]
        self._in_step &= len({counts[row] for counts in self._counts.values()}) <= 1

    def _holds(self, name: str, key: str) -> bool:
        return key != "momentum_buffer" or self._places[name].group["momentum"] > 0


def _rmsprop(group: dict[str, Any], own: Any, gradient: Tensor, *tensors: Tensor) -> None:
    params, velocity, square = tensors
    if group["weight_decay"]:
        gradient.add_(params, alpha=group["weight_decay"])
    scale = square.mul_(group["alpha"]).addcmul_(gradient, gradient, value=1 - group["alpha"]).sqrt().add_(group["eps"])
    lr, momentum = (float(group["lr"]), group["momentum"]) if own is None else by_row(own, params)
    change = velocity.mul_(momentum).addcdiv_(gradient, scale) if group["momentum"] else gradient.div_(scale)
    params.sub_(change * lr)
