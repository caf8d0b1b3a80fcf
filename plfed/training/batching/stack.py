"""What every batching rule is given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from plfed.training.batching.generators import ClientGenerators
from plfed.training.batching.gradients import Gradient, Outer, as_tensor
from plfed.utils.internals import add_client_dimension, remove_client_dimension


class Grouped(NamedTuple):
    """Where the rows of a pass are samples of a few clients, those clients' linear weights, which are not copied.

    Attributes:
        matrices: The weights by name, a row a client. The module gets stand-ins that only a linear layer may use.
        slots: Each sample's place in a table with ``width`` places for each client.
    """

    matrices: Mapping[str, Tensor]
    slots: Tensor
    width: int

    def spread(self, rows: Tensor, clients: int) -> Tensor:
        """``rows`` in that table, which is filled with zeros."""
        return rows.new_zeros(clients * self.width, *rows.shape[1:]).index_copy(0, self.slots, rows)


class Stack:
    """One pass of some clients under ``vmap``. ``seeds`` gives a seed for each, if the pass may draw numbers.

    A linear layer whose weight is *watched* hides that weight from autograd, so that its gradient is never written
    out. Differentiate with respect to :attr:`outputs` too, and pass the result to :meth:`complete`.
    """

    def __init__(self, device: torch.device, seeds: Callable[[], Sequence[int]] | None = None) -> None:
        self.size = self.level = 0
        self.generators = ClientGenerators(device, seeds)
        self.watched: dict[int, str] = {}
        self.grouped: Grouped | None = None
        self.outputs: dict[str, Any] = {}
        self._calls: dict[str, tuple[str, Tensor]] = {}

    def rows(self, tensor: Tensor) -> Tensor:
        """One client's ``tensor``, as the module sees it, as a plain tensor with a row for each client."""
        return remove_client_dimension(tensor, self.level, self.size)

    def each(self, rows: Tensor) -> Tensor:
        """Undo :meth:`rows`."""
        return add_client_dimension(rows, self.level)

    def note(self, name: str, inputs: Tensor, output: Tensor) -> None:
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
