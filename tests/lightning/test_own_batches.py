"""A loader's batches are its own, in training and in scoring, and across a resume."""

import random
from copy import deepcopy
from itertools import chain, cycle, islice
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedAvg, Local
from plfed.models import MLP, SplitModel
from plfed.runs.migration import Migration
from tests.engine.support import assert_close, datasets, fit, models
from tests.runs.federation import rows

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Ranker(lightning.LightningModule):
    """Its score depends on which samples share a batch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def train_dataloader(self):
        if hasattr(self.loader.sampler, "set_epoch"):
            self.loader.sampler.set_epoch(self.current_epoch)
        return self.loader

    def test_step(self, batch, index):
        self.log("best", self.net(batch[0]).max(), batch_size=len(batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Centring(DataLoader):
    def __iter__(self):
        for inputs, labels in super().__iter__():
            yield (inputs - inputs.mean(0)) * self.gain, labels


def centring(dataset, gain, **options):
    loader = Centring(dataset, **options)
    loader.gain = gain
    return loader


class EasyFirst(Sampler):
    """Keeps to the first rows for two epochs."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(len(self)))

    def __len__(self):
        return 4 if self.epoch < 2 else 12


class Rotating(Sampler):
    start = 0

    def __iter__(self):
        self.start += 5
        return iter([(self.start + row) % 12 for row in range(12)])


LOADERS = {
    "subclass": lambda own, k: (centring(own, k, batch_size=5), centring(own, k, batch_size=4)),
    "curriculum": lambda own, k: (DataLoader(own, 3, sampler=EasyFirst()), DataLoader(deepcopy(own), 2 + k)),
    "sampler with a memory": lambda own, k: (
        DataLoader(own, 5, sampler=Rotating()),
        DataLoader(own, 5, drop_last=True),
    ),
    "queries": lambda own, k: (DataLoader(own, 5), DataLoader(own, batch_sampler=[[0, 7, 9], [k + 1, 0], [11]])),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_two_clients_that_are_resumed_equal_two_lightning_runs(kind):
    def loaders():
        pairs = {c: LOADERS[kind](own, k) for k, (c, own) in enumerate(datasets((12, 12)).items(), 1)}
        return ({c: pair[split] for c, pair in pairs.items()} for split in (0, 1))

    for rounds in (2, 3):
        train, test = loaders()
        options = {"run_dir": "run", "accelerator": "cpu", "enable_progress_bar": False}
        trainer, data = FederatedTrainer(rounds, **options), FederatedDataModule.from_clients(train, test=test)
        trainer.fit(SplitModel(Ranker()), data, Local(), ckpt_path="last")
    trainer.test(verbose=False)
    scores = {row["client"]: float(row["test/personal/best"]) for row in rows("run/clients.csv")}
    for client, train, test in zip(scores, *(split.values() for split in loaders()), strict=True):
        # Lightning takes a loader's length before it sets the epoch, and only if it reloads.
        reloads, module = int(kind == "curriculum"), Ranker()
        plain = lightning.Trainer(max_epochs=3, accelerator="cpu", reload_dataloaders_every_n_epochs=reloads, **QUIET)
        module.loader = train
        plain.fit(module)
        assert_close(trainer.client_state_dict(client), dict(module.state_dict()), 1e-9)
        assert scores[client] == pytest.approx(plain.test(module, test, verbose=False)[0]["best"], abs=1e-6)


class Endless(DataLoader):
    def __iter__(self):
        return cycle(super().__iter__())


class Shortened(DataLoader):
    def __iter__(self):
        return islice(super().__iter__(), 4)


class Numbering(DataLoader):
    def __iter__(self):
        return ((inputs + number, labels) for number, (inputs, labels) in enumerate(super().__iter__()))


@pytest.mark.parametrize("kind", [Endless, Shortened, Numbering])
def test_a_subclass_that_does_more_than_change_each_batch_is_refused_by_name(kind):
    with pytest.raises(TypeError, match=f"The {kind.__name__} of client 'a' does more in `__iter__`"):
        FederatedDataModule.from_clients({"a": kind(datasets((12,))["c0"], 2)})


SHARED = np.random.default_rng(0)


class Noisy(Dataset):
    """Draws from every kind of generator: its own, a transform's, a module's and the global ones."""

    def __init__(self):
        own, self.numpy, self.torch = random.Random(0), np.random.RandomState(0), torch.Generator()
        self.transforms = [lambda: own.random(), lambda: random.random() + np.random.rand() + torch.rand(()).item()]

    def __len__(self):
        return 8

    def __getitem__(self, row):
        draws = [self.numpy.rand(), SHARED.random(), torch.rand((), generator=self.torch).item()]
        return torch.tensor([*draws, sum(own() for own in self.transforms)], dtype=torch.float64), row % 3


def test_a_dataset_with_generators_of_its_own_resumes_exactly_and_draws_anew_each_round():
    def train(folder, *stops):
        for rounds in stops:
            trainer = FederatedTrainer(rounds, run_dir=folder, enable_progress_bar=False, executor="loop")
            data = FederatedDataModule.from_clients({"a": Noisy(), "b": Noisy()}, transform=note)
            trainer.fit(SplitModel(Ranker()), data, FedAvg(), ckpt_path="last")
        return models(trainer)

    seen = []
    note = lambda inputs: seen.append(inputs) or inputs  # noqa: E731
    whole = train("whole", 3)
    assert len(torch.cat(seen[-6:]).unique()) == 3 * 2 * 8 * 4
    assert_close(train("broken", 1, 3), whole, 0)


def test_classes_that_clients_number_differently_are_matched_by_name():
    colours = {"cherry": (230, 0, 0), "lime": (0, 230, 0), "plum": (0, 0, 230)}
    for site, fruit in chain((("market", own) for own in colours), [("stall", "lime"), ("stall", "plum")]):
        Path(site, fruit).mkdir(parents=True)
        Image.new("RGB", (1, 1), colours[fruit]).save(Path(site, fruit, "0.png"))
    sites = {site: ImageFolder(site, ToTensor()) for site in ("market", "stall")}
    data = FederatedDataModule.from_clients(
        {"market": sites["market"], "stall": DataLoader(sites["stall"], 1)}, test=sites
    )
    assert data.info.class_names == tuple(colours)
    for dataset in (*data.clients.train.values(), *data.clients.test.values()):
        assert all(dataset[row][0].argmax() == dataset[row][1] for row in range(len(dataset)))
    assert fit(MLP(lr=0.5), data, FedAvg(), 30).test(verbose=False)["test/personal/accuracy"] == 1
    Migration(1).attributes(stored := FederatedDataModule.from_clients(sites))
    stored.setup()
    assert [label for _, label in stored.clients.train["stall"]] == [0, 1]
