"""What a program can use of plfed: public names with their arguments, and the command line's options."""

import importlib
import inspect
import pkgutil
import re
from contextlib import redirect_stdout, suppress
from io import StringIO

PACKAGES = (
    *("algorithms", "callbacks", "cli", "compression", "data", "export"),
    *("metrics", "models", "privacy", "study", "testing"),
)
FOR_CONTRIBUTORS = ("architecture.md", "contributing.md")
MADE_BY_THE_ENGINE = ("Batch", "Cohort", "Evaluation", "Export", "LoraLayer", "Part", "Server", "Task", "Uploads")


def public_names():
    packages = ["plfed", *(f"plfed.{name}" for name in PACKAGES)]
    return [f"{package}:{name}" for package in packages for name in importlib.import_module(package).__all__]


def documented(checkout):
    """Every ``__all__``, with the methods that the manual names, and the paths by which configs name those classes."""
    pages = [checkout / "README.md", *checkout.glob("docs/**/*.md")]
    manual = "".join(page.read_text(encoding="utf-8") for page in pages if page.name not in FOR_CONTRIBUTORS)
    shown = {"", *re.findall(r"(?:[.`]|def )(\w+)", manual)}
    found = {}
    for path in public_names():
        value, name = pkgutil.resolve_name(path), path.partition(":")[2]
        found[path] = {member: own for member, own in members(path).items() if member in shown}
        if name in MADE_BY_THE_ENGINE:  # A program is handed these, and does not construct them.
            del found[path][""]
        if getattr(value, "__module__", "").startswith(("plfed.algorithms.", "plfed.models.")):
            found[f"{value.__module__}:{name}"] = {}
    return found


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
