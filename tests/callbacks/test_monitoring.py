import pytest
from torchmetrics import MeanMetric

from plfed.algorithms import FedAvg
from plfed.callbacks import Callback, EarlyStopping, ModelCheckpoint
from tests.runs.federation import Net, federation, fit, rounds, summary

VAL, TEST = [0.5, 0.9, 0.7, 0.8, 0.6, 0.95], [0.1, 0.2, 0.3, 0.9, 0.4, 0.5]
SCORE = "val/personal/score"


class Scripted(Net):
    """Validation peaks in round 2 and test in round 4, until round 6."""

    def configure_metrics(self):
        return {}

    def validation_step(self, batch, batch_idx):
        self.log("score", VAL[self.current_round - 1])

    def test_step(self, batch, batch_idx):
        self.log("score", TEST[self.current_round - 1])


def scripted(max_rounds, *arguments, **options):
    return fit(FedAvg(), max_rounds, *arguments, model=Scripted(), **options)


def test_the_reported_round_is_the_last_or_the_best_on_validation_never_the_best_on_test():
    fitted = scripted(5, callbacks=ModelCheckpoint(SCORE, "max"), test_last_n_rounds=5)
    assert fitted.test(verbose=False)["test/personal/score"] == pytest.approx(0.4)
    assert fitted.test(ckpt_path="best", verbose=False)["test/personal/score"] == pytest.approx(0.2)
    for folder, expected in (("run", (5, 0.4)), ("run/scores/round-000002", (2, 0.2))):
        assert (summary(folder)["round"], summary(folder)["test/personal/score"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("monitor", "choose"), [(None, max), ("val/global/loss", min), ("val/personal/accuracy_worst10", max)]
)
def test_best_follows_the_direction_of_its_score(monitor, choose):
    fitted = fit(FedAvg(), 5, callbacks=ModelCheckpoint(monitor) if monitor else None)
    expected = choose(fitted.history, key=lambda row: row[monitor or "val/personal/accuracy"])["round"]
    fitted.validate(ckpt_path="best", verbose=False)
    assert fitted.current_round == expected


@pytest.mark.parametrize(
    ("arguments", "every", "last"),
    [
        ({"patience": 2, "mode": "max"}, 1, 4),
        ({"patience": 4, "mode": "max"}, 1, 6),
        ({"patience": 1, "mode": "min"}, 1, 2),
        ({"patience": 2, "mode": "max", "min_delta": 0.5}, 1, 3),
        ({"patience": 1, "mode": "max"}, 2, 4),
    ],
)
def test_early_stopping_counts_validations(arguments, every, last):
    scripted(6, callbacks=EarlyStopping(SCORE, **arguments), check_val_every_n_rounds=every)
    assert rounds()[-1] == summary()["round"] == last


def test_early_stopping_keeps_its_count_and_its_decision_through_a_resume():
    for max_rounds, expected in ((3, 3), (6, 4), (6, 4)):
        stopping = EarlyStopping(SCORE, patience=2, mode="max")
        assert scripted(max_rounds, "run", "last", callbacks=stopping).current_round == expected


class Logs(Scripted):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def validation_step(self, batch, batch_idx):
        self.log(self.name, VAL[self.current_round - 1])


@pytest.mark.parametrize(("name", "last"), [("val_iou", 3), ("cherry_accuracy", 3), ("val/dice_loss", 2)])
def test_a_logged_name_is_monitored_in_the_direction_of_its_standard_score(name, last):
    assert fit(FedAvg(), 6, model=Logs(name), callbacks=EarlyStopping(name, patience=1)).current_round == last


@pytest.mark.parametrize("name", ["regret", "accuracy_drop", "neg_loss", "terrain"])
def test_another_scores_direction_is_never_guessed(name):
    with pytest.raises(ValueError, match=f"higher val/personal/{name} is better. Set `mode`"):
        fit(FedAvg(), 2, "stopped", model=Logs(name), callbacks=EarlyStopping(name))
    fitted = fit(FedAvg(), 2, model=Logs(name))
    with pytest.raises(FileNotFoundError):
        fitted.validate(ckpt_path="best")


def test_a_logged_metric_declares_its_direction():
    class Declared(Scripted):
        def __init__(self):
            super().__init__()
            self.cosy = MeanMetric()
            vars(self.cosy)["higher_is_better"] = True

        def validation_step(self, batch, batch_idx):
            self.cosy.update(VAL[self.current_round - 1])
            self.log("cosy", self.cosy)

    assert fit(FedAvg(), 6, model=Declared(), callbacks=EarlyStopping("cosy", patience=1)).current_round == 3


def test_what_cannot_be_monitored_is_refused():
    with pytest.raises(ValueError, match="selected on test data"):
        EarlyStopping("test/personal/accuracy")
    with pytest.raises(ValueError, match="needs validation scores"):
        fit(FedAvg(), data=federation(val=False), callbacks=EarlyStopping())
    with pytest.raises(ValueError, match="one best checkpoint"):
        fit(FedAvg(), callbacks=ModelCheckpoint(), enable_checkpointing=False)
    with pytest.raises(ValueError, match=r"no score 'val/acuracy'.*val/personal/accuracy"):
        fit(FedAvg(), callbacks=EarlyStopping("val/acuracy"))
    with pytest.raises(TypeError, match="not a callback"):
        fit(FedAvg(), callbacks=print)
    with pytest.raises(TypeError, match="on_round_ends"):
        type("Misspelt", (Callback,), {"on_round_ends": lambda *_: None})
