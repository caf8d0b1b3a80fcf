"""The figures of the page on comparing: ``python -m tests.benchmarks.studies coverage``, or ``report``."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from plfed.study import write_report
from plfed.study.intervals import verdicts
from tests.study.studies import write_study, write_terms
from tests.study.test_intervals import REFERENCE, TRUE_GAINS, simulate

SIZES, REPEATS = (16, 50, 200), 2000
CLIENTS, SAMPLES = 10_000, 20


def coverage():
    print(f"For {SIZES} samples: verdicts between equal methods, and intervals that hold a true gain")
    for metric in REFERENCE:
        false = [np.mean(verdicts(*simulate(metric, size, (1.2, 1.2), REPEATS)) != "undecided") for size in SIZES]
        ends = [simulate(metric, size, (0.8, 1.6), REPEATS) for size in SIZES if metric in TRUE_GAINS]
        held = [np.mean((low <= TRUE_GAINS[metric]) & (TRUE_GAINS[metric] <= high)) for low, high in ends]
        print(metric, *(f"{share:.1%}" for share in (*false, *held)))


def report():
    """Five algorithms and three seeds, with made-up results."""
    rng, ids = np.random.default_rng(0), [f"c{number}" for number in range(CLIENTS)]
    runs = [(name, seed) for seed in range(3) for name in ("Local", "FedAvg", "FedAvgFT", "FedRep", "Ditto")]
    right = rng.random((len(runs), CLIENTS, SAMPLES)) < rng.uniform(0.4, 0.9, (len(runs), CLIENTS, 1))
    scores = [dict(zip(ids, own.mean(1).tolist(), strict=True)) for own in right]
    with tempfile.TemporaryDirectory() as scratch:
        listed = [(name, {}, seed, 0.5, own) for (name, seed), own in zip(runs, scores, strict=True)]
        folder = write_study(listed, folder=Path(scratch))
        trivial = {
            "pooled": {"test/personal/accuracy": 0.5},
            "clients": {client: {"test/personal/accuracy": 0.5} for client in ids},
        }
        for number, own in enumerate(right):
            write_terms(folder / f"run-{number}", ids, own, classes=2, trivial=trivial)
        start, used = time.perf_counter(), time.process_time()
        size = write_report(folder).stat().st_size
        print(f"{time.perf_counter() - start:.1f} s, {time.process_time() - used:.1f} s of CPU, {size / 1e6:.1f} MB")


if __name__ == "__main__":
    {"coverage": coverage, "report": report}[sys.argv[1]]()
