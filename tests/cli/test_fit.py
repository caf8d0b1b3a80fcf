import shutil
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from tests.cli.helpers import TABLE, TINY, config, rows, run, scores, summary, write_visits

OWN = "--model tests.cli.own.OwnNet --data tests.cli.own.OwnData --trainer.enable_progress_bar false"


def test_the_defaults_are_fedrep_on_the_digits(capsys):
    cli = run("fit --trainer.max_rounds 1")
    assert isinstance(cli, LightningCLI)
    assert [type(part).__name__ for part in (cli.model, cli.datamodule, cli.algorithm)] == ["MLP", "Digits", "FedRep"]
    (folder,) = Path("runs").iterdir()
    assert f"{summary(folder)['test/personal/accuracy']:.4f}" in capsys.readouterr().out
    assert sum(int(row["samples"]) for row in rows(folder / "classes.csv")) == sum(
        int(row["train_samples"]) for row in rows(folder / "clients.csv")
    )


def test_a_moved_run_gives_its_scores_from_another_working_folder(monkeypatch):
    write_visits("visits.csv")
    fitted = run(f"fit {TABLE} --data.val_fraction 0.2 --trainer.run_dir a").scores
    Path("elsewhere").mkdir()
    shutil.move("a", "elsewhere/b")
    monkeypatch.chdir("elsewhere")
    reopened = run("test --config b/config.yaml --ckpt_path last").scores | run("validate --config b").scores
    assert reopened == fitted
    assert run("test --ckpt_path b").scores.items() <= fitted.items()
    history = [float(row["val/personal/accuracy"]) for row in rows("b/metrics.csv")]
    assert run("validate --config b --ckpt_path best").scores["val/personal/accuracy"] == max(history)


def test_a_saved_config_repeats_the_run_and_extends_it():
    run(f"fit {TINY} --algorithm Ditto --trainer.max_rounds 3 --trainer.run_dir whole")
    run("fit --config whole/config.yaml --trainer.max_rounds 1 --trainer.run_dir parts")
    run("fit --config parts/config.yaml --ckpt_path last --trainer.max_rounds 3")
    assert scores("parts") == scores("whole")
    assert config("parts") == config("whole")


@pytest.mark.parametrize("only_config", [False, True])
def test_a_run_that_stopped_before_its_first_round_starts_afresh_in_its_folder(only_config):
    Path("trouble").touch()
    with pytest.raises(RuntimeError, match="on fire"):
        run(f"fit {TINY} --trainer.callbacks tests.cli.own.Accident --trainer.run_dir a")
    Path("trouble").unlink()
    if only_config:
        Path("a/metrics.csv").unlink()
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        run("test --config a/config.yaml --trust_code true")
    run("fit --config a/config.yaml --ckpt_path last --trust_code true")
    assert summary("a")["round"] == 2
    assert not Path("runs").exists()


def test_the_seed_governs_weights_that_a_constructor_makes():
    def weights(seed, noise):
        torch.manual_seed(noise)
        return run(f"fit {OWN} --trainer.max_rounds 0 --trainer.seed {seed}").model.head.weight

    assert torch.equal(weights(1, noise=5), weights(1, noise=6))
    assert not torch.equal(weights(1, noise=5), weights(2, noise=5))


def test_own_model_data_and_algorithm_pair():
    cli = run(
        f"fit {OWN} --model.width 7 --data.size 9 --algorithm Algorithm --algorithm.callback tests.cli.own.OwnClient "
        "--algorithm.callback.step 0.5 --algorithm.aggregator tests.cli.own.OwnServer --trainer.max_rounds 4 "
        "--trainer.run_dir a"
    )
    torch.testing.assert_close(cli.trainer.global_state_dict()["head.weight"], cli.model.head.weight + 4 * 0.5)
    assert cli.model.head.in_features == 7
    assert [row["train_samples"] for row in rows("a/clients.csv")] == ["9", "9"]
    assert run("test --config a --trust_code true").scores == cli.scores


def test_optimizer_schedule_and_no_decay_follow_the_formula():
    """With full batches, Local is gradient descent: w -= lr (g + decay w), and a bias is not decayed."""
    cli = run(
        f"fit {OWN} --algorithm Local --data.batch_size null --trainer.max_rounds 2 --optimizer SGD --optimizer.lr 0.4 "
        "--optimizer.weight_decay 1e-1 --no_decay [bias] --lr_scheduler StepLR --lr_scheduler.step_size 1 "
        "--lr_scheduler.gamma 0.5"
    )
    model, (inputs, targets) = cli.model, cli.datamodule.clients.train["a"].tensors
    for lr in (0.4, 0.2):
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        for (name, param), grad in zip(
            model.named_parameters(), torch.autograd.grad(loss, list(model.parameters())), strict=True
        ):
            param.data -= lr * (grad + (0 if "bias" in name else 0.1) * param.data)
    torch.testing.assert_close(cli.trainer.client_state_dict("a"), model.state_dict())


def test_reduce_on_plateau_by_its_short_name():
    """No round improves by the threshold, so the third has a rate of nearly zero and its loss recurs in the fourth."""
    run(
        f"fit {OWN} --algorithm Local --data.batch_size null --trainer.max_rounds 4 --trainer.run_dir a "
        "--lr_scheduler ReduceLROnPlateau --lr_scheduler.patience 0 --lr_scheduler.threshold 0.9 "
        "--lr_scheduler.factor 1e-9"
    )
    losses = [float(row["train/loss"]) for row in rows("a/metrics.csv")]
    assert losses[0] > losses[1] > losses[2] + 1e-4
    assert losses[3] == pytest.approx(losses[2], abs=1e-7)


def test_a_deprecation_in_the_users_own_code_is_shown():
    with pytest.warns(DeprecationWarning, match="AgeingNet is going away"):
        run("partition --model tests.cli.own.AgeingNet --data tests.cli.own.OwnData")


def test_partition_trains_nothing(capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run("partition --data.partition Dirichlet --data.partition.num_clients 7")
    assert "7 clients hold" in capsys.readouterr().out
    assert not Path("runs").exists()
    assert not [warning for warning in caught if "Jsonargparse" in warning.category.__name__]
