"""Makes a client module of any network, by naming its head."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from plfed.checks import check_count
from plfed.internals import keep_on_rank
from plfed.models.base import SupervisedModel
from plfed.models.surgery import find_module, load_weights, swap_batch_norm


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

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The network's own state dict."""
        return self.network.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load a state dict of the network."""
        return self.network.load_state_dict(state_dict, *args, **kwargs)


class SplitModel(WrappedModel):
    """Any ``nn.Module``, split into a body and a head by name.

    A ``LightningModule`` needs no edits: its steps, its ``self.log`` and its ``configure_optimizers`` are used.

    Args:
        network: The module. Its weights are every client's starting point.
        head: The names of the submodules that form the head, as in ``named_modules()``.
        weights: A safetensors or PyTorch file of tensors to start from. The head's may be absent or of another shape.
        regression: Whether targets are numbers, scored by squared error, rather than classes.
    """

    def __init__(
        self,
        network: nn.Module,
        head: Sequence[str] | str,
        weights: str | None = None,
        regression: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(network, nn.Module):
            raise TypeError(f"`network` is {network!r}. Give an instance of `torch.nn.Module`.")
        self.regression = regression
        self._prepare(network, head)
        self.network = network
        if weights is not None:
            load_weights(network, weights, replaceable=self.head_names)
        if isinstance(network, LightningModule):
            self._adopt_steps(network)

    def parts(self) -> dict[str, list[nn.Module]]:
        """The named modules are the head, and the rest of the network is the body."""
        return self._nested_parts()

    def forward(self, inputs: Any) -> Any:
        """Call the network. Several inputs, as a tuple or a dict, are its arguments if it takes several."""
        if isinstance(inputs, Mapping | tuple) and not _takes_one_argument(self.network.forward):
            return self.network(**inputs) if isinstance(inputs, Mapping) else self.network(*inputs)
        return self.network(inputs)

    def configure_optimizers(self) -> Any:
        if _defines(self.network, "configure_optimizers"):
            return self.network.configure_optimizers()  # type: ignore[operator]
        return super().configure_optimizers()

    def _adopt_steps(self, network: LightningModule) -> None:
        """Use the steps that the network defines. Any other stays the default, which the engine runs faster."""
        if not network.automatic_optimization:
            raise ValueError(
                f"{type(network).__name__} steps its own optimizers, which is the algorithm's job here. Return the "
                "loss from `training_step`, and leave `automatic_optimization` on."
            )
        last_resort = () if _defines(network, "forward") else ("training_step",)
        for step, candidates in {
            "training_step": ("training_step",),
            "validation_step": ("validation_step", "test_step", *last_resort),
            "test_step": ("test_step", "validation_step", *last_resort),
            "predict_step": ("predict_step",),
        }.items():
            if name := next((name for name in candidates if _defines(network, name)), None):
                arguments = 1 if _takes_one_argument(getattr(network, name)) else 2
                setattr(self, step, partial(self._run_step, name, arguments, step in ("validation_step", "test_step")))

    def _run_step(self, name: str, arguments: int, scoring: bool, batch: Any, batch_idx: int = 0) -> Any:
        # Lightning's `log_dict` calls `log` for each value, so this one method is enough.
        vars(self.network)["log"] = self._log_for_network
        try:
            result = getattr(self.network, name)(*(batch, batch_idx)[:arguments])
        finally:
            del vars(self.network)["log"]
        return {"loss": result} if scoring and isinstance(result, Tensor) and result.ndim == 0 else result

    def _log_for_network(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self.log(name, _batch_value(value) if isinstance(value, Metric) else value)


def _batch_value(metric: Metric) -> Any:
    """Take what a metric has seen since it was last logged, so that no client's samples reach another's score."""
    keep_on_rank(metric)
    value = metric.compute()
    metric.reset()
    return value


def _defines(network: nn.Module, method: str) -> bool:
    return isinstance(network, LightningModule) and getattr(type(network), method) is not getattr(
        LightningModule, method
    )


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(function).parameters.values())
    return len(parameters) == 1 and parameters[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
