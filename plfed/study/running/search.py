"""Proposes settings with Optuna, from validation scores alone. The study's folder is the only record of a search."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

from plfed.study.analysis.records import RunRecord
from plfed.study.criteria import criterion, direction
from plfed.study.folder import Design, Trial, as_proposed, error_of, is_finished
from plfed.utils.seeding import derive_seed, numpy_generator

# This many trials are proposed at once, from the results of all earlier ones, however many jobs there are.
WAVE = 4
_EXAMPLE = "{low: 0.001, high: 1, log: true}"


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


def propose(folder: Path, trial: Trial, search: Sequence[Trial], design: Design) -> Trial | None:
    """``trial`` with a setting, or ``None`` while a trial of ``search`` that it learns from has not ended."""
    if wave_of(trial) == 0:
        return replace(trial, setting={option: _spread_out(trial, option) for option in trial.space})
    import optuna

    earlier = [as_proposed(folder, own) for own in search if wave_of(own) < wave_of(trial)]
    if not all(is_finished(folder / own.folder) or error_of(folder / own.folder) for own in earlier):
        return None
    seed = derive_seed(trial.seed, "search", trial.fold or 0, trial.number or 0) % 2**32
    distributions = {option: _distribution(space) for option, space in sorted(trial.space.items())}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(n_startup_trials=WAVE, seed=seed)
        )
        for own in earlier:
            merit = _merit(folder / own.folder, design)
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


def _distribution(space: Any) -> Any:
    from optuna import distributions

    if isinstance(space, list):
        return distributions.CategoricalDistribution(space)
    kind = distributions.IntDistribution if isinstance(space["low"], int) else distributions.FloatDistribution
    return kind(**space)


def _rounded(value: Any, space: Any) -> Any:
    """To a thousandth of the range or of the value, so that a setting can be read and typed."""
    if isinstance(space, list) or isinstance(value, int):
        return value
    size = min(space["high"] - space["low"], value if space["log"] else math.inf)
    return min(max(round(value, 2 - math.floor(math.log10(size))), space["low"]), space["high"])


def _merit(home: Path, design: Design) -> float:
    """A run's validation score, made higher-is-better. One that failed is the worst, which steers the search away."""
    if not is_finished(home):
        return -math.inf
    (run := RunRecord(home)).orient(design.metrics, design.mode)
    name = criterion(design.metrics, [run.summary])
    merit = direction([run.summary], name) * run.summary.get(name, math.nan)
    return merit if math.isfinite(merit) else -math.inf
