"""A site that only tests gets a new client's model, and a row of its own."""

import lightning
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

from plfed import FederatedDataModule, FederatedTrainer, algorithms
from plfed.export import export_models
from plfed.models import SplitModel
from plfed.privacy import ClientPrivacy
from plfed.study import compare
from tests.cluster.forks import Job
from tests.engine.support import Net, assert_close, datasets, fit, normed
from tests.lightning.test_own_batches import QUIET, Ranker
from tests.runs.federation import rows

pytestmark = pytest.mark.filterwarnings("ignore")
TRAIN, OUTSIDE = datasets((6, 12)), datasets((7,), seed=2)["c0"]


def federation(**options):
    test = {"external": DataLoader(OUTSIDE, 3), "c1": DataLoader(TRAIN["c1"], 3)}
    return FederatedDataModule.from_clients(TRAIN, test=test, batch_size=4, **options)


@pytest.mark.parametrize("name", ["FedAvg", "Ditto", "FedPer", "Local"])
def test_its_score_is_lightnings_for_the_servers_model_and_the_mean_of_the_rest(name):
    trainer = fit(SplitModel(Ranker(), head="net.2"), federation(), getattr(algorithms, name)(), run_dir="run")
    trainer.test(verbose=False)
    first, second = map(trainer.client_state_dict, TRAIN)
    expected = {key: (6 * first[key] + 12 * second[key]) / 18 for key in first} | trainer.global_state_dict()
    assert_close(trainer.client_state_dict("external"), expected)
    (module := Ranker()).load_state_dict(expected)
    (scores,) = lightning.Trainer(accelerator="cpu", **QUIET).test(module, DataLoader(OUTSIDE, 3), verbose=False)
    *_, row = rows("run/clients.csv")
    assert (row["client"], row["train_samples"]) == ("external", "0")
    assert float(row["test/personal/best"]) == pytest.approx(scores["best"], abs=1e-6)


def with_statistics(**options):
    torch.manual_seed(0)
    trainer = fit(Net(normed()), federation(folds=2), algorithms.FedBN(), test_last_n_rounds=1, **options)
    return trainer, (trainer.client_state_dict("external"), trainer.test(verbose=False))


def on_two_ranks():
    return with_statistics(devices=2)[1]


def test_it_is_the_same_on_two_ranks_and_in_an_export():
    trainer, expected = with_statistics()
    assert_close(Job(on_two_ranks, size=2).results()[1], expected)
    export_models(trainer, "models")
    assert_close(load_file("models/external.safetensors"), expected[0])


def test_a_study_scores_it():
    study = compare(
        Net(), federation(), [algorithms.Local(), algorithms.FedPer()], seeds=[0], output="study", max_rounds=1
    )
    assert set(study.clients["client"]) == {"c1", "external"}


@pytest.mark.parametrize(
    ("algorithm", "privacy", "cause"),
    [(algorithms.FedEM, None, "FedEM's have none"), (algorithms.FedPer, ClientPrivacy(epsilon=4), "privacy keeps")],
)
def test_where_there_is_no_such_model_that_is_said_before_training(algorithm, privacy, cause):
    trainer = FederatedTrainer(1, barebones=True, privacy=privacy)
    with pytest.raises(ValueError, match=f"'external' only tests.*{cause}"):
        trainer.fit(Net(), federation(), algorithm())
    assert trainer.current_round == 0


def test_a_data_module_with_a_test_loader_alone_is_such_a_site():
    class Outside(lightning.LightningDataModule):
        def test_dataloader(self):
            return DataLoader(OUTSIDE, 3)

    class Inside(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TRAIN["c0"], 3)

    trainer = fit(Net(), FederatedDataModule.from_datamodules({"in": Inside(), "out": Outside()}), algorithms.FedAvg())
    (module := Net()).load_state_dict(trainer.global_state_dict())
    expected = torch.nn.functional.cross_entropy(module(OUTSIDE.tensors[0]), OUTSIDE.tensors[1])
    assert trainer.test(verbose=False)["test/personal/loss"] == pytest.approx(expected.item())


def test_over_the_folds_each_sample_of_an_outside_site_is_tested_on_once():
    train, outside = (TensorDataset(torch.arange(size)[:, None].float(), torch.arange(size) % 2) for size in (6, 7))
    tested = []
    for fold in (1, 2, 3):
        data = FederatedDataModule.from_clients({"a": train}, test={"outside": outside}, folds=3, fold=fold)
        data.setup()
        tested += [int(inputs) for inputs, _ in data.clients.test["outside"]]
    assert sorted(tested) == list(range(7))
