"""Puts PEFT's LoRA adapters into a network, and finds the frozen base around them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from plfed.utils.frozen_base import FrozenBase
from plfed.utils.internals import tree_map_only

SHARED, PERSONAL = "default", "personal"
PREFIX = "base_model.model."  # PEFT puts this before the names of the network that it wraps.
# Attention's query and value projections, for the networks for which PEFT has no default.
_QUERY_AND_VALUE = ("q_lin", "v_lin", "query", "value", "q_proj", "v_proj", "qkv")


@dataclass(frozen=True)
class Lora:
    """The settings of the adapters. ``second`` adds one named ``personal``, whose output is summed with the first's."""

    rank: int
    alpha: float
    dropout: float
    targets: Sequence[str] | None
    freeze_a: bool
    second: bool

    def apply(self, peft: Any, network: nn.Module, head: Sequence[str], revision: str | None) -> nn.Module:
        """``network`` as a ``PeftModel`` in which only the adapters train. The ``head`` gets none."""
        layers = {name: layer for name, layer in network.named_modules() if _can_be_adapted(layer)}
        spared = [name for name in layers if is_within(name, head)]
        layers = {name: layer for name, layer in layers.items() if name not in spared}
        targets = self._targets(peft, network, layers)
        transposed = all(_is_transposed(layer) for name, layer in layers.items() if _matches(name, targets))

        def config() -> Any:
            return peft.LoraConfig(
                r=self.rank,
                lora_alpha=self.alpha,
                lora_dropout=self.dropout,
                target_modules=list(targets),
                exclude_modules=[name for name in spared if _matches(name, targets)] or None,
                fan_in_fan_out=transposed,
            )

        adapted = peft.get_peft_model(network, config(), SHARED, revision=revision)
        if self.second:
            adapted.add_adapter(PERSONAL, config())
            adapted.base_model.set_adapter([SHARED, PERSONAL])
        if self.freeze_a:
            for name in factors(adapted, "lora_A"):
                adapted.get_submodule(name).requires_grad_(False)
        return adapted

    def _targets(self, peft: Any, network: nn.Module, layers: dict[str, nn.Module]) -> Sequence[str]:
        kind = getattr(getattr(network, "config", None), "model_type", None)
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind, ())
        candidates = self.targets or dict.fromkeys([*usual, *_QUERY_AND_VALUE])
        found = [target for target in candidates if any(_matches(name, [target]) for name in layers)]
        if self.targets is None and found:
            return [target for target in found if target in usual] or found
        if self.targets and len(found) == len(self.targets):
            return found
        choices = ", ".join(sorted({_short_name(name) for name in layers}))
        if self.targets is None:
            raise ValueError(
                f"{type(network).__name__} has no usual place for LoRA. Set `lora_targets` from: {choices}."
            )
        missing = next(target for target in self.targets if target not in found)
        raise ValueError(f"`lora_targets` has {missing!r}, which is no layer of the body. Choose from: {choices}.")


def factors(network: nn.Module, factor: str, adapter: str | None = None) -> list[str]:
    """The names of the layers that are ``lora_A`` or ``lora_B``, of one adapter or of all."""
    paths = (name.split(".") for name, _ in network.named_modules())
    return [".".join(path) for path in paths if path[-2:-1] == [factor] and adapter in (None, path[-1])]


def is_within(name: str, modules: Collection[str]) -> bool:
    """Whether the tensor or layer ``name`` is one of ``modules``, or lies inside one."""
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def find_base(
    network: nn.Module, name: str, own: Collection[str], adapted: bool, revision: str | None = None
) -> FrozenBase | None:
    """The network's frozen tensors, but for the adapters' and those of the modules or tensors ``own``."""
    state = network.state_dict(keep_vars=True)
    kept = {id(tensor) for key, tensor in state.items() if is_within(key, own) or ".lora_" in key}
    keys = frozenset(
        key
        for key, value in state.items()
        if isinstance(value, Tensor) and not (value.requires_grad or id(value) in kept)
    )
    return FrozenBase(name, keys, adapted, revision) if keys else None


def train_in_float32(layer: nn.Module) -> None:
    """Raise a head on a 16-bit body to float32, and its inputs with it, so that small steps are not rounded away."""
    if any(parameter.dtype in (torch.bfloat16, torch.float16) for parameter in layer.parameters()):
        layer.float().register_forward_pre_hook(_match_inputs)


def _match_inputs(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    dtype = next(layer.parameters()).dtype
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's linear layer.


def _can_be_adapted(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) or _is_transposed(layer)


def _matches(name: str, targets: Collection[str]) -> bool:
    return f".{name}".endswith(tuple(f".{target}" for target in targets))


def _short_name(name: str) -> str:
    pieces = name.split(".")
    return ".".join(pieces[-2:] if pieces[-1].isdigit() else pieces[-1:])
