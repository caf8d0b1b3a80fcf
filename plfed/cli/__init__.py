"""The ``plfed`` command."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from plfed.cli.usage import choose_command

if TYPE_CHECKING:
    from plfed.cli.commands import FederatedCLI
    from plfed.cli.settings import ReduceLROnPlateau

__all__ = ["FederatedCLI", "ReduceLROnPlateau", "main"]

# Importing Lightning takes seconds, which `plfed --help` need not wait for.
_MODULES = {"FederatedCLI": "plfed.cli.commands", "ReduceLROnPlateau": "plfed.cli.settings"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'plfed.cli' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def main(args: Sequence[Any] | None = None) -> "FederatedCLI":
    """Run a command in this process, as in ``main(["fit", "--algorithm", "FedAvg"])``. Errors are raised."""
    texts = None if args is None else [str(arg) for arg in args]
    choose_command(sys.argv[1:] if texts is None else texts)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # So that a `class_path` finds the user's own modules.
    from plfed.cli.commands import FederatedCLI

    return FederatedCLI(args=texts)


def console() -> None:
    """Run the command line. An error that the user can fix is one line; ``PLFED_DEBUG=1`` shows its traceback."""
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
        from plfed.cli.parser import one_line

        if os.environ.get("PLFED_DEBUG") or (message := one_line(error)) is None:
            raise
        sys.exit(" ".join(["Error:", message, *getattr(error, "__notes__", ())]))
