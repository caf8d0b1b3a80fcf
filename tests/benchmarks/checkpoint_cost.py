"""The share of `fit` that goes to checkpoints under the default settings.

python -m tests.benchmarks.checkpoint_cost [options of plfed fit]
"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO

from plfed.cli import main
from plfed.loop import FitLoop

REPEATS = 5
seconds = Counter()


def timed(name):
    method = getattr(FitLoop, name)

    def wrapper(*arguments):
        start = time.perf_counter()
        result = method(*arguments)
        seconds[name] += time.perf_counter() - start
        return result

    setattr(FitLoop, name, wrapper)


def measure(options):
    seconds.clear()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        main(["fit", *options, f"--trainer.run_dir={folder}", "--trainer.enable_progress_bar=false"])
    return seconds["_keep"] / seconds["__call__"], seconds["__call__"]


if __name__ == "__main__":
    given, sys.argv = sys.argv[1:], sys.argv[:1]
    timed("__call__")
    timed("_keep")
    for algorithm in ("FedRep", "Ditto"):
        for fraction in (0, 0.2):
            options = [*given, f"--algorithm={algorithm}", f"--data.val_fraction={fraction}"]
            shares, totals = zip(*(measure(options) for _ in range(REPEATS)), strict=True)
            print(
                f"{algorithm}, val_fraction {fraction}: {statistics.median(shares):.1%} of "
                f"{statistics.median(totals):.1f} s (at most {max(shares):.1%} in {REPEATS} runs)"
            )
