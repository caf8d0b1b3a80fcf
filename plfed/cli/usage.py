"""The commands' names and summaries. Listing them needs no torch, whose import takes seconds."""

import argparse
from collections.abc import Sequence

from plfed import __version__

COMMANDS = {
    "fit": "Train, then score the test data.",
    "validate": "Score a run on the validation data.",
    "test": "Score a run on the test data.",
    "partition": "Show who holds what, without training.",
    "compare": "Run algorithms over seeds and settings, and tabulate them. Repeat the command to continue.",
    "report": "Write an HTML page and figures for a run or a study.",
    "adapt": "Personalize new clients: those that the run held out, or those of other files given as --data.path.",
    "export": "Write each client's model, with all that is needed to predict from raw input.",
    "predict": "Write predictions for new input as CSV, from a run or from an export.",
    "kits": "Make the certificates of a server and its real sites.",
    "serve": "Be the server of real sites. Repeat the command to continue.",
    "join": "Train as one real site, whose data stays here. Repeat the command to continue.",
    "audit": "Show everything that the site of a run folder has sent, or that its server has received.",
    "check": "Test this machine's devices against the CPU, and time them.",
}


def choose_command(args: Sequence[str]) -> str:
    """The command that ``args`` begin with. Without one, this prints the help, the version or an error, and exits."""
    parser = argparse.ArgumentParser(
        prog="plfed",
        description="Personalized federated learning on Lightning.",
        epilog="`plfed COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser.parse_args(args[:1] or ["--help"]).command
