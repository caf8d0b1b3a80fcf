"""Cheaper ways to run some of torch's layers, which change nothing but rounding."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

from torch import nn

from plfed.engine import winograd

Forward = Callable[[Any], Any]


def has_hooks(layer: nn.Module) -> bool:
    """Whether calling ``layer`` may do more than its class's ``forward``."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or "forward" in vars(layer))


def find_shortcuts(layers: Iterable[nn.Module]) -> dict[nn.Module, Forward]:
    """A ``forward`` for each of ``layers`` that has a cheaper one than its own."""
    found = {layer: _shortcut(layer) for layer in layers if not has_hooks(layer)}
    return {layer: forward for layer, forward in found.items() if forward is not None}


def _shortcut(layer: Any) -> Forward | None:
    if winograd.is_eligible(layer):
        return partial(winograd.forward, layer)
    return _pooling_first(layer) if type(layer) is nn.Sequential else None


def _pooling_first(stack: nn.Sequential) -> Forward | None:
    """Max-pooling before a ReLU rather than after it leaves the ReLU a quarter of the work."""
    order = list(stack)
    for i in range(len(order) - 1):
        if _commute(*order[i : i + 2]):
            order[i : i + 2] = order[i + 1], order[i]
    return None if order == list(stack) else lambda inputs: reduce(lambda x, layer: layer(x), order, inputs)


def _commute(first: nn.Module, second: nn.Module) -> bool:
    if type(first) is not nn.ReLU or type(second) is not nn.MaxPool2d or has_hooks(first) or has_hooks(second):
        return False
    return not first.inplace and not second.return_indices
