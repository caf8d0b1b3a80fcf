"""What the pretrained models share: loading, adapters, the choice of what is personal, the frozen base and AdamW."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from safetensors import SafetensorError
from torch import nn

from plfed.data.info import DataInfo
from plfed.models.interop import PERSONAL, PREFIX, Lora, factors, find_base, train_in_float32
from plfed.models.split import WrappedModel
from plfed.models.surgery import load_weights
from plfed.utils.checks import check_choice, check_count, check_positive, check_range, import_extra

Personal = Literal["head", "lora_b", "adapter"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


class PretrainedModel(WrappedModel):
    """A published network with a task head that fits the data. It trains with AdamW.

    Args:
        name: The model's name on the Hugging Face Hub, or its folder.
        lora_rank: The rank r of LoRA adapters, beside which the network is frozen. Without it, the whole network
            trains, or with ``freeze_body`` the task head alone. A dict gives each client's rank, by its id.
        personal: What algorithms see as the head: the task ``head``; that and every B (``lora_b``); or that and a
            second ``adapter``. The default is ``head``, or ``lora_b`` for a language model, which has no task head.
        lora_alpha: An adapter's output is scaled by this over r. The default is 2r.
        lora_dropout: The dropout on the adapters' inputs.
        lora_targets: The ends of the names of the layers to adapt. The default is attention's query and value.
        freeze_lora_a: Keep every A at its random start, as FFA-LoRA does.
        dtype: The type of the frozen tensors; ``auto`` is the one that they were saved in. What trains is float32.
        activation_checkpointing: Compute activations again in the backward pass, which saves memory.
        preprocess: Whether images are resized and normalised as in the model's training, or go in as they are.
        num_classes: The number of classes. Give it, or ``num_targets``, to build the network without data.
        num_targets: The number of values to predict, for regression; 0 for a language model.
        weights: Adapters and a head to start from: a client's file, or an export's folder for its shared tensors.
        lr: The learning rate. The default is 0.001, or 0.00005 if the whole network trains.
        momentum: AdamW's β₁.
        weight_decay: AdamW's decay of every trainable tensor.
    """

    extra: str
    _has_own_optimizer = True
    revision: str | None = None

    def __init__(
        self,
        name: str | Path,
        lora_rank: int | dict[str | int, int] | None = None,
        personal: Personal | None = None,
        lora_alpha: float | None = None,
        lora_dropout: float = 0.0,
        lora_targets: Sequence[str] | str | None = None,
        freeze_lora_a: bool = False,
        dtype: Dtype = "auto",
        activation_checkpointing: bool = False,
        preprocess: bool = True,
        num_classes: int | None = None,
        num_targets: int | None = None,
        weights: str | Path | None = None,
        lr: float | None = None,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        **kwargs: Any,
    ) -> None:
        self._frozen = lora_rank is not None or bool(kwargs.get("freeze_body"))
        lr = lr if lr is not None else 1e-3 if self._frozen else 5e-5
        super().__init__(lr=lr, momentum=momentum, weight_decay=weight_decay, **kwargs)
        self.name = resolve_name(name)
        self.personal = personal and check_choice("personal", personal, get_args(Personal))
        self.activation_checkpointing, self.preprocess = activation_checkpointing, preprocess
        self._base_dtype = check_choice("dtype", dtype, get_args(Dtype)) if self._frozen else "float32"
        self._lora: Lora | None = None
        if isinstance(lora_rank, dict):
            self._ranks_by_client = {str(client): check_count("lora_rank", rank) for client, rank in lora_rank.items()}
            lora_rank, self._lora_alpha = max(lora_rank.values(), default=0), lora_alpha
        if lora_rank is not None:
            self._lora = Lora(
                check_count("lora_rank", lora_rank),
                2 * lora_rank if lora_alpha is None else check_positive("lora_alpha", lora_alpha),
                check_range("lora_dropout", lora_dropout, 0, 1),
                [lora_targets] if isinstance(lora_targets, str) else lora_targets or None,
                freeze_lora_a,
                personal == "adapter",
            )
            import_extra("peft", self.extra)
        elif personal not in (None, "head") or lora_alpha or lora_dropout or lora_targets or freeze_lora_a:
            raise ValueError("`personal` and the `lora_` options need adapters, and there are none. Set `lora_rank`.")
        if self.group_norm is not None:
            raise ValueError("`group_norm` would discard the pretrained network's statistics. Leave it out.")
        if num_classes is not None and num_targets is not None:
            raise ValueError("Give `num_classes` to classify or `num_targets` to regress, not both.")
        self._least_classes = None if num_classes is None else check_count("num_classes", num_classes, 2)
        self._given_targets = None if num_targets is None else check_count("num_targets", num_targets, 0)
        self._outputs: int | None = None
        self.weights = weights

    def _load(self, outputs: int) -> tuple[nn.Module, list[str]]:
        """The network with ``outputs`` outputs, or as a language model for 0, and the names of its task head."""
        raise NotImplementedError

    def _register(self, network: nn.Module) -> None:
        """Make the finished network this module's own."""
        self.network = network

    def _set_rank(self, rank: int) -> None:
        """Make this the model of the clients of one rank."""
        assert self._lora is not None
        self._lora = replace(self._lora, rank=rank, alpha=self._lora_alpha or 2 * rank)
        del self._ranks_by_client

    def _build_without_data(self) -> None:
        outputs = self._least_classes or self._given_targets
        if outputs is not None and not hasattr(self, "_ranks_by_client"):
            self.regression = bool(self._given_targets)
            self._resize(outputs)

    def build(self, info: DataInfo) -> None:
        """Load the network. One that has the right number of outputs already is kept, with its weights."""
        info = self._take_task(info, self._least_classes, self._given_targets is not None)
        self.regression = info.num_classes is None
        self._resize(info.num_classes or info.num_targets)
        self.configure_metrics()  # A name that does not fit the task is refused before any training.

    def _resize(self, outputs: int) -> None:
        if hasattr(self, "_ranks_by_client"):
            raise ValueError("Ranks by client are for the whole model of a simulated run. Give one `lora_rank` here.")
        if outputs == self._outputs:
            return
        network, head = self._load(outputs)
        if self.dtype == torch.float64:
            network.double()
        if self._lora is not None:
            network = self._lora.apply(import_extra("peft", self.extra), network, head, self.revision)
            head = [PREFIX + name for name in head]
        elif self.freeze_body:
            network.requires_grad_(False)
        for name in head:
            train_in_float32(network.get_submodule(name).requires_grad_(True))
        self.head_names = (*head, *self._personal_layers(network, bool(head)))
        adapted = self._lora is not None
        self.frozen_base = find_base(network, self.name, head, adapted, self.revision) if self._frozen else None
        if self.weights is not None:
            load_weights(network, self.weights, replaceable=head, base=self.frozen_base)
        self._outputs = outputs
        self._register(network.to(self.device).train(self.training))

    def _personal_layers(self, network: nn.Module, has_head: bool) -> list[str]:
        if self.personal == "adapter":
            return factors(network, "lora_A", PERSONAL) + factors(network, "lora_B", PERSONAL)
        if self.personal == "lora_b" or (self.personal is None and not has_head and self._lora is not None):
            return factors(network, "lora_B")
        return []

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, self.lr, (self.momentum, 0.999), weight_decay=self.weight_decay)


def resolve_name(name: str | Path) -> str:
    """A folder's absolute path, or else the name as it is."""
    path = Path(name).expanduser()
    if str(name).strip() and path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"{path} has no config.json. Give the folder in which a whole model was saved.")
        return str(path.resolve())
    if not str(name).strip() or path.exists() or path.is_absolute() or str(name).startswith("."):
        raise FileNotFoundError(f"`name` is {str(name)!r}. Give a model's folder, or its name on the Hugging Face Hub.")
    return str(name)


def check_available(name: str, revision: str | None = None) -> None:
    """Ask the Hub once for a model that has not been downloaded. Its own client would retry for half a minute."""
    import huggingface_hub as hub

    with explained(name):
        if Path(name).is_dir() or any(hub.try_to_load_from_cache(name, file, revision=revision) for file in _FILES):
            return
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision))
        except Exception as error:  # Those of the client's HTTP library have no standard base class.
            raise OSError(str(error) or type(error).__name__) from error


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a library's failure to load the model ``name`` into one line that names the fix."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")[:300]
        if "trust_remote_code" in str(error):
            reason, fix = "it comes with code of its own", "Read that code, and then set `trust_remote_code` to run it"
        elif Path(name).is_dir():
            fix = "Check that the folder holds the whole model, or save it again"
        else:
            fix = (
                "Check the name on huggingface.co, and log in if the model is gated. Without a network, give a folder "
                "that holds the model"
            )
        raise ValueError(f"Cannot load the model {name}: {reason}. {fix}.") from error
