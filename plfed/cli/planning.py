"""Turns ``compare``'s entries and options into the runs of a study."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from plfed.cli.entries import read_entries
from plfed.cli.settings import Settings
from plfed.study.configs import Config
from plfed.study.folder import Planned
from plfed.study.running.planning import Scope, plan

DEFAULT_ALGORITHMS = ("Local", "FedAvg", "FedAvgFT", "FedRep", "Ditto")


def plan_trials(
    base: Settings,
    algorithms: Sequence[Any] | str | None,
    seeds: Sequence[int] | int | None,
    grid: Mapping[str, Any] | None,
    args: Sequence[str] = (),
    folds: int | None = None,
    search: Mapping[str, Any] | None = None,
    trials: int | None = None,
    select: str = "last",
) -> Planned:
    """Every run. ``args`` is the command line, whose options win over those of an entry's file."""
    scope = Scope(seeds, grid, folds, search, trials, select)
    if isinstance(algorithms, str):
        algorithms = algorithms.replace(",", " ").split()
    if algorithms is not None and not algorithms:
        raise ValueError("`algorithms` is empty. Give one or more, as in [Local, FedRep].")
    entries = read_entries(base, algorithms or DEFAULT_ALGORITHMS, args)

    def configure(name: str, setting: Mapping[str, Any]) -> Config:
        settings = entries[name]
        for option, value in setting.items():
            text = yaml.safe_dump(value, default_flow_style=True, width=math.inf).removesuffix("...\n").strip()
            settings = settings.changed([f"--{option}={value if isinstance(value, str) else text}"])
        settings.instantiate()  # For the constructors to check it.
        return settings.config

    return plan({name: own.config for name, own in entries.items()}, configure, scope, base.options.trainer.seed)
