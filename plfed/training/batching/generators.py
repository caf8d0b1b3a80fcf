"""A stream of random numbers for each client of a batched step: the one that it would have had alone."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from plfed.utils.devices import is_host, seed_device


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
