"""Linear layers' weight gradients as products that are never written out, as that takes longer than computing them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

SMALLEST_TAPPED = 8192  # Values in a weight. For fewer, the tap costs more than it saves.


class Outer(NamedTuple):
    """A linear layer's weight gradient, ``deltaᵀ inputs``, left unmultiplied so that a step can add it in one pass."""

    delta: Tensor
    inputs: Tensor


Gradient = Tensor | Outer


def as_tensor(gradient: Gradient) -> Tensor:
    return torch.bmm(gradient.delta.mT, gradient.inputs) if isinstance(gradient, Outer) else gradient


class LinearTaps(TorchFunctionMode):
    """Under ``vmap``, notes the input and the output of each call of ``F.linear`` on one of the watched weights.

    Autograd then does not see that use of the weight. Differentiate with respect to :attr:`outputs` too, and pass the
    result to :meth:`complete`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[str, Any] = {}
        self._watched: dict[int, str] = {}
        self._calls: dict[str, tuple[str, Tensor]] = {}

    def watch(self, weights: Mapping[str, Tensor]) -> None:
        self._watched = {id(weight): name for name, weight in weights.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and id(args[1]) in self._watched:
            return _Tap.apply(*args, lambda *seen: self._note(self._watched[id(args[1])], *seen))
        return func(*args, **(kwargs or {}))

    def _note(self, name: str, inputs: Tensor, output: Tensor) -> None:
        call = f"{name} call {len(self._calls)}"
        self._calls[call], self.outputs[call] = (name, inputs.detach()), get_gradient_edge(output)

    def complete(self, found: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Gradient]:
        """The gradients by parameter, with each noted call's share added to any that autograd found."""
        gradients: dict[str, Gradient] = {name: value for name, value in found.items() if name not in self._calls}
        for call, (name, inputs) in self._calls.items():
            if call in found:
                share = Outer(found[call].to(dtype).contiguous(), inputs.to(dtype))
                gradients[name] = as_tensor(gradients[name]) + as_tensor(share) if name in gradients else share
        return gradients


class _Tap(torch.autograd.Function):
    """``F.linear`` with a batching rule of its own, which is the only part that ever runs."""

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, bias: Tensor | None, note: Any) -> Tensor:
        return F.linear(inputs, weight, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        def by_client(position: int) -> Any:
            tensor, dim = arguments[position], dims[position]
            if tensor is None:
                return None
            return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        inputs, weight, bias = map(by_client, range(3))
        rows = inputs.reshape(info.batch_size, -1, inputs.shape[-1])
        tapped = rows.requires_grad or (
            bias is not None and bias.requires_grad
        )  # Or the output would have no gradient.
        matrix = (weight.detach() if tapped else weight).mT
        output = torch.bmm(rows, matrix) if bias is None else torch.baddbmm(bias.unsqueeze(1), rows, matrix)
        if tapped and output.requires_grad:
            arguments[3](rows, output)
        return output.view(*inputs.shape[:-1], -1), 0
