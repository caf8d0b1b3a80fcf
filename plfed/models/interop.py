"""What a network from Transformers or PEFT needs: LoRA adapters, a frozen base, and the loss and scores of tokens."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric

from plfed.client import ClientModule
from plfed.metrics import IGNORED_LABEL
from plfed.utils.frozen_base import FrozenBase
from plfed.utils.internals import tree_map_only

SHARED, PERSONAL = "default", "personal"
PREFIX = "base_model.model."  # PEFT puts this before the names of the network that it wraps.
# Attention's query and value projections, for the networks for which PEFT has no default.
_QUERY_AND_VALUE = ("q_lin", "v_lin", "query", "value", "q_proj", "v_proj", "qkv")
SCORED_AT_ONCE = 1024  # Tokens. Each has a logit for every word of the vocabulary.


def logits_of(output: Any) -> Any:
    """The logits in a Transformers model's output, in float32 at least. An output without any stays as it is."""
    if not isinstance(logits := getattr(output, "logits", None), Tensor):
        return output
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def adopt_transformers(module: ClientModule, network: Any) -> bool:
    """If ``network`` is a Transformers model, adapted or not, give ``module`` its base and its task, and say so."""
    is_adapted = hasattr(network, "get_base_model")
    inner = network.get_base_model() if is_adapted else network
    if not hasattr(inner, "base_model_prefix") or not hasattr(inner, "can_generate"):
        return False
    subclasses = [kind for kind in type(module).__mro__ if issubclass(kind, ClientModule)]
    defined = {name for kind in subclasses if not kind.__module__.startswith("plfed.") for name in vars(kind)}
    if defined & {"forward", "loss", "training_step"}:
        return False  # The subclass says itself how the network is run.
    network.train()  # It is loaded in eval mode.
    if inner.can_generate() and not inner.config.is_encoder_decoder:
        steps = dict.fromkeys(("validation_step", "test_step"), partial(score_tokens, module))
        for name, method in {"loss": next_token_loss, "configure_metrics": token_metrics, **steps}.items():
            if name not in defined:
                setattr(module, name, method)
    if is_adapted:
        for layer in network.modules():
            if not list(layer.children()) and any(tensor.requires_grad for tensor in layer.parameters()):
                train_in_float32(layer)
        module.frozen_base = _base_of(network, inner)
    return True


def _base_of(network: Any, inner: Any) -> FrozenBase:
    """What PEFT expects to find again under the model's name. A head or a pooler may be new, so they are stored."""
    from peft import get_peft_model_state_dict

    base = None
    if inner.name_or_path:
        state = network.state_dict(keep_vars=True)
        adapters = [get_peft_model_state_dict(network, state, name) for name in network.peft_config]
        saved = {id(tensor) for adapter in adapters for tensor in adapter.values()}
        backbone = {id(tensor) for tensor in inner.base_model.state_dict(keep_vars=True).values()}
        if (words := inner.get_output_embeddings()) is not None:
            backbone |= {id(tensor) for tensor in words.parameters()}
        own = [key for key, t in state.items() if id(t) in saved or id(t) not in backbone or ".pooler." in key]
        base = find_base(network, inner.name_or_path, own, adapted=True)
    return base or FrozenBase("", frozenset(), adapted=True)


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
        kinds = nn.Linear | nn.Conv1d | nn.Conv2d
        layers = {name: own for name, own in network.named_modules() if isinstance(own, kinds) or _is_transposed(own)}
        spared = [name for name in layers if is_within(name, head)]
        layers = {name: layer for name, layer in layers.items() if name not in spared}
        targets = self._targets(peft, network, layers)
        transposed = all(_is_transposed(layer) for name, layer in layers.items() if _matches(name, targets))
        config = partial(
            peft.LoraConfig,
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
        choices = ", ".join(sorted({re.sub(r".*\.(?=\D)", "", name) for name in layers}))  # As `query` or `to_out.0`.
        if wrong := [target for target in self.targets or () if target not in found]:
            raise ValueError(f"`lora_targets` has {wrong[0]!r}, which is no layer of the body. Choose from: {choices}.")
        if not found:
            name = type(network).__name__
            raise ValueError(f"{name} has no usual place for LoRA. Set `lora_targets` from: {choices}.")
        return found if self.targets else [target for target in found if target in usual] or found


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
    frozen = (key for key, value in state.items() if isinstance(value, Tensor) and not value.requires_grad)
    keys = frozenset(key for key in frozen if id(state[key]) not in kept)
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


def _matches(name: str, targets: Collection[str]) -> bool:
    return f".{name}".endswith(tuple(f".{target}" for target in targets))


def token_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of predicting each next token, and whether it counts, both ``[texts, tokens]``."""
    following = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).long()
    losses = F.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none")
    return losses.view_as(following), following != IGNORED_LABEL


def next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over a batch's tokens. A batch with none to learn has no gradient."""
    losses, counted = token_losses(logits, labels)
    return losses.sum() / counted.sum().clamp(min=1)


def score_tokens(module: ClientModule, batch: Any, batch_idx: int = 0) -> dict[str, Any]:
    """A scoring step for :func:`token_metrics`, which holds the logits of a few texts at a time."""
    inputs, labels = module.split_batch(batch)
    step = max(1, SCORED_AT_ONCE // labels.shape[1])
    slices = (slice(start, start + step) for start in range(0, len(labels), step))
    pieces = [token_losses(module(tree_map_only(Tensor, itemgetter(rows), inputs)), labels[rows]) for rows in slices]
    losses, counted = map(torch.cat, zip(*pieces, strict=True))
    return {"output": losses, "target": counted}


class TokenLoss(Metric):
    """The mean loss of a token, whichever text or batch it is in."""

    higher_is_better = False
    full_state_update = False
    total: Tensor
    tokens: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("tokens", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, losses: Tensor, counted: Tensor) -> None:
        self.total += (losses.to(self.total) * counted).sum()
        self.tokens += counted.sum().long()

    def compute(self) -> Tensor:
        return self.total / self.tokens


class Perplexity(TokenLoss):
    """exp(Σ token losses / Σ tokens).

    >>> metric = Perplexity()
    >>> metric.update(torch.tensor([[2.0, 1, 1], [8, 8, 8]]).log(), torch.tensor([[1, 0, 0], [1, 1, 1]]))
    >>> round(metric.compute().log2().item(), 4)
    2.5
    """

    def compute(self) -> Tensor:
        return super().compute().exp()


def token_metrics() -> dict[str, Metric]:
    return {"perplexity": Perplexity(), "loss": TokenLoss()}
