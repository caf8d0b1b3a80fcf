"""A checkpoint is continued only as the run that it is, whatever version stored it."""

import json
from dataclasses import dataclass
from enum import Enum

import numpy as np
import pytest
import torch

from plfed.algorithms import Algorithm, Averaging, FedAvgClient, Work
from plfed.runs.migration import completed
from plfed.utils.configured import describe, differences
from tests.runs.federation import fit


def hand_made(epochs):
    return Algorithm(FedAvgClient(Work(epochs=epochs)), Averaging())


def version(newer):
    """One class of a user's, before and after it gained an argument."""

    class Mine(Algorithm):
        if newer:

            def __init__(self, epochs=1, server_lr=1.0):
                super().__init__(FedAvgClient(Work(epochs=epochs)), Averaging(server_lr=server_lr))
        else:

            def __init__(self, epochs=1):
                super().__init__(FedAvgClient(Work(epochs=epochs)), Averaging())

    return Mine


def test_changed_epochs_in_a_hand_made_algorithm_are_refused():
    fit(hand_made(1), 1)
    with pytest.raises(ValueError, match=r"algorithm\.callback\.work\.epochs was 1 and is now 5"):
        fit(hand_made(5), 2, ckpt_path="last")
    assert fit(hand_made(1), 2, ckpt_path="last").current_round == 2


def test_an_argument_that_a_checkpoint_lacks_counts_as_its_default():
    fit(version(newer=False)(), 1)
    with pytest.raises(ValueError, match=r"algorithm\.server_lr was 1\.0 and is now 0\.5"):
        fit(version(newer=True)(server_lr=0.5), 2, ckpt_path="last")
    assert fit(version(newer=True)(), 2, ckpt_path="last").current_round == 2


@dataclass
class Schedule:
    every: int


Mode = Enum("Mode", ["FAST", "SLOW"])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Schedule(1), Schedule(2)),
        (np.int64(1), np.int64(2)),
        (np.float32(0.5), np.float32(0.25)),
        (Mode.FAST, Mode.SLOW),
        ({"a", "b"}, {"a", "c"}),
        (torch.ones(2), torch.zeros(2)),
        (np.ones(2), np.zeros(2)),
    ],
)
def test_values_are_compared_unless_only_their_type_was_stored(one, other):
    stored = json.loads(json.dumps(describe({"setting": one})))
    assert not differences(completed(stored, {"setting": one}), describe({"setting": one}))
    assert differences(completed(stored, {"setting": other}), describe({"setting": other}))
    by_type = {"setting": type(one).__name__}
    assert not differences(completed(by_type, {"setting": other}), describe({"setting": other}))
