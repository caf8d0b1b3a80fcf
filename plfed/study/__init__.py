"""From runs to an answer: studies of several runs, their tables and their report."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plfed.study.report import write_report

__all__ = ["write_report"]


def __getattr__(name: str) -> Any:
    if name != "write_report":
        raise AttributeError(f"module 'plfed.study' has no attribute {name!r}")
    from plfed.study.report import write_report  # Matplotlib is slow to import, and training does not need it.

    return write_report
