"""Makes a client module of any network, by naming its head."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from plfed.client import HOOKS, ClientModule, defines, is_lightning_module, overrides
from plfed.models.base import SupervisedModel
from plfed.models.interop import adopt_transformers, logits_of
from plfed.models.surgery import find_module, load_weights, swap_batch_norm, without
from plfed.utils.checks import check_count
from plfed.utils.frozen_base import with_base


class WrappedModel(SupervisedModel):
    """A client module around a network whose state-dict keys it keeps.

    Args:
        freeze_body: Whether everything outside the head stays as it is, normalisation statistics included. It is then
            held once and never sent.
        group_norm: Replace each BatchNorm with a GroupNorm of this many groups, or of fewer if they do not divide it.
    """

    network: nn.Module

    def __init__(self, freeze_body: bool = False, group_norm: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.freeze_body = freeze_body
        self.group_norm = None if group_norm is None else check_count("group_norm", group_norm)
        self.head_names: tuple[str, ...] = ()

    def _prepare(self, network: nn.Module, head: str | Sequence[str]) -> None:
        if self.group_norm is not None:
            swap_batch_norm(network, self.group_norm)
        self.head_names = (head,) if isinstance(head, str) else tuple(map(str, head))
        in_head = {parameter for name in self.head_names for parameter in find_module(network, name).parameters()}
        if self.freeze_body:
            for parameter in set(network.parameters()) - in_head:
                parameter.requires_grad_(False)

    def _nested_parts(self) -> dict[str, list[nn.Module]]:
        return {"body": [self.network], "head": [find_module(self.network, name) for name in self.head_names]}

    def _set_parts(self, network: nn.Module, entry: Sequence[nn.Module], ends_in_head: bool) -> None:
        """Make this module ``network`` behind the layers of ``entry``, which have no weights."""
        vars(self)["network"] = network  # Its layers are registered below, through the body and the head.
        vars(self).pop("parts", None)
        if ends_in_head:  # As a true `head(body(x))`, the body's features can be computed once and kept.
            self.body = nn.Sequential(*entry, without(network, self.head_names[0]))
            self.head = network.get_submodule(self.head_names[0])
        else:
            self.body, self.head = nn.Sequential(*entry), network
            vars(self)["parts"] = self._nested_parts

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The network's own state dict."""
        return self.network.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load a state dict of the network. A frozen base need not be in it."""
        if not hasattr(self, "network"):
            raise ValueError("The network does not exist yet. Give `num_classes`, or call `build(data.info)`.")
        return self.network.load_state_dict(with_base(self, state_dict), *args, **kwargs)


class SplitModel(WrappedModel):
    """Any ``nn.Module``, split into a body and a head by name.

    A ``LightningModule`` needs no edits: its steps, its hooks, its ``self.log`` and its optimizer are used. So is a
    Transformers model's task, and under PEFT its frozen base is held once and never stored.

    Args:
        network: The module. Its weights are every client's starting point.
        head: The submodules that form the head, by their names in ``named_modules()`` or by patterns such as
            ``"*.classifier"``. The default is the layer that makes the prediction, found by watching a forward pass.
        weights: A safetensors or PyTorch file of tensors to start from. The head's may be absent or of another shape.
        regression: Whether targets are numbers, scored by squared error, rather than classes.
    """

    _watches_head = _follows_modes = True

    def __init__(
        self,
        network: nn.Module,
        head: Sequence[str] | str | None = None,
        weights: str | None = None,
        regression: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(network, nn.Module):
            raise TypeError(f"`network` is {network!r}. Give an instance of `torch.nn.Module`.")
        self.regression = regression
        self._choices = [n for n, p in network.named_parameters() if p.requires_grad] if head is None else None
        self._prepare(network, _last_layer(network) if head is None else _matching(network, head))
        self.network = network
        self._wraps_transformers = adopt_transformers(self, network)
        if weights is not None:
            load_weights(network, weights, replaceable=self.head_names, base=self.frozen_base)
        if is_lightning_module(network):
            self._adopt(network)

    def parts(self) -> dict[str, list[nn.Module]]:
        """The named modules are the head, and the rest of the network is the body."""
        return self._nested_parts()

    def settle_head(self, watch: Callable[[], list[Tensor]]) -> None:
        """Choose the default head, once all layers exist. ``watch`` gives the weights in use, from the last."""
        if self._choices is None or self._wraps_transformers:
            return
        self.head_names = ()
        for name in self._choices if self.freeze_body else ():
            self.network.get_parameter(name).requires_grad_()
        self._prepare(self.network, _last_layer(self.network, watch() if self._watches_head else ()))

    def forward(self, inputs: Any) -> Any:
        """Call the network. Several inputs, as a tuple or a dict, are its arguments if it takes several."""
        if isinstance(inputs, Mapping | tuple) and not _takes_one_argument(self.network.forward):
            output = self.network(**inputs) if isinstance(inputs, Mapping) else self.network(*inputs)
        else:
            output = self.network(inputs)
        return logits_of(output) if self._wraps_transformers else output

    @property
    def keeps_lightnings_modes(self) -> bool:
        """Whether frozen layers run in training mode, as a momentum encoder does in Lightning."""
        return self._follows_modes and is_lightning_module(self.network) and not self.freeze_body

    @property
    def hparams(self) -> Any:
        """What this module, or else the network, kept with ``save_hyperparameters``."""
        return super().hparams or getattr(self.network, "hparams", super().hparams)

    def configure_optimizers(self) -> Any:
        if self._has_own_optimizer:
            return self.network.configure_optimizers()  # type: ignore[operator]
        return super().configure_optimizers()

    @property
    def _has_own_optimizer(self) -> bool:
        return is_lightning_module(self.network) and defines(self.network, "configure_optimizers")

    def _check_before_training(self) -> None:
        if self._has_own_optimizer and type(self).configure_optimizers is SplitModel.configure_optimizers:
            for name in ("lr", "momentum", "weight_decay"):
                if getattr(self, name) != inspect.signature(SupervisedModel).parameters[name].default:
                    raise ValueError(
                        f"`{name}` is {getattr(self, name)}, but {type(self.network).__name__} makes its own "
                        f"optimizer, which would ignore it. Give `{name}` to the network instead."
                    )

    def _adopt(self, network: nn.Module) -> None:
        """Use the steps and hooks that the network defines. Any other stays the default, which runs faster."""
        self.automatic_optimization = bool(network.automatic_optimization)
        if defines(network, "training_step") and getattr(self, "class_weights", None) is not None:
            raise ValueError(f"{type(network).__name__} computes its own loss, so give `class_weights` to that loss.")
        last_resort = () if defines(network, "forward") else ("training_step",)
        for step, candidates in {
            "training_step": ("training_step",),
            "validation_step": ("validation_step", "test_step", *last_resort),
            "test_step": ("test_step", "validation_step", *last_resort),
            "predict_step": ("predict_step",),
        }.items():
            if (name := next((n for n in candidates if defines(network, n)), None)) and not overrides(self, step):
                arguments = 1 if _takes_one_argument(getattr(network, name)) else 2
                setattr(self, step, partial(self._run_step, name, arguments))
        for hook in HOOKS:
            if defines(network, hook) and not overrides(self, hook):
                setattr(self, hook, getattr(network, hook))

    def _run_step(self, name: str, arguments: int, batch: Any, batch_idx: int = 0) -> Any:
        return getattr(self.network, name)(*(batch, batch_idx)[:arguments])


def as_client_module(model: Any) -> ClientModule:
    """``model`` itself, or a :class:`SplitModel` around any other ``LightningModule``."""
    if not is_lightning_module(model):
        raise TypeError(
            f"The model is a {type(model).__name__}. Give a LightningModule, or wrap it in `plfed.models.SplitModel`."
        )
    return model if isinstance(model, ClientModule) else SplitModel(model)


def _last_layer(network: nn.Module, used: Sequence[Tensor] = ()) -> list[str]:
    """The layer of the first of ``used`` that has one, or else the last that is defined. A tied layer is no head."""
    named = [(name.partition(".parametrizations.")[0], layer) for name, layer in network.named_modules()]
    owners = [(p, name) for name, layer in named for p in layer.parameters(recurse=False) if name and p.requires_grad]
    layers = dict(owners)
    last = [layers[p] for p in (*used, *(p for p, _ in reversed(owners))) if p in layers][:1]
    if is_lightning_module(network):
        return [] if any(([name] == last) != ([layers[p]] == last) for p, name in owners) else last
    if not last:
        raise ValueError(
            f"{type(network).__name__} has no submodule with trainable weights. Wrap it in `nn.Sequential`."
        )
    return last


def _matching(network: nn.Module, head: Sequence[str] | str) -> list[str]:
    """The names that ``head`` stands for. One that matches nothing is kept, for the error that lists the choices."""
    names = [name for name, _ in network.named_modules(remove_duplicate=False) if name]
    patterns = [head] if isinstance(head, str) else map(str, head)
    return [name for pattern in patterns for name in [n for n in names if fnmatchcase(n, pattern)] or [pattern]]


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(function).parameters.values())
    return len(parameters) == 1 and parameters[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
