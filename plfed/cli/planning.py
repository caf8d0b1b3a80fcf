"""Expands ``compare``'s algorithms, grid and seeds into runs, each with its whole config."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import yaml

from plfed.checks import check_count
from plfed.cli.entries import class_name, read_entries
from plfed.cli.settings import Settings
from plfed.file_names import file_names
from plfed.study.folder import Trial, describe_setting

log = logging.getLogger("plfed")

DEFAULT_ALGORITHMS = ("Local", "FedAvg", "FedAvgFT", "FedRep", "Ditto")
MAX_RUNS = 100_000
_VAL_FRACTION = 0.2
_TUNABLE = ("model.", "algorithm.", "optimizer", "lr_scheduler", "no_decay", "trainer.", "data.")
_SHARED = (
    *("trainer.seed", "trainer.run_dir", "data.class_path", "data.partition", "data.path", "data.root"),
    *("data.test_", "data.val_fraction", "data.new_clients", "data.merge_splits", "data.label_"),
)


def plan_trials(
    base: Settings,
    algorithms: Sequence[Any] | str | None,
    seeds: Sequence[int] | int | None,
    grid: Mapping[str, Any],
    args: Sequence[str] = (),
) -> list[tuple[Trial, dict[str, Any]]]:
    """Every run, seed by seed. Bad settings are refused here, before anything is trained."""
    first = base.options.trainer.seed
    seeds = range(first, first + 3) if seeds is None else [seeds] if isinstance(seeds, int) else seeds
    seeds = [check_count("seeds", seed, 0) for seed in seeds]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"`seeds` is {seeds}. Give one or more different seeds, as in [0, 1, 2].")
    if isinstance(algorithms, str):
        algorithms = algorithms.replace(",", " ").split()
    if algorithms is not None and not algorithms:
        raise ValueError("`algorithms` is empty. Give one or more, as in [Local, FedRep].")
    axes = dict(_axes(grid))
    if any(len(values) > 1 for values in axes.values()):
        base = _validating(base)
    entries = read_entries(base, algorithms or DEFAULT_ALGORITHMS, args)
    own_axes = {name: _axes_of(name, settings, axes) for name, settings in entries.items()}
    if unused := [key for key in axes if not any(key in own for own in own_axes.values())]:
        raise ValueError(
            f"`grid` has {unused[0]!r}, which applies to none of {', '.join(entries)}. Give keys such as model.lr, "
            "optimizer.lr, algorithm.mu or Ditto.mu."
        )
    if (count := len(seeds) * sum(math.prod(len(axes[key]) for key in own) for own in own_axes.values())) > MAX_RUNS:
        raise ValueError(f"That is {count:,} runs, and the limit is {MAX_RUNS:,}. Use a smaller grid or fewer seeds.")

    points = []
    for name, folder in file_names(entries).items():
        keys = own_axes[name]
        settings = [dict(zip(keys.values(), values, strict=True)) for values in product(*(axes[key] for key in keys))]
        subfolders = file_names(describe_setting(setting).replace(" ", "") for setting in settings)
        if len(subfolders) < len(settings):
            raise ValueError("`grid` has a value twice. List each once.")
        for setting, subfolder in zip(settings, subfolders.values(), strict=True):
            config = _at(name, entries[name], setting).config
            points.append((name, setting, f"{folder}/{subfolder}" if setting else folder, config))
    return [
        (Trial(name, setting, seed, f"{folder}/seed-{seed}"), config | {"trainer": config["trainer"] | {"seed": seed}})
        for seed in seeds
        for name, setting, folder, config in points
    ]


def _axes(grid: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, values in grid.items():
        name = f"{prefix}{key}".replace(".init_args", "")
        if isinstance(values, Mapping):
            yield from _axes(values, f"{name}.")
        elif name.startswith(_SHARED):
            raise ValueError(f"`grid` has {name!r}, but the runs of a study share their data and seeds. Take it out.")
        elif values == []:
            raise ValueError(f"`grid` has no values for {name!r}. Give one or more.")
        else:
            yield name, values if isinstance(values, list) else [values]


def _axes_of(name: str, settings: Settings, axes: Mapping[str, Any]) -> dict[str, str]:
    """The keys of the grid that apply to an entry, each with the option that it sets."""
    found = {}
    for key in axes:
        owner = next((own for own in (name, class_name(settings), "algorithm") if key.startswith(f"{own}.")), None)
        if owner is not None:
            if (rest := key.removeprefix(f"{owner}.")).partition(".")[0] in settings.arguments("algorithm"):
                found[key] = f"algorithm.{rest}"
        elif key.startswith(_TUNABLE):
            found[key] = key
    if twice := [option for option in found.values() if list(found.values()).count(option) > 1]:
        raise ValueError(f"`grid` sets {twice[0]} of {name} twice. Keep one of the two keys.")
    if "model.lr" in found and settings.config["optimizer"] is not None:
        raise ValueError(f"`grid` has model.lr, which {name} ignores, as it has an `optimizer`. Use optimizer.lr.")
    return found


def _at(name: str, settings: Settings, setting: Mapping[str, Any]) -> Settings:
    """``settings`` at a point of the grid. Its objects are made once, for their constructors to check it."""
    try:
        for option, value in setting.items():
            text = yaml.safe_dump(value, default_flow_style=True, width=math.inf).removesuffix("...\n").strip()
            settings = settings.changed([f"--{option}={value if isinstance(value, str) else text}"])
        settings.instantiate()
    except ValueError as error:
        error.add_note(f"This is for {name}{f' with {describe_setting(setting)}' if setting else ''}.")
        raise
    return settings


def _validating(base: Settings) -> Settings:
    if base.options.trainer.check_val_every_n_rounds is None:
        raise ValueError("Settings are chosen on validation data. Leave `check_val_every_n_rounds` set.")
    if base.arguments("data").get("val_fraction") != 0:
        return base
    log.info("Settings are chosen on validation data: using --data.val_fraction %g.", _VAL_FRACTION)
    return base.changed([f"--data.val_fraction={_VAL_FRACTION}"])
