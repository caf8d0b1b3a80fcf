"""A client's model in other programs' formats: ``torch.export`` programs, ONNX files and Lightning's checkpoints."""

import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from itertools import islice
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor
from torch.export import Dim, ShapesCollection

from plfed.backends.simulation import Simulation
from plfed.client import overrides, users_module
from plfed.data import FederatedDataModule
from plfed.export.modules import arguments_in, fill_in_sizes, with_attributes
from plfed.training.module.binding import lent
from plfed.training.module.rules import holds_rule, load_client_state
from plfed.training.module.stand_in import TrainerStandIn
from plfed.utils.atomic import write_synced
from plfed.utils.checks import import_extra
from plfed.utils.configured import defaults_of
from plfed.utils.frozen_base import copy_module, with_base
from plfed.utils.internals import hyperparameter_entries, tree_flatten, tree_map

_SAMPLES_SEEN = 32
_SIZES = ("input_shape", "num_classes", "num_targets", "vocab_size")
_OTHERWISE = "Export without `format`, and open the model with `load_export`."


class Program:
    """The module's ``forward`` in eval mode on the CPU, for any batch size and any length that it can take.

    It is traced once for all clients, unless each has attributes or a prediction rule, which become constants.
    The example is stored in every file, so it has neither the values nor the length of a client's sample.
    """

    def __init__(self, simulation: Simulation) -> None:
        self._dtype, self._shapes = simulation.model.layout.dtype, ShapesCollection()
        self._module = module = copy_module(simulation.model.module).to("cpu", self._dtype).eval()
        if (example := _root(module).example_input_array) is None:
            self._call: tuple[Any, Any] = (self._from_samples(simulation),), {}
        else:  # As in Lightning, a tuple holds the arguments and a dict the keywords.
            blank = tree_map(lambda leaf: self._blank([leaf], Dim.AUTO), example)
            self._call = ((), blank) if isinstance(blank, dict) else (blank if type(blank) is tuple else (blank,), {})
        self._program = self._trace(module)
        self._onnx: Any = None

    def _from_samples(self, simulation: Simulation) -> Any:
        datasets = list(islice(simulation.clients.train.values(), _SAMPLES_SEEN))
        batches = simulation.runtime.loader.samples(datasets).in_order(slice(0, len(datasets)), 1)
        try:
            inputs = [tree_flatten(self._module.split_batch(batch)[0]) for _, batch in islice(batches, _SAMPLES_SEEN)]
        except TypeError as error:
            raise TypeError(f"{error} For a program, the module's `example_input_array` is enough.") from None
        alike = zip(*(leaves for leaves, structure in inputs if structure == inputs[0][1]), strict=True)
        return inputs[0][1].unflatten([self._blank(leaves, None) for leaves in alike])

    def _blank(self, leaves: Any, other_axes: Any) -> Any:
        """Ones in the place of these tensors. An axis in which they differ, or of token ids, is a length."""
        if not isinstance(first := leaves[0], Tensor) or not first.ndim:
            return first
        shape, axes = [2], {0: Dim.DYNAMIC}
        for axis in range(1, first.ndim):
            varies = len({leaf.shape[axis] for leaf in leaves}) > 1
            shape.append((8 if first.ndim < 4 else 64) if varies else first.shape[axis])
            axes[axis] = Dim.DYNAMIC if varies else other_axes if first.is_floating_point() else Dim.AUTO
        blank = torch.ones(shape, dtype=self._dtype if first.is_floating_point() else first.dtype)
        self._shapes[blank] = axes
        return blank

    def _trace(self, module: Any) -> Any:
        try:
            with redirect_stderr(io.StringIO()):  # A failed trace prints its whole graph.
                return torch.export.export(_root(module), *self._call, dynamic_shapes=self._shapes, strict=False)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200]
            raise ValueError(
                f"torch.export cannot trace {type(_root(module)).__name__}: {reason}. Give it an `example_input_array` "
                "if `forward` takes other inputs, or export without `programs` and `onnx`."
            ) from error

    def _of(self, state: Mapping[str, Tensor], attributes: str) -> Any:
        module = load_client_state(with_attributes(self._module, attributes), state)  # The program holds its tensors.
        return self._trace(module) if attributes or holds_rule(state) else self._program

    def save(self, state: Mapping[str, Tensor], attributes: str, path: Path) -> None:
        torch.export.save(self._of(state, attributes), contents := io.BytesIO())
        write_synced(path, contents.getvalue())

    def save_onnx(self, state: Mapping[str, Tensor], attributes: str, path: Path) -> None:
        import_extra("onnxscript", "onnx", "The onnx format")
        program = self._of(state, attributes)
        if self._onnx is None or program is not self._program:
            # Without folding, the graph's initializers stay the module's own tensors. ONNX Runtime folds as it loads.
            self._onnx = torch.onnx.export(program, optimize=False, verbose=False)
            for node in self._onnx.model.graph.all_nodes():
                node.metadata_props.clear()  # Stack traces, with this machine's paths.
        self._onnx.save(path)


def _root(module: Any) -> Any:
    """The module whose ``example_input_array`` gives the program's arguments, if any does."""
    return next((own for own in (module, users_module(module)) if own.example_input_array is not None), module)


class LightningCheckpoint:
    """Saves the user's own ``LightningModule`` if the run wraps one, and else the run's module."""

    def __init__(self, simulation: Simulation, manifest: dict[str, Any]) -> None:
        self._module = module = copy_module(simulation.model.module).cpu()
        self._owner = users_module(module)
        self._entries: dict[str, Any] = hyperparameter_entries(self._owner)
        self._entries |= {"pytorch-lightning_version": lightning.__version__, "epoch": 0, "global_step": 0}
        if self._owner is not module:
            return
        arguments, is_ready = arguments_in(manifest), type(module).__module__.startswith("plfed.")
        if is_ready and (info := getattr(module, "task_info", None)):
            arguments = {name: None for name in defaults_of(type(module)) if name in _SIZES} | arguments
            fill_in_sizes(arguments, info)
        if is_ready or not module.hparams:
            self._entries |= {"hyper_parameters": arguments, "hparams_name": "kwargs"}
        if overrides(module, "build") and not (is_ready and self._builds_alone()):
            raise ValueError(
                f"{type(module).__name__} makes layers from the data in `build`, which `load_from_checkpoint` does "
                f"not call. {_OTHERWISE}"
            )

    def _builds_alone(self) -> bool:
        try:
            type(self._module)(**self._entries["hyper_parameters"]).load_state_dict(self._module.state_dict())
        except (TypeError, ValueError, RuntimeError, AttributeError):
            return False
        return True

    def save(self, state: Mapping[str, Any], attributes: str, path: Path) -> None:
        if holds_rule(state):
            raise ValueError(f"This algorithm predicts by a rule, which a checkpoint cannot hold. {_OTHERWISE}")
        module = load_client_state(with_attributes(self._module, attributes), state)
        tensors = state if self._owner is self._module else with_base(module, state)
        checkpoint = self._entries | {"state_dict": dict(tensors)}
        with lent(TrainerStandIn(module, FederatedDataModule())):
            users_module(module).on_save_checkpoint(checkpoint)
        torch.save(checkpoint, contents := io.BytesIO())
        write_synced(path, contents.getvalue())
