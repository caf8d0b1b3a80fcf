"""What a client has set on its module outside the state dict, such as a threshold fitted in validation."""

from base64 import b64decode, b64encode
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.utils.data import Subset

from plfed.backends.simulation import Simulation
from plfed.client import ClientModule
from plfed.scoring.epochs import is_tensor_change
from plfed.site.forward import predict
from plfed.training.module.snapshot import Snapshot, label
from plfed.training.module.storable import decode, encode
from plfed.utils.frozen_base import copy_module


def read_attributes(simulation: Simulation, include_samples: bool, is_private: bool) -> str:
    """As text, the loaded client's single numbers and the vectors that it predicts with. More may hold samples."""
    model, kept = simulation.model, {}
    if not model.may_change:
        return ""
    stored = {id(own) for own in model.module.state_dict(keep_vars=True).values()}
    if is_private and any(map(is_tensor_change, model.given.changes().items())):
        raise ValueError("A hook changes the model's tensors outside training, where ε does not hold. Remove it.")
    for name, (layer, key) in model.changed_attributes().items():
        if not isinstance(layer, nn.Module) or (id(value := getattr(layer, key)) in stored and not is_private):
            continue
        axes = _axes(value)
        if (is_private or axes > 0) and not (id(value) in stored or _is_needed(simulation, layer, key)):
            continue
        if is_private:
            raise ValueError(f"`{label(name)}` is set outside training, and so outside ε. Predict without it.")
        if axes > 1 and not include_samples:
            raise ValueError(
                f"The model predicts with `{label(name)}`, which may hold its client's samples. To hand that out, set "
                "`--include_samples true`."
            )
        kept[name.rpartition(".")[0], key] = value
    return b64encode(safetensors.torch.save(encode(kept, Snapshot({})))).decode() if kept else ""


def with_attributes(module: ClientModule, text: str) -> ClientModule:
    """A copy of ``module`` with a client's attributes, or itself if there are none. They can only be plain data."""
    if text:
        layers = dict((module := copy_module(module)).named_modules(prefix="self"))
        found = decode(safetensors.torch.load(b64decode(text)), Snapshot({}), torch.device("cpu"), plain=True)
        for (path, key), value in found.items():
            setattr(layers[path], key, value)
    return module


def _axes(value: Any) -> int:
    if isinstance(value, list | tuple | dict):
        return 1 + max(map(_axes, value.values() if isinstance(value, dict) else value), default=0)
    return getattr(value, "ndim", 0 if isinstance(value, int | float | str | None) else 2)


def _is_needed(simulation: Simulation, layer: nn.Module, key: str) -> bool:
    """Whether prediction works with the attribute, and fails with something useless in its place."""

    def predicts(spoiled: dict[str, Any]) -> bool:
        with simulation.model.rehearsal():
            vars(layer).update(spoiled)
            try:
                predict(simulation.runtime, Subset(next(iter(simulation.clients.train.values())), [0, 0]))
            except Exception:
                return False
        return True

    return predicts({}) and not predicts({key: object()})
