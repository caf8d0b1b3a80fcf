"""Pools before a ReLU rather than after it, which gives the same values and gradients for a quarter of the work."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from torch import nn

from plfed.internals import has_hooks


def pooling_first(layers: Iterable[nn.Module]) -> dict[nn.Module, Callable[[Any], Any]]:
    """For each ``nn.Sequential`` that has a ReLU followed by max-pooling, a ``forward`` that swaps the two."""
    forwards: dict[nn.Module, Callable[[Any], Any]] = {}
    for stack in layers:
        if type(stack) is nn.Sequential and not has_hooks(stack):
            order = list(stack)
            for i in range(len(order) - 1):
                if _commute(*order[i : i + 2]):
                    order[i : i + 2] = order[i + 1], order[i]
            if order != list(stack):
                forwards[stack] = _in_turn(order)
    return forwards


def _commute(first: nn.Module, second: nn.Module) -> bool:
    if type(first) is not nn.ReLU or type(second) is not nn.MaxPool2d or has_hooks(first) or has_hooks(second):
        return False
    return not first.inplace and not second.return_indices


def _in_turn(layers: list[nn.Module]) -> Callable[[Any], Any]:
    return lambda inputs: reduce(lambda x, layer: layer(x), layers, inputs)
