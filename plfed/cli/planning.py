"""The source of a study that was started on the command line: its entries as configs, and their objects."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from plfed.cli.entries import read_entries
from plfed.cli.settings import Parts, Settings
from plfed.study.configs import Config, arguments_of, stated_options
from plfed.study.running.own_code import digest_of_own_code
from plfed.study.running.planning import WHOLE_KEYS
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
        for option, value in sorted(setting.items(), key=lambda pair: pair[0] not in WHOLE_KEYS):
            settings = settings.changed([f"--{option}={value if isinstance(value, str) else _inline(value)}"])
            if option == "config":
                settings.options.algorithm = self._read[entry].settings.options.algorithm.clone()
            if option in WHOLE_KEYS and stated:
                settings = settings.updated(stated)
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


def _required(config: Config) -> set[str]:
    """The algorithm's arguments that have no default. An entry must give them even if they are to be tuned."""
    defaults = defaults_of(resolve_name(config["algorithm"]["class_path"]))
    return {f"algorithm.{name}" for name in arguments_of(config, "algorithm") if name not in defaults}
