"""Kills runs with SIGKILL at random moments, resumes each, and compares it with an unbroken run.

Each run combines the features of `tests/runs/features.py` at random. One that keeps its number of ranks must equal the
unbroken run on those ranks bit for bit. Every one must equal the plain run, up to rounding.

python -m tests.benchmarks.kills [--kills 200] [--seed 0] [--one-rank]
"""

import argparse
import gc
import multiprocessing
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import torch

from plfed.callbacks import Callback
from plfed.testing.outcome import require_same
from tests.cluster import forks
from tests.cluster.forks import Job, wait_until
from tests.runs import features
from tests.runs.features import ROUNDS, label, legs
from tests.runs.federation import rounds

KILLS_OF_A_CASE = 4


class Pace(Callback):
    """Marks the start of each round, so that kills can be spread over them whatever the machine's load."""

    def on_round_start(self, trainer):
        if trainer.is_global_zero:
            (trainer.run_dir / f"began-{trainer.current_round + 1}").touch()


def run(case, devices, every, run_dir):
    """The same call starts a run and resumes it."""
    return features.result_of(features.train(case, run_dir, devices, [Pace()], checkpoint_every_n_rounds=every), case)


def start(case, devices, every, folder):
    return Job(run, case, devices, every, folder, size=devices)


def finish(case, devices, every, folder):
    return run(case, 1, every, folder) if devices == 1 else start(case, devices, every, folder).results()[0]


def unbroken(case, every):
    """The result, and the seconds that its shortest round takes."""
    folder = Path(tempfile.mkdtemp(dir="."))
    result = finish(case, case["ranks"], every, folder)
    starts = [(folder / f"began-{round + 1}").stat().st_mtime for round in range(ROUNDS)]
    return result, min(later - earlier for earlier, later in pairwise(starts))


def kill_and_resume(case, every, seconds, generator):
    """Returns the resumed run's result and where the kill fell, or ``None`` if the run had ended by then."""
    folder, devices = Path(tempfile.mkdtemp(dir=".")), case["ranks"]
    partial, job = folder / "checkpoints" / ".partial", start(case, devices, every, folder)
    victims = generator.sample(job.processes, generator.randint(1, devices))
    mark = folder / generator.choice([".lock", *(f"began-{round + 1}" for round in range(ROUNDS))])
    wait_until(lambda: mark.exists() or not job.processes[0].is_alive())
    time.sleep(generator.uniform(0, seconds))
    mid_save = generator.random() < 0.3
    while mid_save and not partial.exists() and job.processes[0].is_alive():
        time.sleep(0.0005)
    time.sleep(generator.uniform(0, 0.003))
    for process in victims:
        process.kill()
    moment = "training" if any(folder.glob("checkpoints/round-*")) else "before the first checkpoint"
    moment = "after training" if (folder / "summary.json").exists() else "within a save" if partial.exists() else moment
    if -9 not in job.wait():
        return None
    spilled, result = list(folder.glob(".spill-*")), finish(case, legs(case)[-1], every, folder)
    assert rounds(folder) == list(range(1, ROUNDS + 1)), f"With {label(case)}, a round is not listed once."
    assert not any(path.exists() for path in spilled), f"With {label(case)}, spilled state is left behind."
    return result, moment


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--one-rank", action="store_true", help="Leave out the runs on two ranks, which are slower.")
    options = parser.parse_args()
    generator, moments, exact = random.Random(options.seed), Counter(), 0
    while moments.total() < options.kills:
        given = {"resume": generator.choice(["same ranks", "other ranks"])}
        case = features.random_case(generator, {"resume": "same ranks", "ranks": 1} if options.one_rank else given)
        every, goal = generator.choice([1, 1, 2, None]), min(moments.total() + KILLS_OF_A_CASE, options.kills)
        plain = features.plain_result(case, tempfile.mkdtemp(dir="."))
        whole, seconds = unbroken(case, every)
        gc.collect()
        gc.freeze()  # Or each fork would copy the libraries' objects as it collects them.
        while moments.total() < goal:
            if resumed := kill_and_resume(case, every, seconds, generator):
                features.require_plain(resumed[0], plain, case)
                if case["resume"] == "same ranks":
                    require_same(resumed[0], whole, 0, f"With {label(case)}, {{}}.")
                    exact += 1
                moments[case["ranks"], resumed[1]] += 1
        print(f"{moments.total()}: {label(case)}", flush=True)
    for (devices, moment), count in sorted(moments.items()):
        print(f"{devices} rank(s), {moment}: {count}")
    print(f"All {options.kills} resumed runs equal the unbroken ones; the {exact} that kept their ranks, bit for bit.")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    forks.CONTEXT = multiprocessing.get_context("fork")  # From this process, which its own runs have warmed up.
    os.chdir(scratch := tempfile.mkdtemp())
    main()
    shutil.rmtree(scratch)
