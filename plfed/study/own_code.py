"""A digest of the user's own code behind a run, by which a study notices an edit.

It covers the classes of the run's objects, and the functions, classes and constants that these refer to in turn. So a
comment, or another method in the same file, leaves it as it is. plfed and installed packages are left out.
"""

import dis
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from plfed.utils.configured import describe

_MOST_ITEMS = 1000
# A list or a dict counts as it was when first seen, since a run may fill it, as it does a cache.
_FIRST_SEEN: dict[int, tuple[Any, Any]] = {}


def digest_of_own_code(*objects: Any) -> str:
    """The digest, which is empty if the objects use none of the user's code."""
    waiting, seen = list(objects), dict[int, Any]()
    facts, assigned = set[tuple[str, str, str, bool]](), set[str]()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if not isinstance(value, type | FunctionType):
            waiting += _contents(value)
        elif _is_own(value.__module__ or "__main__"):
            for name, member in _members(value):
                facts.add((value.__qualname__, name, repr(_constant(member)), callable(member)))
                waiting.append(member)
            steps = _instructions(value.__code__) if isinstance(value, FunctionType) else ()
            assigned |= {own for name, own in steps if name in ("STORE_ATTR", "STORE_GLOBAL")}
        elif isinstance(value, FunctionType):
            waiting.append(vars(value))  # A library's decorator keeps what it wraps there.
    facts = {fact for fact in facts if fact[3] or fact[1] not in assigned}  # A counter, say, is no constant.
    return hashlib.sha256(repr(sorted(facts)).encode()).hexdigest()[:16] if facts else ""


@cache
def _is_own(module: str) -> bool:
    top = module.partition(".")[0]
    if top == "__main__" or (top not in sys.modules and find_spec(top) is None):
        return True
    spec = sys.modules[top].__spec__ if top in sys.modules else find_spec(top)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    installed = any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)
    in_python = not places or places[0] in ("built-in", "frozen") or places[0].startswith(sys.base_prefix)
    return not (installed or top == "plfed" or (top in sys.stdlib_module_names and in_python))


def _contents(value: Any) -> list[Any]:
    """What an object holds that may lead to more code."""
    if isinstance(value, dict | list | tuple):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType | staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    home = type(value).__module__
    if home.partition(".")[0] in sys.stdlib_module_names and home != "functools" and not _is_own(home):
        return []
    return [type(value), getattr(value, "__dict__", None)]


def _members(value: type | FunctionType) -> Iterator[tuple[str, Any]]:
    if isinstance(value, type):
        yield "<bases>", value.__bases__
        yield from ((name, own) for name, own in vars(value).items() if callable(own) or not name.endswith("__"))
        return
    yield "<defaults>", (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    steps = list(_instructions(value.__code__))
    yield "<code>", repr([(name, describe(argument)) for name, argument in steps])
    found = {own: value.__globals__[own] for name, own in steps if name == "LOAD_GLOBAL" and own in value.__globals__}
    for module in (own for name, own in steps if name == "IMPORT_NAME" and own and _is_own(own)):
        with suppress(ImportError):
            found[module] = import_module(module)
    for attribute in (own for name, own in steps if name in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")):
        for name, own in list(found.items()):
            if isinstance(own, ModuleType) and attribute in vars(own) and _is_own(own.__name__):
                found[f"{name}.{attribute}"] = vars(own)[attribute]
    yield from found.items()


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """What a function does, without the lines that it stands on."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        else:
            yield step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval


def _constant(value: Any) -> Any:
    if isinstance(value, int | float | str | tuple):
        return describe(value)
    if id(value) not in _FIRST_SEEN:
        plain = isinstance(value, list | dict | set) and len(value) > _MOST_ITEMS
        _FIRST_SEEN[id(value)] = value, len(value) if plain else describe(value)
    return _FIRST_SEEN[id(value)][1]
