"""Every pair of features in one run, which must equal the plain unbroken run. `features.py` lists them."""

import os
import sys
import traceback
from contextlib import chdir

import pytest

from tests.cluster.forks import Job
from tests.runs import features
from tests.runs.features import PLAIN, REFUSED, ROUNDS, label, legs, train
from tests.runs.federation import After, rounds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")
CASES = features.pairwise_cases()


class Crash(Exception):
    pass


def crash(_):
    raise Crash


def run_legs(devices, leg):
    """The first or the second leg of each case that has it on so many ranks. A first of two crashes in round 3."""
    results = {}
    for number, case in enumerate(CASES):
        if legs(case)[leg : leg + 1] == [devices]:
            crashes = [After(3, crash)] * (len(legs(case)) > leg + 1)
            try:
                fitted = train(case, str(number), devices, crashes, checkpoint_every_n_rounds=2)
                results[number] = "The run did not crash." if crashes else features.result_of(fitted, case)
            except Crash:
                assert os.path.isdir(f"{number}/checkpoints/round-000002")
            except Exception:
                results[number] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The folder of the runs, and each case's result or traceback. The cases share their two-rank processes."""
    results = {}
    with chdir(folder := tmp_path_factory.mktemp("pairwise")):
        for leg in (0, 1):
            pair = Job(run_legs, 2, leg, size=2)
            results = run_legs(1, leg) | pair.results()[0] | results
    return folder, results


def test_the_cases_cover_every_pair():
    assert set(features.all_pairs()) == set().union(*map(features.covered_by, CASES))


@pytest.mark.parametrize("number", range(len(CASES)), ids=[label(case) for case in CASES])
def test_a_combination_equals_the_plain_run(finished, number):
    folder, results = finished
    if isinstance(results[number], str):
        pytest.fail(results[number])
    features.require_plain(results[number], features.plain_result(CASES[number], "plain"), CASES[number])
    assert rounds(folder / str(number)) == list(range(1, ROUNDS + 1))


@pytest.mark.parametrize("pair", REFUSED, ids=lambda pair: label(dict(pair)))
def test_a_pair_that_cannot_work_is_refused(pair):
    with pytest.raises(ValueError, match=REFUSED[pair]):
        train(PLAIN | dict(pair), "run")
