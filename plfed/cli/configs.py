"""Finding and reading config files, and writing the one that a run keeps."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from plfed.cli.texts import keep_as_text
from plfed.data.io.files import read_text
from plfed.runs.folder import is_run_folder

_PACKAGE = Path(__file__).parents[1]
_MAX_BYTES = 16 * 2**20
_PASTED_SPACES = re.compile(r"(^|[:,-])[ \xa0]+", re.MULTILINE)  # A web page indents with no-break spaces.
FILE_ARGUMENTS = ("root", "path", "test_path")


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


def read_config(path: Path) -> str:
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
    for mapping in _mappings(root, set()):
        seen = set()
        for position, (key, value) in enumerate(mapping.value):
            if (name := str(key.value)) in seen and name != "<<":
                raise ValueError(f"{path}, line {key.start_mark.line + 1}: `{name}` is given twice. Merge the two.")
            seen.add(name)
            keep_as_text(name, value)
            if name in ("init_args", "trainer") and value.value == "":  # All its lines are commented out.
                mapping.value[position] = key, yaml.MappingNode("tag:yaml.org,2002:map", [])
    return yaml.serialize(root, allow_unicode=True)


def _mappings(node: yaml.Node, visited: set[int]) -> Iterator[yaml.MappingNode]:
    if id(node) in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(id(node))
    if isinstance(node, yaml.MappingNode):
        yield node
    for item in node.value:
        yield from _mappings(item[1] if isinstance(node, yaml.MappingNode) else item, visited)


def run_folder_of(configs: Iterable[Any]) -> Path | None:
    """The run that one of ``configs`` belongs to, wherever its folder has been moved and however early it stopped."""
    for path in reversed([Path(config.absolute) for config in configs if config is not None]):
        if path.name == "config.yaml" and (is_run_folder(path.parent) or list(path.parent.glob("[!.]*")) == [path]):
            return path.parent
    return None


def options_of(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each option with its value."""
    rest = iter(args)
    for arg in rest:
        name, equals, value = arg.partition("=")
        yield name, value if equals else next(rest, "")


def run_of_checkpoint(ckpt_path: str, run_dir: str | Path | None) -> Path | None:
    """The folder of the run that ``ckpt_path`` is in, if it has a config."""
    path = Path(ckpt_path)
    folders = ([Path(run_dir)] if run_dir else []) if ckpt_path in ("last", "best") else [path, *path.parents[:2]]
    return next((folder for folder in folders if is_run_folder(folder) and (folder / "config.yaml").exists()), None)


def config_of_checkpoint(args: Sequence[str]) -> list[str]:
    """Where no config is given, that of the run which is to be opened."""
    options = dict(options_of(args))
    folder = run_of_checkpoint(options.get("--ckpt_path", "last"), options.get("--trainer.run_dir"))
    return [] if folder is None or options.keys() & {"--config", "-c"} else ["--config", str(folder / "config.yaml")]


def portable(config: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings as ``config.yaml`` keeps them: they name no run folder, and the data is found from anywhere."""
    kept = deepcopy(dict(config))
    kept["trainer"]["run_dir"] = None
    _anchor_paths(kept["data"])
    _anchor_paths(kept["model"])
    return kept


def _anchor_paths(spec: dict[str, Any]) -> None:
    arguments = spec.get("init_args") or {}
    for key, value in arguments.items():
        if isinstance(value, dict):
            _anchor_paths(value)
        elif isinstance(value, str) and key.endswith(("root", "path", "dir", "file", "vectors", "weights")):
            path = Path(value).expanduser()
            arguments[key] = str(path.absolute()) if key == "root" or path.exists() else value
