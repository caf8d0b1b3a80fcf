"""Lets ``SplitModel`` take a ``PeftModel`` that the user has made around a Transformers model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plfed.client import ClientModule
from plfed.models.interop.language import next_token_loss, score_tokens, token_metrics
from plfed.models.interop.lora import find_base, train_in_float32
from plfed.utils.frozen_base import FrozenBase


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
            if _is_trained_leaf(layer):
                train_in_float32(layer)
        module.frozen_base = _base_of(network, inner)
    return True


def _is_trained_leaf(layer: nn.Module) -> bool:
    return next(layer.children(), None) is None and any(tensor.requires_grad for tensor in layer.parameters())


def _base_of(network: Any, inner: Any) -> FrozenBase:
    """What PEFT expects to find again under the model's name. A head or a pooler may be new, so they are stored."""
    from peft import get_peft_model_state_dict

    base = None
    if inner.name_or_path:
        state = network.state_dict(keep_vars=True)
        saved = {
            id(t) for name in network.peft_config for t in get_peft_model_state_dict(network, state, name).values()
        }
        backbone = {id(tensor) for tensor in inner.base_model.state_dict(keep_vars=True).values()}
        if (words := inner.get_output_embeddings()) is not None:
            backbone |= {id(tensor) for tensor in words.parameters()}
        own = [key for key, t in state.items() if id(t) in saved or id(t) not in backbone or ".pooler." in key]
        base = find_base(network, inner.name_or_path, own, adapted=True)
    return base or FrozenBase("", frozenset(), adapted=True)
