"""The ``plfed`` command."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from plfed.cli.commands import FederatedCLI
from plfed.cli.errors import one_line
from plfed.cli.optimizers import ReduceLROnPlateau

__all__ = ["FederatedCLI", "ReduceLROnPlateau", "main"]


def main(args: Sequence[Any] | None = None) -> FederatedCLI:
    """Run a command in this process, as in ``main(["fit", "--algorithm", "FedAvg"])``. Errors are raised."""
    return FederatedCLI(args=None if args is None else [str(arg) for arg in args])


def console() -> None:
    """Run the command line. An error that the user can fix is one line; ``PLFED_DEBUG=1`` shows its traceback."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # So that a `class_path` finds the user's own modules.
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        if main().failed:
            sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if os.environ.get("PLFED_DEBUG") or (message := one_line(error)) is None:
            raise
        sys.exit(f"Error: {message}")
