"""Fits Lightning's command line to plfed: parses one subcommand's options, makes its objects and calls it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from plfed.cli.configs import config_of_checkpoint, run_folder_of
from plfed.cli.entries import config_among_entries
from plfed.cli.exporting import run_in_study
from plfed.cli.parser import Parser, UsageError
from plfed.cli.received import Trust
from plfed.cli.settings import DEFAULT_CLASSES, Settings, add_run_arguments
from plfed.cli.usage import COMMANDS, choose_command
from plfed.client import ClientModule
from plfed.data import FederatedDataModule
from plfed.trainer import FederatedTrainer

_IMPLIED_CONFIG: dict[str, Callable[[Sequence[str]], list[str]]] = {
    "compare": config_among_entries,
    **dict.fromkeys(("validate", "test", "adapt", "export", "predict"), config_of_checkpoint),
}


class CommandLine(LightningCLI):
    """Each subcommand is the method of its name in a subclass, whose arguments are its own options."""

    model: ClientModule
    datamodule: FederatedDataModule
    trainer: FederatedTrainer  # type: ignore[assignment]

    def __init__(self, args: list[str] | None = None) -> None:
        args = sys.argv[1:] if args is None else args
        self.scores: dict[str, float] = {}
        self.failed = False
        self._command = choose_command(args)  # Only its parser is built, as each takes a while.
        super().__init__(
            save_config_callback=None,
            parser_class=Parser,
            args=run_in_study(args[1:]) if self._command == "export" else args[1:],
            run=False,  # Lightning's subcommands are methods of its Trainer.
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )
        self.subcommand = self._command
        getattr(self, self._command)(**{name: self.config[name] for name in self._own_options})

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: set() for name in COMMANDS}

    def setup_parser(
        self, add_subcommands: bool, main_kwargs: dict[str, Any], subparser_kwargs: dict[str, Any]
    ) -> None:
        about = {"prog": f"plfed {self._command}", "description": COMMANDS[self._command]}
        self._has_run = self._command not in ("report", "check", "kits", "audit")
        self.parser = self.init_parser(**about, dump_header=None) if self._has_run else Parser(**about)
        self._own_options = self.parser.add_method_arguments(
            type(self), self._command, as_group=False, as_positional=self._command in ("report", "audit")
        )
        if self._has_run:
            self.add_core_arguments_to_parser(self.parser)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_run_arguments(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        assert isinstance(parser, Parser)
        self._args, implied = args, _IMPLIED_CONFIG.get(self._command, lambda _: [])(args)
        self._trust = Trust(self._command, [*implied, *args] if self._has_run else [])
        try:
            with self._trust.guard(self._trust.distrusts_config):
                self.config = parser.resolve([*DEFAULT_CLASSES, *implied, *args] if self._has_run else args)
        except UsageError as error:
            parser.exit(2, f"Error: {error} See `{parser.prog} --help`.\n")
        self.config["seed_everything"] = False  # `--trainer.seed` is the only seed.

    def before_instantiate_classes(self) -> None:
        if self.config.get("ckpt_path") and self.config.trainer.run_dir is None:
            self.config.trainer.run_dir = run_folder_of(self.config.get("config") or ())

    def instantiate_classes(self) -> None:
        if self._has_run:
            self.settings = Settings(self.config)
            with self._trust.guard(self._trust.distrusts_config):
                self._trust.check(self.settings)
                self._parts = self.settings.instantiate()
            self.model, self.datamodule, self.algorithm, self.trainer = self._parts
