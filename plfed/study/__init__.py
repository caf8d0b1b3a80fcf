"""From runs to an answer: studies of several runs, their tables and their report."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plfed.study.api import Study, compare, load_study
    from plfed.study.report import write_report

__all__ = ["Study", "compare", "load_study", "write_report"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'plfed.study' has no attribute {name!r}")
    return getattr(import_module("plfed.study.api"), name)  # Matplotlib is slow to import, and training needs none.
