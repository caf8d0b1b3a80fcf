"""Finding config files, and writing the one that a run keeps."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from plfed.runs.folder import is_run_folder

_PACKAGE = Path(__file__).parents[1]


def shipped_configs() -> Path:
    """The folder of the configs that come with plfed: inside an installed package, or beside it in a checkout."""
    return next(folder for folder in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if folder.is_dir())


def find_config(name: str) -> str:
    """``name`` if that file exists, or else the shipped config of that name, with or without ``configs/``."""
    path = Path(name)
    if path.exists() or path.is_absolute() or not path.parts:
        return name
    shipped = shipped_configs().joinpath(*path.parts[path.parts[0] == "configs" :])
    return str(shipped) if shipped.is_file() else name


def with_found_configs(args: Sequence[str]) -> list[str]:
    found = list(args)
    for position, arg in enumerate(args):
        if position and args[position - 1] in ("--config", "-c"):
            found[position] = find_config(arg)
        elif arg.startswith("--config="):
            found[position] = f"--config={find_config(arg.removeprefix('--config='))}"
    return found


def run_folder_of(configs: Iterable[Any]) -> Path | None:
    """The run that one of ``configs`` belongs to, wherever its folder has been moved."""
    paths = [Path(config.absolute) for config in configs if config is not None]
    return next(
        (path.parent for path in reversed(paths) if path.name == "config.yaml" and is_run_folder(path.parent)), None
    )


def saved_config(dump: str) -> str:
    """The text of ``config.yaml``. It names no run folder and no checkpoint, and its data is found from anywhere."""
    config = yaml.safe_load(dump)
    config.pop("ckpt_path", None)
    config["trainer"]["run_dir"] = None
    arguments = config["data"].get("init_args", {})
    for key in ("root", "path"):
        if isinstance(value := arguments.get(key), str) and (key == "root" or Path(value).exists()):
            arguments[key] = str(Path(value).expanduser().absolute())
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
