"""``torch.export`` programs: a model's graph with one client's weights."""

import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plfed.backends.simulation import Simulation
from plfed.training.module.rules import holds_rule, load_client_state
from plfed.utils.frozen_base import copy_module
from plfed.utils.internals import tree_map_only


class Program:
    """The module's ``forward`` in eval mode on the CPU, for any batch size.

    It is traced once for all clients, unless each has a prediction rule, whose tensors become constants of the trace.
    """

    def __init__(self, simulation: Simulation) -> None:
        self._module = copy_module(simulation.model.module).to("cpu", simulation.model.layout.dtype).eval()
        samples = simulation.runtime.loader.samples([next(iter(simulation.clients.train.values()))])
        _, batch = next(samples.in_order(slice(0, 1), 1))
        # The example is stored in every file, so it must be no client's sample.
        self._inputs = tree_map_only(Tensor, _blank, self._module.split_batch(batch)[0])
        self._program = self._trace()

    def _trace(self) -> Any:
        inputs = self._inputs
        shapes = tree_map_only(Tensor, _any_size, inputs)
        try:
            with redirect_stderr(io.StringIO()):  # A failed trace prints its whole graph.
                return torch.export.export(self._module, (inputs,), dynamic_shapes=(shapes,), strict=False)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200]
            raise ValueError(
                f"torch.export cannot trace {type(self._module).__name__}: {reason}. Export without `programs`."
            ) from error

    def save(self, state: Mapping[str, Tensor], path: Path) -> None:
        load_client_state(self._module, state)  # The program holds the module's own tensors.
        program = self._trace() if holds_rule(state) else self._program
        with path.open("wb") as file:
            torch.export.save(program, file)


def _blank(tensor: Tensor) -> Tensor:
    return torch.ones(2, *tensor.shape[1:], dtype=tensor.dtype)


def _any_size(tensor: Tensor) -> dict[int, Any]:
    return {0: torch.export.Dim.DYNAMIC}
