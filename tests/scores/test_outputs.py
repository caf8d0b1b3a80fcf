"""plfed finds the prediction within an output, and what it means, for scores and for ``predict`` alike."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import StackDataset, TensorDataset
from torchmetrics import classification as tc

from plfed import ClientModule
from plfed.export import export_models
from plfed.metrics import metrics_by_name
from plfed.models import SplitModel
from plfed.scoring.output_formats import prediction_format
from tests.scores.modules import make
from tests.scores.support import Echo, scored, untrained

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = torch.arange(24) % 3
HOT, SEVERAL, ONE = F.one_hot(Y).double(), (X.roll(1, 0) > 0).double(), (Y == 1).double()
RIGHT = (X.argmax(1) == Y).double().mean().item()
RIGHT_OF_SEVERAL, RIGHT_OF_ONE = (
    ((X > 0) == SEVERAL).double().mean().item(),
    ((X[:, 0] > 0) == ONE).double().mean().item(),
)
BCE, CE = F.binary_cross_entropy_with_logits, F.cross_entropy

OUTPUTS = {
    "features first": (lambda z: (-z, z), lambda o, t: CE(o[1], t), Y, RIGHT),
    "an auxiliary head": (lambda z: {"out": z, "aux": -z}, lambda o, t: CE(o["aux"], t) + CE(o["out"], t), Y, RIGHT),
    "log-probabilities": (lambda z: z.log_softmax(1), F.nll_loss, Y, RIGHT),
    "a mixture of softmaxes": (lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2, F.binary_cross_entropy, HOT, RIGHT),
    "soft labels": (None, CE, 0.7 * HOT + 0.1, RIGHT),
    "one against the rest": (None, BCE, HOT, RIGHT),
    "squared error on one-hot": (None, F.mse_loss, HOT, RIGHT),
    "several labels": (None, BCE, SEVERAL, RIGHT_OF_SEVERAL),
    "several sigmoids": (torch.sigmoid, F.binary_cross_entropy, SEVERAL, RIGHT_OF_SEVERAL),
    "a sigmoid": (lambda z: z[:, 0].sigmoid(), F.binary_cross_entropy, ONE, RIGHT_OF_ONE),
    "a Brier score": (lambda z: z[:, 0].sigmoid(), F.mse_loss, ONE, RIGHT_OF_ONE),
    "a loss by hand": (lambda z: z[:, 0], lambda o, t: (F.softplus(o) - t * o).mean(), ONE, RIGHT_OF_ONE),
    "logits within [0, 1]": (lambda z: 0.5 + z[:, 0] / 10, BCE, ONE, 1 / 3),
    "a regression on 0 and 1": (lambda z: z[:, 0], F.mse_loss, ONE, None),
    "an autoencoder": (lambda z: (z, z[:, :2]), lambda o, t: F.mse_loss(o[0], t), X, None),
}


def halves(*columns):
    return {"a": TensorDataset(*(c[:12] for c in columns)), "b": TensorDataset(*(c[12:] for c in columns))}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", OUTPUTS)
def test_accuracy_reads_the_output_as_the_loss_does(name):
    finish, loss, targets, expected = OUTPUTS[name]
    overall, _ = scored(untrained(Echo(3, None, loss, finish), halves(X, targets)))
    assert overall.get("accuracy") == pytest.approx(expected)


def test_output_kind_overrides_what_plfed_would_find():
    model = Echo(3, None, BCE, lambda z: 0.5 + z[:, 0] / 10)
    model.output_kind = "probabilities"
    assert scored(untrained(model, halves(X, ONE)))[0]["accuracy"] == pytest.approx(RIGHT_OF_ONE)
    model = Echo(3, None, BCE)
    model.output_kind = "multilabel_logits"
    assert scored(untrained(model, halves(X, HOT)))[0]["accuracy"] == ((X > 0) == HOT).double().mean()


@pytest.mark.parametrize("classes_last", [False, True])
def test_a_sequence_as_long_as_there_are_classes_with_an_ignored_label(classes_last):
    logits, labels = X.view(8, 3, 3), Y.view(8, 3).roll(1, 1)
    model = Echo(3, None, lambda o, t: CE(o.mT if classes_last else o, t, ignore_index=0))
    sites = {"a": TensorDataset(logits[:4], labels[:4]), "b": TensorDataset(logits[4:], labels[4:])}
    expected = (logits.argmax(2 if classes_last else 1) == labels)[labels != 0].double().mean()
    assert scored(untrained(model, sites))[0]["accuracy"] == expected


@pytest.mark.parametrize(
    ("model", "targets", "message"),
    [
        (Echo(3, None, BCE), X.sigmoid(), "There is no accuracy"),
        (Echo(3, None, lambda o, t: o.sum(), lambda z: z.T), Y, "There is no accuracy"),
        (Echo(3), SEVERAL.long(), "There is no accuracy"),
        (Echo(3, {"curve": tc.MulticlassROC(3)}), Y, "curve is not a number"),
    ],
)
def test_a_score_that_cannot_be_had_is_absent_and_explained(model, targets, message):
    with pytest.warns(UserWarning, match=message):
        overall, rows = scored(untrained(model, halves(X, targets)))
    assert "accuracy" not in overall and rows["a"].keys() == {"loss"}


def test_a_step_that_returns_its_output_is_tried_without_a_trace():
    class Own(Echo):
        def on_test_epoch_start(self):
            self.seen = []

        def test_step(self, batch, batch_idx):
            self.seen.append(len(batch[1]))
            return {"output": self(batch[0])[:, 0].sigmoid(), "target": batch[1]}

        def on_test_epoch_end(self):
            self.log("seen", sum(self.seen))

    overall, rows = scored(untrained(Own(3), halves(X, ONE)))
    assert [overall["accuracy"], overall["seen"], rows["a"]["seen"]] == [pytest.approx(RIGHT_OF_ONE), 24, 12]


def test_metrics_by_name_score_a_wrapped_module_whose_step_returns_nothing():
    module, _ = make("Reductions", wrapped=True)
    sites = {"a": module.samples(9, 0), "b": module.samples(6, 1)}
    overall, _ = scored(untrained(SplitModel(module, "head", metrics=["accuracy"]), sites))
    hits = torch.cat([module(data.tensors[0]).argmax(1) == data.tensors[1] for data in sites.values()])
    assert overall["accuracy"] == hits.double().mean()


@pytest.mark.filterwarnings("ignore:Some test scores")
def test_one_clients_broken_outputs_reach_no_other_clients_score():
    inputs = X.clone()
    inputs[0] = torch.nan
    metrics = metrics_by_name(["auroc", "average_precision"])
    (overall, rows), (_, clean) = (scored(untrained(Echo(3, metrics), halves(x, Y))) for x in (inputs, X))
    assert rows["b"] == clean["b"] and rows["a"].keys() == {"loss"}
    assert math.isnan(overall["loss_worst10"]) and "auroc" not in overall


def test_predictions_are_read_as_predict_step_gives_them():
    class Predicts(Echo):
        def predict_step(self, batch, batch_idx=0):
            return self(batch[0]).softmax(1)

    for model in (Echo(3), Predicts(3), Echo(3, None, lambda o, t: CE(o[1], t), lambda z: (-z, z))):
        trainer = untrained(model, halves(X, Y))
        form = prediction_format(trainer.client_models().simulation)
        torch.testing.assert_close(form.to_probabilities(trainer.predict("a", TensorDataset(X))), X.softmax(1))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(3, 3).double()

    def forward(self, left, right):
        return self.out(left - 2 * right)


@pytest.mark.parametrize("named", [False, True])
def test_two_unlabelled_inputs_are_both_inputs(named):
    def dataset(**columns):
        return StackDataset(**columns) if named else TensorDataset(*columns.values())

    labelled = dataset(left=X, right=HOT, label=Y)
    trainer = untrained(SplitModel(network := Pair()), {"a": labelled})
    for inputs in (dataset(left=X, right=HOT), labelled):
        torch.testing.assert_close(trainer.predict("a", inputs), network(X, HOT))


def test_a_detector_predicts_boxes_for_each_image_and_is_exported():
    module, model = make("Detector", wrapped=True)
    module.forward, samples = module.head, module.samples(5, 0)
    trainer = untrained(model, {"a": samples}, collate_fn=module.collate_fn)
    torch.testing.assert_close(trainer.predict("a", samples), module.eval()([image for image, _ in samples]))
    assert export_models(trainer, "models")["a"].is_file()


def test_the_data_is_described_by_the_models_own_split_batch():
    class Reconstructs(ClientModule):
        def build(self, info):
            self.body, self.head = nn.Linear(*info.input_shape, 2), nn.Linear(2, info.num_targets)

        def split_batch(self, batch):
            return batch, batch[:, 1:]

        def loss(self, output, target):
            return F.mse_loss(output, target)

    trainer = untrained(Reconstructs(), {"a": X})
    assert trainer.client_state_dict("a")["head.weight"].shape == (2, 2)
    assert export_models(trainer, "models")["a"].is_file()
