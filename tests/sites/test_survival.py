"""Either end may be lost at any message. No update is then lost or counted twice."""

import random
import shutil
from itertools import count

import pytest

from plfed import algorithms
from plfed.compression import TopK
from tests.engine.support import Net, assert_close
from tests.sites.nearby import Killed, Nearby
from tests.sites.plain import federated
from tests.sites.test_same_numbers import SITES, Own, assert_same_run, ends, simulated


def to_the_end(federation, skips=False):
    scores = {}
    while True:
        try:
            return federation.serve(skips) or scores
        except Killed:
            pass


def kill_at(federation, moments):
    """``moments`` says at which message, counting both before and after each reply, which end is started again."""
    passed = count()

    def pass_by(name, *_):
        if (victim := moments.pop(next(passed), None)) == "server":
            raise Killed
        if victim is not None:
            federation.start(name)
        return victim is not None

    federation.before = pass_by
    federation.after = lambda name, *_: b"" if pass_by(name) and random.Random(len(moments)).random() < 0.5 else None


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (algorithms.FedPer, {"model": Own, "keep_optimizer_state": True, "compression": TopK(0.5)}),
        (algorithms.ProxSkip, {}),
    ],
)
def test_ends_that_are_started_again_reach_the_unbroken_result(kind, options):
    federation, rng = Nearby(make := ends(kind, rounds=3, **options), SITES), random.Random(0)
    moments = {moment: ("site", "site", "server")[i % 3] for i, moment in enumerate(rng.sample(range(70), 9))}
    kill_at(federation, moments)
    scores = to_the_end(federation)
    assert not moments
    assert_same_run(federation, scores, *simulated(make))


def plain_ends(kind, rounds):
    def make(name):
        parts = ends(kind, Net, rounds)(name)
        parts[1].batch_size = None
        return parts

    return make


@pytest.mark.parametrize(("kind", "personal"), [(algorithms.FedAvg, "nothing"), (algorithms.FedPer, "head")])
@pytest.mark.parametrize("step", ["train", "save"])
def test_a_skipped_site_is_as_one_that_was_not_visited(kind, personal, step):
    """The site does the step, but its reply is late. It comes back for the round after the next."""
    federation, late = Nearby(make := plain_ends(kind, 4), SITES), []

    def delay(name, head, reply):
        if (name, head["kind"], head["round"]) == ("c1", step, 2):
            late.append((name, reply))
            return b""
        if (name, head["kind"], head["round"]) == ("c0", "train", 3):
            federation.inbox += late

    federation.after = delay
    federation.serve(skips=True)
    assert [row["round"] for row in federation.trainer.history if "absent/c1" in row] == [2, 3]
    model, data, *_ = make("all")
    data.setup()
    expected = federated(model.state_dict(), data.clients.train, 4, 0.1, personal, omitted={(2, "c1"), (3, "c1")})
    for site in SITES:
        assert_close(federation.opened(site).client_state_dict(site), expected[site], 1e-9)


def test_an_absent_site_is_waited_for_and_a_finished_run_can_be_extended():
    federation = Nearby(ends(algorithms.SCAFFOLD), SITES)
    federation.before = lambda name, head: (name, head["round"]) == ("c2", 2)
    with pytest.raises(TimeoutError, match="c2 did not answer"):
        federation.serve()
    federation.before = lambda *_: False
    federation.serve()
    federation = Nearby(make := ends(algorithms.SCAFFOLD, rounds=3), SITES)
    assert_same_run(federation, federation.serve(), *simulated(make))


@pytest.mark.parametrize("lost", ["c1", "server", "server/checkpoints"])
def test_a_lost_folder_is_refused_and_nothing_is_overwritten(lost):
    Nearby(ends(algorithms.FedPer), SITES).serve()
    shutil.rmtree(lost)
    federation = Nearby(ends(algorithms.FedPer, rounds=3), SITES)
    with pytest.raises(ValueError, match="is lost, stale or another run's"):
        federation.serve()
    assert federation.opened("c0").current_round == 2
