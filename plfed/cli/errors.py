"""Turns the errors that a user can fix into one line."""

import difflib
import re
import traceback
from pathlib import Path

import torch

import plfed.algorithms
import plfed.callbacks
import plfed.data
import plfed.models
from plfed.core.messages import DivergenceError
from plfed.export.trust import ASK

_EXPECTED = (ValueError, TypeError, KeyError, ImportError, DivergenceError)
_NOISE = re.compile(
    r"Does not validate against any|Subtypes:|Errors:|Given value|Problem with given class_path|"
    r"Expected a <class 'NoneType'>|Expected a path but|Not a valid subclass of|Subclass types expect|"
    r"a class path \(str\)|a dict with"
)
_REWORDINGS = (
    (r"Type typing\.Callable.*? expects a function or a callable class: ", ""),
    (r"\. Got value: Namespace\(class_path='torch\.optim\.(Optimizer|\w+\.LRScheduler)'.*", ". Name a class first"),
    (r"\. Got value: Namespace.*", ""),
    (r"<class '([\w.]+)'>", r"\1"),
    (r"Expected a collections\.abc\.Sequence", "Expected a list, as in [1, 2]"),
    (r"Expected a str\. Got value: (\S+)$", r"Expected text, and \1 is read as something else. Put it in quotes"),
    (r"Expected a int", "Expected a whole number"),
    (r"Expected a typing\.Literal\[(.*?)\]", r"Expected one of \1"),
)
_PACKAGES = {
    "model": plfed.models,
    "data": plfed.data,
    "algorithm": plfed.algorithms,
    "trainer": plfed.callbacks,
    "optimizer": torch.optim,
    "lr_scheduler": torch.optim.lr_scheduler,
}


def explain(message: str) -> str:
    """A message of jsonargparse's, which nests a line for each type that it tried, as one line."""
    if denied := re.search(r"Importing '(.*?)' is not allowed", message):
        return f"The stored folder names {denied[1]}, which is not plfed's. {ASK}"
    keys = list(dict.fromkeys(re.findall(r'Parser key "([^"]+)"', message)))
    lines = [re.sub(r'Parser key "[^"]+":?', "", line).strip(" -") for line in message.splitlines()]
    reasons = [line for line in dict.fromkeys(lines) if line and not _NOISE.search(line)] or [message]
    for pattern, wording in _REWORDINGS:
        reasons = [re.sub(pattern, wording, reason).rstrip(".:") for reason in reasons]
    text = ". ".join(reasons)
    if unknown := re.search(r"Expected a dot import path string: (\S+)", text):
        name, package = unknown[1].rstrip("."), _PACKAGES.get(keys[0].partition(".")[0] if keys else "")
        known = {known.lower(): known for known in getattr(package, "__all__", ())}
        close = [known[match] for match in difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)]
        text = f"There is no class {name}. Give {f'{close[0]}, or ' if close else ''}a path such as my_module.MyClass"
    return f"In `{'.'.join(keys)}`: {text}." if keys else f"{text[:1].upper()}{text[1:]}."


def one_line(error: BaseException) -> str | None:
    """What to tell the user, or ``None`` for a fault in code, whose traceback they need."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    origin = frames[-1].f_globals.get("__name__", "") if frames else ""
    text = " ".join(str(error.args[0] if isinstance(error, KeyError) and error.args else error).split())
    if isinstance(error, OSError) or (origin.startswith("lightning.fabric.connector") and text):
        return text
    if not isinstance(error, _EXPECTED):
        return None
    if origin.startswith("jsonargparse"):
        return explain(str(error))
    if origin.startswith(("plfed.", "torch.optim")):
        return text
    if any(frame.f_code.co_name == "instantiate" for frame in frames):
        where = traceback.extract_tb(error.__traceback__)[-1]
        return f"{text} ({Path(where.filename).name}, line {where.lineno})"
    return None
