"""A run's config as plain data, in the shape of ``config.yaml``."""

import re
from collections.abc import Mapping
from copy import deepcopy
from numbers import Real
from pathlib import Path
from typing import Any

from plfed.utils import configured

Config = dict[str, Any]


def arguments_of(config: Config, group: str) -> dict[str, Any]:
    """The arguments of a group's class."""
    return (config.get(group) or {}).get("init_args") or {}


def class_of(config: Config, group: str) -> str:
    return config[group]["class_path"].rpartition(".")[2]


def value_of(config: Config, option: str) -> Any:
    """The value of an option such as ``model.lr``, or ``None`` if the config lacks it."""
    value: Any = config
    for name in option.split("."):
        value = value.get("init_args", value).get(name) if isinstance(value, dict) else None
    return value


def with_setting(config: Config, setting: Mapping[str, Any]) -> Config:
    """A copy of ``config`` in which options such as ``model.lr`` have other values. Nothing is checked."""
    config = deepcopy(config)
    for option, value in setting.items():
        *path, last = option.split(".")
        node: Any = config
        for name in path:
            node = (inner := node.get(name) or {}).get("init_args", inner)
        node[last] = value
    return config


def stated_options(spec: Mapping[str, Any], prefix: str = "") -> set[str]:
    """The options to which a part of a config gives a value. A group counts if its class is given."""
    found = set()
    for key, value in spec.items():
        name = re.sub(r"\.(init_args|class_path)\b", "", f"{prefix}{key}")
        found |= stated_options(value, f"{name}.") if isinstance(value, Mapping) else {name}
    return found


def own_arguments(value: Any) -> dict[str, Any]:
    """The arguments in which an object differs from its class's defaults."""
    defaults = configured.describe(configured.defaults_of(type(value)))
    arguments = configured.arguments_of(value) or {}
    return {name: own for name, own in arguments.items() if configured.describe(own) != defaults.get(name, ...)}


def label_of(value: Any) -> Any:
    """A number or a word as it is, and anything else in short, such as ``Dirichlet(alpha=0.1)``."""
    if isinstance(value, Real | str | list | tuple | Path | None):
        return configured.describe(value) if isinstance(value, Real | str) else str(value)
    if not isinstance(value, Mapping):
        name, arguments = getattr(value, "__name__", type(value).__name__), own_arguments(value)
    else:
        name = value.get("class_path", "").rpartition(".")[2]
        arguments = dict(value.get("init_args") or {key: own for key, own in value.items() if key != "class_path"})
    inner = ", ".join(f"{key}={label_of(own)}" for key, own in arguments.items())
    return f"{name}({inner})" if name and inner else name or inner


def key_paths(config: Any, prefix: str = "") -> set[str]:
    """The full name of every key."""
    items = config.items() if isinstance(config, dict) else ()
    return {path for key, value in items for path in (f"{prefix}{key}", *key_paths(value, f"{prefix}{key}."))}
