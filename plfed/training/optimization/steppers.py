"""Optimizers that step rows of a cohort, and the gradients that they take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from plfed.core.weights import Part, Weights
from plfed.utils.devices import upload

SMALLEST_TAPPED = 8192  # Values in a weight. For fewer, the tap costs more than it saves.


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


class SgdStepper:
    """``torch.optim.SGD``, with momentum and weight decay, on any consecutive rows at once.

    In each stepper, ``own`` is what ``StepSchedule.at`` gives, where the clients have settings of their own.
    """

    def __init__(
        self, weights: Weights, part: Part, settings: dict[str, tuple[float, float, float]], groups: Mapping[str, int]
    ) -> None:
        self._part, self._settings, self._groups = part, settings, groups
        self._params = weights.part.split(weights.params)
        self._views: dict[tuple[int, int], list[dict[str, Tensor]]] = {}
        self._velocity = {n: torch.zeros_like(self._params[n]) for n, (_, momentum, _) in settings.items() if momentum}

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
                rate, kept = own[self._groups[name]].view(2, -1, *[1] * (param.dim() - 1))
                change = sum(map(as_tensor, terms[1:]), as_tensor(terms[0]))
                change = change.add(param, alpha=decay) if decay else change
                param.addcmul_(velocities[name].mul_(kept).add_(change) if momentum else change, rate, value=-1)
                continue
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


class TorchStepper:
    """Any optimizer, with an instance for each client, so that it need not work element by element."""

    def __init__(self, optimizers: list[tuple[Optimizer, dict[str, nn.Parameter]]], part: Part) -> None:
        self._optimizers, self._part = optimizers, part

    def step(self, rows: slice, gradients: Mapping[str, Gradient], correction: Tensor | None, own: Any = None) -> None:
        totals = {name: as_tensor(gradient) for name, gradient in gradients.items()}
        for name, term in ({} if correction is None else self._part.split(correction)).items():
            totals[name] = totals[name] + term if name in totals else term.clone()
        for row, (optimizer, params) in enumerate(self._optimizers[rows]):
            for name in self._part.params:
                params[name].grad = totals[name][row].contiguous() if name in totals else None
            for group, (lr, first) in (
                () if own is None else zip(optimizer.param_groups, own[..., row].tolist(), strict=True)
            ):
                group["lr"] = lr
                group.update({"betas": (first, *group["betas"][1:])} if "betas" in group else {"momentum": first})
            optimizer.step()

    def state_dict(self, row: int) -> dict[str, Any]:
        return self._optimizers[row][0].state_dict()["state"]

    def load_state_dict(self, row: int, state: Mapping[str, Any]) -> None:
        optimizer = self._optimizers[row][0]
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


_UNUSUAL = ("amsgrad", "centered", "maximize", "differentiable")


def is_adaptive(optimizer: Optimizer) -> bool:
    """Whether :class:`AdaptiveStepper` takes the same steps as ``optimizer``."""
    is_usual = not any(group.get(key) for group in optimizer.param_groups for key in _UNUSUAL)
    return type(optimizer) in (Adam, AdamW, RMSprop) and is_usual


@dataclass
class _Span:
    """Neighbouring parameters of one group, which have all taken the same steps."""

    names: list[str]
    columns: slice
    group: dict[str, Any]


class AdaptiveStepper:
    """Steps any consecutive rows at once. A client's state has the form of the torch optimizer's own.

    ``groups``, ``numbers`` and ``positions`` give each parameter's group, that group's index and its own.
    """

    def __init__(
        self,
        weights: Weights,
        part: Part,
        template: Optimizer,
        groups: Mapping[str, dict[str, Any]],
        positions: Mapping[str, int],
        numbers: Mapping[str, int],
    ) -> None:
        self._weights, self._part, self._positions, self._numbers = weights, part, positions, numbers
        self._groups = {name: groups[name] for name in part.params if name in groups}
        self._is_rmsprop, self._is_adamw = isinstance(template, RMSprop), isinstance(template, AdamW)
        keys = ("momentum_buffer", "square_avg") if self._is_rmsprop else ("exp_avg", "exp_avg_sq")
        self._moments = {key: torch.zeros_like(weights.params) for key in keys}
        self._named = {key: weights.part.split(moment) for key, moment in self._moments.items()}
        self._counts = {name: np.zeros(len(weights.params), dtype=np.int64) for name in self._groups}
        ends = np.cumsum(weights.part.widths).tolist()
        self._columns = {
            n: slice(e - w, e) for n, w, e in zip(weights.part.params, weights.part.widths, ends, strict=True)
        }
        self._spans: dict[tuple[str, ...], list[_Span]] = {}
        self._in_step = True

    def step(self, rows: slice, gradients: Mapping[str, Gradient], correction: Tensor | None, own: Any = None) -> None:
        totals = {name: as_tensor(gradient) for name, gradient in gradients.items()}
        for name, term in ({} if correction is None else self._part.split(correction)).items():
            totals[name] = totals[name] + term if name in totals else term
        for span in self._find_spans(tuple(name for name in self._groups if name in totals)):
            for name in span.names:
                self._counts[name][rows] += 1
            gradient = torch.cat([totals[name].reshape(rows.stop - rows.start, -1) for name in span.names], 1)
            tensors = (tensor[rows, span.columns] for tensor in (self._weights.params, *self._moments.values()))
            settings = None if own is None else own[self._numbers[span.names[0]]]
            if self._is_rmsprop:
                _rmsprop(span.group, settings, gradient, *tensors)
            else:
                self._adam(span.group, settings, self._counts[span.names[0]][rows], gradient, *tensors)

    def _find_spans(self, names: tuple[str, ...]) -> list[_Span]:
        """Parameters are stepped together for as long as every step has been for the same ones."""
        self._in_step &= not self._spans or names in self._spans
        if not self._in_step:
            return [_Span([name], self._columns[name], self._groups[name]) for name in names]
        if names not in self._spans:
            spans = self._spans[names] = list[_Span]()
            for name in names:
                own, group = self._columns[name], self._groups[name]
                if spans and spans[-1].group is group and spans[-1].columns.stop == own.start:
                    spans[-1].names.append(name)
                    spans[-1].columns = slice(spans[-1].columns.start, own.stop)
                else:
                    spans.append(_Span([name], own, group))
        return self._spans[names]

    def _adam(self, group: dict[str, Any], own: Any, counts: Any, gradient: Tensor, *tensors: Tensor) -> None:
        (params, mean, square), (beta1, beta2) = tensors, map(float, group["betas"])
        (lr, beta1), decay = (float(group["lr"]), beta1) if own is None else own, group["weight_decay"]
        # η m̂ / (√v̂ + ε) is m / (a √v + b), where a and b depend on a client's rate and count of steps alone.
        first = (1 - beta1**counts) / np.where(lr == 0, 1e-30, lr)
        factors = [first / np.sqrt(1 - beta2**counts), first * group["eps"]]
        a, b, *others = by_row(np.stack(factors if own is None else [*factors, 1 - lr * decay, 1 - beta1]), params)
        shrink, rate = others or (1 - lr * decay, 1 - beta1)
        if decay and (self._is_adamw or group.get("decoupled_weight_decay")):
            params.mul_(shrink)
        elif decay:
            gradient.add_(params, alpha=decay)
        mean.lerp_(gradient, rate)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        params.addcdiv_(mean, torch.addcmul(b, torch.sqrt(square, out=gradient), a, out=gradient), value=-1)

    def state_dict(self, row: int) -> dict[int, Any]:
        return {
            self._positions[name]: {"step": torch.tensor(float(counts[row]))}
            | {key: own[name][row] for key, own in self._named.items() if self._holds(name, key)}
            for name, counts in self._counts.items()
            if counts[row]
        }

    def load_state_dict(self, row: int, state: Mapping[Any, Any]) -> None:
        for name, counts in self._counts.items():
            if own := state.get(self._positions[name]):
                counts[row] = int(own["step"])
                for key in self._named.keys() & own.keys():
                    self._named[key][name][row] = own[key]
        self._in_step &= len({counts[row] for counts in self._counts.values()}) <= 1

    def _holds(self, name: str, key: str) -> bool:
        return key != "momentum_buffer" or self._groups[name]["momentum"] > 0


def _rmsprop(group: dict[str, Any], own: Any, gradient: Tensor, *tensors: Tensor) -> None:
    params, velocity, square = tensors
    if group["weight_decay"]:
        gradient.add_(params, alpha=group["weight_decay"])
    scale = square.mul_(group["alpha"]).addcmul_(gradient, gradient, value=1 - group["alpha"]).sqrt().add_(group["eps"])
    lr, momentum = (float(group["lr"]), group["momentum"]) if own is None else by_row(own, params)
    change = velocity.mul_(momentum).addcdiv_(gradient, scale) if group["momentum"] else gradient.div_(scale)
    params.sub_(change * lr)
