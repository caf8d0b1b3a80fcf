"""Finding and reading config files. Names and ids stay text, where YAML would read ``no`` as false."""

import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from plfed.data.io.text import read_text

_PACKAGE = Path(__file__).parents[1]
_MAX_BYTES = 16 * 2**20
_PASTED_SPACES = re.compile(r"(^|[:,-])[ \xa0]+", re.MULTILINE)  # A web page indents with no-break spaces.
_NAME = re.compile(r"(label|client|split|time|input|pair)_column|sheet|client")
_NAMES = re.compile(r"(feature|ignore|categorical|numeric|exact)_columns|column_names|keep|(new_)?clients|classes")
_TAG = "tag:yaml.org,2002:"
CONFIG_OPTIONS = ("--config", "-c")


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
        keep_as_text(name, value)
        if name in ("init_args", "trainer") and value.value == "":  # All its lines are commented out.
            node.value[position] = key, yaml.MappingNode(f"{_TAG}map", [])
    for item in node.value:
        _mend(item[1] if isinstance(node, yaml.MappingNode) else item, path, visited)


def keep_as_text(option: str, node: yaml.Node) -> bool:
    """Mark the names or ids in an option's value as text, and say whether any needed it."""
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
    return yaml.safe_load(read_config(Path(find_config(name))))


def options_of(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    rest = iter(args)
    for arg in rest:
        name, equals, value = arg.partition("=")
        yield name, value if equals else next(rest, "")
