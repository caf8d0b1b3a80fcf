"""The entries of ``compare --algorithms``: class names, classes with arguments, and config files."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from plfed.cli.configs import find_config, options_of, read_config
from plfed.cli.settings import Settings
from plfed.study.configs import class_of, label_of

log = logging.getLogger("plfed")

_OPTIMIZATION = ("optimizer", "lr_scheduler", "no_decay")
_OF_THE_STUDY = (
    *("algorithms", "seeds", "grid", "output", "metric", "jobs", "shard", "folds", "select", "search", "trials"),
    *("vary", "baseline", "target", "mode", "dry_run"),
)


class Entry(NamedTuple):
    """An entry's settings, and the part of a config that it states itself, unless it is a file."""

    settings: Settings
    stated: dict[str, Any]


def read_entries(base: Settings, entries: Sequence[Any], args: Sequence[str]) -> dict[str, Entry]:
    """Each entry, under the shortest of its names that no other has. ``args`` is the command line."""
    found = [_from_file(base, entry, args) if _is_file(entry) else _inline(base, entry) for entry in entries]
    named: dict[str, Entry] = {}
    for names, entry in found:
        taken = {name for others, other in found if other is not entry for name in others}
        if (name := next((name for name in names if name not in taken), names[-1])) in named:
            raise ValueError(f"`algorithms` has {name} twice. Remove one, or give each a `name`.")
        named[name] = entry
    return named


def config_among_entries(args: Sequence[str]) -> list[str]:
    """Where nothing chooses the data, the first config file among the entries that has some is the ``--config``."""
    options = dict(options_of(args))
    if options.keys() & {"--config", "-c", "--data", "--data.class_path"}:
        return []
    try:
        entries = yaml.safe_load(options.get("--algorithms") or "[]")
    except yaml.YAMLError:
        return []  # The parser says what is wrong.
    files = filter(_is_file, entries if isinstance(entries, list) else [entries])
    return next((["--config", file] for file in files if "data" in _keys(file)), [])


def _is_file(entry: Any) -> bool:
    return isinstance(entry, str) and entry.lower().endswith((".yaml", ".yml", ".json"))


def _keys(file: str) -> set[str]:
    return set(yaml.safe_load(read_config(Path(find_config(file)))))


def _only(args: Sequence[str], groups: Sequence[str]) -> list[str]:
    """The options of these groups."""
    pairs = (pair for pair in options_of(args) if pair[0].strip("-+").partition(".")[0] in groups)
    return [piece for pair in pairs for piece in pair]


def _from_file(base: Settings, file: str, args: Sequence[str]) -> tuple[list[str], Entry]:
    """A file applies after ``--config`` and before the other options. One for other data lends its method alone."""
    if "algorithm" not in (keys := _keys(file)):
        raise ValueError(f"{file} names no `algorithm`. Add one, or pass the file as `--config`.")
    groups: Sequence[str] = ("model", "trainer", *_OPTIMIZATION)
    if "data" in keys and Settings.read(file).options.data.class_path != base.options.data.class_path:
        log.warning("%s is for other data, so only its algorithm and optimizer are used.", file)
        groups = _OPTIMIZATION
    own = Settings.parse([*_only(args, ("config", "c")), "--config", file, *_only(args, groups)], _OF_THE_STUDY)
    options = base.options.clone()
    for group in ("algorithm", *groups):
        options[group] = own.options[group]
    path, kind = Path(file), class_of(own.config, "algorithm")
    return [kind, path.stem, f"{path.parent.name} {path.stem}".strip()], Entry(Settings(options), {})


def _inline(base: Settings, entry: Any) -> tuple[list[str], Entry]:
    spec = {"class_path": entry} if isinstance(entry, str) else deepcopy(entry)
    name = spec.pop("name", None)
    if len(spec) == 1 and not spec.keys() & {"class_path", "algorithm", "init_args"}:
        ((class_path, arguments),) = spec.items()
        spec = {"class_path": class_path, "init_args": arguments or {}}
    if not spec.keys() & {"class_path", "algorithm"}:
        raise ValueError(f"`algorithms` has {entry}. Give a name, or one with arguments, as in `Ditto: {{mu: 0.1}}`.")
    if "data" in spec:
        raise ValueError(f"`algorithms` has {entry}, but the algorithms share their data. Put `data` in `vary`.")
    config = spec if "algorithm" in spec else {"algorithm": spec}
    settings = base.updated(config)
    given = config["algorithm"].get("init_args") if isinstance(config["algorithm"], dict) else None
    kind = class_of(settings.config, "algorithm")
    telling = f"{kind} ({label_of(given)})" if given else kind
    return [kind, telling] if name is None else [str(name)], Entry(settings, config)
