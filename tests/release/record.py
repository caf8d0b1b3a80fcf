"""Records a release's pins: ``python -m tests.release.record FOLDER``, with that release's plfed installed."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.release import interface, runs

COMMANDS = ("fit", "validate", "test", "predict", "adapt", "export", "partition", "compare", "report")


def write(path, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    write(folder / "names.json", {name: interface.members(name) for name in interface.public_names()})
    write(folder / "options.json", {command: interface.options(command) for command in COMMANDS})
    with tempfile.TemporaryDirectory() as scratch:
        write(folder / "results.json", {case: runs.run(case, Path(scratch, "whole", case)) for case in runs.CASES})
        for case in runs.CASES:
            runs.run(case, Path(scratch, "stored", case), runs.STORED_ROUND)
        shutil.make_archive(str(folder / "runs"), "xztar", Path(scratch, "stored"))
