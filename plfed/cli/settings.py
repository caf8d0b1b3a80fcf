"""The options that describe a run, and the objects that they make."""

import json
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LRSchedulerCallable, OptimizerCallable

import plfed.models  # noqa: F401  Importing a class is what lets its short name be used.
from plfed.algorithms import Algorithm
from plfed.cli.configs import portable
from plfed.cli.optimizers import replace_optimizers
from plfed.cli.parser import CLASS_GROUPS, Parser, quietly
from plfed.client import AnyLightningModule, ClientModule
from plfed.data import FederatedDataModule
from plfed.models.split import as_client_module
from plfed.trainer import FederatedTrainer
from plfed.utils.seeding import derive_seed, preserved_rng, seed_globals

GROUPS = (*CLASS_GROUPS, "no_decay", "trainer")
# Given as options: a parser's default would hand its own default arguments on to whichever class replaces it.
DEFAULT_CLASSES = ("--model=plfed.models.MLP", "--data=plfed.data.Digits", "--algorithm=plfed.algorithms.FedRep")


class Parts(NamedTuple):
    model: ClientModule
    datamodule: FederatedDataModule
    algorithm: Algorithm
    trainer: FederatedTrainer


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
def _run_parser(ignored: tuple[str, ...] = ()) -> Parser:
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
        self._parser = _run_parser()

    @classmethod
    def parse(cls, args: Sequence[str], ignored: tuple[str, ...] = ()) -> "Settings":
        """The settings that ``args`` give by themselves. Their configs may also hold the options ``ignored``."""
        return cls(_run_parser(ignored).resolve([*DEFAULT_CLASSES, *args]))

    @classmethod
    def read(cls, config: str | Path) -> "Settings":
        """The settings of one config."""
        return cls.parse(["--config", str(config)])

    def changed(self, args: Sequence[str]) -> "Settings":
        """These settings with more options on top."""
        return Settings(self._parser.resolve(args, self.options))

    def updated(self, config: Mapping[str, Any]) -> "Settings":
        """These settings with a config on top."""
        return self.changed(["--config", json.dumps(config, ensure_ascii=False)])

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of ``config.yaml``."""
        with quietly():
            dumped = yaml.safe_load(self._parser.dump(self.options, format="yaml", skip_unset=False))
        for name, value in vars(self.options.data.get("init_args") or Namespace()).items():
            if isinstance(value, str) or (isinstance(value, list) and all(type(item) in (str, int) for item in value)):
                dumped["data"]["init_args"][name] = value  # The dump turns a text such as the id 1e3 into a number.
        return portable({group: dumped[group] for group in GROUPS})

    def arguments(self, group: str) -> dict[str, Any]:
        """The arguments of a group's class."""
        return self.config[group].get("init_args") or {}

    def instantiate(self) -> Parts:
        """Make the objects. A model that creates its layers in its constructor does so under the trainer's seed."""
        with preserved_rng(), quietly():
            seed_globals(derive_seed(self.options.trainer.seed, "model"))
            made = self._parser.instantiate(self.options)
        made.model = as_client_module(made.model)
        replace_optimizers(made.model, made.optimizer, made.lr_scheduler, made.no_decay)
        made.trainer.config_text = yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)
        return Parts(made.model, made.data, made.algorithm, made.trainer)
