"""A study's folder: the runs that it should hold, and how far each has come."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from plfed.atomic import replace_file
from plfed.configured import differences
from plfed.runs.folder import is_run_folder

FORMAT_VERSION = 1
MANIFEST, OUTCOME = "study.json", "outcome.json"
# The trainer's settings that change where and how fast a run goes, and its results by rounding at most.
_INCIDENTAL = (
    *("accelerator", "devices", "num_nodes", "executor", "cohort_memory", "state_memory", "timeout", "logger"),
    *("enable_progress_bar", "enable_checkpointing", "checkpoint_every_n_rounds", "max_time"),
)


@dataclass
class Trial:
    """One run of a study. ``setting`` is its point of the grid, and ``folder`` is relative to the study's."""

    algorithm: str
    setting: dict[str, Any]
    seed: int
    folder: str

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.algorithm, describe_setting(self.setting), f"seed {self.seed}"]))


def describe_setting(setting: Mapping[str, Any]) -> str:
    """A point of the grid in short, such as ``lr=0.1, mu=1``."""
    short = [key.rpartition(".")[2] for key in setting]
    names = short if len(set(short)) == len(short) else list(setting)
    return ", ".join(f"{name}={value}" for name, value in zip(names, setting.values(), strict=True))


def is_finished(folder: Path) -> bool:
    return _outcome(folder).get("finished", False) and (folder / "summary.json").exists()


def error_of(folder: Path) -> str | None:
    """Why the run in ``folder`` failed, if it did."""
    return _outcome(folder).get("error")


def record_outcome(folder: Path, error: str | None = None, details: str | None = None) -> None:
    outcome = {"finished": True} if error is None else {"finished": False, "error": error, "traceback": details}
    replace_file(folder / OUTCOME, json.dumps(outcome, indent=2) + "\n")


def _outcome(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / OUTCOME).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def study_lock(folder: Path) -> FileLock:
    """Held while the study's own files are written, as several jobs may share the folder."""
    return FileLock(folder / ".study.lock")


def read_study(folder: Path) -> tuple[list[Trial], str | None]:
    """The study's runs, and the metric that it was asked to choose by."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := manifest["format_version"]) <= FORMAT_VERSION:
            return [Trial(**run) for run in manifest["runs"]], manifest["metric"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / MANIFEST} is damaged. Repeat the `plfed compare` command to renew it.") from error
    raise ValueError(f"{folder} has format version {version}, which this release does not read. Upgrade plfed.")


def lay_out(folder: Path, planned: Sequence[tuple[Trial, dict[str, Any]]], metric: str | None) -> None:
    """Give each run a folder with its config. Nothing is changed if a finished run has other settings."""
    if is_run_folder(folder):
        raise FileExistsError(f"{folder} holds a single run. Choose another `--output`.")
    others = [*folder.glob("table.*"), *folder.glob("settings.csv")]
    if folder.is_file() or (others and not (folder / MANIFEST).exists()):
        raise FileExistsError(f"{[*others, folder][0]} is not from a study. Choose a new folder as `--output`.")
    folder.mkdir(parents=True, exist_ok=True)
    with study_lock(folder):
        saved = [_saved_config(folder / trial.folder) for trial, _ in planned]
        changes = [_changes(old, config) for old, (_, config) in zip(saved, planned, strict=True)]
        for (trial, _), changed in zip(planned, changes, strict=True):
            if changed and is_finished(folder / trial.folder):
                raise FileExistsError(
                    f"{folder / trial.folder} was run with other settings: {'; '.join(changed[:4])}. Use those, or "
                    "choose another `--output`."
                )
        for (trial, config), old, changed in zip(planned, saved, changes, strict=True):
            home = folder / trial.folder
            if changed and is_run_folder(home):
                home.rename(home.with_name(f"{home.name}-unfinished-{time.time_ns()}"))
            if changed or (old and old["trainer"]["max_rounds"] < config["trainer"]["max_rounds"]):
                (home / OUTCOME).unlink(missing_ok=True)
            if old != config and not is_finished(home):
                home.mkdir(parents=True, exist_ok=True)
                replace_file(home / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        runs = [asdict(trial) for trial, _ in planned]
        manifest = {"format_version": FORMAT_VERSION, "metric": metric, "runs": runs}
        replace_file(folder / MANIFEST, json.dumps(manifest, indent=1, ensure_ascii=False) + "\n")


def _saved_config(folder: Path) -> dict[str, Any] | None:
    path = folder / "config.yaml"
    return yaml.safe_load(path.read_bytes()) if path.exists() else None


def _changes(saved: dict[str, Any] | None, config: dict[str, Any]) -> list[str]:
    """The differences that make it another run. More rounds continue the same one."""
    if saved is None:
        return []
    trainer = {name: value for name, value in config["trainer"].items() if name not in _INCIDENTAL}
    trainer["max_rounds"] = min(trainer["max_rounds"], saved["trainer"]["max_rounds"])
    return [line.replace(".init_args", "") for line in differences(saved, config | {"trainer": trainer})]
