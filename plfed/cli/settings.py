"""The options that describe a run, and the objects that they make."""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path
from types import MethodType
from typing import Any, NamedTuple

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LRSchedulerCallable, OptimizerCallable
from torch.optim import Optimizer, lr_scheduler

import plfed.models  # noqa: F401  Importing a class is what lets its short name be used.
from plfed.algorithms import Algorithm
from plfed.callbacks.base import Mode
from plfed.cli.parser import CLASS_GROUPS, Parser, quietly
from plfed.client import AnyLightningModule, ClientModule
from plfed.data import FederatedDataModule
from plfed.metrics.directions import higher_is_better, unknown_direction
from plfed.models.split import as_client_module
from plfed.trainer import FederatedTrainer
from plfed.training.optimization.optimizers import parse_optimizers
from plfed.utils.seeding import derive_seed, preserved_rng, seed_globals

GROUPS = (*CLASS_GROUPS, "no_decay", "trainer")
# Given as options: a parser's default would hand its own default arguments on to whichever class replaces it.
DEFAULT_CLASSES = ("--model=plfed.models.MLP", "--data=plfed.data.Digits", "--algorithm=plfed.algorithms.FedRep")


class Parts(NamedTuple):
    model: ClientModule
    datamodule: FederatedDataModule
    algorithm: Algorithm
    trainer: FederatedTrainer


class ReduceLROnPlateau(lr_scheduler.ReduceLROnPlateau):
    """Lowers the learning rate when a score has stopped improving for some rounds.

    Args:
        monitor: A column of ``metrics.csv``, such as ``val/personal/accuracy``.
        mode: Whether ``min`` or ``max`` is better. A standard score, such as a loss or an accuracy, needs none.
    """

    def __init__(self, optimizer: Optimizer, monitor: str = "train/loss", mode: Mode = None, **kwargs: Any) -> None:
        if (higher := higher_is_better(monitor) if mode is None else mode == "max") is None:
            raise ValueError(unknown_direction(monitor))
        super().__init__(optimizer, mode=mode or ("max" if higher else "min"), **kwargs)
        self.monitor = monitor


def add_run_arguments(parser: LightningArgumentParser) -> None:
    for key, base in (("model", AnyLightningModule), ("data", FederatedDataModule), ("algorithm", Algorithm)):
        parser.add_subclass_arguments(base, key, fail_untyped=False)
    parser.add_class_arguments(FederatedTrainer, "trainer", sub_configs=True)
    parser.add_argument("--optimizer", type=OptimizerCallable | None, help="Replaces the module's optimizer.")
    parser.add_argument("--lr_scheduler", type=LRSchedulerCallable | None, help="A schedule, stepped once a round.")
    parser.add_argument(
        "--no_decay", type=list[str], default=[], help="Parameters to spare from weight decay, such as [bias]."
    )
    parser.add_argument(
        "--trust_code", type=bool, default=False, help="Run the code that a stored run, study or export names."
    )


@cache
def _run_parser(*ignored: str) -> Parser:
    parser = Parser()
    parser.add_argument("--config", action="config")
    add_run_arguments(parser)
    for name in ignored:
        parser.add_argument(f"--{name}", type=Any)
    return parser


class Settings:
    """A run's parsed options, without those of any one subcommand."""

    def __init__(self, options: Namespace) -> None:
        if empty := [group for group in ("model", "data", "algorithm") if options.get(group) is None]:
            raise ValueError(f"`{empty[0]}` is empty. Give it a class, or leave it out.")
        self.options = Namespace(**{group: options.get(group) for group in GROUPS}).clone()

    @classmethod
    def parse(cls, args: Sequence[str], ignored: Sequence[str] = ()) -> "Settings":
        """The settings that ``args`` give by themselves. Their configs may also hold the options ``ignored``."""
        return cls(_run_parser(*ignored).resolve([*DEFAULT_CLASSES, *args]))

    @classmethod
    def read(cls, config: str | Path) -> "Settings":
        return cls.parse(["--config", str(config)])

    def changed(self, args: Sequence[str]) -> "Settings":
        """These settings with more options on top."""
        return Settings(_run_parser().resolve(args, self.options))

    def updated(self, config: Mapping[str, Any]) -> "Settings":
        """These settings with a config on top."""
        return self.changed(["--config", json.dumps(config, ensure_ascii=False)])

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of ``config.yaml``. They name no run folder, and the data is found from anywhere."""
        with quietly():
            dumped = yaml.safe_load(_run_parser().dump(self.options, format="yaml", skip_unset=False))
        for name, value in vars(self.options.data.get("init_args") or Namespace()).items():
            # The dump turns a text such as the id 1e3 into a number.
            if isinstance(value, str) or (isinstance(value, list) and all(type(item) in (str, int) for item in value)):
                dumped["data"]["init_args"][name] = copy(value)
        dumped["trainer"]["run_dir"] = None
        _anchor_paths(dumped["data"])
        _anchor_paths(dumped["model"])
        return {group: dumped[group] for group in GROUPS}

    def arguments(self, group: str) -> dict[str, Any]:
        return self.config[group].get("init_args") or {}

    def instantiate(self) -> Parts:
        """Make the objects. A model that creates its layers in its constructor does so under the trainer's seed."""
        with preserved_rng(), quietly():
            seed_globals(derive_seed(self.options.trainer.seed, "model"))
            made = _run_parser().instantiate(self.options)
        made.model = as_client_module(made.model)
        _replace_optimizers(made.model, made.optimizer, made.lr_scheduler, made.no_decay)
        made.trainer.config_text = yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)
        return Parts(made.model, made.data, made.algorithm, made.trainer)


def _anchor_paths(spec: dict[str, Any]) -> None:
    arguments = spec.get("init_args") or {}
    for key, value in arguments.items():
        if isinstance(value, dict):
            _anchor_paths(value)
        elif isinstance(value, str) and key.endswith(("root", "path", "dir", "file", "vectors", "weights")):
            path = Path(value).expanduser()
            arguments[key] = str(path.absolute()) if key == "root" or path.exists() else value


def _replace_optimizers(
    model: ClientModule, optimizer: OptimizerCallable | None, scheduler: LRSchedulerCallable | None, no_decay: list[str]
) -> None:
    """Make ``model`` create these. A scheduler alone applies to the module's own optimizer."""
    if optimizer is None and no_decay:
        raise ValueError("`no_decay` applies to the optimizer of the command line. Set `--optimizer` too.")
    if optimizer is None and scheduler is None:
        return

    def configure_optimizers(self: ClientModule) -> Any:
        if optimizer is None:
            made = parse_optimizers(type(self).configure_optimizers(self))[0][0]
        else:
            made = optimizer(_groups(self, no_decay))
        return made if scheduler is None else {"optimizer": made, "lr_scheduler": scheduler(made)}

    model.configure_optimizers = MethodType(configure_optimizers, model)  # type: ignore[method-assign]


def _groups(model: ClientModule, no_decay: Sequence[str]) -> list[dict[str, Any]]:
    """The trainable parameters. A pattern spares those that have it as whole pieces of their dotted name."""
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    spared: set[str] = set()
    for pattern in no_decay:
        if not (found := [name for name in params if fnmatchcase(f".{name}.", f"*.{pattern}.*")]):
            raise ValueError(f"`no_decay` has {pattern!r}, which matches no parameter. They are: {', '.join(params)}.")
        spared.update(found)
    decayed = {"params": [param for name, param in params.items() if name not in spared]}
    undecayed = {"params": [param for name, param in params.items() if name in spared], "weight_decay": 0.0}
    return [group for group in (decayed, undecayed) if group["params"]]
