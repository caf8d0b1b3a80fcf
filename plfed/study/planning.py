"""Which runs a study has: its algorithms, cells, settings, seeds and folds, each run with its whole config.

A search's settings are proposed by Optuna, from validation scores alone. The study's folder is its only record.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

from plfed.study.criteria import Scores
from plfed.study.design import Config, Trial, arguments_of, class_of, describe_setting, label_of, value_of, with_setting
from plfed.study.folder import Layout, as_proposed, is_finished, outcome_of
from plfed.study.records import RunRecord
from plfed.study.training import Source
from plfed.utils.checks import check_count
from plfed.utils.file_names import file_names
from plfed.utils.seeding import derive_seed, numpy_generator

log = logging.getLogger("plfed")

MAX_RUNS = 100_000
DEFAULT_TRIALS = 20
_VAL_FRACTION = 0.2
_GROUPS = ("config.", "model.", "optimizer.", "lr_scheduler.", "no_decay.", "trainer.", "data.")
_SHARED = (
    *("trainer.seed", "trainer.run_dir", "data.class_path", "data.partition", "data.path", "data.root", "data.fold"),
    *("data.test_", "data.val_fraction", "data.new_clients", "data.merge_splits", "data.label_", "data.stratify"),
    *("data.split_column", "data.time_column", "data.client_column", "data.group_column", "config"),
)
# The least private value would always score best, so each value of these gets a row of its own.
_BUDGETS = ("trainer.privacy.epsilon", "trainer.privacy.noise_multiplier")

_NOT_VARIED = ("trainer.seed", "trainer.run_dir", "data.fold", "data.folds", "algorithm", "algorithm.class_path")
# Keys that choose a class, or a whole config. What an entry says applies on top of them.
WHOLE_KEYS = ("config", "data", "model", "optimizer", "lr_scheduler")
# This many trials are proposed at once, from the results of all earlier ones, however many jobs there are.
WAVE = 4
_EXAMPLE = "{low: 0.001, high: 1, log: true}"


@dataclass
class Scope:
    """The options of ``compare`` that say which runs there are, beside the algorithms."""

    seeds: Sequence[int] | int | None = None
    grid: Mapping[str, Any] | None = None
    folds: int | None = None
    search: Mapping[str, Any] | None = None
    trials: int | None = None
    select: str = "last"
    vary: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.grid and self.search:
            raise ValueError("Give `grid` or `search`, not both. A search takes a list of choices too.")
        if self.trials is not None and not self.search:
            raise ValueError("`trials` is the budget of a search. Give `search` too, or leave it out.")
        self.option = "search" if self.search else "grid"
        self.axes = {key: self._axis(key, own) for key, own in _flat(self.search or self.grid or {})}
        self.varied = {key: _labelled(key, own) for key, own in _flat(self.vary or {})}
        if both := [key for key in self.varied if key in self.axes]:
            raise ValueError(f"{both[0]} is in both `vary` and `{self.option}`. Keep it in one.")
        self.fold_numbers = [None] if self.folds is None else [*range(1, check_count("folds", self.folds, 2) + 1)]
        self.budget = check_count("trials", DEFAULT_TRIALS if self.trials is None else self.trials)
        self.labels = {key: list(values) for key, values in self.varied.items()}
        several = any(len(values) > 1 for key, values in self.axes.items() if key not in _BUDGETS)
        self.chooses = several or bool(self.search) or self.select == "best"

    def _axis(self, key: str, values: Any) -> Any:
        if key.startswith(_SHARED) or key == "data":
            raise ValueError(f"`{self.option}` has {key!r}, but rival settings share their data. Put it in `vary`.")
        if self.search and key in _BUDGETS:
            raise ValueError(f"`search` has {key!r}, of which the least private would win. Put it in `vary`.")
        return check_space(key, values) if self.search else _listed("grid", key, values)


def _flat(given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, values in given.items():
        name = f"{prefix}{key}".replace(".init_args", "")
        if isinstance(values, Mapping) and not is_range(values):
            yield from _flat(values, f"{name}.")
        else:
            yield name, values


def _listed(option: str, key: str, values: Any) -> list[Any]:
    several = isinstance(values, list) or (option == "vary" and isinstance(values, tuple | range))
    if not (values := list(values) if several else [values]):
        raise ValueError(f"`{option}` has no values for {key!r}. Give one or more.")
    return values


def _labelled(key: str, values: Any) -> dict[Any, Any]:
    """A varied key's values by what stands for them in tables. ``{name: ..., value: ...}`` chooses that."""
    if key in _NOT_VARIED:
        raise ValueError(f"`vary` has {key!r}. Use `algorithms`, `seeds`, `folds` or `output` for that.")
    found = {}
    for value in _listed("vary", key, values):
        label = Path(value).stem if key == "config" and isinstance(value, str) else label_of(value)
        if isinstance(value, Mapping) and "name" in value:
            label, value = str(value["name"]), value.get("value", {k: own for k, own in value.items() if k != "name"})
        if label in found:
            raise ValueError(f"`vary` has {label} twice for {key}. Name each, as in {{name: Small, value: ...}}.")
        found[label] = value
    return found


def plan(source: Source, scope: Scope, first_seed: int) -> list[tuple[Trial, Config]]:
    """Every run, seed by seed. Bad settings are refused here, before anything is trained."""
    given = range(first_seed, first_seed + (1 if scope.folds else 3)) if scope.seeds is None else scope.seeds
    seeds = [check_count("seeds", seed, 0) for seed in ([given] if isinstance(given, int) else given)]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"`seeds` is {seeds}. Give one or more different seeds, as in [0, 1, 2].")
    places, planned = list(product(seeds, scope.fold_numbers)), []
    for (seed, fold), (trial, base) in product(places, _Planner(source, scope, len(places)).points()):
        config = with_setting(base, {"trainer.seed": seed} | ({"data.fold": fold} if fold else {}))
        home = f"{trial.folder}/seed-{seed}" + (f"/fold-{fold}" if fold else "")
        for number in range(1, scope.budget + 1) if trial.space else [None]:
            folder = f"{home}/trial-{number}" if number else home
            planned.append((replace(trial, seed=seed, fold=fold, number=number, folder=folder), config))
    return planned


class _Planner:
    def __init__(self, source: Source, scope: Scope, repeats: int) -> None:
        self._source, self._scope, self._repeats = source, scope, repeats
        self._configs: dict[str, tuple[Config, str]] = {}
        self._first_cells: dict[tuple[str, ...], dict[str, Any]] = {}
        self._used: set[str] = set()

    def points(self) -> list[tuple[Trial, Config]]:
        """Each run, or search, but for its seed and fold."""
        scope, folders = self._scope, file_names(self._source.entries)
        rows, alike, runs = {}, dict[str, str](), 0
        for labels, name in product(product(*scope.varied.values()), folders):
            cell, options = self._in_cell(name, dict(zip(scope.varied, labels, strict=True)))
            if (name, repr(cell)) in rows:
                continue
            config = self._configure(name, options)[0]
            axes = {option: scope.axes[key] for option, key in self._keys_of(name, config, scope.axes).items()}
            runs += self._repeats * (scope.budget if scope.search and axes else math.prod(map(len, axes.values())))
            if runs > MAX_RUNS:
                raise ValueError(f"That is over the limit of {MAX_RUNS:,} runs. Try fewer settings or seeds.")
            other = alike.setdefault(repr((with_setting(config, dict.fromkeys(axes)), axes, cell)), name)
            if self._source.entries[other] != self._source.entries[name]:
                key = next(iter([*axes, *options]))
                raise ValueError(
                    f"Setting {', '.join([*axes, *cell])} would make {other} and {name} the same method. Write the "
                    f"key for one of them, as in {other}.{key.removeprefix('algorithm.')}."
                )
            rows[name, repr(cell)] = name, cell, options, axes
        for option, keys in (("vary", scope.varied), (scope.option, scope.axes)):
            if unused := [key for key in keys if key not in self._used]:
                raise ValueError(
                    f"`{option}` has {unused[0]!r}, which applies to none of {', '.join(folders)}. An entry keeps the "
                    "values that it sets itself. Keys look like model.lr, optimizer.lr, algorithm.mu or Ditto.mu."
                )
        if scope.chooses and any(value_of(own, "data.val_fraction") == 0 for own, _ in self._configs.values()):
            log.info("Choices need validation data. Where there is none: --data.val_fraction %g.", _VAL_FRACTION)
        return [point for name, *rest in rows.values() for point in self._tried(name, folders[name], *rest)]

    def _in_cell(self, name: str, labels: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The varied keys that apply to an entry, and the options that they set. A class precedes its arguments."""
        cell, options = {}, dict[str, Any]()
        for key in sorted(labels, key=lambda key: (key != "config", key.count("."))):
            wholes = {own: value for own, value in options.items() if own in WHOLE_KEYS or key.startswith(f"{own}.")}
            for option in self._keys_of(name, self._configure(name, wholes)[0], [key], labels):
                cell[key], options[option] = labels[key], self._scope.varied[key][labels[key]]
        return {key: cell[key] for key in labels if key in cell}, options

    def _tried(
        self, name: str, top: str, cell: dict[str, Any], options: dict[str, Any], axes: dict[str, Any]
    ) -> Iterator[tuple[Trial, Config]]:
        """An entry's settings in one cell."""
        scope, folders = self._scope, [top]
        for key in sorted(cell):
            texts = [f"{key}={own}".removesuffix(".0" * isinstance(own, float)) for own in scope.varied[key]]
            folders.append(dict(zip(scope.varied[key], file_names(texts).values(), strict=True))[cell[key]])
        if scope.search and axes:
            config, code = self._configure(name, options)
            first = self._first_cells.setdefault((name, *axes), options)  # A range is checked once, not in each cell.
            space = {option: self._space(name, first, option, values) for option, values in axes.items()}
            yield Trial(name, {}, 0, "/".join(folders), space=space, cell=cell, code=code), _ready(config, scope)
            return
        settings = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
        subfolders = file_names(describe_setting(setting).replace(" ", "") for setting in settings)
        if len(subfolders) < len(settings):
            raise ValueError("`grid` has a value twice. List each once.")
        for setting, subfolder in zip(settings, subfolders.values(), strict=True):
            config, code = self._configure(name, options | setting)
            home = "/".join([*folders, *[subfolder] * bool(setting)])
            budget = {option: setting.pop(option) for option in _BUDGETS if option in setting}
            row = f"{name} ({describe_setting(budget)})" if budget else name
            yield Trial(row, setting, 0, home, cell=cell, code=code), _ready(config, scope)

    def _keys_of(self, name: str, config: Config, keys: Iterable[str], beside: Iterable[str] = ()) -> dict[str, str]:
        """The options of an entry that ``keys`` set, each with its key. The key that names it most closely wins."""
        found = {}
        for owner, key in product(("", "algorithm.", f"{class_of(config, 'algorithm')}.", f"{name}."), keys):
            if key.startswith(owner):
                rest = key.removeprefix(owner)
                if owner and rest.partition(".")[0] in arguments_of(config, "algorithm"):
                    found[f"algorithm.{rest}"] = key
                elif owner != "algorithm." and f"{rest}.".startswith(_GROUPS):
                    found[rest] = key
        optimizer = config.get("optimizer") is not None
        if {"model.lr", "optimizer.lr"} <= {*found, *beside}:
            found.pop("model.lr" if optimizer else "optimizer.lr", None)
        elif "model.lr" in found and optimizer:
            raise ValueError(f"{name} ignores model.lr, as it has an `optimizer`. Use optimizer.lr.")
        private = _without_channels(config)["trainer"].get("privacy")
        found = {option: key for option, key in found.items() if private or not option.startswith("trainer.privacy.")}
        found = {option: key for option, key in found.items() if option not in self._source.fixed[name]}
        self._used.update(found.values())
        return {option: key for own in keys for option, key in found.items() if key == own}

    def _space(self, name: str, cell: dict[str, Any], option: str, space: Any) -> Any:
        """An option's choices, or its range in the option's own type. Each choice and both ends are tried."""
        values = space if isinstance(space, list) else [space["low"], space["high"]]
        taken = [value_of(self._configure(name, cell | {option: value})[0], option) for value in values]
        if taken != values or any(isinstance(value, dict | list) for value in values):
            raise ValueError(
                f"`search` has {values} for {option}. Give numbers or words; `grid` takes lists and classes."
            )
        if isinstance(space, list):
            return space
        default = value_of(self._configure(name, cell)[0], option)
        kind = float if any(isinstance(value, float) for value in (*taken, default)) else int
        return space | {"low": kind(space["low"]), "high": kind(space["high"])}

    def _configure(self, name: str, setting: Mapping[str, Any]) -> tuple[Config, str]:
        if (key := repr((name, [(option, id(value)) for option, value in setting.items()]))) not in self._configs:
            try:
                self._configs[key] = self._source.configure(name, setting)
            except ValueError as error:
                shown = describe_setting({option: label_of(value) for option, value in setting.items()})
                error.add_note(f"This is for {name}{f' with {shown}' * bool(shown)}.")
                raise
        return self._configs[key]


def _is(config: Config, baseline: str) -> bool:
    return class_of(config, "algorithm") == baseline and config["algorithm"]["class_path"].startswith("plfed.")


def _without_channels(config: Config) -> Config:
    """Pooled is the reference without privacy, and Local sends nothing that could be protected or compressed."""
    privacy = config["trainer"].get("privacy")
    if _is(config, "Pooled") or (_is(config, "Local") and not (privacy and "SamplePrivacy" in privacy["class_path"])):
        channels = config["trainer"].keys() & {"privacy", "compression"}
        return with_setting(config, {f"trainer.{key}": None for key in channels})
    return config


def _ready(config: Config, scope: Scope) -> Config:
    """``config`` with what the study needs of every run: validation data, folds and a checkpoint of the best round."""
    data, changes = arguments_of(config, "data"), dict[str, Any]()
    if scope.chooses and config["trainer"]["check_val_every_n_rounds"] is None:
        raise ValueError("Settings and rounds are chosen on validation data. Leave `check_val_every_n_rounds` set.")
    if scope.chooses and data.get("val_fraction") == 0:
        changes["data.val_fraction"] = _VAL_FRACTION
    if _is(config, "Local") and value_of(config, "algorithm.everyone"):
        changes["trainer.dropout_rate"] = 0.0
    if scope.select == "best":
        changes["trainer.enable_checkpointing"] = True
    if scope.folds and "folds" not in data:
        raise ValueError(
            f"{class_of(config, 'data')} does not take `folds`. Have its constructor pass **kwargs on to "
            "FederatedDataModule's."
        )
    return with_setting(_without_channels(config), changes | ({"data.folds": scope.folds} if scope.folds else {}))


def is_range(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value.keys() & {"low", "high", "log"})


def check_space(option: str, space: Any) -> dict[str, Any] | list[Any]:
    """Return one option's range, with ``log`` filled in, or its list of choices."""
    if find_spec("optuna") is None:
        raise ImportError('`search` needs Optuna. Install the extra: pip install ".[search]"')
    if isinstance(space, list | tuple) and space:
        return list(space)
    if not is_range(space) or space.keys() - {"log"} != {"low", "high"}:
        raise ValueError(f"`search` has {space} for {option}. Give a list of choices, or a range as in {_EXAMPLE}.")
    low, high, log = space["low"], space["high"], space.get("log", False)
    numbers = all(isinstance(end, Real) and not isinstance(end, bool) and math.isfinite(end) for end in (low, high))
    if not numbers or not isinstance(log, bool) or low >= high or (log and low <= 0):
        raise ValueError(
            f"`search` has {dict(space)} for {option}. Give two numbers with `low` below `high`, and above 0 if `log` "
            "is true."
        )
    return {"low": low, "high": high, "log": log}


def wave_of(trial: Trial) -> int:
    return ((trial.number or 1) - 1) // WAVE


def search_of(trial: Trial) -> str:
    """What the trials of one search have in common. A run that is in none stands alone."""
    return repr((trial.algorithm, trial.cell, trial.seed, trial.fold)) if trial.number else trial.folder


def proposed(layout: Layout, due: Iterable[tuple[Trial, Config]], searches: Mapping[str, list[Trial]]) -> list[Trial]:
    """Those of the ``due`` runs that have a setting or can be given one, which is then written down."""
    trials = []
    for blank, config in due:
        if (trial := as_proposed(layout.folder, blank)).number is None or trial.setting:
            trials.append(trial)
        elif (drawn := _propose(layout, trial, searches[search_of(trial)])) is not None:
            layout.write_run(drawn, with_setting(config, drawn.setting))
            trials.append(drawn)
    return trials


def _propose(layout: Layout, trial: Trial, search: Sequence[Trial]) -> Trial | None:
    """``trial`` with a setting, or ``None`` while a trial of ``search`` that it learns from has not ended."""
    if wave_of(trial) == 0:
        return replace(trial, setting={option: _spread_out(trial, option) for option in trial.space})
    import optuna
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    earlier = [as_proposed(layout.folder, own) for own in search if wave_of(own) < wave_of(trial)]
    if not all(any(outcome_of(layout.folder / own.folder)) for own in earlier):
        return None
    seed = derive_seed(trial.seed, "search", trial.fold or 0, trial.number or 0) % 2**32
    ranges = {int: IntDistribution, float: FloatDistribution}
    distributions = {
        option: CategoricalDistribution(space) if isinstance(space, list) else ranges[type(space["low"])](**space)
        for option, space in sorted(trial.space.items())
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.TPESampler(n_startup_trials=WAVE, seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for own in earlier:
            merit = _merit(layout, own)
            study.add_trial(optuna.trial.create_trial(params=own.setting, distributions=distributions, value=merit))
        drawn = study.ask(distributions).params
    finally:
        optuna.logging.set_verbosity(verbosity)
    return replace(trial, setting={option: _rounded(drawn[option], space) for option, space in trial.space.items()})


def _spread_out(trial: Trial, option: str) -> Any:
    """A value for the first wave, which is a Latin hypercube: one trial in each quarter of each range.

    The draw leaves the algorithm out, so all begin with the same values of the options that they share.
    """
    rng, space = numpy_generator(trial.seed, "search", trial.fold or 0, option), trial.space[option]
    place = float((rng.permutation(WAVE) + rng.random_sample(WAVE))[(trial.number or 1) - 1]) / WAVE
    if isinstance(space, list):
        return space[int(place * len(space)) if len(space) > WAVE else int(place * WAVE) % len(space)]
    low, high = space["low"], space["high"]
    value = low * (high / low) ** place if space["log"] else low + (high - low) * place
    return round(value) if isinstance(low, int) else _rounded(value, space)


def _rounded(value: Any, space: Any) -> Any:
    """To a thousandth of the range or of the value, so that a setting can be read and typed."""
    if isinstance(space, list) or isinstance(value, int):
        return value
    size = min(space["high"] - space["low"], value if space["log"] else math.inf)
    return min(max(round(value, 2 - math.floor(math.log10(size))), space["low"]), space["high"])


def _merit(layout: Layout, trial: Trial) -> float:
    """A run's validation score, made higher-is-better. One that failed is the worst, which steers the search away."""
    if not is_finished(home := layout.folder / trial.folder):
        return -math.inf
    (run := RunRecord(home)).orient(layout.design.metrics, layout.design.mode)
    scores = Scores([run.summary], layout.design.metrics)
    merit = scores.direction(scores.criterion) * run.summary.get(scores.criterion, math.nan)
    return merit if math.isfinite(merit) else -math.inf
