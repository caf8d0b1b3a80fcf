"""A run's config as plain data, in the shape of ``config.yaml``."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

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
        node = config
        for name in path:
            node = node[name].get("init_args", node[name])
        node[last] = value
    return config


def key_paths(config: Any, prefix: str = "") -> set[str]:
    """The full name of every key."""
    items = config.items() if isinstance(config, dict) else ()
    return {path for key, value in items for path in (f"{prefix}{key}", *key_paths(value, f"{prefix}{key}."))}
