"""The processes that :func:`check_machine` starts. Each gets a task and its settings as JSON."""

import json
import sys

from plfed.testing.machine.checks import Settings, check_all, train_until_killed
from plfed.testing.outcome import quietly

if __name__ == "__main__":
    task = {"kill": train_until_killed, "check": check_all}[sys.argv[1]]
    with quietly():
        task(Settings(**json.loads(sys.argv[2])))
