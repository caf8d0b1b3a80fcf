"""Finding and reading config files, and writing the one that a run keeps."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from plfed.data.text_files import read_text
from plfed.runs.folder import is_run_folder

_PACKAGE = Path(__file__).parents[1]
_MAX_BYTES = 16 * 2**20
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
    shipped = sorted(file.relative_to(shipped_configs()).as_posix() for file in shipped_configs().rglob("*.yaml"))
    raise FileNotFoundError(f"There is no config {name}. Those that come with plfed are: {', '.join(shipped)}.")


def read_config(path: Path) -> str:
    """The text of a config file in any usual encoding, once it is known to be a mapping without a repeated key."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is too large for a config. Give a YAML file of options.")
    text = read_text(path)
    if text.startswith("# This run was started from Python"):
        raise ValueError(f"{path} is from a run that was started in Python. Open it there, with `trainer.load`.")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "it has a control character")
        hint = " Indent with spaces, not tabs." if "\\t" in str(problem) else ""
        raise ValueError(f"{path}{f', line {mark.line + 1}' if mark else ''} is not YAML: {problem}.{hint}") from None
    if root is None:
        return "{}"
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} is not a config. Give a YAML file with keys such as `data:` and `trainer:`.")
    for key in _repeated_keys(root, set()):
        raise ValueError(f"{path}, line {key.start_mark.line + 1}: `{key.value}` is given twice. Merge the two.")
    return text


def _repeated_keys(node: yaml.Node, visited: set[int]) -> Iterator[yaml.Node]:
    if id(node) in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(id(node))
    seen = set()
    for item in node.value:
        if isinstance(node, yaml.MappingNode):
            key, item = item
            if str(key.value) in seen and key.value != "<<":
                yield key
            seen.add(str(key.value))
        yield from _repeated_keys(item, visited)


def run_folder_of(configs: Iterable[Any]) -> Path | None:
    """The run that one of ``configs`` belongs to, wherever its folder has been moved and however early it stopped."""
    for path in reversed([Path(config.absolute) for config in configs if config is not None]):
        if path.name == "config.yaml" and (is_run_folder(path.parent) or list(path.parent.glob("[!.]*")) == [path]):
            return path.parent
    return None


def portable(config: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings as ``config.yaml`` keeps them: they name no run folder, and the data is found from anywhere."""
    kept = deepcopy(dict(config))
    kept["trainer"]["run_dir"] = None
    _anchor_paths(kept["data"])
    return kept


def _anchor_paths(spec: dict[str, Any]) -> None:
    arguments = spec.get("init_args") or {}
    for key, value in arguments.items():
        if isinstance(value, dict):
            _anchor_paths(value)
        elif isinstance(value, str) and (key == "root" or key in (*FILE_ARGUMENTS, "vectors", "data_files")):
            path = Path(value).expanduser()
            arguments[key] = str(path.absolute()) if key == "root" or path.exists() else value
