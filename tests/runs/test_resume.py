import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from plfed import DivergenceError, algorithms
from plfed.algorithms import Ditto, FedAvg
from plfed.callbacks import Callback
from plfed.runs.identity import check_same_run, identify
from tests.runs.federation import (
    SIZES,
    Acting,
    After,
    Net,
    assert_same,
    checkpoints,
    contents,
    federation,
    fit,
    outcome,
    rounds,
    rows,
    summary,
    trainer,
)


def crash(_):
    raise ZeroDivisionError


@pytest.mark.parametrize("name", ["SCAFFOLD", "FedDyn", "APFL", "Ditto", "FedRep", "FedAvg"])
def test_six_rounds_equal_three_and_a_resume(name):
    algorithm, options = getattr(algorithms, name), {"keep_optimizer_state": name == "FedAvg", "dropout_rate": 0.2}
    whole = fit(algorithm(), 6, "whole", **options)
    fit(algorithm(), 3, **options)
    resumed = fit(algorithm(), 6, "run", "last", **options)
    assert_same(outcome(resumed), outcome(whole))
    assert rounds() == [1, 2, 3, 4, 5, 6]
    assert_same(resumed.test(ckpt_path="best", verbose=False), whole.test(ckpt_path="best", verbose=False))


def test_rounds_after_the_last_checkpoint_are_listed_once():
    with pytest.raises(ZeroDivisionError):
        fit(Ditto(), 6, callbacks=After(6, crash), checkpoint_every_n_rounds=3)
    assert rounds() == [1, 2, 3, 4, 5] and checkpoints()[-1] == "round-000003"
    assert_same(outcome(fit(Ditto(), 6, "run", "last")), outcome(fit(Ditto(), 6, "whole", "last")))
    assert rounds() == [1, 2, 3, 4, 5, 6]


def test_a_callback_gets_its_state_back():
    class Counting(Callback):
        total = torch.zeros(())

        def on_round_end(self, trainer, metrics):
            self.total = self.total + metrics["round"]

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    fit(FedAvg(), 2, callbacks=Counting())
    fit(FedAvg(), 4, "run", "last", callbacks=(counting := Counting()))
    assert counting.total == 1 + 2 + 3 + 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm": FedAvg()}, "algorithm.class was 'Ditto' and is now 'FedAvg'"),
        ({"algorithm": Ditto(mu=0.5)}, "algorithm.mu was 1.0 and is now 0.5"),
        ({"model": Net(width=7)}, r"model.tensors was .*\[6, 4\].* and is now .*\[7, 4\]"),
        ({"model": Net(activation=nn.ReLU)}, "model.layers was 'Tanh' and is now 'ReLU'"),
        ({"data": federation(sizes=SIZES | {"a": 22, "b": 7})}, "partition.fingerprint was"),
        ({"seed": 1}, "seed was 0 and is now 1"),
    ],
)
def test_a_changed_run_is_refused_and_left_alone(change, message):
    fit(Ditto(), 1)
    before = contents("run")
    with pytest.raises(ValueError, match=message):
        fit(**{"algorithm": Ditto(), "ckpt_path": "last"} | change)
    assert contents("run") == before


def test_a_changed_step_size_is_reported():
    fit(Ditto(), 1)
    with pytest.warns(UserWarning, match="optimizer.lr was 0.05 and is now 0.01"):
        fit(Ditto(), 2, "run", "last", Net(lr=0.01))


def test_a_changed_schedule_is_reported_and_the_same_one_is_not(recwarn):
    class Steeper(Net):
        def configure_optimizers(self):
            (configured := super().configure_optimizers())["lr_scheduler"].gamma = 0.5
            return configured

    for max_rounds in (2, 4, 6):
        fit(Ditto(), max_rounds, "run", "last")
    assert not recwarn.list
    with pytest.warns(UserWarning, match="lr_scheduler.gamma was 0.9 and is now 0.5"):
        fit(Ditto(), 7, "run", "last", Steeper())


def test_a_setting_from_another_release_is_no_difference():
    simulation = fit(Ditto(), 1)._simulation
    saved = identify(simulation)
    saved["fixed"]["algorithm"]["since_removed"] = saved["fixed"]["algorithm"].pop("reducer")
    check_same_run(saved, simulation, training=True)
    saved["fixed"]["algorithm"]["mu"] = 2
    with pytest.raises(ValueError, match="mu was 2"):
        check_same_run(saved, simulation, training=True)


def test_a_run_branches_into_another_folder_with_its_best_round():
    best = After(1, lambda fitted: fitted.keep_as_best())
    fit(Ditto(), 3, "first", data=federation(val=False), callbacks=best)
    branch = fit(Ditto(), 5, "branch", "first", data=federation(val=False))
    shutil.rmtree("first")
    assert_same(outcome(branch), outcome(fit(Ditto(), 5, "whole", data=federation(val=False))))
    branch.test(ckpt_path="best", verbose=False)
    assert branch.current_round == 1


def test_going_back_in_the_same_folder_is_refused():
    fit(Ditto(), 3, checkpoint_every_n_rounds=1)
    with pytest.raises(FileExistsError, match="would overwrite the later rounds"):
        fit(Ditto(), 4, "run", Path("run/checkpoints/round-000002"))
    with pytest.warns(UserWarning, match="results are of round 3"):
        fit(Ditto(), 2, "run", "last")


def diverging():
    return Acting(3, lambda module: float("nan") if module.client_id == "c" else 1)


def test_a_diverged_client_is_named_and_reaches_nothing():
    fitted = trainer(6, participation=1)
    with pytest.raises(DivergenceError, match="In round 3, the update of client 'c'"):
        fitted.fit(diverging(), federation(), Ditto())
    expected = outcome(fit(Ditto(), 2, "two", participation=1))
    assert_same(outcome(fitted), expected)
    (loaded := trainer()).load(Net(), federation(), Ditto())
    assert_same(outcome(loaded), expected)


def test_a_skipped_client_is_recorded_through_a_resume(caplog):
    options = {"participation": 1, "on_divergence": "skip"}
    fit(Ditto(), 3, model=diverging(), **options)
    fitted = fit(Ditto(), 4, "run", "last", diverging(), **options)
    assert "In round 3, the update of client 'c' was not finite" in caplog.text
    assert [row["skipped_clients"] for row in rows("run/metrics.csv")] == ["0", "0", "1", "0"]
    assert [row["skipped_rounds"] for row in rows("run/clients.csv")] == ["", "", "3", "", ""]
    assert all(tensor.isfinite().all() for tensor in fitted.client_state_dict("c").values())
    assert summary()["round"] == 4
