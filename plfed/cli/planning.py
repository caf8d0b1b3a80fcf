"""The source of a study that was started on the command line: its entries as configs, and their objects."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from plfed.cli.entries import read_entries
from plfed.cli.settings import Parts, Settings
from plfed.study.configs import Config, arguments_of, class_of, stated_options
from plfed.study.own_code import digest_of_own_code
from plfed.study.planning import WHOLE_KEYS
from plfed.utils.configured import defaults_of

DEFAULT_ALGORITHMS = ("Local", "FedAvg", "FedAvgFT", "FedRep", "Ditto")


class Configs:
    """``args`` is the command line, whose options win over those of an entry's file."""

    def __init__(self, base: Settings, algorithms: Sequence[Any] | str | None, args: Sequence[str] = ()) -> None:
        if isinstance(algorithms, str):
            algorithms = algorithms.replace(",", " ").split()
        if algorithms is not None and not algorithms:
            raise ValueError("`algorithms` is empty. Give one or more, as in [Local, FedRep].")
        self._read = read_entries(base, algorithms or DEFAULT_ALGORITHMS, args)
        self.entries = {name: entry.settings.config for name, entry in self._read.items()}
        self.fixed = {
            name: stated_options(own.stated) - _required(self.entries[name]) for name, own in self._read.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Another process only instantiates, which takes a config alone.

    def configure(self, entry: str, setting: Mapping[str, Any]) -> tuple[Config, str]:
        settings, stated = self._read[entry]
        args = {key: f"--{key}={value if isinstance(value, str) else _inline(value)}" for key, value in setting.items()}
        for key in [key for key in WHOLE_KEYS if key in args]:
            algorithm, settings = settings.options.algorithm, settings.changed([args.pop(key)])
            settings.options.algorithm = algorithm
            settings = settings.updated(stated) if stated else settings
        if "data.partition.alpha" in args and _has_default_partition(settings.config):
            args = {"": "--data.partition=Dirichlet"} | args  # No other has an alpha.
        settings = settings.changed(list(args.values())) if args else settings
        *parts, trainer = settings.instantiate()  # For the constructors to check it.
        return settings.config, digest_of_own_code(*parts, trainer.callbacks)

    def instantiate(self, entry: str, config: Config, run_dir: Path | None) -> Parts:
        settings = Settings.read(_inline(config))
        settings.options.trainer.run_dir = run_dir
        return settings.instantiate()

    def complete(self, config: Config) -> Config:
        return Settings.read(_inline(config)).config


def _inline(value: Any) -> str:
    text = yaml.safe_dump(value, default_flow_style=True, allow_unicode=True, width=math.inf)
    return text.removesuffix("...\n").strip()


def _has_default_partition(config: Config) -> bool:
    default = defaults_of(resolve_name(config["data"]["class_path"])).get("partition")
    return default is not None and class_of(arguments_of(config, "data"), "partition") == type(default).__name__


def _required(config: Config) -> set[str]:
    """The algorithm's arguments that have no default. An entry must give them even if they are to be tuned."""
    defaults = defaults_of(resolve_name(config["algorithm"]["class_path"]))
    return {f"algorithm.{name}" for name in arguments_of(config, "algorithm") if name not in defaults}
