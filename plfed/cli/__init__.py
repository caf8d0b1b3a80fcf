"""The ``plfed`` command."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from plfed.cli.commands import FederatedCLI
from plfed.engine.faults import DivergenceError

__all__ = ["FederatedCLI", "main"]


def main(args: Sequence[Any] | None = None) -> FederatedCLI:
    """Run a command in this process, as in ``main(["fit", "--algorithm", "FedAvg"])``. Errors are raised."""
    return FederatedCLI(args=None if args is None else [str(arg) for arg in args])


def console() -> None:
    """Run the command line. An error that the user can fix is one line; ``PLFED_DEBUG=1`` shows its traceback."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # So that a `class_path` finds the user's own modules.
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, TypeError, KeyError, OSError, ImportError, DivergenceError) as error:
        if os.environ.get("PLFED_DEBUG") or not _raised_by_plfed(error):
            raise
        sys.exit(f"Error: {error.args[0] if isinstance(error, KeyError) else error}")


def _raised_by_plfed(error: BaseException) -> bool:
    """Whether the error is plfed's own message, rather than a fault in code whose traceback the user needs."""
    while error.__cause__ is not None and _origin(error).startswith("jsonargparse"):
        error = error.__cause__
    return _origin(error).startswith("plfed.")


def _origin(error: BaseException) -> str:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return "" if trace is None else trace.tb_frame.f_globals.get("__name__", "")
