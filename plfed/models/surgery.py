"""Changes to a network that was written elsewhere: finding layers by name, swapping them and loading weights."""

import json
import math
import pickle
from collections.abc import Collection, Mapping
from copy import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from plfed.data.io.text import existing_file
from plfed.training.module.rules import PREFIX
from plfed.utils.frozen_base import FrozenBase
from plfed.utils.internals import BatchNorm, child_table, set_child_table

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def find_module(network: nn.Module, name: str) -> nn.Module:
    """The submodule with a dotted ``name``. The error for a wrong name lists the right ones."""
    module, prefix = network, ""
    for piece in name.split("."):
        children = {key: child for key, child in child_table(module).items() if child is not None}
        if piece not in children:
            choices = ", ".join(prefix + key for key in children) or prefix.rstrip(".") or "(it has none)"
            raise ValueError(f"{type(network).__name__} has no module {name!r}. Choose from: {choices}.")
        module, prefix = children[piece], f"{prefix}{piece}."
    return module


def without(network: nn.Module, name: str) -> nn.Module:
    """A view of ``network`` that skips the submodule ``name`` and shares every tensor with it."""
    view = copy(network)
    first, _, rest = name.partition(".")
    stand_in = without(network.get_submodule(first), rest) if rest else nn.Identity()
    set_child_table(view, child_table(network) | {first: stand_in})
    return view


def swap_batch_norm(network: nn.Module, groups: int) -> None:
    """Replace each BatchNorm with a GroupNorm that has its scale and shift, in as many of ``groups`` as divide it."""
    for name, old in list(network.named_modules(remove_duplicate=False)):
        if isinstance(old, BatchNorm):
            new = nn.GroupNorm(math.gcd(groups, old.num_features), old.num_features, old.eps, old.affine)
            new.weight, new.bias = old.weight, old.bias
            network.set_submodule(name, new)


def load_weights(
    network: nn.Module, path: str | Path, replaceable: Collection[str], base: FrozenBase | None = None
) -> None:
    """Load a file of tensors, or the shared tensors of an export's folder.

    The ``replaceable`` modules keep their own weights where the stored ones do not fit. The file need not hold the
    frozen ``base``.
    """
    own, files = network.state_dict(), _weight_files(path)
    stored = {key: t for file in files for key, t in _read_tensors(file).items() if not key.startswith(PREFIX)}
    fitting = {key: tensor for key, tensor in stored.items() if key in own and tensor.shape == own[key].shape}
    # safetensors stores a tied tensor under one of its names only.
    loaded = {own[key].data_ptr() for key in fitting}
    missing = [key for key in own if own[key].data_ptr() not in loaded and not key.endswith("num_batches_tracked")]
    missing = [key for key in missing if base is None or key not in base.keys]
    if Path(path).expanduser().is_dir():  # What the clients kept to themselves starts afresh.
        missing = [key for key in missing if key in stored]
    surplus = [key for key in stored if key not in own and not key.endswith(_RUNNING_STATISTICS)]
    spared = tuple(f"{name}." for name in replaceable)
    for keys, problem in ((missing, "lacks, or has another shape for,"), (surplus, "has no place in the network for")):
        if keys := [key for key in keys if not key.startswith(spared)]:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise ValueError(
                f"{path} {problem} {', '.join(keys[:3])}{more}. Give the state dict of a {type(network).__name__} "
                "with the same layers."
            )
    network.load_state_dict(fitting, strict=False)


def _weight_files(path: str | Path) -> list[Path]:
    """The files to read, each on top of the one before.

    An export's folder stands for its shared tensors. A client's file in a compact export needs those too.
    """
    path = Path(path).expanduser()
    folder = path if path.is_dir() else path.parent
    manifest = _export_manifest(folder)
    shared = [folder / "shared/global.safetensors"] if manifest.get("shared") else []
    if not path.is_dir():
        completed = manifest.get("compact") and path.name in manifest["clients"].values()
        return [existing_file(file) for file in (*(shared if completed else ()), path)]
    if not manifest:
        raise ValueError(f"{path} is a folder, and no export. Give a file of weights, or what `plfed export` wrote.")
    if not shared:
        example = next(iter(manifest["clients"].values()), "CLIENT.safetensors")
        raise ValueError(f"The clients of the export {path} share nothing. Give one's file, such as {path / example}.")
    return [existing_file(shared[0])]


def _export_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) and isinstance(manifest.get("clients"), dict) else {}


def _read_tensors(file: Path) -> Mapping[str, Tensor]:
    try:
        if file.suffix.lower() == ".safetensors":
            return load_file(file)
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise ValueError(
            f"{file} is damaged, or holds more than tensors. Save the network's state dict with safetensors."
        ) from error
    stored = stored.get("state_dict", stored) if isinstance(stored, Mapping) else stored
    if not isinstance(stored, Mapping) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise ValueError(f"{file} is not a state dict. Save `network.state_dict()` with safetensors.")
    return stored
