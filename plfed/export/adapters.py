"""Writes each client's model as a LoRA adapter that PEFT loads."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from plfed.backends.simulation import Simulation
from plfed.core.lora import LoraLayer, lora_layers
from plfed.export.models import ADAPTERS, Writer
from plfed.models.interop import PREFIX, is_within
from plfed.scoring.client_models import ClientModels
from plfed.trainer import FederatedTrainer
from plfed.training.module.rules import holds_rule
from plfed.utils.atomic import write_synced
from plfed.utils.file_names import file_names

_PLAIN = "Export without `format`."
_TASKS = {"ForSequenceClassification": "SEQ_CLS", "ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}


def export_adapters(
    trainer: FederatedTrainer,
    folder: str | Path,
    clients: Sequence[str] | None = None,
    *,
    new: bool = False,
    overwrite: bool = False,
) -> dict[str, Path]:
    """Write a folder for each client that ``PeftModel.from_pretrained`` loads, and return the folders.

    Beside them go ``adapters.json``, which names the base, its checksum, the classes and each client's folder, and for
    a Transformers model a ``config.json`` that gives the base the right outputs.

    Args:
        trainer: A trainer with a run, after ``fit`` or ``load``.
        folder: Where to write.
        clients: The clients to export. The default is all; under ``ClientPrivacy`` they must be named.
        new: Export the clients of the last ``adapt`` rather than the trained ones.
        overwrite: Replace another export in the folder.
    """
    writer, folder = Writer(trainer, clients, new), Path(folder)
    owners, members = writer.models.simulation.member_names(), writer.models.members
    writer.require_clients()
    used = {name: members[name].simulation for name in (owners.get(client, "") for client in writer.clients)}
    simulation, adapters = next(iter(used.values())), {name: AdapterWriter(own) for name, own in used.items()}
    if any(own.model.layout.base_description != simulation.model.layout.base_description for own in used.values()):
        raise ValueError("A folder of adapters has one base, and these have several. Name the `clients` of one.")
    names = file_names([ADAPTERS, "config.json", *writer.clients])
    names = {c: names[c] + "~" * (c in (ADAPTERS, "config.json")) for c in writer.clients}

    def each(stage: Path) -> None:
        for client, state, _ in writer.states(include_samples=True):  # A rule, which holds any, is refused below.
            adapters[owners.get(client, "")].write(state, stage / names[client])

    def finish(stage: Path) -> dict[str, Any]:
        adapters[next(iter(used))].write_base_config(stage, classes := simulation.data.class_names)
        base = simulation.model.layout.base_description
        return {"format_version": 1, **writer.about, "base": base, "class_names": classes, "clients": names}

    writer.write(folder, ADAPTERS, each, finish, overwrite)
    return {client: folder / name for client, name in names.items()}


def has_adapters(models: ClientModels) -> bool:
    """Whether the clients' models are a ``PeftModel``'s weights, with no prediction rule of the algorithm's."""
    network = getattr(models.simulation.model.module, "network", None)
    return hasattr(network, "get_base_model") and not holds_rule(models.state_dict(models.ids[0]))


class AdapterWriter:
    """Turns clients' state dicts into PEFT's files. Whatever changes a layer becomes that layer's one adapter."""

    def __init__(self, simulation: Simulation) -> None:
        module, self._layout = simulation.model.module, simulation.model.layout
        self._network: Any = getattr(module, "network", module)
        if not hasattr(self._network, "get_base_model"):
            why = "The peft format holds adapters, and this model has none"
            hint = "Train a TransformersModel or a TimmModel with a `lora_rank`, or a PeftModel in SplitModel"
            raise ValueError(f"{why}. {hint}; or export without `format`.")
        self._heads, self._inner = getattr(module, "head_names", ()), self._network.get_base_model()
        self._is_transformer = hasattr(self._inner, "base_model_prefix")
        self._active = list(self._network.base_model.active_adapters)
        self._layers: dict[str, list[LoraLayer]] = {}
        for layer in lora_layers(self._layout.whole):
            if layer.adapter in self._active:
                self._layers.setdefault(layer.weight, []).append(layer)
        self._moved = self._layers.keys() & set(self._layout.whole.buffers)
        self._merges = bool(self._moved) or len(self._active) > 1
        if self._merges and not all(layer.plain for own in self._layers.values() for layer in own):
            raise ValueError(f"Only plain LoRA adapters can be joined into one. {_PLAIN}")
        self._residuals: dict[str, tuple[Tensor, Tensor]] = {}

    def write(self, own: Mapping[str, Tensor], folder: Path) -> None:
        from peft import get_peft_model_state_dict

        if holds_rule(own):
            raise ValueError(f"This algorithm predicts by a rule of its own, which an adapter cannot hold. {_PLAIN}")
        first = self._active[0]
        state, config = self._network.state_dict() | dict(own), replace(self._network.peft_config[first])
        if self._merges:
            config = self._merge(state, config)
        tensors = get_peft_model_state_dict(self._network, state, first, save_embedding_layers=self._stores_embeddings)
        saved = {id(tensor) for tensor in tensors.values()}
        changing = (*self._layout.whole.params, *self._layout.whole.buffers)
        left = [n for n in changing if id(state[n]) not in saved and ".lora_" not in n and n not in self._moved]
        modules = self._modules_to_save(left)
        tensors |= {key: value for key, value in state.items() if is_within(key, modules)}
        config.modules_to_save = [*(config.modules_to_save or ()), *(m.removeprefix(PREFIX) for m in modules)] or None
        config.inference_mode = True
        kind = type(self._inner).__name__
        config.task_type = config.task_type or next((task for end, task in _TASKS.items() if kind.endswith(end)), None)
        folder.mkdir(exist_ok=True)
        config.save_pretrained(str(folder))
        copies = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
        write_synced(folder / "adapter_model.safetensors", safetensors.torch.save(copies, {"format": "pt"}))

    @property
    def _stores_embeddings(self) -> bool:
        """Whether the embeddings are not the base's own, as when tokens were added."""
        if not (self._layout.base and self._is_transformer and self._inner.main_input_name == "input_ids"):
            return False
        weight, state = self._inner.get_input_embeddings().weight, self._network.state_dict(keep_vars=True)
        return next(key for key in state if state[key] is weight) in self._layout.constants

    def _modules_to_save(self, tensors: Sequence[str]) -> list[str]:
        """The modules that hold these trained tensors, and any others that PEFT would take their names to mean."""
        owners = {next((h for h in self._heads if is_within(n, [h])), n.rpartition(".")[0]) for n in tensors}
        ends = tuple(f".{owner.removeprefix(PREFIX)}" for owner in owners)
        modules = [name for name, _ in self._network.named_modules() if name.endswith(ends)]
        if inside := [m for m in modules if m.endswith(".base_layer") or any(is_within(w, [m]) for w in self._layers)]:
            raise ValueError(f"PEFT cannot store `{inside[0]}`, which is both adapted and trained. {_PLAIN}")
        return modules

    def _merge(self, state: dict[str, Tensor], config: Any) -> Any:
        """Join each layer's adapters, and any change of its W, side by side in the first adapter, at that one's s."""
        ranks, alphas = {}, {}
        for weight, layers in self._layers.items():
            if (first := layers[0]).adapter != self._active[0]:
                raise ValueError(f"The adapters lie in different layers, and cannot be joined. {_PLAIN}")
            pairs = [(state[layer.b] * (layer.scale / first.scale), state[layer.a]) for layer in layers]
            if weight in self._moved:
                pairs.append(self._residual(first, state))
            b, a = zip(*pairs, strict=True)
            state[first.b], state[first.a] = torch.cat(b, 1), torch.cat(a)
            path = "^" + re.escape(weight.removeprefix(PREFIX).removesuffix(".base_layer.weight"))
            rank = len(state[first.a])
            ranks[path], alphas[path] = rank, first.scale * (math.sqrt(rank) if config.use_rslora else rank)
        if len({*zip(ranks.values(), alphas.values(), strict=True)}) == 1:
            return replace(config, r=rank, lora_alpha=alphas[path], rank_pattern={}, alpha_pattern={})
        return replace(config, rank_pattern=ranks, alpha_pattern=alphas)

    def _residual(self, layer: LoraLayer, state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Factors of how far the server has moved W, at the rank that rounding leaves it. All clients share them."""
        if layer.weight not in self._residuals:
            weight, a, b = state[layer.weight], state[layer.a], state[layer.b]
            change = weight.double() - self._layout.initial.buffers[layer.weight].cpu().double()
            u, sigma, v = torch.linalg.svd((change.T if layer.transposed else change).flatten(1), full_matrices=False)
            rounding = 4 * torch.finfo(weight.dtype).eps * weight.square().mean().sqrt() * len(sigma) ** 0.5
            rank = int((sigma > rounding).sum())
            left = ((u * sigma)[:, :rank] / layer.scale).reshape(len(b), rank, *b.shape[2:])
            self._residuals[layer.weight] = left.to(b), v[:rank].reshape(rank, *a.shape[1:]).to(a)
        return self._residuals[layer.weight]

    def write_base_config(self, folder: Path, class_names: Sequence[str] | None) -> None:
        """The base's config with the number of outputs, the classes' names and the padding token of this run."""
        if not self._is_transformer:
            return
        config = type(self._inner.config).from_dict(self._inner.config.to_dict())
        if class_names and len(class_names) == config.num_labels:
            config.id2label = dict(enumerate(class_names))
            config.label2id = {name: index for index, name in enumerate(class_names)}
        config.save_pretrained(str(folder))
