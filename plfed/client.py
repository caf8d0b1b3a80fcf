"""The model that every client holds a copy of."""

import json
import os
from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric, MetricCollection

from plfed.core.messages import RoundCounter
from plfed.data.clients import TARGET_KEYS, as_class_target, split_batch
from plfed.data.info import DataInfo
from plfed.metrics import Accuracy
from plfed.utils.frozen_base import FrozenBase

Metrics = Mapping[str, Metric] | Sequence[Metric] | MetricCollection | Metric | None

HOOKS = (
    *(name for name in dir(LightningModule) if name.startswith("on_") and name != "on_gpu"),
    *("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "lr_scheduler_step"),
    *("transfer_batch_to_device", "configure_callbacks", "configure_model", "setup", "teardown", "prepare_data"),
)
"""The methods that Lightning's ``Trainer`` calls on a module, beside its steps and ``configure_optimizers``."""

_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")
_LIGHTNING = ("lightning", "pytorch_lightning", "torch")


class Fallback(RuntimeError):
    """A faster way to run the module met something that it cannot do exactly. The visit is repeated without it.

    Attributes:
        path: That way: ``"batching"``, ``"merging"`` of short batches, or ``"channels_last"``.
    """

    def __init__(self, reason: str, path: str = "batching") -> None:
        super().__init__(reason)
        self.path = path


@dataclass
class LocalProgress:
    """Where one client's training stands.

    Attributes:
        batches: The batches of this visit.
        steps_a_visit: The optimizer's steps in it.
        only_visit: Whether the optimizer will not be used again, as in fine-tuning.
        latest: The last value that was logged under each name.
    """

    batches: int
    steps_a_visit: int
    only_visit: bool = False
    step: int = 0
    is_last_batch: bool = False
    learner: Any = None
    optimizers: list[Any] = field(default_factory=list)
    schedules: list[Any] = field(default_factory=list)
    latest: dict[str, Any] = field(default_factory=dict)


@dataclass
class StepContext:
    """What the engine tells a module about the step that it runs, and what the step logged.

    Attributes:
        stage: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``; ``None`` while a run is set up.
        stacked: Whether the step runs for several clients at once.
        objection: Why the visit must be repeated. It stays set if the module catches the error that says so.
        steps: The steps that the client has taken, while it is scored.
        scores: The client's own figures of the last round, where clients share no model.
        own: What the engine keeps on the client's module, such as the layers that it has frozen.
        set_up_for: Gives a copy of the module on which ``setup`` has seen one client's data, if it asks for that.
        log_options: The further arguments of each call of ``log``, by the logged name.
        on_log: What takes the calls of ``log`` in place of ``logged``, while clients are scored.
    """

    rounds: RoundCounter = field(default_factory=RoundCounter)
    client: str | None = None
    stacked: bool = False
    objection: Fallback | None = None
    steps: int | None = None
    scores: Mapping[str, Any] | None = None
    own: dict[str, Any] = field(default_factory=dict)
    set_up_for: Callable[[str], Any] | None = None
    stage: str | None = None
    progress: LocalProgress | None = None
    logged: dict[str, Any] = field(default_factory=dict)
    log_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    on_log: Callable[..., None] | None = None

    def fall_back(self, reason: str, path: str = "batching") -> NoReturn:
        self.objection = Fallback(reason, path)
        raise self.objection

    def require_one_client(self, asked: str) -> None:
        if self.stacked:
            self.fall_back(f"it reads `{asked}`")

    def __deepcopy__(self, memo: dict[int, Any]) -> "StepContext":
        return StepContext()  # A copy of the module is part of no run.


class ClientModule(LightningModule):
    """A client's model: a ``body`` that extracts features and a ``head`` that predicts from them.

    Setting ``body`` and ``head`` is enough for a classifier. Override :meth:`loss` and :meth:`configure_metrics` for
    another task, or ``forward`` and the ``*_step`` methods as in Lightning. The weights that the module has when it is
    given to ``fit`` are every client's starting point; training never changes them.

    Attributes:
        frozen_base: The pretrained tensors that the module loads by itself, which are then never copied or stored.
        reads_text: Whether the module has its own tokenizer, so that sources of text give it strings.
        output_kind: What the output holds, where plfed should not find that out by itself.
    """

    body: nn.Module
    head: nn.Module
    frozen_base: FrozenBase | None = None
    reads_text = False
    output_kind: str | None = None
    _made_with = "[[], {}]"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if args or kwargs:  # A copy is made without any, and then takes over the original's.
            self._made_with = "null"
            with suppress(TypeError, ValueError):
                self._made_with = json.dumps([args, kwargs], default=os.fspath)
        return self

    def __init__(self) -> None:
        super().__init__()
        self._context = StepContext()

    def build(self, info: DataInfo) -> None:
        """Create the layers that depend on the data. Called before each run, under the trainer's seed.

        Only a module that overrides this makes the trainer look at the data's shape.
        """

    def parts(self) -> dict[str, list[nn.Module]]:
        """The modules that make up the ``"body"`` and the ``"head"``."""
        if missing := [name for name in ("body", "head") if not isinstance(getattr(self, name, None), nn.Module)]:
            raise TypeError(
                f"{type(self).__name__} has no {' and no '.join(missing)}. Set `self.body` and `self.head` to modules "
                "in `__init__` (`nn.Identity()` will do for either), or wrap a network in `plfed.models.SplitModel`."
            )
        return {"body": [self.body], "head": [self.head]}

    def forward(self, inputs: Any) -> Any:
        return self.head(self.body(inputs))

    def loss(self, output: Any, target: Any) -> Tensor:
        """The mean loss of a batch. The default is cross-entropy."""
        return F.cross_entropy(output, as_class_target(target, output))

    def configure_metrics(self) -> Metrics:
        """The torchmetrics to score with, by name. Each is updated with ``(output, target)``."""
        return {"accuracy": Accuracy()}

    def configure_optimizers(self) -> Any:
        """A client's optimizer, with a scheduler if wanted. The default is SGD with a step of 0.05."""
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """Take a batch apart into ``(inputs, target)``.

        A tuple's last item is the target. A dict's target is under ``target(s)``, ``label(s)`` or ``y``, and its
        inputs are under ``x``, ``input(s)``, ``image`` or ``features``, or else are all that remains.
        """
        return split_batch(batch)

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        """Return the batch's mean loss, or a dict that holds it under ``"loss"``."""
        inputs, target = self.split_batch(batch)
        return self.loss(self(inputs), target)

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        """Return ``loss``, ``output`` and ``target`` for the metrics. Whatever is logged becomes a score too."""
        return self._scoring_step(batch)

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        """As :meth:`validation_step`, on test data."""
        return self._scoring_step(batch)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Any:
        """Return the output for a batch, which may be inputs alone."""
        if isinstance(batch, tuple | list) and len(batch) == 1:
            return self(batch[0])
        if isinstance(batch, Mapping) and not batch.keys() & set(TARGET_KEYS):
            batch = {**batch, TARGET_KEYS[0]: None}
        return self(batch if isinstance(batch, Tensor) else self.split_batch(batch)[0])

    @property
    def _loss_is_cross_entropy(self) -> bool:
        """Whether :meth:`loss` is known to be plain cross-entropy, whose gradient the engine can write down."""
        return not overrides(self, "loss")

    def _check_before_training(self) -> None:
        """Refuse settings that would be ignored. A run that was stored with them can still be opened."""

    def _scoring_step(self, batch: Any) -> dict[str, Any]:
        inputs, target = self.split_batch(batch)
        output = self(inputs)
        return {"loss": self.loss(output, target), "output": output, "target": target}

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Record a scalar, which is averaged over samples, or a metric, which is computed once over all of them."""
        context, options = self._context, dict(zip(_LOG_OPTIONS, args, strict=False)) | kwargs
        if context.on_log is not None:
            reduce_fx, batch_size = options.get("reduce_fx", "mean"), options.get("batch_size")
            return context.on_log(name, value, reduce_fx=reduce_fx, batch_size=batch_size)
        context.log_options[name] = options
        context.logged[name] = value.detach() if isinstance(value, Tensor) else value

    def log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        """Record several scalars or a ``MetricCollection``, as :meth:`log` does."""
        shared = {"copy_state": False} if isinstance(dictionary, MetricCollection) else {}
        for name, value in dictionary.items(**shared):
            self.log(name, value, *args, **kwargs)

    @property
    def current_round(self) -> int:
        """The round that is running, counted from 1."""
        return self._context.rounds.current

    @property
    def client_id(self) -> str | None:
        """The client whose step is running. A step that reads this runs one client at a time."""
        self._context.require_one_client("client_id")
        return self._context.client


def arguments_of(module: ClientModule) -> tuple[list[Any], dict[str, Any]] | None:
    """What the module's constructor was given, by position and by name, if JSON can hold it all."""
    return json.loads(module._made_with)


def context_of(module: ClientModule) -> StepContext:
    return module._context


def overrides(module: nn.Module, *methods: str) -> list[str]:
    """Those of ``methods`` that ``module`` does not take from :class:`ClientModule`."""
    return [
        name for name in methods if getattr(getattr(module, name), "__func__", None) is not getattr(ClientModule, name)
    ]


class AnyLightningModule(ABC):  # noqa: B024
    """Stands for the ``LightningModule`` of either package, ``lightning`` or ``pytorch_lightning``."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return any(kind.__name__ == "LightningModule" and is_lightnings(kind) for kind in other.__mro__)

    @staticmethod
    def __subclasses__() -> list[type]:
        return [ClientModule]  # Those that the command line knows by their short names.


def is_lightning_module(layer: Any) -> bool:
    return issubclass(type(layer), AnyLightningModule)


def users_module(module: ClientModule) -> Any:
    """The ``LightningModule`` that ``module`` wraps, or else itself."""
    return module.network if is_lightning_module(getattr(module, "network", None)) else module


def defines(layer: Any, method: str) -> bool:
    """Whether ``layer`` has a ``method`` that is not the default of Lightning or torch."""
    owner = next((kind for kind in type(layer).__mro__ if method in vars(kind)), None)
    return method in vars(layer) or (owner is not None and not is_lightnings(owner))


def is_lightnings(kind: type) -> bool:
    package, _, rest = kind.__module__.partition(".")
    return package in _LIGHTNING and "demos" not in rest
