"""A study's folder: the runs that it should hold, and how far each has come."""

import json
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from plfed.runs.folder import PYTHON_NOTE, is_run_folder
from plfed.runs.migration import Migration, migrate_paths, migrate_study, revision_of_study
from plfed.study.configs import Config, key_paths, value_of, with_setting
from plfed.utils.atomic import replace_file
from plfed.utils.checks import check_choice
from plfed.utils.configured import differences
from plfed.utils.locks import file_lock

log = logging.getLogger("plfed")

FORMAT_VERSION = 3
MANIFEST, OUTCOME, CHOICES = "study.json", "outcome.json", "trial.json"
ASSESSMENT, TERMS = "assessment.json", "terms.safetensors"
DIVERGED = "DivergenceError"  # How the error of a run that diverged begins.
_EDITED = "its code was edited"
# The trainer's settings that change where and how fast a run goes, and its results by rounding at most.
_INCIDENTAL = (
    *("accelerator", "devices", "num_nodes", "executor", "cohort_memory", "state_memory", "timeout", "logger"),
    *("enable_progress_bar", "enable_checkpointing", "checkpoint_every_n_rounds", "max_time", "deterministic", "shard"),
)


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
    def cells(self) -> list[dict[str, Any]]:
        """Each combination of the varied values. A study that varies nothing has one cell."""
        return [dict(zip(self.vary, values, strict=True)) for values in product(*self.vary.values())]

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


def is_finished(folder: Path) -> bool:
    return read_json(folder / OUTCOME).get("finished", False) and (folder / "summary.json").exists()


def error_of(folder: Path) -> str | None:
    """Why the run in ``folder`` failed, if it did."""
    return read_json(folder / OUTCOME).get("error")


def first_line(error: BaseException) -> str:
    cause = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {cause}"


def record_outcome(folder: Path, error: str | None = None, details: str | None = None) -> None:
    outcome = {"finished": True} if error is None else {"finished": False, "error": error, "traceback": details}
    replace_file(folder / OUTCOME, json.dumps(outcome, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """One of a run's small files, or nothing if it is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def study_lock(folder: Path) -> AbstractContextManager[bool]:
    """Held while the study's own files are written, as several jobs may share the folder."""
    return file_lock(folder / ".study.lock")


def read_study(folder: Path) -> tuple[list[Trial], Design]:
    """The study's runs, with the settings that searches have proposed so far, and its design."""
    try:
        manifest = migrate_study(json.loads((folder / MANIFEST).read_bytes()))
        if (version := manifest["format_version"]) <= FORMAT_VERSION:
            trials = [as_proposed(folder, Trial(**run)) for run in manifest["runs"]]
            return trials, Design(**{own.name: manifest[own.name] for own in fields(Design)})
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / MANIFEST} is damaged. Repeat the `plfed compare` command to renew it.") from error
    raise ValueError(f"{folder} has format version {version}, which this release does not read. Upgrade plfed.")


def as_proposed(folder: Path, trial: Trial) -> Trial:
    """A run of a search with its setting, which is empty until it has been proposed."""
    if trial.number is None:
        return trial
    return replace(trial, setting=read_json(folder / trial.folder / CHOICES).get("setting", {}))


def with_stored_defaults(planned: Planned, folder: Path) -> Planned:
    """The runs, with the former defaults that the study in ``folder`` began under. Added runs take them too."""
    revision, runs = revision_of_study(read_json(folder / MANIFEST)), []
    stored = {trial.folder: saved_config(folder / trial.folder) for trial, _ in planned if Migration(revision).is_due}
    alike = {name.partition("/seed-")[0]: config for name, config in stored.items() if config}
    for trial, config in planned:
        old = stored.get(trial.folder) or alike.get(trial.folder.partition("/seed-")[0])
        kept = Migration(revision).config(config, old or next(iter(alike.values()), None))
        varied = {key: value for key in trial.cell if (value := value_of(config, key)) is not None}
        runs.append((trial, with_setting(kept, varied | trial.setting) if kept != config else config))
    return runs


def with_earlier_runs(planned: Planned, folder: Path, complete: Callable[[Config], Config]) -> Planned:
    """The runs, each in the folder of an equal one, if that was trained before some of the keys were varied."""

    def placed(trial: Trial, config: Config) -> Trial:
        top, *rest = trial.folder.split("/")
        keys, tail = dict(zip(sorted(trial.cell), rest, strict=False)), rest[len(trial.cell) :]
        for kept in (own for count in range(len(keys), -1, -1) for own in combinations(keys, count)):
            earlier = as_proposed(folder, replace(trial, folder="/".join([top, *map(keys.__getitem__, kept), *tail])))
            if len(kept) == len(keys) and (folder / trial.folder / "config.yaml").exists():
                break
            if (old := saved_config(folder / earlier.folder)) is not None:
                own = with_setting(config, earlier.setting)
                dropped = ["trainer.max_rounds" if key == "config" else key for key in keys if key not in kept]
                same = all(value_of(old, key) == value_of(own, key) for key in dropped)
                if same and not _other_config(old, own, complete):
                    return replace(trial, folder=earlier.folder)
        return trial

    return [(placed(trial, config) if trial.cell else trial, config) for trial, config in planned]


def lay_out(
    folder: Path, planned: Planned, design: Design, complete: Callable[[Config], Config] = dict, dry_run: bool = False
) -> int:
    """Give each run a folder with its config, and return how many are still to be trained.

    Nothing is changed if a finished run has other settings. One whose code was edited is set aside and starts again.
    ``complete`` adds to a stored config the defaults of the options that came with later releases.
    """
    if is_run_folder(folder):
        raise FileExistsError(f"{folder} holds a single run. Choose another `--output`.")
    others = [
        path
        for name in ("table.*", "settings.csv", "clients.tex", "curves.csv", "report*.html")
        for path in folder.glob(name)
    ]
    if folder.is_file() or (others and not (folder / MANIFEST).exists()):
        raise FileExistsError(f"{[*others, folder][0]} is not from a study. Choose a new folder as `--output`.")
    if dry_run:
        return sum(_compared(folder, *run, design, complete).is_due for run in planned)
    folder.mkdir(parents=True, exist_ok=True)
    with study_lock(folder):
        runs = [_compared(folder, *run, design, complete) for run in planned]
        for name in dict.fromkeys(run.trial.algorithm for run in runs if run.changes == [_EDITED]):
            log.warning("The code of %s has changed, so it is trained again. Its earlier runs are set aside.", name)
        for trial, old, config, changes, is_due in runs:
            home = folder / trial.folder
            if changes and is_run_folder(home):
                home.rename(home.with_name(f"{home.name}-earlier-{time.time_ns()}"))
            if changes or (is_due and is_finished(home)):
                (home / OUTCOME).unlink(missing_ok=True)
            if changes:
                (home / CHOICES).unlink(missing_ok=True)
                (home / "config.yaml").unlink(missing_ok=True)
            if (changes or old != config) and is_due and (trial.setting or trial.number is None):
                write_run(folder, trial, config, design)
            elif old and not changes and trial.code and "code" not in (choices := read_json(home / CHOICES)):
                replace_file(home / CHOICES, json.dumps(choices | {"code": trial.code}, indent=2) + "\n")
        manifest: dict[str, Any]
        manifest = {"format_version": FORMAT_VERSION, "revision": revision_of_study(read_json(folder / MANIFEST))}
        manifest |= asdict(design) | {"runs": [asdict(trial) for trial, _ in planned]}
        replace_file(folder / MANIFEST, json.dumps(manifest, indent=1, ensure_ascii=False) + "\n")
    return sum(run.is_due for run in runs)


class _Compared(NamedTuple):
    """A planned run beside what its folder holds."""

    trial: Trial
    old: Config | None
    config: Config
    changes: list[str]
    is_due: bool


def _compared(
    folder: Path, blank: Trial, base: Config, design: Design, complete: Callable[[Config], Config]
) -> _Compared:
    trial, old = as_proposed(folder, blank), saved_config(home := folder / blank.folder)
    if read_json(home / CHOICES).get("code", trial.code) != trial.code:
        return _Compared(blank, old, base, [_EDITED], True)
    changes = [] if old is None else _other_choices(home, trial, design)
    config = with_setting(base, trial.setting) if trial.number and not changes else base
    if (changes := changes or _other_config(old, config, complete)) and is_finished(home):
        raise FileExistsError(
            f"{home} was run with other settings: {'; '.join(changes[:4])}. Use those, or choose another `--output`."
        )
    longer = old is not None and old["trainer"]["max_rounds"] < config["trainer"]["max_rounds"]
    return _Compared(blank if changes else trial, old, config, changes, longer or not is_finished(home))


def write_run(folder: Path, trial: Trial, config: Config, design: Design) -> None:
    """Write what a run is to be: its config and, where they apply, its search's proposal, its round and its code."""
    (home := folder / trial.folder).mkdir(parents=True, exist_ok=True)
    replace_file(home / "config.yaml", config_text(config))
    if trial.number is not None or design.select != "last" or trial.code:
        choices = {"setting": trial.setting, "space": trial.space, "scored_round": design.scored_round}
        choices |= {"code": trial.code} if trial.code else {}
        replace_file(home / CHOICES, json.dumps(choices, indent=2, ensure_ascii=False) + "\n")


def config_text(config: Config) -> str:
    """The text of ``config.yaml``. A config that only describes Python objects says so."""
    return PYTHON_NOTE * ("python" in config) + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def saved_config(folder: Path) -> Config | None:
    path = folder / "config.yaml"
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return yaml.safe_load(migrate_paths(text) if text.startswith(PYTHON_NOTE) else text)


def _other_choices(home: Path, trial: Trial, design: Design) -> list[str]:
    saved = {"space": {}, "scored_round": Design().scored_round} | read_json(home / CHOICES)
    pairs = {"the search": (saved["space"], trial.space), "the round": (saved["scored_round"], design.scored_round)}
    return [f"{name} was {old} and is now {new}" for name, (old, new) in pairs.items() if old != new]


def _other_config(saved: Config | None, config: Config, complete: Callable[[Config], Config]) -> list[str]:
    """The differences that make it another run. More rounds continue the same one."""
    if saved is None:
        return []
    if ("python" in saved) != ("python" in config):
        return [f"it was started from {'Python' if 'python' in saved else 'the command line'}"]
    trainer = {name: value for name, value in config["trainer"].items() if name not in _INCIDENTAL}
    trainer["max_rounds"] = min(trainer["max_rounds"], saved["trainer"]["max_rounds"])
    config = config | {"trainer": trainer}
    if arguments := config.get("data", {}).get("init_args"):  # Workers change no result.
        kept = {name: value for name, value in arguments.items() if name not in ("num_workers", "prefetch_factor")}
        config["data"] = config["data"] | {"init_args": kept}
    lines = differences(saved, config)
    if not lines and key_paths(config) - key_paths(saved):
        lines = differences(complete(saved), config)
    return [line.replace(".init_args", "") for line in lines]
