"""The argument parser: configs however they were saved, clean changes of class, and errors of one line."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, Namespace
from lightning.pytorch.cli import LightningArgumentParser

from plfed.cli.configs import CONFIG_OPTIONS, find_config, keep_as_text, read_config
from plfed.cli.errors import explain

CLASS_GROUPS = ("model", "data", "algorithm", "optimizer", "lr_scheduler")
_CHOOSING = {*CONFIG_OPTIONS, *(f"--{group}{end}" for group in CLASS_GROUPS for end in ("", ".class_path"))}

# Short names that two libraries both define.
_CLASS_PATHS = {
    "ReduceLROnPlateau": "plfed.cli.ReduceLROnPlateau",
    "TensorBoardLogger": "lightning.fabric.loggers.TensorBoardLogger",
    "CSVLogger": "lightning.fabric.loggers.CSVLogger",
}
_SHARED_NAME = re.compile(rf"(?<![\w./-])({'|'.join(_CLASS_PATHS)})(?![\w./-])")


class UsageError(ValueError):
    """The options cannot be parsed."""


class Parser(LightningArgumentParser):
    """Lightning's parser, to which options and configs are applied from left to right."""

    _incomplete = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"exit_on_error": False, "allow_abbrev": False})

    def resolve(self, args: Sequence[str], start: Namespace | None = None) -> Namespace:
        """The options that ``args`` give on top of ``start``, with every default filled in.

        When a group changes class, the arguments that the user chose for it carry over and the old class's defaults do
        not. An algorithm's arguments never carry over, as one name means different things in different papers.
        """
        options = Namespace() if start is None else start.clone()
        final = [arg for arg in args if arg.startswith("--print_config")]
        try:
            with quietly():
                for step in _steps(list(_with_quoted_lists([arg for arg in args if arg not in final]))):
                    options = self._apply(step, options)
                return self.parse_args(final, options)
        except ArgumentError as error:
            raise UsageError(explain(str(error))) from error

    def _apply(self, step: list[str], options: Namespace) -> Namespace:
        after = self._parse_incomplete(step, options.clone())
        changed = [
            group
            for group in CLASS_GROUPS
            if options.get(f"{group}.init_args") and options[group].class_path != after.get(f"{group}.class_path")
        ]
        for group in changed:
            old = options[group]
            defaults = self._parse_incomplete([f"--{group}={old.class_path}"], None, defaults=True)[group]
            for name, value in list(vars(old.init_args).items()):
                if group == "algorithm" or value == defaults.get("init_args", Namespace()).get(name):
                    del old.init_args[name]
        return self._parse_incomplete(step, options) if changed else after

    def _parse_incomplete(self, args: list[str], options: Namespace | None, defaults: bool = False) -> Namespace:
        self._incomplete = True
        try:
            return self.parse_args(args, options, defaults=defaults)
        finally:
            self._incomplete = False

    def validate(self, *args: Any, **kwargs: Any) -> None:
        """Check the options, once all of them have been seen."""
        if not self._incomplete:
            super().validate(*args, **kwargs)

    def parse_path(self, path: str | os.PathLike, *args: Any, **kwargs: Any) -> Namespace:  # type: ignore[override]
        text = _spell_out(read_config(Path(path)))
        with chdir(Path(path).absolute().parent):  # A config names its sub-configs from where it lies.
            return self.parse_string(text, Path(path).name, *args, **kwargs)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide jsonargparse's notices about its next major release, which a user can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="(jsonargparse|plfed|lightning)")
        yield


def _spell_out(text: str) -> str:
    return _SHARED_NAME.sub(lambda match: _CLASS_PATHS[match[0]], text)


def _with_quoted_lists(args: list[str]) -> Iterator[str]:
    """``args`` with the names or ids in a list of them quoted."""
    for before, arg in pairwise(["", *args]):
        name, equals, value = arg.partition("=") if arg.startswith("--") else ("", "", arg)
        with suppress(yaml.YAMLError):
            node = yaml.compose(value, yaml.SafeLoader) if value.lstrip().startswith("[") else None
            if node and keep_as_text(name or before, node):
                value = yaml.serialize(node, allow_unicode=True).strip()
        yield name + equals + value


def _steps(args: list[str]) -> Iterator[list[str]]:
    """``args`` in runs, with each option that can choose a class in a run of its own."""
    others: list[str] = []
    while args:
        arg = args.pop(0)
        name, equals, value = arg.partition("=")
        if name.endswith(".help"):
            yield from ([*others], [_spell_out(piece) for piece in (arg, *args)])
            return
        if name not in _CHOOSING or not (equals or args):
            others.append(_spell_out(arg) if "logger" in name or "logger" in "".join(others[-1:]) else arg)
            continue
        value = value if equals else args.pop(0)
        if others:
            yield others
        yield [name, _spell_out(find_config(value) if name in CONFIG_OPTIONS else value)]
        others = []
    if others:
        yield others
