"""Expands a study's algorithms, settings, seeds and folds into runs, each with its whole config."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from plfed.study.configs import Config, arguments_of, class_of, value_of, with_setting
from plfed.study.folder import Planned, Trial, describe_setting, saved_config
from plfed.study.running.search import check_space, is_range
from plfed.utils.checks import check_count
from plfed.utils.file_names import file_names

log = logging.getLogger("plfed")

MAX_RUNS = 100_000
DEFAULT_TRIALS = 20
_VAL_FRACTION = 0.2
_TUNABLE = ("model.", "algorithm.", "optimizer", "lr_scheduler", "no_decay", "trainer.", "data.")
_SHARED = (
    *("trainer.seed", "trainer.run_dir", "data.class_path", "data.partition", "data.path", "data.root", "data.fold"),
    *("data.test_", "data.val_fraction", "data.new_clients", "data.merge_splits", "data.label_", "data.stratify"),
    *("data.split_column", "data.time_column", "data.client_column"),
)
# The least private value would always score best, so each value of these gets a row of its own.
_BUDGETS = ("trainer.privacy.epsilon", "trainer.privacy.noise_multiplier")

# Gives an entry's config at a setting, and raises if that is not valid.
Configure = Callable[[str, Mapping[str, Any]], Config]


@dataclass
class Scope:
    """The options of ``compare`` that say which runs there are, beside the algorithms."""

    seeds: Sequence[int] | int | None = None
    grid: Mapping[str, Any] | None = None
    folds: int | None = None
    search: Mapping[str, Any] | None = None
    trials: int | None = None
    select: str = "last"

    def __post_init__(self) -> None:
        if self.grid and self.search:
            raise ValueError("Give `grid` or `search`, not both. A search takes a list of choices too.")
        if self.trials is not None and not self.search:
            raise ValueError("`trials` is the budget of a search. Give `search` too, or leave it out.")
        self.option = "search" if self.search else "grid"
        self.axes = dict(self._axes(self.search or self.grid or {}))
        self.fold_numbers = [None] if self.folds is None else [*range(1, check_count("folds", self.folds, 2) + 1)]
        self.budget = check_count("trials", DEFAULT_TRIALS if self.trials is None else self.trials)

    def _axes(self, given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, values in given.items():
            name = f"{prefix}{key}".replace(".init_args", "")
            if isinstance(values, Mapping) and not (self.search and is_range(values)):
                yield from self._axes(values, f"{name}.")
            elif name.startswith(_SHARED):
                raise ValueError(
                    f"`{self.option}` has {name!r}, but the runs of a study share their data and seeds. Take it out."
                )
            elif self.search and name in _BUDGETS:
                raise ValueError(f"`search` has {name!r}, of which the least private would win. Put it in `grid`.")
            elif self.search:
                yield name, check_space(name, values)
            elif values == []:
                raise ValueError(f"`grid` has no values for {name!r}. Give one or more.")
            else:
                yield name, values if isinstance(values, list) else [values]

    @property
    def chooses(self) -> bool:
        several = any(len(values) > 1 for key, values in self.axes.items() if key not in _BUDGETS)
        return several or bool(self.search) or self.select == "best"

    def seeds_from(self, first: int) -> list[int]:
        given = range(first, first + (1 if self.folds else 3)) if self.seeds is None else self.seeds
        seeds = [check_count("seeds", seed, 0) for seed in ([given] if isinstance(given, int) else given)]
        if not seeds or len(set(seeds)) < len(seeds):
            raise ValueError(f"`seeds` is {seeds}. Give one or more different seeds, as in [0, 1, 2].")
        return seeds


def plan(entries: Mapping[str, Config], configure: Configure, scope: Scope, first_seed: int) -> Planned:
    """Every run, seed by seed. Bad settings are refused here, before anything is trained."""
    seeds = scope.seeds_from(first_seed)
    own_axes = {name: _axes_of(name, config, scope) for name, config in entries.items()}
    if unused := [key for key in scope.axes if not any(key in own for own in own_axes.values())]:
        raise ValueError(
            f"`{scope.option}` has {unused[0]!r}, which applies to none of {', '.join(entries)}. Give keys such as "
            "model.lr, optimizer.lr, algorithm.mu or Ditto.mu."
        )
    sizes = [
        scope.budget if scope.search and own else math.prod(len(scope.axes[key]) for key in own)
        for own in own_axes.values()
    ]
    if (count := len(seeds) * len(scope.fold_numbers) * sum(sizes)) > MAX_RUNS:
        raise ValueError(f"That is {count:,} runs, and the limit is {MAX_RUNS:,}. Try fewer settings or seeds.")
    if scope.chooses and any(arguments_of(config, "data").get("val_fraction") == 0 for config in entries.values()):
        log.info("Choices are made on validation data: using --data.val_fraction %g.", _VAL_FRACTION)

    points: list[tuple[str, dict[str, Any], str, dict[str, Any], Config]] = []
    for name, folder in file_names(entries).items():
        axes = {option: scope.axes[key] for key, option in own_axes[name].items()}
        if scope.search and axes:
            config = _checked(configure, name, {})
            space = {option: _space(configure, name, config, option, values) for option, values in axes.items()}
            points.append((name, {}, folder, space, _ready(config, scope)))
            continue
        settings = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
        subfolders = file_names(describe_setting(setting).replace(" ", "") for setting in settings)
        if len(subfolders) < len(settings):
            raise ValueError("`grid` has a value twice. List each once.")
        for setting, subfolder in zip(settings, subfolders.values(), strict=True):
            config, home = _checked(configure, name, setting), f"{folder}/{subfolder}" if setting else folder
            budget = {option: setting.pop(option) for option in _BUDGETS if option in setting}
            row = f"{name} ({describe_setting(budget)})" if budget else name
            points.append((row, setting, home, {}, _ready(config, scope)))

    planned = []
    for seed, fold, (name, setting, folder, space, base) in product(seeds, scope.fold_numbers, points):
        config = with_setting(base, {"trainer.seed": seed} | ({"data.fold": fold} if fold else {}))
        home = f"{folder}/seed-{seed}" + (f"/fold-{fold}" if fold else "")
        if not space:
            planned.append((Trial(name, setting, seed, home, fold), config))
        for number in range(1, scope.budget + 1) if space else ():
            planned.append((Trial(name, {}, seed, f"{home}/trial-{number}", fold, number, space), config))
    return planned


def with_fair_local(planned: Planned, folder: Path) -> Planned:
    """Unless its entry says otherwise, Local trains everyone. A stored entry in which it did not goes on as it was."""
    stored: dict[str, bool] = {}
    runs = []
    for trial, config in planned:
        if _is(config, "Local") and arguments_of(config, "algorithm").get("everyone") is None:
            if (top := trial.folder.partition("/")[0]) not in stored:
                found = (saved_config(path.parent) for path in (folder / top).rglob("metrics.csv"))
                stored[top] = any(own and arguments_of(own, "algorithm").get("everyone") is None for own in found)
            if not stored[top]:
                config = with_setting(config, {"algorithm.everyone": True})
        if _is(config, "Local") and arguments_of(config, "algorithm").get("everyone"):
            config = with_setting(config, {"trainer.dropout_rate": 0.0})
        runs.append((trial, config))
    return runs


def _is(config: Config, baseline: str) -> bool:
    return class_of(config, "algorithm") == baseline and config["algorithm"]["class_path"].startswith("plfed.")


def _without_channels(config: Config) -> Config:
    """Pooled is the reference without privacy, and Local sends nothing that could be protected or compressed."""
    privacy = config["trainer"].get("privacy")
    if _is(config, "Pooled") or (_is(config, "Local") and not (privacy and "SamplePrivacy" in privacy["class_path"])):
        return with_setting(
            config, {f"trainer.{key}": None for key in ("privacy", "compression") if key in config["trainer"]}
        )
    return config


def _ready(config: Config, scope: Scope) -> Config:
    """``config`` with what the study needs of every run: validation data, folds and a checkpoint of the best round."""
    data, changes = arguments_of(config, "data"), dict[str, Any]()
    if scope.chooses and config["trainer"]["check_val_every_n_rounds"] is None:
        raise ValueError("Settings and rounds are chosen on validation data. Leave `check_val_every_n_rounds` set.")
    if scope.chooses and data.get("val_fraction") == 0:
        changes["data.val_fraction"] = _VAL_FRACTION
    if scope.select == "best":
        changes["trainer.enable_checkpointing"] = True
    if scope.folds and "folds" not in data:
        raise ValueError(
            f"{class_of(config, 'data')} does not take `folds`. Have its constructor pass **kwargs on to "
            "FederatedDataModule's."
        )
    return with_setting(_without_channels(config), changes | ({"data.folds": scope.folds} if scope.folds else {}))


def _axes_of(name: str, config: Config, scope: Scope) -> dict[str, str]:
    """The keys of the grid or the search that apply to an entry, each with the option that it sets."""
    found = {}
    for key in scope.axes:
        owners = (name, class_of(config, "algorithm"), "algorithm")
        if (owner := next((own for own in owners if key.startswith(f"{own}.")), None)) is not None:
            if (rest := key.removeprefix(f"{owner}.")).partition(".")[0] in arguments_of(config, "algorithm"):
                found[key] = f"algorithm.{rest}"
        elif key.startswith("trainer.privacy."):
            found |= {key: key} if _without_channels(config)["trainer"].get("privacy") else {}
        elif key.startswith(_TUNABLE):
            found[key] = key
    if twice := [option for option in found.values() if list(found.values()).count(option) > 1]:
        raise ValueError(f"`{scope.option}` sets {twice[0]} of {name} twice. Keep one of the two keys.")
    if "model.lr" in found and config.get("optimizer") is not None:
        raise ValueError(
            f"`{scope.option}` has model.lr, which {name} ignores, as it has an `optimizer`. Use optimizer.lr."
        )
    return found


def _space(configure: Configure, name: str, config: Config, option: str, space: Any) -> Any:
    """An option's choices, or its range in the option's own type. Each choice and both ends are tried."""
    values = space if isinstance(space, list) else [space["low"], space["high"]]
    taken = [value_of(_checked(configure, name, {option: value}), option) for value in values]
    if taken != values or any(isinstance(value, dict | list) for value in values):
        raise ValueError(f"`search` has {values} for {option}. Give numbers or words; `grid` takes lists and classes.")
    if isinstance(space, list):
        return space
    kind = float if any(isinstance(value, float) for value in (*taken, value_of(config, option))) else int
    return space | {"low": kind(space["low"]), "high": kind(space["high"])}


def _checked(configure: Configure, name: str, setting: Mapping[str, Any]) -> Config:
    try:
        return configure(name, setting)
    except ValueError as error:
        error.add_note(f"This is for {name}{f' with {describe_setting(setting)}' if setting else ''}.")
        raise
