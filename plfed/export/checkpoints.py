"""Lightning's checkpoints: one client's model, for ``load_from_checkpoint``."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
import torch

from plfed.backends.simulation import Simulation
from plfed.client import overrides, users_module
from plfed.data import FederatedDataModule
from plfed.export.modules import arguments_in, fill_in_sizes, with_attributes
from plfed.training.module.binding import lent
from plfed.training.module.rules import holds_rule, load_client_state
from plfed.training.module.stand_in import TrainerStandIn
from plfed.utils.atomic import write_synced
from plfed.utils.configured import defaults_of
from plfed.utils.frozen_base import copy_module, with_base
from plfed.utils.internals import hyperparameter_entries

_SIZES = ("input_shape", "num_classes", "num_targets", "vocab_size")
_OTHERWISE = "Export without `format`, and open the model with `load_export`."


class LightningCheckpoint:
    """Saves the user's own ``LightningModule`` if the run wraps one, and else the run's module."""

    def __init__(self, simulation: Simulation, manifest: dict[str, Any]) -> None:
        self._module = module = copy_module(simulation.model.module).cpu()
        self._owner = users_module(module)
        self._entries: dict[str, Any] = {
            "pytorch-lightning_version": lightning.__version__,
            "epoch": 0,
            "global_step": 0,
        }
        self._entries |= hyperparameter_entries(self._owner)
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
