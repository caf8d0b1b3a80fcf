"""Tells a stored folder from the user's own words. Only those may name code, unless ``--trust_code`` is given."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import yaml

from plfed.cli.configs import find_config, options_of, read_config
from plfed.cli.settings import GROUPS, Settings
from plfed.export.trust import ASK, importing_only, refuse_remote_code
from plfed.study.folder import MANIFEST

_MODULE = re.compile(r"(?<![\w./\\-])(?!jsonargparse)((?:[^\W\d]\w*\.)*[^\W\d]\w*)\.\w+")
_SUFFIXES = (".yaml", ".yml", ".json")
_OPENING = ("validate", "test", "adapt", "export", "predict")


class Trust:
    """What one command may import.

    Attributes:
        is_given: Whether the command line has ``--trust_code``. A config cannot give it.
        distrusts_config: Whether a config is a stored run's, and trust was not given.
    """

    def __init__(self, command: str, args: Sequence[str]) -> None:
        options = list(options_of([arg for arg in args if not arg.startswith(("--print_config", "--help"))]))
        files = [find_config(value) for name, value in options if name in ("--config", "-c") and value]
        entries = re.findall(r"[^\s,\[\]'\"]+\.yaml", dict(options).get("--algorithms", ""))
        self._entries = [entry for entry in entries if Path(entry).is_file()]
        files += self._entries
        stored = [file for file in files if _is_stored(Path(file), command)]
        self.is_given = dict(options).get("--trust_code", "").lower() in ("true", "yes")
        self.distrusts_config = bool(stored) and not self.is_given
        self._typed = [{name: value} for name, value in options if name.lstrip("-").startswith(GROUPS)]
        self._own = [file for file in files if file not in stored]

    def guard(self, applies: bool, named: Any = None) -> AbstractContextManager[None]:
        """If it ``applies``, the block imports nothing but what the user has named, or ``named`` does."""
        if self.is_given or not applies:
            return nullcontext()
        return importing_only(set(_modules([self._typed, *map(_contents, self._own), named])))

    def check(self, settings: Settings) -> None:
        """Refuse the code that a stored config names by other means than a class."""
        if self.distrusts_config:
            refuse_remote_code([settings.config["model"], *map(_contents, self._entries)])
            name = settings.options.get("data.init_args.tokenizer")  # The parser leaves a denied function as text.
            if isinstance(name, str) and "." in name:
                raise ValueError(f"The stored run's tokenizer is the function {name}. {ASK}")


def _contents(config: str) -> Any:
    return yaml.safe_load(read_config(Path(config))) if config.endswith(_SUFFIXES) else config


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
