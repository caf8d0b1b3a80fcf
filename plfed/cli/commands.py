"""The subcommands, on Lightning's own command line."""

import sys
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, LRSchedulerCallable, OptimizerCallable

import plfed.models  # noqa: F401  Importing a class is what lets its short name be used.
from plfed.algorithms import Algorithm
from plfed.callbacks.progress import print_scores
from plfed.cli.configs import run_folder_of, saved_config, with_found_configs
from plfed.cli.optimizers import replace_optimizers
from plfed.client import ClientModule
from plfed.data import FederatedDataModule
from plfed.seeding import derive_seed, preserved_rng, seed_globals
from plfed.trainer import FederatedTrainer

DEFAULTS = {"model": "plfed.models.MLP", "data": "plfed.data.Digits", "algorithm": "plfed.algorithms.FedRep"}


class FederatedCLI(LightningCLI):
    """``LightningCLI`` with the groups model, data, algorithm, trainer, optimizer and lr_scheduler.

    Each subcommand is the method of its name, whose arguments are its own options.
    """

    model: ClientModule
    datamodule: FederatedDataModule
    trainer: FederatedTrainer  # type: ignore[assignment]

    def __init__(self, args: list[str] | None = None) -> None:
        super().__init__(
            save_config_callback=None,
            parser_kwargs={"prog": "plfed", "description": "Personalized federated learning on Lightning."},
            args=args,
            auto_configure_optimizers=False,
            seed_everything_default=False,
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: set() for name in ("fit", "validate", "test", "partition")}

    def fit(self, ckpt_path: str | None = None) -> None:
        """Train, then score the test data.

        Args:
            ckpt_path: A checkpoint to continue from: a path, or last, which starts afresh if there is none yet.
        """
        self.trainer._config = saved_config(self.parser_in_use.dump(self.options, skip_none=False))
        self.scores = self.trainer.fit(self.model, self.datamodule, self.algorithm, ckpt_path)
        if self.datamodule.clients.test:
            self.scores |= self.trainer.test(verbose=False)
        if self.trainer.is_global_zero and self.scores:
            print_scores(self.scores, f"{type(self.algorithm).__name__} after round {self.trainer.current_round}")

    def validate(self, ckpt_path: str = "last") -> None:
        """Score a run on the validation data.

        Args:
            ckpt_path: A checkpoint's path, best or last.
        """
        self.trainer.load(self.model, self.datamodule, self.algorithm, ckpt_path)
        self.scores = self.trainer.validate()

    def test(self, ckpt_path: str = "last") -> None:
        """Score a run on the test data.

        Args:
            ckpt_path: A checkpoint's path, best or last.
        """
        self.trainer.load(self.model, self.datamodule, self.algorithm, ckpt_path)
        self.scores = self.trainer.test()

    def partition(self, output: Path | None = None) -> None:
        """Show who holds what, without training.

        Args:
            output: An image file to draw the partition in.
        """
        from plfed.data.overview import show_partition

        self.datamodule.seed = self.trainer.seed
        show_partition(self.datamodule, output)

    def setup_parser(
        self, add_subcommands: bool, main_kwargs: dict[str, Any], subparser_kwargs: dict[str, Any]
    ) -> None:
        self.parser = self.parser_class(**main_kwargs)
        commands = self.parser.add_subcommands()
        self._subcommand_parsers, self._subcommand_method_arguments = {}, {}
        for name in self.subcommands():
            summary = getattr(self, name).__doc__.partition("\n")[0]
            parser = self._subcommand_parsers[name] = self.init_parser(description=summary)
            self.add_core_arguments_to_parser(parser)
            self.add_arguments_to_parser(parser)
            self._subcommand_method_arguments[name] = parser.add_method_arguments(type(self), name)
            commands.add_subcommand(name, parser, help=summary)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(FederatedTrainer, "trainer", sub_configs=True)
        for key, base in (("model", ClientModule), ("data", FederatedDataModule), ("algorithm", Algorithm)):
            parser.add_subclass_arguments(base, key, fail_untyped=False)
        parser.add_argument("--optimizer", type=OptimizerCallable | None, help="Replaces the module's optimizer.")
        parser.add_argument("--lr_scheduler", type=LRSchedulerCallable | None, help="A schedule, stepped once a round.")
        parser.add_argument(
            "--no_decay", type=list[str], default=[], help="Parameters to spare from weight decay, such as [bias]."
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        args = with_found_configs(sys.argv[1:] if args is None else args)
        if args and args[0] in self.subcommands():
            # A parser's default would hand its own default arguments on to whichever class replaces it.
            args[1:1] = [f"--{key}={class_path}" for key, class_path in DEFAULTS.items()]
        self.config = parser.parse_args(args)

    @property
    def options(self) -> Any:
        """The parsed options of the subcommand."""
        return self.config[self.subcommand]

    @property
    def parser_in_use(self) -> LightningArgumentParser:
        return self._subcommand_parsers[str(self.subcommand)]

    def before_instantiate_classes(self) -> None:
        if self.options.get("ckpt_path") and self.options.trainer.run_dir is None:
            self.options.trainer.run_dir = run_folder_of(self.options.config or ())

    def instantiate_classes(self) -> None:
        with preserved_rng():
            seed_globals(derive_seed(self.options.trainer.seed, "model"))
            self.config_init = self.parser.instantiate_classes(self.config)
        made = self.config_init[self.subcommand]
        self.model, self.datamodule, self.algorithm, self.trainer = made.model, made.data, made.algorithm, made.trainer
        replace_optimizers(self.model, made.optimizer, made.lr_scheduler, made.no_decay)

    def _parse_ckpt_path(self) -> None:
        """A checkpoint is not a pickle of hyperparameters, so it is not read while parsing."""

    def _set_seed(self) -> None:
        """``--trainer.seed`` is the only seed."""

    def _add_instantiators(self) -> None:
        """Modules are not reloaded from their hyperparameters."""

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        return {name: self.config_init[subcommand][name] for name in self._subcommand_method_arguments[subcommand]}

    def _run_subcommand(self, subcommand: str) -> None:
        getattr(self, subcommand)(**self._prepare_subcommand_kwargs(subcommand))
