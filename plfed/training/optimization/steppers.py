"""Optimizers that step rows of a cohort."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from plfed.core.weights import Part, Weights
from plfed.training.batching.gradients import Gradient, Outer, as_tensor, multiplied_if_small
from plfed.utils.devices import upload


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
