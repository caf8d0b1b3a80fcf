"""Reads options, and configs however they were saved, with clean changes of class and errors of one line."""

import difflib
import os
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, Namespace
from lightning.pytorch.cli import LightningArgumentParser
from torch import optim

from plfed import algorithms, callbacks, data, models
from plfed.core.messages import DivergenceError
from plfed.data.io.text import read_text
from plfed.export.trust import ASK
from plfed.utils.internals import ParserNotice

_PACKAGE = Path(__file__).parents[1]
_MAX_BYTES = 16 * 2**20
_PASTED_SPACES = re.compile(r"(^|[:,-])[ \xa0]+", re.MULTILINE)  # A web page indents with no-break spaces.
_NAME = re.compile(r"(label|client|split|time|input|pair)_column|sheet|client")
_NAMES = re.compile(r"(feature|ignore|categorical|numeric|exact)_columns|column_names|keep|(new_)?clients|classes")
_TAG = "tag:yaml.org,2002:"
CONFIG_OPTIONS = ("--config", "-c")
CLASS_GROUPS = ("model", "data", "algorithm", "optimizer", "lr_scheduler")
_CHOOSING = {*CONFIG_OPTIONS, *(f"--{group}{end}" for group in CLASS_GROUPS for end in ("", ".class_path"))}

# Short names that two libraries both define.
_CLASS_PATHS = {
    "ReduceLROnPlateau": "plfed.cli.ReduceLROnPlateau",
    "TensorBoardLogger": "lightning.fabric.loggers.TensorBoardLogger",
    "CSVLogger": "lightning.fabric.loggers.CSVLogger",
}
_SHARED_NAME = re.compile(rf"(?<![\w./-])({'|'.join(_CLASS_PATHS)})(?![\w./-])")
_EXPECTED = (ValueError, TypeError, KeyError, ImportError, DivergenceError)
_NOISE = re.compile(
    r"Does not validate against any|Subtypes:|Errors:|Given value|Problem with given class_path|"
    r"Expected a <class 'NoneType'>|Expected a path but|Not a valid subclass of|Subclass types expect|"
    r"a class path \(str\)|a dict with"
)
_REWORDINGS = (
    (r"Type typing\.Callable.*? expects a function or a callable class: ", ""),
    (r"\. Got value: Namespace\(class_path='torch\.optim\.(Optimizer|\w+\.LRScheduler)'.*", ". Name a class first"),
    (r"\. Got value: Namespace.*", ""),
    (r"<class '([\w.]+)'>", r"\1"),
    (r"Expected a collections\.abc\.Sequence", "Expected a list, as in [1, 2]"),
    (r"Expected a str\. Got value: (\S+)$", r"Expected text, and \1 is read as something else. Put it in quotes"),
    (r"Expected a int", "Expected a whole number"),
    (r"Expected a typing\.Literal\[(.*?)\]", r"Expected one of \1"),
)
_PACKAGES = {"model": models, "data": data, "algorithm": algorithms, "trainer": callbacks}
_PACKAGES |= {"optimizer": optim, "lr_scheduler": optim.lr_scheduler}
# Hides jsonargparse's notices about its next major release, which a user can do nothing about.
quietly = partial(warnings.catch_warnings, action="ignore", category=ParserNotice)


def shipped_configs() -> Path:
    """The folder of the configs that come with plfed: inside an installed package, or beside it in a checkout."""
    return next(folder for folder in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if folder.is_dir())


def find_config(name: str) -> str:
    """The file ``name``, the config in that run folder, or the shipped config of that name. Inline YAML is kept."""
    if name.lstrip().startswith("{") or "\n" in name or (": " in name[:200] and not Path(name[:200]).exists()):
        return name
    path = Path(name).expanduser()
    candidates = [path, path / "config.yaml"]
    if not path.is_absolute() and path.parts:
        candidates.append(shipped_configs().joinpath(*path.parts[path.parts[0] == "configs" :]))
    if found := next((file for file in candidates if file.exists() and not file.is_dir()), None):
        return str(found)
    shipped = [file.relative_to(shipped_configs()).as_posix() for file in shipped_configs().rglob("*.yaml")]
    close = difflib.get_close_matches(name.removeprefix("configs/"), shipped, n=1, cutoff=0.7)
    hint = f"Did you mean {close[0]}?" if close else f"Those that come with plfed are in {shipped_configs()}."
    raise FileNotFoundError(f"There is no config {name}. {hint}")


def _read_config(path: Path) -> str:
    """The text of a config file in any usual encoding, once it is known to be a mapping without a repeated key."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is too large for a config. Give a YAML file of options.")
    text = _PASTED_SPACES.sub(lambda match: match[0].replace("\xa0", " "), read_text(path))
    if text.startswith("# This run was started from Python"):
        raise ValueError(f"{path} is from a run that was started in Python. Open it there, with `trainer.load`.")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "it has a control character")
        hint = " Indent with spaces, not tabs." if "\\t" in str(problem) else ""
        raise ValueError(f"{path}{f', line {mark.line + 1}' if mark else ''} is not YAML: {problem}.{hint}") from None
    if root is None:
        raise ValueError(f"{path} is empty. Fill it in, or leave it out.")
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} is not a config. Give a YAML file with keys such as `data:` and `trainer:`.")
    _mend(root, path, set())
    return yaml.serialize(root, allow_unicode=True)


def _mend(node: yaml.Node, path: Path, visited: set[yaml.Node]) -> None:
    if node in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(node)
    seen = set()
    for position, (key, value) in enumerate(node.value if isinstance(node, yaml.MappingNode) else ()):
        if (name := str(key.value)) in seen and name != "<<":
            raise ValueError(f"{path}, line {key.start_mark.line + 1}: `{name}` is given twice. Merge the two.")
        seen.add(name)
        _keep_as_text(name, value)
        if name in ("init_args", "trainer") and value.value == "":  # All its lines are commented out.
            node.value[position] = key, yaml.MappingNode(f"{_TAG}map", [])
    for item in node.value:
        _mend(item[1] if isinstance(node, yaml.MappingNode) else item, path, visited)


def _keep_as_text(option: str, node: yaml.Node) -> bool:
    """Mark an option's names or ids as text, where YAML would read ``no`` as false. Says whether any needed it."""
    name = option.rpartition(".")[2].removeprefix("--").removesuffix("+")
    listed = isinstance(node, yaml.SequenceNode)
    items = [item for item in (node.value if listed else [node]) if isinstance(item, yaml.ScalarNode)]
    # A plain whole number stays one: it loses nothing, and a user's own class may take an index under such a name.
    if _NAMES.fullmatch(name) if listed else _NAME.fullmatch(name) and node.tag != f"{_TAG}null":
        misread = [item for item in items if not re.fullmatch(r"0|-?[1-9]\d*", item.value)]
    elif name == "missing_values" and listed:
        misread = [item for item in items if item.tag not in (f"{_TAG}int", f"{_TAG}float")]
    else:
        return False
    for item in misread:
        item.tag, item.style = f"{_TAG}str", '"'
    return bool(misread)


def is_config_file(entry: Any) -> bool:
    return isinstance(entry, str) and entry.lower().endswith((".yaml", ".yml", ".json"))


def load_config(name: str) -> dict[str, Any]:
    return yaml.safe_load(_read_config(Path(find_config(name))))


def options_of(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    rest = iter(args)
    for arg in rest:
        name, equals, value = arg.partition("=")
        yield name, value if equals else next(rest, "")


class UsageError(ValueError):
    """The options cannot be parsed."""


class Parser(LightningArgumentParser):
    """Lightning's parser, to which options and configs are applied from left to right."""

    _incomplete = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(exit_on_error=False, allow_abbrev=False)
        super().__init__(*args, **kwargs)

    def resolve(self, args: Sequence[str], start: Namespace | None = None) -> Namespace:
        """The options that ``args`` give on top of ``start``, with every default filled in.

        When a group changes class, the arguments that the user chose for it carry over and the old class's defaults do
        not. An algorithm's arguments never carry over, as one name means different things in different papers.
        """
        options = Namespace() if start is None else start.clone()
        final = [arg for arg in args if arg.startswith("--print_config")]
        try:
            with quietly():
                self._incomplete = True
                for step in filter(None, _steps([arg for arg in args if arg not in final])):
                    options = self._apply(step, options)
                self._incomplete = False
                return self.parse_args(final, options)
        except ArgumentError as error:
            raise UsageError(_explain(str(error))) from error
        finally:
            self._incomplete = False

    def _apply(self, step: list[str], options: Namespace) -> Namespace:
        after = self.parse_args(step, options.clone(), defaults=False)
        given = (group for group in CLASS_GROUPS if options.get(f"{group}.init_args"))
        changed = [group for group in given if options[group].class_path != after.get(f"{group}.class_path")]
        for group in changed:
            old = options[group]
            defaults = self.parse_args([f"--{group}={old.class_path}"])[group]
            for name, value in list(vars(old.init_args).items()):
                if group == "algorithm" or value == defaults.get("init_args", Namespace()).get(name):
                    del old.init_args[name]
        return self.parse_args(step, options, defaults=False) if changed else after

    def validate(self, *args: Any, **kwargs: Any) -> None:
        """Check the options, once all of them have been seen."""
        if not self._incomplete:
            super().validate(*args, **kwargs)

    def parse_path(self, path: str | os.PathLike, *args: Any, **kwargs: Any) -> Namespace:  # type: ignore[override]
        text = _spell_out(_read_config(Path(path)))
        with chdir(Path(path).absolute().parent):  # A config names its sub-configs from where it lies.
            return self.parse_string(text, Path(path).name, *args, **kwargs)


def _spell_out(text: str) -> str:
    return _SHARED_NAME.sub(lambda match: _CLASS_PATHS[match[0]], text)


def _with_quoted_list(before: str, arg: str) -> str:
    """``arg`` with the names or ids in a list of them quoted."""
    name, equals, value = arg.partition("=") if arg.startswith("--") else ("", "", arg)
    with suppress(yaml.YAMLError):
        node = yaml.compose(value, yaml.SafeLoader) if value.lstrip().startswith("[") else None
        if node and _keep_as_text(name or before, node):
            return name + equals + yaml.serialize(node, allow_unicode=True).strip()
    return arg


def _steps(args: list[str]) -> Iterator[list[str]]:
    """``args`` in runs, some of them empty, with each option that can choose a class in a run of its own."""
    args, others = list(map(_with_quoted_list, ["", *args], args)), list[str]()
    while args:
        arg = args.pop(0)
        name, equals, value = arg.partition("=")
        if name.endswith(".help"):
            yield from (others, [_spell_out(piece) for piece in (arg, *args)])
            return
        if name in _CHOOSING and (equals or args):
            value = value if equals else args.pop(0)
            yield from (others, [name, _spell_out(find_config(value) if name in CONFIG_OPTIONS else value)])
            others = []
        else:
            others.append(_spell_out(arg) if "logger" in name or "logger" in "".join(others[-1:]) else arg)
    yield others


def _explain(message: str) -> str:
    """A message of jsonargparse's, which nests a line for each type that it tried, as one line."""
    if denied := re.search(r"Importing '(.*?)' is not allowed", message):
        return f"The stored folder names {denied[1]}, which is not plfed's. {ASK}"
    keys = list(dict.fromkeys(re.findall(r'Parser key "([^"]+)"', message)))
    lines = [re.sub(r'Parser key "[^"]+":?', "", line).strip(" -") for line in message.splitlines()]
    reasons = [line for line in dict.fromkeys(lines) if line and not _NOISE.search(line)] or [message]
    for pattern, wording in _REWORDINGS:
        reasons = [re.sub(pattern, wording, reason).rstrip(".:") for reason in reasons]
    text = ". ".join(reasons)
    if unknown := re.search(r"Expected a dot import path string: (\S+)", text):
        name, package = unknown[1].rstrip("."), _PACKAGES.get(keys[0].partition(".")[0] if keys else "")
        known = {known.lower(): known for known in getattr(package, "__all__", ())}
        close = [known[match] for match in difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)]
        text = f"There is no class {name}. Give {f'{close[0]}, or ' if close else ''}a path such as my_module.MyClass"
    return f"In `{'.'.join(keys)}`: {text}." if keys else f"{text[:1].upper()}{text[1:]}."


def one_line(error: BaseException) -> str | None:
    """What to tell the user, or ``None`` for a fault in code, whose traceback they need."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    origin = frames[-1].f_globals.get("__name__", "") if frames else ""
    text = " ".join(str(error.args[0] if isinstance(error, KeyError) and error.args else error).split())
    if isinstance(error, OSError) or (origin.startswith("lightning.fabric.connector") and text):
        return text
    if not isinstance(error, _EXPECTED):
        return None
    if origin.startswith("jsonargparse"):
        return _explain(str(error))
    if origin.startswith(("plfed.", "torch.optim")):
        return text
    if any(frame.f_code.co_name == "instantiate" for frame in frames):
        where = traceback.extract_tb(error.__traceback__)[-1]
        return f"{text} ({Path(where.filename).name}, line {where.lineno})"
    return None
