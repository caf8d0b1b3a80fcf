"""Ready models take metrics by name, class weights, labels in any form and starting weights."""

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.metrics import average_precision_score, f1_score
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule
from plfed.algorithms import FedAvg, FedPer, Local
from plfed.export import export_models
from plfed.models import CNN, LSTM, MLP, GaussianModel, Linear, SplitModel, TorchvisionModel
from tests.engine.support import assert_close, fit

X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long() + (X[:, 0] > 1)
READY = {
    "Linear": (Linear, X),
    "MLP": (MLP, X),
    "CNN": (lambda **options: CNN([2], [4], **options), X.view(-1, 1, 2, 2)),
    "LSTM": (lambda **options: LSTM(4, 4, vocab_size=9, **options), (X > 0).long() + torch.arange(1, 8, 2)),
    "GaussianModel": (GaussianModel, X),
    "SplitModel": (lambda **options: SplitModel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), "1", **options), X),
    "TorchvisionModel": (lambda **options: TorchvisionModel("shufflenet_v2_x0_5", **options), X.view(-1, 1, 2, 2)),
}


def clients(targets, inputs=X, **options):
    sites = {"a": TensorDataset(inputs[:40], targets[:40]), "b": TensorDataset(inputs[40:], targets[40:])}
    return FederatedDataModule.from_clients(sites, test=sites, batch_size=20, **options)


@pytest.mark.parametrize("name", READY)
def test_every_ready_model_takes_metrics_class_weights_and_starting_weights(name):
    make, inputs = READY[name]
    model = make(metrics=["f1", "auroc"], class_weights="balanced")
    trainer = fit(model, clients(Y, inputs), FedAvg(), 0)
    assert {key.split("/")[2].split("_")[0] for key in trainer.test(verbose=False)} == {"f1", "auroc", "loss"}
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=Y.numpy()), dtype=torch.float32)
    assert model.loss(X[:, :3], Y).item() == pytest.approx(F.cross_entropy(X[:, :3], Y, weights).item())
    safetensors.torch.save_file(stored := trainer.client_state_dict("a"), "start.safetensors")
    again = fit(make(weights="start.safetensors"), clients(Y, inputs), FedAvg(), 0, seed=1)
    assert_close(again.client_state_dict("b"), stored, 0)


@pytest.mark.parametrize("name", list(READY)[:-1])
def test_every_ready_model_takes_several_labels(name):
    (make, inputs), labels = READY[name], X[:, :3] > 0.5
    model = make(class_weights="balanced")
    assert "test/personal/accuracy" in fit(model, clients(labels, inputs), FedAvg(), 1).test(verbose=False)
    ratio = (~labels).sum(0) / labels.sum(0)
    expected = F.binary_cross_entropy_with_logits(X[:, 1:], labels.float(), pos_weight=ratio)
    assert model.loss(X[:, 1:], labels).item() == pytest.approx(expected.item())


@pytest.mark.parametrize(
    "labels",
    [Y.int(), Y.to(torch.int8), Y.byte(), Y.short()[:, None], F.one_hot(Y), F.one_hot(Y).bool(), torch.eye(3)[Y]],
)
def test_labels_in_any_form_train_and_score_as_class_indices_do(labels):
    def scores(targets):
        model = MLP([5], metrics="accuracy,f1,auroc,ece")
        return fit(model, clients(targets), FedPer(), precision="64-true").test(verbose=False)

    assert scores(labels) == pytest.approx(scores(Y), abs=1e-12)


def test_columns_of_0_and_1_are_numbers_on_request_and_one_column_is_classes_on_request():
    def scored(model, targets):
        return {key.split("/")[2].split("_")[0] for key in fit(model, clients(targets), Local(), 1).test(verbose=False)}

    several, single = (X[:, :3] > 0).float(), (X[:, 0] > 0).float()
    assert scored(Linear(), several) == {"loss", "accuracy"}
    assert scored(Linear(num_targets=3), several) == scored(Linear(), single) == {"loss", "rmse", "mae"}
    assert scored(Linear(metrics=["r2"]), several) == {"loss", "r2"}
    assert scored(Linear(metrics=["auroc"]), single) == {"loss", "auroc"}


def test_class_weights_by_name_and_as_a_list():
    data = clients(Y)
    data.class_names = ("low", "mid", "high")
    for given in ({"high": 5}, [1, 1, 5]):
        (model := Linear(class_weights=given)).build(data.info)
        assert model.loss(X[:, :3], Y) == F.cross_entropy(X[:, :3], Y, torch.tensor([1.0, 1, 5]))
        assert model.state_dict().keys() == {"head.0.weight", "head.0.bias"}


@pytest.mark.parametrize(("given", "positive"), [(None, 1), ("sick", 0)])
def test_f1_and_average_precision_describe_the_positive_class(given, positive, caplog):
    labels = (X[:, 0] < 0.5).long()
    (data := clients(labels)).class_names = ("sick", "well")
    trainer = fit(Linear(metrics=["f1", "average_precision"], positive_class=given), data, FedAvg(), 1)
    scores, chances = trainer.test(verbose=False), trainer.predict("a", TensorDataset(X)).softmax(1)
    assert scores["test/personal/f1"] == pytest.approx(f1_score(labels, chances.argmax(1), pos_label=positive))
    expected = average_precision_score(labels, chances[:, positive], pos_label=positive)
    assert scores["test/personal/average_precision"] == pytest.approx(expected)
    assert ("is 'well'" in caplog.text) == (given is None)


@pytest.mark.parametrize("compact", [False, True])
def test_a_model_starts_from_an_export(compact):
    trainer = fit(MLP([5]), clients(Y), FedPer())
    export_models(trainer, "export", compact=compact)
    own = fit(MLP([5], weights="export/b.safetensors"), clients(Y), FedAvg(), 0)
    assert_close(own.client_state_dict("a"), trainer.client_state_dict("b"), 0)
    shared = fit(MLP([5], weights="export"), clients(Y.clamp(max=1)), FedPer(), 0)
    assert_close(shared.global_state_dict(), trainer.global_state_dict(), 0)
    with pytest.raises(ValueError, match=r"another shape for, body\.1\.weight"):
        fit(MLP([6], weights="export"), clients(Y), FedAvg(), 0)


@pytest.mark.parametrize(
    ("options", "targets", "message"),
    [
        ({"metrics": ["auc"]}, Y, "Choose one of: accuracy"),
        ({"metrics": ["rmse"]}, Y, "targets are classes"),
        ({"metrics": ["f1"]}, X[:, 0], "targets are numbers"),
        ({"class_weights": "balanced"}, X[:, 0], "weighs classes"),
        ({"class_weights": "auto"}, Y, "Give `balanced`"),
        ({"class_weights": [1, 2]}, Y, "each of the 3 classes"),
        ({"class_weights": [1, 0, 2]}, Y, r"class_weights\[1\]"),
        ({"class_weights": {"cat": 2}}, Y, "'cat', which is no class"),
        ({"multilabel": True}, Y, "other than 0 and 1"),
        ({"positive_class": 2}, Y, "one of two classes"),
        ({"positive_class": "yes"}, Y > 0, "Choose one of: 0, 1"),
        ({"weights": "."}, Y, "no export"),
    ],
)
def test_options_that_do_not_fit_are_refused_before_training(options, targets, message):
    with pytest.raises(ValueError, match=message):
        Linear(**options).build(clients(targets).info)
