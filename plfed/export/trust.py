"""What a stored run, study or export may name, so that opening one runs no code that came with it."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from jsonargparse import set_parsing_settings

from plfed.utils.internals import restored_parsing_settings

ASK = "If you trust the folder and that code, add `--trust_code true` (in Python, `trust_code=True`)."
_OWN = ("", ".algorithms", ".callbacks", ".cli", ".compression", ".data", ".metrics", ".models", ".privacy")
_LOGGERS = ("CSVLogger", "csv_logs", "TensorBoardLogger", "tensorboard")
_LIBRARIES = ["builtins.str", "torch.nn", "torch.optim", "torchvision.models", "lightning.pytorch.callbacks"]
_LIBRARIES += [f"lightning.{side}.loggers.{name}" for side in ("fabric", "pytorch") for name in _LOGGERS]


def own_classes() -> set[str]:
    """The paths of plfed's public classes: where they are listed, and where they are defined."""
    packages = (import_module(f"plfed{name}") for name in _OWN)
    listed = {f"{own.__name__}.{name}": getattr(own, name) for own in packages for name in own.__all__}
    classes = {path: kind for path, kind in listed.items() if inspect.isclass(kind)}
    return {*classes, *(f"{kind.__module__}.{kind.__qualname__}" for kind in classes.values())}


@contextmanager
def importing_only(modules: Iterable[str] = ()) -> Iterator[None]:
    """In the block a config names plfed's classes, torch's layers and optimizers, and what ``modules`` define."""
    with restored_parsing_settings():
        set_parsing_settings(import_path_denylist=["*"], import_path_allowlist=[*own_classes(), *_LIBRARIES, *modules])
        yield


def refuse_remote_code(spec: Any) -> None:
    """Refuse a stored description that asks Transformers to run a model's own code."""
    if isinstance(spec, Mapping) and spec.get("trust_remote_code"):
        raise ValueError(f"The stored model has `trust_remote_code`, so it runs the code of its base. {ASK}")
    for value in spec.values() if isinstance(spec, Mapping) else spec if isinstance(spec, list) else ():
        refuse_remote_code(value)
