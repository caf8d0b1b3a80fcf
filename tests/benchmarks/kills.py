"""Kills runs with SIGKILL at random moments, resumes each, and compares it with an unbroken run bit for bit.

python -m tests.benchmarks.kills [--kills 50] [--seed 0]
"""

import argparse
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from plfed import algorithms
from tests.cluster.forks import Job, wait_until
from tests.runs.federation import assert_same, fit, outcome, rounds

ROUNDS = 8
# Each algorithm with its `checkpoint_every_n_rounds`.
SETTINGS = [("Ditto", 1), ("SCAFFOLD", 2), ("APFL", None), ("FedDyn", 1), ("FedRep", 3)]


def run(name, every, devices, run_dir):
    """The same call starts a run and resumes it. Returns its final and its best models and scores."""
    fitted = fit(getattr(algorithms, name)(), ROUNDS, run_dir, "last", devices=devices, checkpoint_every_n_rounds=every)
    final = outcome(fitted)
    fitted.test(ckpt_path="best", verbose=False)
    return final, outcome(fitted)


def unbroken(setting):
    """The result, and the seconds from claiming the folder to the end of training."""
    folder = Path(tempfile.mkdtemp(dir="."))
    result = Job(run, *setting, folder, size=setting[2]).results()
    return result, (folder / "checkpoints").stat().st_mtime - (folder / ".lock").stat().st_mtime


def kill_and_resume(setting, seconds, generator, mid_save):
    """Returns the resumed run's result and where the kill fell, or ``None`` if the run had ended by then."""
    folder = Path(tempfile.mkdtemp(dir="."))
    partial, job = folder / "checkpoints" / ".partial", Job(run, *setting, folder, size=setting[2])
    victims = generator.sample(job.processes, generator.randint(1, setting[2]))
    wait_until((folder / ".lock").exists)
    time.sleep(generator.uniform(0, seconds))
    while mid_save and not partial.exists() and job.processes[0].is_alive():
        time.sleep(0.0002)
    time.sleep(generator.uniform(0, 0.003))
    moment = "after training" if (folder / "summary.json").exists() else "training"
    moment = "mid-save" if partial.exists() else moment
    for process in victims:
        process.kill()
    if -9 not in job.wait():
        return None
    result = Job(run, *setting, folder, size=setting[2]).results()
    assert rounds(folder) == list(range(1, ROUNDS + 1)), f"{folder} does not list each round once."
    return result, moment


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator, references, moments = random.Random(options.seed), {}, Counter()
    while (done := moments.total()) < options.kills:
        setting = (*SETTINGS[done % len(SETTINGS)], 1 + done % 2)
        if setting not in references:
            references[setting] = unbroken(setting)
        expected, seconds = references[setting]
        if resumed := kill_and_resume(setting, seconds, generator, mid_save=done % 3 == 0):
            assert_same(resumed[0], expected)
            moments[setting[2], resumed[1]] += 1
    for (devices, moment), count in sorted(moments.items()):
        print(f"{devices} rank(s), {moment}: {count}")
    print(f"All {options.kills} resumed runs equal the unbroken ones.")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
