import pytest
from lightning.fabric.loggers import CSVLogger
from lightning.pytorch import loggers

from plfed.algorithms import FedAvg
from tests.runs.federation import After, fit, rows


def scalars(folder, name):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return [(event.step, event.value) for event in events.EventAccumulator(folder).Reload().Scalars(name)]


def test_tensorboard_has_each_round_once_after_a_crash():
    pytest.importorskip("tensorboard")
    with pytest.raises(ZeroDivisionError):
        fit(FedAvg(), 5, logger=True, checkpoint_every_n_rounds=2, callbacks=After(4, lambda _: 1 / 0))
    fitted = fit(FedAvg(), 5, "run", "last", logger=True)
    accuracy = fitted.test(verbose=False)["test/personal/accuracy"]
    expected = [(row["round"], pytest.approx(row["train/loss"])) for row in fitted.history]
    assert len(expected) == 5 and scalars("run/tensorboard", "train/loss") == expected
    assert scalars("run/tensorboard", "test/personal/accuracy") == [(5, pytest.approx(accuracy))]


def test_a_tensorboard_logger_of_the_users_own():
    pytest.importorskip("tensorboard")
    fit(FedAvg(), 2, logger=[logger := loggers.TensorBoardLogger("logs")])
    assert [step for step, _ in scalars(logger.log_dir, "val/personal/accuracy")] == [1, 2]


@pytest.mark.filterwarnings("ignore:Experiment logs directory")
@pytest.mark.parametrize("kind", [CSVLogger, loggers.CSVLogger])
def test_a_csv_logger_keeps_its_history_through_a_resume(kind):
    fit(FedAvg(), 1, logger=(logger := kind("logs", version=0)))
    fit(FedAvg(), 2, "run", "last", logger=logger)
    assert [row["step"] for row in rows(f"{logger.log_dir}/metrics.csv")] == ["1", "2"]
    fitted = fit(FedAvg(), 3, "run", "last", logger=kind("logs", version=0))
    logged = [float(row["train/loss"]) for row in rows(f"{logger.log_dir}/metrics.csv")]
    assert logged == [row["train/loss"] for row in fitted.history]


def test_a_wrong_logger_is_refused():
    with pytest.raises(TypeError, match="Give Lightning loggers"):
        fit(FedAvg(), logger="tensorboard")
    with pytest.raises(ValueError, match="would replace the run's own"):
        fit(FedAvg(), logger=CSVLogger("run", name="", version=""))
