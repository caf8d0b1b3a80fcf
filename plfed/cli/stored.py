"""The stored run or study that a command opens: finding its config, and limiting the code that it may name.

Only the user's own words may name code, unless ``--trust_code`` is given.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from plfed.cli.parser import CONFIG_OPTIONS, find_config, is_config_file, load_config, options_of
from plfed.cli.settings import GROUPS, Settings
from plfed.export.trust import ASK, importing_only, refuse_remote_code
from plfed.runs.folder import is_run_folder
from plfed.study.folder import MANIFEST

_MODULE = re.compile(r"(?<![\w./\\-])(?!jsonargparse)((?:[^\W\d]\w*\.)*[^\W\d]\w*)\.\w+")
_OPENING = ("validate", "test", "adapt", "export", "predict")


def run_folder_of(configs: Iterable[Any]) -> Path | None:
    """The run that one of ``configs`` belongs to, wherever its folder has been moved and however early it stopped."""
    files = reversed([Path(config.absolute) for config in configs if config is not None])
    folders = (file.parent for file in files if file.name == "config.yaml")
    return next((own for own in folders if is_run_folder(own) or len(list(own.glob("[!.]*"))) == 1), None)


def run_of_checkpoint(ckpt_path: str, run_dir: str | Path | None) -> Path | None:
    """The folder of the run that ``ckpt_path`` is in, if it has a config."""
    path = Path(ckpt_path)
    folders = ([Path(run_dir)] if run_dir else []) if ckpt_path in ("last", "best") else [path, *path.parents[:2]]
    return next((folder for folder in folders if is_run_folder(folder) and (folder / "config.yaml").exists()), None)


def implied_config(command: str, args: Sequence[str]) -> list[str]:
    """Where no config is given, that of the run to be opened, or the first of a study's entries that has data."""
    options = dict(options_of(args))
    if options.keys() & CONFIG_OPTIONS:
        return []
    if command in _OPENING:
        folder = run_of_checkpoint(options.get("--ckpt_path", "last"), options.get("--trainer.run_dir"))
        return [] if folder is None else ["--config", str(folder / "config.yaml")]
    if command == "compare" and not options.keys() & {"--data", "--data.class_path"}:
        with suppress(yaml.YAMLError):  # The parser says what is wrong.
            entries = yaml.safe_load(options.get("--algorithms", ""))
            files = filter(is_config_file, entries if isinstance(entries, list) else [entries])
            return next((["--config", file] for file in files if "data" in load_config(file)), [])
    return []


def run_in_study(args: Sequence[str]) -> list[str]:
    """``args`` with a study and an algorithm's name replaced by the run at that algorithm's chosen setting."""
    args = ["--study", *args] if args and not args[0].startswith("-") else list(args)
    options = dict(options_of(args))
    configs = (name for name in CONFIG_OPTIONS if name in options and _is_study(options[name]))
    if (given := "--study" if "--study" in options else next(configs, None)) is None:
        return args
    if not _is_study(path := options[given]):
        raise FileNotFoundError(f"{path} is no study. Give the folder of `plfed compare`, or a run as --config.")
    from plfed.study.results import read_cells

    results, *others = read_cells(folder := Path(path).expanduser())
    if others:
        raise ValueError(f"{folder} has several cells. Give the folder of one of its runs as `--config`.")
    entries = {entry.name: entry for entry in results.entries}
    name = options.get("--algorithm", next(iter(entries)) if len(entries) == 1 else None)
    if name not in entries:
        raise ValueError(f"Say what to export of {folder}. `--algorithm` takes one of: {', '.join(entries)}.")
    runs, seed = entries[name].runs, options.get("--trainer.seed")
    if not (chosen := [run for run in runs if seed in (None, str(run.seed))]):
        seeds = f"Its seeds are {[run.seed for run in runs]}." if runs else "Repeat `plfed compare` to finish one."
        raise ValueError(f"{name} has no finished run{f' with seed {seed}' if seed else ''} in {folder}. {seeds}")
    run, *other_folds = chosen[0].parts
    if other_folds:
        why = f"{folder} is a cross-validation, so {name} has a model for each fold"
        fold = f"--config {run.folder} --ckpt_path {run.checkpoint}"
        raise ValueError(f"{why}. Train one with `plfed fit` and export that, or export a fold: `{fold}`.")
    rest = chain.from_iterable(pair for pair in options_of(args) if pair[0] not in (given, "--algorithm"))
    return ["--config", str(run.folder / "config.yaml"), "--ckpt_path", run.checkpoint, *rest]


def _is_study(path: str) -> bool:
    return "\n" not in path and len(path) < 250 and (Path(path).expanduser() / MANIFEST).is_file()


class Trust:
    """What one command may import. Trust ``is_given`` by ``--trust_code`` on the command line, never by a config."""

    def __init__(self, command: str, args: Sequence[str]) -> None:
        options = list(options_of([arg for arg in args if not arg.startswith(("--print_config", "--help"))]))
        files = [find_config(value) for name, value in options if name in CONFIG_OPTIONS and value]
        entries = re.findall(r"[^\s,\[\]'\"]+\.yaml", dict(options).get("--algorithms", ""))
        self._entries = [entry for entry in entries if Path(entry).is_file()]
        files += self._entries
        self._own = [file for file in files if not _is_stored(Path(file), command)]
        self.is_given = dict(options).get("--trust_code", "").lower() in ("true", "yes")
        self.distrusts_config = self._own != files and not self.is_given  # A config is a stored run's.
        self._typed = [{name: value} for name, value in options if name.lstrip("-").startswith(GROUPS)]

    def guard(self, applies: bool, named: Any = None) -> AbstractContextManager[None]:
        """If it ``applies``, the block imports nothing but what the user has named, or ``named`` does."""
        if self.is_given or not applies:
            return nullcontext()
        own = [load_config(config) if is_config_file(config) else config for config in self._own]
        return importing_only(set(_modules([self._typed, own, named])))

    def check(self, settings: Settings) -> None:
        """Refuse the code that a stored config names by other means than a class."""
        if self.distrusts_config:
            refuse_remote_code([settings.config["model"], *map(load_config, self._entries)])
            name = settings.options.get("data.init_args.tokenizer")  # The parser leaves a denied function as text.
            if isinstance(name, str) and "." in name:
                raise ValueError(f"The stored run's tokenizer is the function {name}. {ASK}")


def _is_stored(file: Path, command: str) -> bool:
    if not file.match("config*.yaml"):
        return False
    folder = file.absolute().parent
    in_study = any((parent / MANIFEST).is_file() for parent in folder.parents)
    is_run = (folder / "metrics.csv").exists() or any(folder.glob("checkpoints/round-*"))
    return is_run or in_study or (command in _OPENING and file.name == "config.yaml")


def _modules(value: Any) -> Iterator[str]:
    """The modules of the dotted names in a config. The name of a file is none."""
    if isinstance(value, Mapping):
        files = ("root", "dir", "file", "vectors", "weights", "path")
        value = [own for key, own in value.items() if str(key).endswith("class_path") or not str(key).endswith(files)]
    if isinstance(value, str):
        yield from _MODULE.findall(re.sub(r"\S+\.yaml", "", value))
    for item in value if isinstance(value, list) else ():
        yield from _modules(item)
