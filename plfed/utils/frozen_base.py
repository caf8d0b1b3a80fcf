"""Pretrained tensors that a run refers to by name and checksum, instead of copying or storing them."""

import hashlib
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


@dataclass(frozen=True)
class FrozenBase:
    """The frozen tensors that a module loads by itself, from a published model or a folder.

    They keep their own type and are held once. Checkpoints, exports and clients' state dicts leave them out.

    Attributes:
        name: Where they come from.
        keys: Their keys in the module's state dict.
        adapted: Whether trainable layers lie among them. They then run in training mode, so that dropout and
            activation checkpointing work. Normalisation statistics stay as they are in either case.
        revision: The Hub's branch, tag or commit, if one was named.
    """

    name: str
    keys: frozenset[str]
    adapted: bool = False
    revision: str | None = None

    def describe(self, state: Mapping[str, Any], read: Any = lambda tensor: tensor) -> dict[str, str]:
        """The name, and a checksum of the types, shapes and values that the module's ``state`` holds under the keys."""
        digest = hashlib.sha256()
        for key in sorted(self.keys):
            tensor = read(state[key]).detach().cpu().contiguous()
            digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        revision = {"revision": self.revision} if self.revision else {}
        return {"name": self.name, "sha256": digest.hexdigest(), **revision}


def describe_base(module: nn.Module) -> dict[str, str] | None:
    """The name and the checksum of a client module's frozen base, if it has one."""
    base = getattr(module, "frozen_base", None)
    return base.describe(module.state_dict()) if base and base.keys else None


def check_same_base(saved: Mapping[str, str] | None, current: Mapping[str, str] | None) -> None:
    """Refuse a base other than the one that ``saved`` describes. It may have moved, as only its contents count."""
    if saved is not None and (current is None or current["sha256"] != saved["sha256"]):
        found = "has no frozen base" if current is None else f"has {current['name']} ({current['sha256'][:12]})"
        raise ValueError(
            f"These weights were trained on the frozen base {saved['name']} (checksum {saved['sha256'][:12]}), and "
            f"this model {found}. Load the same weights in the same `dtype`: pin the `revision`, or restore the folder."
        )


def with_base(module: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """``state`` with the module's own frozen base, so that it loads strictly."""
    if (base := getattr(module, "frozen_base", None)) is None:
        return state
    return {key: tensor for key, tensor in module.state_dict().items() if key in base.keys} | dict(state)


def copy_module(module: ModuleT) -> ModuleT:
    """A deep copy of a client module that shares the memory of its frozen base."""
    base, shared = getattr(module, "frozen_base", None), {}
    if base is not None:
        for key, tensor in module.state_dict(keep_vars=True).items():
            if key in base.keys and isinstance(tensor, nn.Parameter):
                shared[id(tensor)] = nn.Parameter(tensor.data, requires_grad=False)
    return deepcopy(module, shared)
