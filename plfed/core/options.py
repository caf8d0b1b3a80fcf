"""The trainer's settings that the engine acts on."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from plfed.core.channels import ChannelSetting, SiteSetting
from plfed.utils.checks import check_choice, check_count, check_range

_ALIASES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_AUTOCAST = {"32-true": None, "64-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclass(frozen=True)
class Precision:
    """One of Lightning's precision settings. Weights, corrections and averages never drop below float32."""

    name: str = "32-true"
    autocast_dtype: torch.dtype | None = None
    scales_loss: bool = False

    @classmethod
    def parse(cls, value: str | int) -> "Precision":
        name = check_choice("precision", _ALIASES.get(str(value), str(value)), _AUTOCAST)
        return cls(name, _AUTOCAST[name], name == "16-mixed")

    def for_weights(self, dtype: torch.dtype, base: Iterable[torch.Tensor] = ()) -> "Precision":
        """The precision really in use when the weights have ``dtype``, beside the tensors of a frozen ``base``."""
        if dtype != torch.float64:
            return replace(self, scales_loss=self.name == "16-mixed" or any(own.dtype == torch.float16 for own in base))
        if self.autocast_dtype is not None:
            raise ValueError(f"`precision` is {self.name}, but the model is in float64. Call `model.float()` first.")
        return Precision("64-true")


def parse_bytes(name: str, value: int | str | None) -> int | None:
    """A number of bytes, from a number or text such as ``"2GB"`` or ``"512 MiB"``."""
    if value is None:
        return None
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*([kmgt]i?)?b?\s*", str(value).lower())
    if match is None:
        raise ValueError(f"`{name}` is {value!r}. Give a number of bytes, or a size such as '2GB'.")
    return int(float(match[1]) * _UNITS[match[2] or ""])


@dataclass(frozen=True)
class Options:
    seed: int
    participation: float
    precision: Precision
    executor: str
    clip_norm: float | None
    keep_optimizer_state: bool
    on_divergence: str
    dropout_rate: float
    corruption: Any
    cohort_memory: int | None
    state_memory: int | None
    clients_per_round: int | None = None
    privacy: ChannelSetting | None = None
    compression: SiteSetting | None = None
    max_rounds: int | None = None
    accumulate_grad_batches: int = 1
    callbacks: tuple[Any, ...] = ()
    limits: Mapping[str, float] = field(default_factory=dict)
    ranks_per_client: int = 1
    shard: str = "none"
    seat: dict[str, Any] | None = None  # In a real federation: this end's name, and what a site was told of the run.

    def __post_init__(self) -> None:
        check_choice("shard", self.shard, ("none", "base"))
        if check_count("ranks_per_client", self.ranks_per_client) == 1 and self.shard != "none":
            raise ValueError("`shard` divides a base between the ranks of one client. Set `ranks_per_client` too.")
        check_count("seed", self.seed, 0)
        check_count("accumulate_grad_batches", self.accumulate_grad_batches)
        for split, limit in self.limits.items():
            name = f"limit_{split}_batches"
            check_count(name, limit) if isinstance(limit, int) else check_range(name, limit, 0, 1, "(]")
        check_range("participation", self.participation, 0, 1, "(]")
        check_choice("executor", self.executor, ("auto", "loop", "batched"))
        check_range("gradient_clip_val", self.clip_norm or 0)
        check_choice("on_divergence", self.on_divergence, ("stop", "skip"))
        check_range("dropout_rate", self.dropout_rate, 0, 1)
        if self.clients_per_round is not None:
            check_count("clients_per_round", self.clients_per_round)
            if self.participation != 1:
                raise ValueError("Both `participation` and `clients_per_round` are set. Give one of them.")

    def for_new_clients(self, precision: Precision) -> "Options":
        """The options for clients that adapt to a trained run, and so are not sampled and send nothing."""
        privacy = self.privacy if self.privacy and self.privacy.covers_new_clients else None
        unused: Any = dict.fromkeys(("corruption", "clients_per_round", "compression", "seat"))
        return replace(self, precision=precision, privacy=privacy, **unused)
