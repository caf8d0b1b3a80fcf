"""What a program can use of plfed: public names with their arguments, and the command line's options."""

import importlib
import inspect
import pkgutil
import re
from contextlib import redirect_stdout, suppress
from io import StringIO

PACKAGES = ("", ".algorithms", ".callbacks", ".cli", ".data", ".export", ".models", ".study", ".testing")
NAMED_IN_CONFIGS = ("plfed.algorithms", "plfed.models")


def public_names():
    """Every ``__all__``, and whatever the modules that configs and exports name define."""
    names = [f"plfed{p}:{name}" for p in PACKAGES for name in importlib.import_module(f"plfed{p}").__all__]
    for package in map(importlib.import_module, NAMED_IN_CONFIGS):
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            members = vars(importlib.import_module(found.name)).items()
            own = [name for name, value in members if getattr(value, "__module__", None) == found.name]
            names += [f"{found.name}:{name}" for name in own if not name.startswith("_")]
    return names


def members(path):
    """The arguments of the object at ``path`` (under ""), and of each public method that plfed gives it."""
    value = pkgutil.resolve_name(path)
    if not getattr(value, "__module__", "").startswith("plfed"):
        return {}
    found = {"": arguments(value.__init__ if inspect.isclass(value) else value)}
    for base in reversed(value.__mro__) if inspect.isclass(value) else ():
        if base.__module__.startswith("plfed"):
            found |= {name: arguments(getattr(value, name)) for name in vars(base) if not name.startswith("_")}
    return found


def arguments(function):
    if not inspect.isfunction(function):
        return []
    return [[p.name, p.kind.name, default(p)] for p in inspect.signature(function).parameters.values()]


def default(parameter):
    if parameter.default is parameter.empty:
        return "required"
    plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
    return repr(parameter.default) if plain else getattr(parameter.default, "__name__", "an object")


def options(command):
    from plfed.cli import main

    with redirect_stdout(text := StringIO()), suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?:^  |, )(--?[a-z][\w.+-]*)", text.getvalue(), re.MULTILINE)))
