"""Dropout and other random draws, with the very numbers that each client would get alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.training.batching.stack import Stack
from plfed.utils.devices import is_host
from plfed.utils.internals import is_stacked, outside_vmap, tree_flatten


def dropout(stack: Stack, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or p == 0:
        return input
    rows = stack.rows(input)
    with outside_vmap():
        mask = dropout_mask(stack, rows, p)
    return input.mul_(stack.each(mask)) if inplace else input * stack.each(mask)


def dropout_mask(stack: Stack, rows: Tensor, p: float) -> Tensor:
    """What dropout multiplies ``rows`` by. Each client's lies in memory as its row does, which may order the draws."""
    one = torch.ones_like(rows[0], requires_grad=False)
    if not is_host(rows.device) or not 0 < p < 1:
        return torch.stack(stack.generators.draw(lambda _: F.dropout(one, p)))
    masks = one.new_empty_strided(rows.shape, (one.numel(), *one.stride()))
    for mask, generator in zip(masks.unbind(), stack.generators.host, strict=True):
        mask.bernoulli_(1 - p, generator=generator)
    return masks.div_(1 - p)


def client_by_client(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The rule that calls a random ``function`` for each client, and leaves the rest of the step batched."""

    def rule(stack: Stack, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("training") is False:
            return function(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        rows = {i: stack.rows(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and is_stacked(leaf)}
        in_place = function.__name__.endswith("_") or kwargs.get("inplace")
        if "generator" in kwargs or (in_place and 0 not in rows):
            raise RuntimeError(f"it draws random numbers with `{function.__name__}`")
        if function.__name__ in _ORDERED_BY_MEMORY and not all(own[0].is_contiguous() for own in rows.values()):
            raise RuntimeError(f"it draws random numbers with `{function.__name__}`, in the shape of a strided tensor")

        def call(row: int) -> Tensor:
            own, named = structure.unflatten([rows[i][row] if i in rows else leaf for i, leaf in enumerate(leaves)])
            return function(*own, **named)

        with outside_vmap():
            results = stack.generators.draw(call)
            return args[0] if in_place else stack.each(torch.stack(results))

    return rule


_ORDERED_BY_MEMORY = ("rand_like", "randn_like", "randint_like", "normal_", "uniform_", "bernoulli_", "bernoulli")
RANDOM_FUNCTIONS = (
    *(F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.rand_like, torch.randn_like, torch.randint_like),
    *(torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_),
)
