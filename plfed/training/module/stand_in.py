"""Stands in for Lightning's ``Trainer``: what a module finds as ``self.trainer``, and the calls of its hooks."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerState, TrainerStatus
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.data import DataLoader

from plfed.client import HOOKS, ClientModule, LocalProgress, context_of, defines, is_lightnings, overrides, users_module
from plfed.data import FederatedDataModule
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


class TrainerStandIn:
    """Answers as Lightning's ``Trainer`` would if it trained the current client alone, an epoch for each round.

    Attributes:
        counts_steps: Whether the module asks how many steps there will be.
        refuse_scores: Under privacy, makes the error for a module that reads the run's scores.
        read_data: Whether it has asked for a client's own data module.
    """

    is_global_zero, global_rank, local_rank, node_rank = True, 0, 0, 0
    world_size = num_devices = num_nodes = 1
    max_steps, sanity_checking, fast_dev_run = -1, False, False
    progress_bar_callback = gradient_clip_algorithm = min_epochs = min_steps = None

    def __init__(
        self,
        module: ClientModule,
        data: FederatedDataModule,
        max_rounds: int | None = None,
        participation: float = 1.0,
        clip_norm: float | None = None,
        accumulate_grad_batches: int = 1,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        self.module, self._context, self._data = module, context_of(module), data
        self.max_rounds, self.participation, self.gradient_clip_val = max_rounds, participation, clip_norm
        self.refuse_scores: Callable[[str, str, str], Exception] | None = None
        self.accumulate_grad_batches, self.limits, self.logger = accumulate_grad_batches, limits or {}, DummyLogger()
        self.loggers, self.strategy = [self.logger], _Strategy(self)
        self.counts_steps = self.read_data = False
        self.validates = True
        self.last_round: Mapping[str, Any] = {}
        self.hooks: Any = None
        self.datamodules: Mapping[str, Any] = getattr(data, "datamodules", {})

    @property
    def lightning_module(self) -> Any:
        return self.module if self.hooks is None else self.hooks.target

    model = lightning_module
    limit_train_batches = property(lambda self: self.limits.get("train", 1.0))

    def limited(self, split: str, batches: int) -> int:
        """How many of an epoch's ``batches`` are used."""
        limit = self.limits.get(split, 1.0)
        return min(batches, limit if isinstance(limit, int) else max(int(batches * limit), 1))

    @property
    def callbacks(self) -> list[Any]:
        return [] if self.hooks is None else self.hooks.callbacks

    @property
    def state(self) -> TrainerState:
        stage = "validate" if self._context.stage == "val" else self._context.stage
        function = TrainerFn(stage) if stage in ("test", "predict") else TrainerFn.FITTING
        return TrainerState(TrainerStatus.RUNNING, function, None if stage is None else RunningStage(stage))

    @property
    def datamodule(self) -> Any:
        """The client's own data module, where each has one."""
        if not (own := self.datamodules):
            return self._data
        self._context.require_one_client("trainer.datamodule")
        self.read_data = True
        return own.get(self._context.client or "") or next(iter(own.values()))

    @property
    def train_dataloader(self) -> Any:
        """The client's own loader, or one that has its samples and its batch size."""
        self._context.require_one_client("trainer.train_dataloader")
        if (datamodule := self.datamodule) is not self._data:
            return datamodule.train_dataloader()
        datasets = self._data.clients.train
        client = self._context.client if self._context.client in datasets else next(iter(datasets))
        size = self._data.batchings[client].size if client in self._data.batchings else self._data.batch_size
        return DataLoader(datasets[client], size or len(datasets[client]), collate_fn=self._data.collate_fn)

    @property
    def current_epoch(self) -> int:
        return max(self._context.rounds.current - 1, 0)

    @property
    def max_epochs(self) -> int:
        if self.max_rounds is None:
            raise RuntimeError("The run's length is not known in `setup`. Read it in `configure_optimizers`.")
        return self.max_rounds

    @property
    def global_step(self) -> int:
        """The client's own steps. For the pool of all clients, those that an average one has taken."""
        if self.training:
            return self._progress("global_step").step
        self._context.require_one_client("global_step")
        if self._context.steps is not None:
            return self._context.steps
        return self.steps_in(self._context.rounds.current, self.steps_an_epoch)

    @property
    def num_training_batches(self) -> int:
        """The batches of the current visit, or else of an epoch of the average client."""
        self.counts_steps = True
        if self.training or self._context.progress is not None:
            return self._progress("num_training_batches").batches
        return self.steps_an_epoch

    @cached_property
    def steps_an_epoch(self) -> int:
        sizes = [len(dataset) for dataset in self._data.clients.train.values()]
        counts = (math.ceil(size / (self._data.batch_size or size)) for size in sizes)
        return round(sum(self.limited("train", count) for count in counts) / len(sizes))

    @property
    def estimated_stepping_batches(self) -> int:
        """The steps that the client can expect to take in the whole run."""
        steps = math.ceil(self.num_training_batches / self.accumulate_grad_batches)
        if (progress := self._context.progress) is None:
            return self.steps_in(self.max_epochs, steps)
        return progress.steps_a_visit * (1 if progress.only_visit else self.steps_in(self.max_epochs, 1))

    def is_within_schedule(self, step: int) -> bool:
        """A client that is sampled more often than expected stays at the end of a schedule of a set length."""
        return not self.counts_steps or step <= self.estimated_stepping_batches

    def steps_in(self, rounds: int, steps_a_visit: int) -> int:
        return math.ceil(rounds * self.participation - 1e-9) * steps_a_visit

    @property
    def optimizers(self) -> list[Any]:
        return self._learner("optimizers").progress.optimizers

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return self._learner("lr_schedulers").progress.schedules

    @property
    def is_last_batch(self) -> bool:
        return self._progress("trainer.is_last_batch").is_last_batch

    @property
    def callback_metrics(self) -> dict[str, Any]:
        """The last round's training and validation figures, and this client's latest, by the names that were logged."""
        if self.refuse_scores is not None:
            reason = "they hold all clients' scores, which have no noise"
            raise self.refuse_scores(reason, "Read them in a `plfed.callbacks.Callback`", "`trainer.callback_metrics`")
        context = self._context
        context.require_one_client("trainer.callback_metrics")
        latest = self._progress("trainer.callback_metrics").latest if self.training else {}
        last_round = self.last_round if context.scores is None else context.scores
        return {
            name.removeprefix(prefix): torch.as_tensor(value)
            for name, value in {**last_round, **latest}.items()
            for prefix in ("train/", "val/personal/")
            if name.startswith(prefix)
        }

    logged_metrics = callback_metrics

    @property
    def should_stop(self) -> bool:
        """Whether the client has ended its own training. The run ends once all have."""
        return self._context.own.get("stopped", False)

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        if value != self.should_stop:
            self._context.own["stopped"] = bool(value)

    training = property(lambda self: self._context.stage == "train")
    validating = property(lambda self: self._context.stage == "val")
    testing = property(lambda self: self._context.stage == "test")
    predicting = property(lambda self: self._context.stage == "predict")
    evaluating = property(lambda self: self._context.stage in ("val", "test"))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"`self.trainer.{name}` has no meaning for one client of a federation. Use a `plfed.callbacks.Callback` "
            "for what concerns the whole run."
        )

    def module_optimizers(self, use_pl_optimizer: bool = True) -> Any:
        found = self._learner("optimizers").lightning_optimizers if use_pl_optimizer else self.optimizers
        return found[0] if len(found) == 1 else found

    def _learner(self, asked: str) -> Any:
        if (learner := self._progress(asked).learner) is None:
            raise RuntimeError(
                f"The module uses `{asked}`, but this algorithm takes its steps by a rule of its own, without the "
                "module's optimizer. Choose another algorithm, such as FedAvg or Ditto."
            )
        return learner

    def _progress(self, asked: str) -> LocalProgress:
        if self._context.progress is not None:
            return self._context.progress
        if self.training:
            self._context.fall_back(f"it reads `{asked}`")
        raise RuntimeError(f"The module uses `{asked}` while no client trains. Use it in a training step or hook.")


class _Strategy:
    """One process, whose backward passes and steps are those of the client's learner."""

    def __init__(self, trainer: TrainerStandIn) -> None:
        self._trainer = trainer

    def backward(self, *arguments: Any, **options: Any) -> None:
        self._trainer._learner("manual_backward").backward(*arguments, **options)

    def all_gather(self, value: Any, *_: Any, **__: Any) -> Any:
        return value

    reduce = broadcast = reduce_boolean_decision = all_gather

    def barrier(self, *_: Any) -> None:
        pass

    @property
    def root_device(self) -> torch.device:
        return self._trainer.module.device


def clip_gradients(optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None) -> None:
    """``LightningModule.clip_gradients``, which needs Lightning's precision plugin."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if gradient_clip_val:
        (clip_grad_value_ if gradient_clip_algorithm == "value" else clip_grad_norm_)(parameters, gradient_clip_val)


class Hooks(dict[str, list[Callable[..., Any]]]):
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
        for name in HOOKS:
            called = [getattr(callback, name) for callback in self.callbacks if _overrides(callback, name)]
            found: list[Callable[..., Any]] = [partial(hook, trainer, self.target) for hook in called]
            if found := found + [getattr(module, name) for _ in overrides(module, name) if name != "setup"]:
                self[name] = found

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self]

    def __call__(self, name: str, *arguments: Any, **options: Any) -> Any:
        """Call the callbacks and then the module, and return what the last of them returned."""
        result = None
        for hook in self.get(name, ()):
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
