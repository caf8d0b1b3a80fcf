"""Finds out which of Lightning's and torch's hooks a module relies on."""

import inspect
import warnings
from collections.abc import Iterator
from types import CodeType

from plfed.client import HOOKS, ClientModule, is_lightning_module, overrides
from plfed.data.samples.loaders import TRANSFER_HOOKS
from plfed.utils.internals import tensor_hooks

START_HOOKS = ("on_fit_start", "on_train_start")
BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", *TRANSFER_HOOKS)
TRAINING_HOOKS = (
    *(*START_HOOKS, *BATCH_HOOKS, "on_train_epoch_start", "on_train_epoch_end"),
    *("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"),
)
_ALSO_CALLED = ("setup", "prepare_data", "configure_model", "lr_scheduler_step")
_SCORING_HOOKS = tuple(
    f"on_{stage}_{event}"
    for stage in ("validation", "test")
    for event in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
)
_NEED_AN_OPTIMIZER = {
    *("global_step", "optimizers", "lr_schedulers", "lr_scheduler_configs"),
    *("estimated_stepping_batches", "num_training_batches", "is_last_batch"),
}


def warn_of_uncalled_hooks(module: ClientModule) -> None:
    uncalled = overrides(
        module, *(name for name in HOOKS if name not in TRAINING_HOOKS + _SCORING_HOOKS + _ALSO_CALLED)
    )
    if uncalled:
        kind = type(getattr(module, "network", module)).__name__
        warnings.warn(
            f"{kind} overrides {', '.join(uncalled)}, which plfed does not "
            "call. Use a ClientCallback for what happens on a client, and a `plfed.callbacks.Callback` for what "
            "happens between rounds.",
            stacklevel=1,
        )


def training_hooks(module: ClientModule) -> list[str]:
    """What the module uses that needs a real optimizer and backward pass for each client, each as a name."""
    found = overrides(module, *TRAINING_HOOKS)
    found += [f"a hook on {name}" for name, parameter in module.named_parameters() if any(tensor_hooks(parameter))]
    return found + sorted(_NEED_AN_OPTIMIZER.intersection(_names_in_training_code(module)))


def _names_in_training_code(module: ClientModule) -> Iterator[str]:
    """The attributes that are named in the methods of the user's Lightning classes, on any branch."""
    for kind in {kind for layer in module.modules() if is_lightning_module(layer) for kind in type(layer).__mro__}:
        if kind.__module__.partition(".")[0] in ("plfed", "lightning", "pytorch_lightning", "torch"):
            continue
        for name, member in vars(kind).items():
            function = member.fget if isinstance(member, property) else member
            is_scoring = name in ("validation_step", "test_step", "predict_step", *_SCORING_HOOKS)
            if inspect.isfunction(function) and not is_scoring:
                yield from _names(inspect.unwrap(function).__code__)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
