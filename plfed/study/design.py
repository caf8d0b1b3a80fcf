"""A study as plain data: its design, its runs, and their configs in the shape of ``config.yaml``."""

import math
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from plfed.utils import configured
from plfed.utils.checks import check_choice

Config = dict[str, Any]


@dataclass
class Trial:
    """One run of a study.

    Attributes:
        setting: Its point of the grid, or what its search proposed.
        folder: Its folder, relative to the study's.
        fold: The fold that it tests on, from 1.
        number: Its place in its search, from 1.
        space: The range or the choices of each option of its search.
        cell: The value of each varied key that applies to it. It stands in every cell that has these.
        code: The digest of the user's own code behind it.
    """

    algorithm: str
    setting: dict[str, Any]
    seed: int
    folder: str
    fold: int | None = None
    number: int | None = None
    space: dict[str, Any] = field(default_factory=dict)
    cell: dict[str, Any] = field(default_factory=dict)
    code: str = ""

    def __str__(self) -> str:
        places = (f"{name} {value}" for name, value in (("fold", self.fold), ("trial", self.number)) if value)
        setting = describe_setting(self.cell | self.setting)
        return ", ".join(filter(None, [self.algorithm, setting, f"seed {self.seed}", *places]))


Planned = Sequence[tuple[Trial, Config]]


@dataclass
class Design:
    """What a study tabulates, and how it chooses. The first of ``metrics`` chooses settings and the best round.

    Attributes:
        vary: The values of each varied key, as they are shown.
        pooled: Whether a ranking score chooses by its pooled value, and not by its client mean.
        per_seed: Whether each seed of a grid chooses for itself, and not by the mean over seeds.
    """

    metrics: list[str] = field(default_factory=list)
    select: str = "last"
    mode: str | None = None
    baseline: str | None = None
    target: float | None = None
    vary: dict[str, list[Any]] = field(default_factory=dict)
    pooled: bool = False
    per_seed: bool = True

    def __post_init__(self) -> None:
        check_choice("select", self.select, ("last", "best"))
        check_choice("mode", self.mode, (None, "min", "max"))
        if self.target is not None and not (isinstance(self.target, int | float) and math.isfinite(self.target)):
            raise ValueError(f"`target` is {self.target!r}. Give a score to reach, such as 0.8.")

    @property
    def scored_round(self) -> str:
        metric = (self.metrics or ["the first metric"])[0] + f" ({self.mode})" * bool(self.mode)
        return "the last" if self.select == "last" else f"the best by {metric}"

    def check_baseline(self, trials: Sequence[Trial]) -> None:
        names = list(dict.fromkeys(trial.algorithm for trial in trials))
        if self.baseline not in (None, *names):
            raise ValueError(f"`baseline` is {self.baseline!r}. Choose one of the algorithms: {', '.join(names)}.")


def describe_setting(setting: Mapping[str, Any]) -> str:
    """A point of the grid in short, such as ``lr=0.1, mu=1``."""
    short = [key.rpartition(".")[2] for key in setting]
    names = short if len(set(short)) == len(short) else list(setting)
    return ", ".join(f"{name}={value}" for name, value in zip(names, setting.values(), strict=True))


def arguments_of(config: Config, group: str) -> dict[str, Any]:
    """The arguments of a group's class."""
    return (config.get(group) or {}).get("init_args") or {}


def class_of(config: Config, group: str) -> str:
    return config[group]["class_path"].rpartition(".")[2]


def value_of(config: Config, option: str) -> Any:
    """The value of an option such as ``model.lr``, or ``None`` if the config lacks it."""
    value: Any = config
    for name in option.split("."):
        value = value.get("init_args", value).get(name) if isinstance(value, dict) else None
    return value


def with_setting(config: Config, setting: Mapping[str, Any]) -> Config:
    """A copy of ``config`` in which options such as ``model.lr`` have other values. Nothing is checked."""
    config = deepcopy(config)
    for option, value in setting.items():
        *path, last = option.split(".")
        node: Any = config
        for name in path:
            node = (inner := node.get(name) or {}).get("init_args", inner)
        node[last] = value
    return config


def stated_options(spec: Mapping[str, Any], prefix: str = "") -> set[str]:
    """The options to which a part of a config gives a value. A group counts if its class is given."""
    found = set()
    for key, value in spec.items():
        name = re.sub(r"\.(init_args|class_path)\b", "", f"{prefix}{key}")
        found |= stated_options(value, f"{name}.") if isinstance(value, Mapping) else {name}
    return found


def own_arguments(value: Any) -> dict[str, Any]:
    """The arguments in which an object differs from its class's defaults."""
    defaults = configured.describe(configured.defaults_of(type(value)))
    arguments = configured.arguments_of(value) or {}
    return {name: own for name, own in arguments.items() if configured.describe(own) != defaults.get(name, ...)}


def label_of(value: Any) -> Any:
    """A number or a word as it is, and anything else in short, such as ``Dirichlet(alpha=0.1)``."""
    if isinstance(value, Real | str | list | tuple | Path | None):
        return configured.describe(value) if isinstance(value, Real | str) else str(value)
    if not isinstance(value, Mapping):
        name, arguments = getattr(value, "__name__", type(value).__name__), own_arguments(value)
    else:
        name = value.get("class_path", "").rpartition(".")[2]
        arguments = dict(value.get("init_args") or {key: own for key, own in value.items() if key != "class_path"})
    inner = ", ".join(f"{key}={label_of(own)}" for key, own in arguments.items())
    return f"{name}({inner})" if name and inner else name or inner


def key_paths(config: Any, prefix: str = "") -> set[str]:
    """The full name of every key."""
    items = config.items() if isinstance(config, dict) else ()
    return {path for key, value in items for path in (f"{prefix}{key}", *key_paths(value, f"{prefix}{key}."))}
