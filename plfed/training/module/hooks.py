"""Calls each of Lightning's hooks on a client's callbacks and its module, and skips those that nobody overrides."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

from plfed.client import HOOKS, ClientModule, defines, is_lightnings, overrides, users_module
from plfed.data.samples.loaders import TRANSFER_HOOKS

START_HOOKS = ("on_fit_start", "on_train_start")
END_HOOKS = ("on_train_end", "on_fit_end")
BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", *TRANSFER_HOOKS)
TRAINING_HOOKS = (
    *(*START_HOOKS, *BATCH_HOOKS, "on_train_epoch_start", "on_train_epoch_end"),
    *("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"),
)
_SHOWING = "ProgressBar ModelSummary LearningRateMonitor DeviceStatsMonitor ThroughputMonitor OnExceptionCheckpoint"
_REFUSED = "StochasticWeightAveraging GradientAccumulationScheduler LearningRateFinder BatchSizeFinder SpikeDetection"


class Hooks:
    """The hooks of ``module`` and of ``callbacks``, which get ``trainer`` and the user's own module as arguments.

    Attributes:
        callbacks: Copies of those given and of the module's own. What a client changes in them is in its record.
        watching: Those that follow a score, by the name of Lightning's class. They belong to the whole run.
    """

    def __init__(self, module: ClientModule, trainer: Any, callbacks: Sequence[Any] = ()) -> None:
        self.target = users_module(module)
        own = module.configure_callbacks()
        own = list(own) if isinstance(own, Sequence) else [own] if own else []
        given = [callback for callback in callbacks if not any(isinstance(other, type(callback)) for other in own)]
        roles = [(_role(callback), callback) for callback in given + own]
        self.watching = [pair for pair in roles if pair[0] in ("EarlyStopping", "ModelCheckpoint")]
        acting = [callback for role, callback in roles if role is None]
        self.callbacks = deepcopy(acting, {id(held): held for held in (*module.modules(), *module.parameters())})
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

    @contextmanager
    def predicting(self, step: Callable[[Any, int], Any]) -> Iterator[Callable[[Any, int], Any]]:
        """One epoch of prediction. Gives ``step`` with the hooks around it."""

        def hooked(batch: Any, index: int) -> Any:
            self("on_predict_batch_start", batch, index)
            self("on_predict_batch_end", output := step(batch, index), batch, index)
            return output

        for event in ("model_eval", "start", "epoch_start"):
            self(f"on_predict_{event}")
        yield hooked
        self("on_predict_epoch_end")
        self("on_predict_end")


def _role(callback: Any) -> str | None:
    """The name of Lightning's class, for a callback that does not act on one client's training."""
    names, kind = {own.__name__ for own in type(callback).__mro__ if is_lightnings(own)}, type(callback).__name__
    is_timed = "Timer" in names and callback.time_remaining() is not None
    if is_timed or names & {*_REFUSED.split(), "BasePredictionWriter"}:
        raise TypeError(f"{kind} drives Lightning's own loop, which a client does not have. Leave it out.")
    for name in names & {"EarlyStopping", "ModelCheckpoint"}:
        if changed := [hook for hook in dir(callback) if hook.startswith("on_") and defines(callback, hook)]:
            raise TypeError(f"{kind} overrides `{changed[0]}`, which cannot run. Subclass `plfed.callbacks.{name}`.")
    return min(names & {"EarlyStopping", "ModelCheckpoint", "Timer", *_SHOWING.split()}, default=None)


def _overrides(callback: Any, name: str) -> bool:
    owner = next((kind for kind in type(callback).__mro__ if name in vars(kind)), None)
    return name in vars(callback) or (owner is not None and owner.__name__ != "Callback")
