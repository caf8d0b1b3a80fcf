"""Two real ranks on gloo."""

from pathlib import Path

import pytest
import torch

from tests.cluster import jobs
from tests.cluster.forks import Job
from tests.runs.federation import SIZES, assert_same, checkpoints, rounds, rows, summary


def test_two_ranks_equal_one():
    job = Job(jobs.cases, 2, size=2)
    expected = jobs.cases(1)
    for found in job.results():
        assert_same(found, expected, 1e-10)
    for case in jobs.CASES:
        assert rounds(f"{case}-2") == [1, 2, 3, 4]
        assert summary(f"{case}-2")["world_size"] == 2
        for own, alone in zip(rows(f"{case}-2/clients.csv"), rows(f"{case}-1/clients.csv"), strict=True):
            assert own["client"] == alone["client"] and own["client"] in SIZES
            assert float(own["test/personal/loss"]) == pytest.approx(float(alone["test/personal/loss"]), abs=1e-10)
    assert job.output.count("Run folder") == len(jobs.CASES)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_equal_one():
    (expected,) = Job(jobs.cases, 1, "gpu").results()
    for found in Job(jobs.cases, 2, "gpu", size=2).results():
        assert_same(found, expected, 1e-10)


def test_a_run_resumes_on_other_numbers_of_ranks(unbroken):
    Job(jobs.ditto, 2, "run", None, {"devices": 2}, size=2).results()
    jobs.ditto(3, "run", "last")
    for found in Job(jobs.ditto, 6, "run", "last", {"devices": 3}, size=3).results():
        assert_same(found, unbroken, 1e-10)
    assert rounds() == [1, 2, 3, 4, 5, 6]


def test_ranks_decide_together():
    first, second = Job(jobs.shared_decisions, size=2).results()
    assert [Path(first["folder"])] == [Path(second["folder"])] == list(Path("runs").iterdir())
    assert [path.name for path in Path().glob("downloaded-*")] == ["downloaded-by-0"]  # For longer than the timeout.
    assert len(list(Path().glob("decoded-*"))) == 1
    for found in (first, second):
        assert found["stopped"] == 2
        assert found["diverged"].startswith("DivergenceError: In round 3, the update of client 'c'")
        assert found["occupied"].startswith("FileExistsError") and "holds a run already" in found["occupied"]
        assert "world size of 2, and this trainer asks for 3" in found["other size"]
        assert found["gathered"] == [["", "x" * length] for length in range(4070, 4090)]
    assert checkpoints("diverged")[-1] == "round-000002"


@pytest.mark.parametrize("where", ["step", "callback", "death"])
def test_a_rank_that_fails_ends_the_job(where):
    job = Job(jobs.failing, where, size=2)
    assert job.wait() == [1, -9 if where == "death" else 1]
    assert ("lost touch" if where == "death" else "a fault on rank 1") in job.output
    assert checkpoints()[-1] == "round-000002"


def test_a_rank_that_hangs_ends_the_job_and_itself():
    job = Job(jobs.stuck, 2, 3, size=2)
    assert job.wait() == [1, 1]
    assert "raise `timeout`" in job.output and "Another rank has failed" in job.output


@pytest.mark.parametrize(("devices", "step"), [(1, "_put"), (1, "_prune"), (2, "_put"), (2, "_publish")])
def test_a_kill_during_saving_loses_nothing(devices, step):
    options = {"devices": devices}
    whole = Job(jobs.ditto, 6, "whole", None, options, size=devices)
    assert -9 in Job(jobs.killed_while_saving, devices, step, size=devices).wait()
    assert checkpoints()[-1] == ("round-000003" if step == "_prune" else "round-000002")
    assert_same(Job(jobs.ditto, 6, "run", "last", options, size=devices).results(), whole.results())
    assert rounds() == [1, 2, 3, 4, 5, 6]
