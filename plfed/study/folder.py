"""A study's folder: the runs that it should hold, and how far each has come."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, fields, replace
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from plfed.runs.folder import PYTHON_NOTE, is_run_folder
from plfed.runs.migration import Migration, migrate_paths, migrate_study, revision_of_study
from plfed.study.design import Config, Design, Planned, Trial, key_paths, value_of, with_setting
from plfed.utils.atomic import replace_file
from plfed.utils.configured import differences
from plfed.utils.locks import file_lock

log = logging.getLogger("plfed")

FORMAT_VERSION = 3
MANIFEST, OUTCOME, CHOICES = "study.json", "outcome.json", "trial.json"
ASSESSMENT, TERMS = "assessment.json", "terms.safetensors"
DIVERGED = "DivergenceError"  # How the error of a run that diverged begins.
_OWN_FILES = ("table.*", "settings.csv", "clients.tex", "curves.csv", "report*.html")
_EDITED = "its code was edited"
# The trainer's settings that change where and how fast a run goes, and its results by rounding at most.
_INCIDENTAL = (
    *("accelerator", "devices", "num_nodes", "executor", "cohort_memory", "state_memory", "timeout", "logger"),
    *("enable_progress_bar", "enable_checkpointing", "checkpoint_every_n_rounds", "max_time", "deterministic", "shard"),
)


def outcome_of(folder: Path) -> tuple[bool, str | None]:
    """Whether the run in ``folder`` has finished, and why it failed, if it did."""
    outcome = read_json(folder / OUTCOME)
    return outcome.get("finished", False) and (folder / "summary.json").exists(), outcome.get("error")


def is_finished(folder: Path) -> bool:
    return outcome_of(folder)[0]


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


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
    home = folder / trial.folder
    return replace(trial, setting=read_json(home / CHOICES).get("setting", {})) if trial.number else trial


class _Compared(NamedTuple):
    """A planned run beside what its folder holds."""

    trial: Trial
    old: Config
    config: Config
    changes: list[str]
    is_due: bool


class Layout:
    """Fits planned runs into a study's folder. ``complete`` adds to a stored config the options that it lacks."""

    def __init__(self, folder: Path, design: Design, complete: Callable[[Config], Config] = dict) -> None:
        self.folder, self.design, self._complete = folder, design, complete
        self._revision = revision_of_study(read_json(folder / MANIFEST))

    def placed(self, planned: Planned) -> Planned:
        """The runs, with the former defaults that the study began under. Added runs take them too."""
        migration, runs = Migration(self._revision), []
        stored = {trial.folder: saved_config(self.folder / trial.folder) for trial, _ in planned if migration.is_due}
        alike = {name.partition("/seed-")[0]: config for name, config in stored.items() if config}
        for trial, config in planned:
            old = stored.get(trial.folder) or alike.get(trial.folder.partition("/seed-")[0])
            if (kept := Migration(self._revision).config(config, old or next(iter(alike.values()), None))) != config:
                varied = {key: value for key in trial.cell if (value := value_of(config, key)) is not None}
                config = with_setting(kept, varied | trial.setting)
            runs.append((self._as_earlier(trial, config), config))
        return runs

    def _as_earlier(self, trial: Trial, config: Config) -> Trial:
        """A new run in the folder of an equal one, if that was trained before some of the keys were varied."""
        if not trial.cell or (self.folder / trial.folder / "config.yaml").exists():
            return trial
        top, *rest = trial.folder.split("/")
        keys, tail = dict(zip(sorted(trial.cell), rest, strict=False)), rest[len(trial.cell) :]
        for kept in (own for count in reversed(range(len(keys))) for own in combinations(keys, count)):
            earlier = replace(trial, folder="/".join([top, *map(keys.__getitem__, kept), *tail]))
            if old := saved_config(self.folder / earlier.folder):
                own = with_setting(config, as_proposed(self.folder, earlier).setting)
                dropped = ["trainer.max_rounds" if key == "config" else key for key in keys if key not in kept]
                if all(value_of(old, key) == value_of(own, key) for key in dropped) and not self._changes(old, own):
                    return earlier
        return trial

    def write(self, planned: Planned, dry_run: bool = False) -> int:
        """Give each run a folder with its config, and return how many are still to be trained.

        Nothing is changed if a finished run has other settings. One whose code was edited is set aside and starts anew.
        """
        if is_run_folder(folder := self.folder):
            raise FileExistsError(f"{folder} holds a single run. Choose another `--output`.")
        others = [path for name in _OWN_FILES for path in folder.glob(name)]
        if folder.is_file() or (others and not (folder / MANIFEST).exists()):
            raise FileExistsError(f"{[*others, folder][0]} is not from a study. Choose a new folder as `--output`.")
        if dry_run:
            return sum(self._compared(*run).is_due for run in planned)
        folder.mkdir(parents=True, exist_ok=True)
        with study_lock(folder):
            runs = [self._compared(*run) for run in planned]
            for name in dict.fromkeys(run.trial.algorithm for run in runs if run.changes == [_EDITED]):
                log.warning("The code of %s has changed, so it is trained again. Its earlier runs are set aside.", name)
            for trial, old, config, changes, is_due in runs:
                home = folder / trial.folder
                if changes and is_run_folder(home):
                    home.rename(home.with_name(f"{home.name}-earlier-{time.time_ns()}"))
                for name in (OUTCOME, CHOICES, "config.yaml") if changes else ():
                    (home / name).unlink(missing_ok=True)
                if is_due and is_finished(home):
                    (home / OUTCOME).unlink()
                if (changes or old != config) and is_due and (trial.setting or trial.number is None):
                    self.write_run(trial, config)
                elif old and not changes and trial.code and "code" not in (choices := read_json(home / CHOICES)):
                    replace_file(home / CHOICES, json.dumps(choices | {"code": trial.code}, indent=2) + "\n")
            versions = {"format_version": FORMAT_VERSION, "revision": self._revision}
            manifest = versions | asdict(self.design) | {"runs": [asdict(trial) for trial, _ in planned]}
            replace_file(folder / MANIFEST, json.dumps(manifest, indent=1, ensure_ascii=False) + "\n")
        return sum(run.is_due for run in runs)

    def write_run(self, trial: Trial, config: Config) -> None:
        """Write a run's config and, where they apply, its search's proposal, its round and its code."""
        (home := self.folder / trial.folder).mkdir(parents=True, exist_ok=True)
        replace_file(home / "config.yaml", config_text(config))
        if trial.number is not None or self.design.select != "last" or trial.code:
            choices = {"setting": trial.setting, "space": trial.space, "scored_round": self.design.scored_round}
            choices |= {"code": trial.code} if trial.code else {}
            replace_file(home / CHOICES, json.dumps(choices, indent=2, ensure_ascii=False) + "\n")

    def _compared(self, blank: Trial, base: Config) -> _Compared:
        trial, old = as_proposed(self.folder, blank), saved_config(home := self.folder / blank.folder)
        saved = {"code": trial.code, "space": {}, "scored_round": Design().scored_round} | read_json(home / CHOICES)
        if saved["code"] != trial.code:
            return _Compared(blank, old, base, [_EDITED], True)
        pairs = {"search": (saved["space"], trial.space), "round": (saved["scored_round"], self.design.scored_round)}
        changes = [f"the {name} was {was} and is now {now}" for name, (was, now) in pairs.items() if old and was != now]
        config = with_setting(base, trial.setting) if trial.number and not changes else base
        if old and (changes := changes or self._changes(old, config)) and is_finished(home):
            cause = f"{home} was run with other settings: {'; '.join(changes[:4])}"
            raise FileExistsError(f"{cause}. Use those, or choose another `--output`.")
        longer = bool(old) and old["trainer"]["max_rounds"] < config["trainer"]["max_rounds"]
        return _Compared(blank if changes else trial, old, config, changes, longer or not is_finished(home))

    def _changes(self, saved: Config, config: Config) -> list[str]:
        """The differences that make it another run. More rounds continue the same one."""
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
            lines = differences(Migration(self._revision).config(self._complete(saved), saved), config)
        return [line.replace(".init_args", "") for line in lines]


def config_text(config: Config) -> str:
    """The text of ``config.yaml``. A config that only describes Python objects says so."""
    return PYTHON_NOTE * ("python" in config) + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def saved_config(folder: Path) -> Config:
    """A run's config, which is empty if it has none."""
    text = path.read_text(encoding="utf-8") if (path := folder / "config.yaml").exists() else ""
    config = yaml.safe_load(migrate_paths(text) if text.startswith(PYTHON_NOTE) else text)
    return config if isinstance(config, dict) else {}
