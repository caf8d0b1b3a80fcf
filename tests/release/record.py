"""Records a release's pins: ``python -m tests.release.record FOLDER``, with that release's plfed installed."""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import plfed
from tests.release import folders, interface, interrupted

COMMANDS = ("fit", "validate", "test", "predict", "adapt", "export", "partition", "compare", "report", "check")


def write(path, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def pack(source, path):
    def anonymous(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(path, "w:xz") as archive:
        archive.add(source, ".", filter=anonymous)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    write(folder / "names.json", interface.documented(Path(plfed.__file__).parents[1]))
    write(folder / "options.json", {command: interface.options(command) for command in COMMANDS})
    with tempfile.TemporaryDirectory() as scratch:
        whole, stored, made = (Path(scratch, name) for name in ("whole", "stored", "made"))
        write(folder / "results.json", {case: interrupted.run(case, whole / case) for case in interrupted.CASES})
        for case in interrupted.CASES:
            interrupted.store(case, stored / case)
        folders.store(made)
        pack(stored, folder / "runs.tar.xz")
        pack(made, folder / "folders.tar.xz")
