"""Calls each of Lightning's hooks on a client's callbacks and its module, and skips those that nobody overrides."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from plfed.client import HOOKS, ClientModule, overrides, users_module
from plfed.data.samples.loaders import TRANSFER_HOOKS

START_HOOKS = ("on_fit_start", "on_train_start")
END_HOOKS = ("on_train_end", "on_fit_end")
BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", *TRANSFER_HOOKS)
TRAINING_HOOKS = (
    *(*START_HOOKS, *BATCH_HOOKS, "on_train_epoch_start", "on_train_epoch_end"),
    *("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"),
)


class Hooks:
    """The hooks of ``module`` and of ``callbacks``, which get ``trainer`` and the user's own module as arguments.

    Attributes:
        callbacks: Copies of those given and of the module's own. What a client changes in them is in its record.
    """

    def __init__(self, module: ClientModule, trainer: Any, callbacks: Sequence[Any] = ()) -> None:
        self.target = users_module(module)
        own = module.configure_callbacks()
        own = list(own) if isinstance(own, Sequence) else [own] if own else []
        given = [callback for callback in callbacks if not any(isinstance(other, type(callback)) for other in own)]
        self.callbacks = deepcopy(given + own, {id(layer): layer for layer in module.modules()})
        self._found: dict[str, list[Callable[..., Any]]] = {}
        for name in HOOKS:
            found: list[Callable[..., Any]] = [
                partial(getattr(callback, name), trainer, self.target)
                for callback in self.callbacks
                if _overrides(callback, name)
            ]
            if found := found + [getattr(module, name) for _ in overrides(module, name) if name != "setup"]:
                self._found[name] = found

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._found]

    def __call__(self, name: str, *arguments: Any, **options: Any) -> Any:
        """Call the callbacks and then the module, and return what the last of them returned."""
        result = None
        for hook in self._found.get(name, ()):
            result = hook(*arguments, **options)
        return result


def _overrides(callback: Any, name: str) -> bool:
    owner = next((kind for kind in type(callback).__mro__ if name in vars(kind)), None)
    return name in vars(callback) or (owner is not None and owner.__name__ != "Callback")
