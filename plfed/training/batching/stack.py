"""What every batching rule is given."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from plfed.training.optimization.steppers import Gradient, Outer, as_tensor
from plfed.utils.devices import is_host, seed_device
from plfed.utils.internals import add_client_dimension, remove_client_dimension


class ClientGenerators:
    """Draws for each client in turn. Use it outside ``vmap``."""

    def __init__(self, device: torch.device, seeds: Callable[[], Sequence[int]] | None) -> None:
        self._device, self._find_seeds = device, seeds
        self._device_states: dict[int, Tensor] = {}

    @cached_property
    def _seeds(self) -> Sequence[int]:
        if self._find_seeds is None:
            raise RuntimeError("it draws random numbers")
        return self._find_seeds()

    @cached_property
    def host(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed) for seed in self._seeds]

    def draw(self, function: Callable[[int], Any]) -> list[Any]:
        """``function(row)`` for each client, with torch's global generators standing where that client's do."""
        results, backend = [], None if is_host(self._device) else torch.get_device_module(self._device)
        for row, generator in enumerate(self.host):
            if backend is not None and row in self._device_states:
                backend.set_rng_state(self._device_states[row], self._device)
            elif backend is not None:
                seed_device(self._device, self._seeds[row])
            torch.set_rng_state(generator.get_state())
            results.append(function(row))
            generator.set_state(torch.get_rng_state())
            if backend is not None:
                self._device_states[row] = backend.get_rng_state(self._device)
        return results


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
