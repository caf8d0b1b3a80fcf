import os
import signal
import time
from pathlib import Path

import pytest

from plfed.algorithms import Ditto
from plfed.callbacks import Callback
from tests.cluster import jobs
from tests.cluster.forks import Job, wait_until
from tests.runs.federation import After, Net, assert_same, checkpoints, fit, rounds, summary


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_the_last_complete_round(number, unbroken):
    before = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as stop:
        jobs.signalled(number, 0, {"checkpoint_every_n_rounds": 100})
    assert number == signal.SIGINT or stop.value.code == 128 + number
    assert checkpoints()[-1] == "round-000002" and not Path("run/summary.json").exists()
    assert signal.getsignal(number) is before
    assert_same(jobs.ditto(6, "run", "last"), unbroken)
    assert rounds() == [1, 2, 3, 4, 5, 6]


def test_a_signal_during_scoring_keeps_the_round_that_was_trained(unbroken):
    class Scoring(Net):
        def validation_step(self, batch, batch_idx):
            if self.current_round == 3:
                signal.raise_signal(signal.SIGTERM)
            return super().validation_step(batch, batch_idx)

    with pytest.raises(SystemExit):
        fit(Ditto(), 6, model=Scoring())
    assert checkpoints()[-1] == "round-000003-unscored" and rounds() == [1, 2]
    assert_same(jobs.ditto(6, "run", "last"), unbroken)
    assert rounds() == [1, 2, 3, 4, 5, 6]


def test_a_signal_does_not_cut_a_callback_short():
    seen = []

    def action(fitted):
        signal.raise_signal(signal.SIGTERM)
        seen.append(fitted.client_state_dict("a"))

    with pytest.raises(SystemExit):
        fit(Ditto(), 2, callbacks=After(2, action))
    assert len(seen) == 1 and checkpoints()[-1] == "round-000002"


def test_a_signal_at_the_very_end_is_not_lost():
    class Late(Callback):
        def on_fit_end(self, trainer):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        fit(Ditto(), 2, callbacks=Late())
    assert summary()["round"] == 2


def test_a_signal_to_one_rank_stops_all():
    options = {"devices": 2, "checkpoint_every_n_rounds": 100}
    assert Job(jobs.signalled, signal.SIGTERM, 1, options, size=2).wait() == [143, 143]
    assert checkpoints()[-1] == "round-000002"
    whole = Job(jobs.ditto, 6, "whole", None, options, size=2)
    assert_same(Job(jobs.ditto, 6, "run", "last", options, size=2).results(), whole.results())


def test_a_signal_reaches_the_others_from_a_rank_that_is_waiting():
    assert Job(jobs.idle_rank_signalled, size=2).wait() == [143, 143]
    assert checkpoints()[-1] == "round-000002"


@pytest.mark.parametrize("devices", [1, 2])
def test_a_second_ctrl_c_does_not_wait(devices):
    job = Job(jobs.stuck, devices, size=devices)
    wait_until(Path("stuck").exists)
    for _ in range(2):
        time.sleep(0.5)
        assert all(process.is_alive() for process in job.processes)
        for process in reversed(job.processes):
            os.kill(process.pid, signal.SIGINT)
    assert 130 in (statuses := job.wait()) and all(statuses)
    assert checkpoints()[-1] == "round-000002"
