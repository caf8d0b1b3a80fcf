"""A study's folder: the runs that it should hold, and how far each has come."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from plfed.runs.folder import PYTHON_NOTE, is_run_folder
from plfed.runs.migration import Migration, migrate_study, revision_of_study
from plfed.study.configs import Config, key_paths, with_setting
from plfed.utils.atomic import replace_file
from plfed.utils.checks import check_choice
from plfed.utils.configured import differences
from plfed.utils.locks import file_lock

FORMAT_VERSION = 2
MANIFEST, OUTCOME, CHOICES = "study.json", "outcome.json", "trial.json"
ASSESSMENT, TERMS = "assessment.json", "terms.safetensors"
# The trainer's settings that change where and how fast a run goes, and its results by rounding at most.
_INCIDENTAL = (
    *("accelerator", "devices", "num_nodes", "executor", "cohort_memory", "state_memory", "timeout", "logger"),
    *("enable_progress_bar", "enable_checkpointing", "checkpoint_every_n_rounds", "max_time", "deterministic"),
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
    """

    algorithm: str
    setting: dict[str, Any]
    seed: int
    folder: str
    fold: int | None = None
    number: int | None = None
    space: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        places = (f"{name} {value}" for name, value in (("fold", self.fold), ("trial", self.number)) if value)
        return ", ".join(filter(None, [self.algorithm, describe_setting(self.setting), f"seed {self.seed}", *places]))


Planned = Sequence[tuple[Trial, Config]]


@dataclass
class Design:
    """What a study tabulates, and how it chooses. The first of ``metrics`` chooses settings and the best round."""

    metrics: list[str] = field(default_factory=list)
    select: str = "last"
    pooled: bool = False

    def __post_init__(self) -> None:
        check_choice("select", self.select, ("last", "best"))

    @property
    def scored_round(self) -> str:
        return "the last" if self.select == "last" else f"the best by {(self.metrics or ['the first metric'])[0]}"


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
            return trials, Design(manifest["metrics"], manifest["select"], manifest["pooled"])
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
        kept = Migration(revision, trial.seed).config(config, old or next(iter(alike.values()), None))
        runs.append((trial, with_setting(kept, trial.setting) if kept != config else config))
    return runs


def lay_out(folder: Path, planned: Planned, design: Design, complete: Callable[[Config], Config] = dict) -> None:
    """Give each run a folder with its config. Nothing is changed if a finished run has other settings.

    ``complete`` adds to a stored config the defaults of the options that came with later releases.
    """
    if is_run_folder(folder):
        raise FileExistsError(f"{folder} holds a single run. Choose another `--output`.")
    others = [path for name in ("table.*", "settings.csv", "clients.tex") for path in folder.glob(name)]
    if folder.is_file() or (others and not (folder / MANIFEST).exists()):
        raise FileExistsError(f"{[*others, folder][0]} is not from a study. Choose a new folder as `--output`.")
    folder.mkdir(parents=True, exist_ok=True)
    with study_lock(folder):
        runs = []
        for blank, base in planned:
            trial = as_proposed(folder, blank)
            home, old = folder / trial.folder, saved_config(folder / trial.folder)
            changed = [] if old is None else _other_choices(home, trial, design)
            config = with_setting(base, trial.setting) if trial.number and not changed else base
            if (changed := changed or _other_config(old, config, complete)) and is_finished(home):
                raise FileExistsError(
                    f"{home} was run with other settings: {'; '.join(changed[:4])}. Use those, or choose another "
                    "`--output`."
                )
            runs.append((blank if changed else trial, home, old, config, changed))
        for trial, home, old, config, changed in runs:
            if changed and is_run_folder(home):
                home.rename(home.with_name(f"{home.name}-unfinished-{time.time_ns()}"))
            if changed or (old and old["trainer"]["max_rounds"] < config["trainer"]["max_rounds"]):
                (home / OUTCOME).unlink(missing_ok=True)
            if changed:
                (home / CHOICES).unlink(missing_ok=True)
                (home / "config.yaml").unlink(missing_ok=True)
            if (changed or old != config) and not is_finished(home) and (trial.setting or trial.number is None):
                write_run(folder, trial, config, design)
        listed = [asdict(trial) for trial, _ in planned]
        manifest = {"format_version": FORMAT_VERSION, "metrics": design.metrics, "select": design.select}
        manifest["revision"] = revision_of_study(read_json(folder / MANIFEST))
        replace_file(folder / MANIFEST, json.dumps(manifest | {"runs": listed}, indent=1, ensure_ascii=False) + "\n")


def write_run(folder: Path, trial: Trial, config: Config, design: Design) -> None:
    """Write what a run is to be: its config and, where they apply, its search's proposal and the round to score."""
    (home := folder / trial.folder).mkdir(parents=True, exist_ok=True)
    replace_file(home / "config.yaml", config_text(config))
    if trial.number is not None or design.select != "last":
        choices = {"setting": trial.setting, "space": trial.space, "scored_round": design.scored_round}
        replace_file(home / CHOICES, json.dumps(choices, indent=2, ensure_ascii=False) + "\n")


def config_text(config: Config) -> str:
    """The text of ``config.yaml``. A config that only describes Python objects says so."""
    return PYTHON_NOTE * ("python" in config) + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def saved_config(folder: Path) -> Config | None:
    path = folder / "config.yaml"
    return yaml.safe_load(path.read_bytes()) if path.exists() else None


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
    lines = differences(saved, config | {"trainer": trainer})
    if not lines and key_paths(config) - key_paths(saved):
        lines = differences(complete(saved), config | {"trainer": trainer})
    return [line.replace(".init_args", "") for line in lines]
