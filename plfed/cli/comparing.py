"""``plfed compare``: reads a study's entries, and shows its tables and its report."""

import logging
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import yaml

from plfed.cli.parser import is_config_file, load_config, options_of
from plfed.cli.settings import Parts, Settings
from plfed.study.design import Config, arguments_of, class_of, label_of, stated_options
from plfed.study.own_code import digest_of_own_code
from plfed.study.planning import WHOLE_KEYS
from plfed.study.report import write_page
from plfed.study.tables import tabulate
from plfed.utils.configured import defaults_of

DEFAULT_ALGORITHMS = ("Local", "FedAvg", "FedAvgFT", "FedRep", "Ditto")
_OPTIMIZATION = ("optimizer", "lr_scheduler", "no_decay")


class _Entry(NamedTuple):
    names: list[str]
    settings: Settings
    stated: dict[str, Any]  # The part of a config that the entry states itself, unless it is a file.


class Configs:
    """A study's entries as configs. The command line, ``args``, wins over a file, whose ``ignored`` are the study's."""

    def __init__(self, base: Settings, algorithms: Any, args: Sequence[str] = (), ignored: Sequence[str] = ()) -> None:
        if isinstance(algorithms, str):
            algorithms = algorithms.replace(",", " ").split()
        if algorithms is not None and not algorithms:
            raise ValueError("`algorithms` is empty. Give one or more, as in [Local, FedRep].")
        found = [
            _from_file(base, entry, args, ignored) if is_config_file(entry) else _from_words(base, entry)
            for entry in algorithms or DEFAULT_ALGORITHMS
        ]
        self._read: dict[str, _Entry] = {}
        for entry in found:  # Each has the shortest of its names that no other has.
            taken = {name for other in found if other is not entry for name in other.names}
            if (name := next((name for name in entry.names if name not in taken), entry.names[-1])) in self._read:
                raise ValueError(f"`algorithms` has {name} twice. Remove one, or give each a `name`.")
            self._read[name] = entry
        self.entries = {name: entry.settings.config for name, entry in self._read.items()}
        self.fixed = {name: stated_options(entry.stated) for name, entry in self._read.items()}
        for name, config in self.entries.items():  # What has no default must be stated even if it is to be tuned.
            required = arguments_of(config, "algorithm").keys() - _defaults(config, "algorithm").keys()
            self.fixed[name] -= {f"algorithm.{argument}" for argument in required}

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Another process only instantiates, which takes a config alone.

    def configure(self, entry: str, setting: Mapping[str, Any]) -> tuple[Config, str]:
        _, settings, stated = self._read[entry]
        args = {key: f"--{key}={value if isinstance(value, str) else _inline(value)}" for key, value in setting.items()}
        for key in [key for key in WHOLE_KEYS if key in args]:
            algorithm, settings = settings.options.algorithm, settings.changed([args.pop(key)])
            settings.options.algorithm = algorithm
            settings = settings.updated(stated) if stated else settings
        default = _defaults(settings.config, "data").get("partition") if "data.partition.alpha" in args else None
        if default is not None and class_of(settings.arguments("data"), "partition") == type(default).__name__:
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


def _from_file(base: Settings, file: str, args: Sequence[str], ignored: Sequence[str]) -> _Entry:
    """A file applies after ``--config`` and before the other options. One for other data lends its method alone."""
    if "algorithm" not in (keys := load_config(file)):
        raise ValueError(f"{file} names no `algorithm`. Add one, or pass the file as `--config`.")
    groups: Sequence[str] = ("model", "trainer", *_OPTIMIZATION)
    if "data" in keys and Settings.read(file).options.data.class_path != base.options.data.class_path:
        logging.getLogger("plfed").warning("%s is for other data, so only its algorithm and optimizer are used.", file)
        groups = _OPTIMIZATION
    own = Settings.parse([*_only(args, ("config", "c")), "--config", file, *_only(args, groups)], ignored)
    options = base.options.clone()
    for group in ("algorithm", *groups):
        options[group] = own.options[group]
    path, kind = Path(file), class_of(own.config, "algorithm")
    return _Entry([kind, path.stem, f"{path.parent.name} {path.stem}".strip()], Settings(options), {})


def _only(args: Sequence[str], groups: Sequence[str]) -> list[str]:
    return list(chain.from_iterable(own for own in options_of(args) if own[0].strip("-+").partition(".")[0] in groups))


def _from_words(base: Settings, entry: Any) -> _Entry:
    spec = {"class_path": entry} if isinstance(entry, str) else deepcopy(entry)
    name = spec.pop("name", None)
    if len(spec) == 1 and not spec.keys() & {"class_path", "algorithm", "init_args"}:
        ((class_path, arguments),) = spec.items()
        spec = {"class_path": class_path, "init_args": arguments or {}}
    if not spec.keys() & {"class_path", "algorithm"}:
        raise ValueError(f"`algorithms` has {entry}. Give a name, or one with arguments, as in `Ditto: {{mu: 0.1}}`.")
    if "data" in spec:
        raise ValueError(f"`algorithms` has {entry}, but the algorithms share their data. Put `data` in `vary`.")
    config = spec if "algorithm" in spec else {"algorithm": spec}
    settings = base.updated(config)
    given = config["algorithm"].get("init_args") if isinstance(config["algorithm"], dict) else None
    kind = class_of(settings.config, "algorithm")
    telling = f"{kind} ({label_of(given)})" if given else kind
    return _Entry([kind, telling] if name is None else [str(name)], settings, config)


def _inline(value: Any) -> str:
    text = yaml.safe_dump(value, default_flow_style=True, allow_unicode=True, width=math.inf)
    return text.removesuffix("...\n").strip()


def _defaults(config: Config, group: str) -> dict[str, Any]:
    return defaults_of(resolve_name(config[group]["class_path"]))


def show_study(folder: Path) -> bool:
    """Print the tables, and write the report. Returns whether they lack a run that failed."""
    (overview := tabulate(folder)).print()
    entries = [entry for table in overview.tables for entry in table.entries]
    if not any(entry.unfinished for entry in entries):  # Of the jobs that share a study, the last one draws.
        print(f"Wrote paper.tex, paper.md, the tables and {write_page(overview, folder / 'report.html')}.")
    return any(entry.failures for entry in entries)
