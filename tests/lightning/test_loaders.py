"""Clients that are given as DataLoaders or LightningDataModules get the batches that those describe."""

from collections import Counter, defaultdict
from types import SimpleNamespace

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Sampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    random_split,
)

from plfed import FederatedDataModule
from plfed.algorithms import FedAvg, FedRep
from tests.engine.support import Net, assert_close, datasets, fit, models

ROWS = TensorDataset(torch.arange(20.0)[:, None], torch.arange(20) % 3)


class Records(Net):
    """Notes the rows of each batch, which are its inputs."""

    def __init__(self):
        super().__init__(nn.Linear(1, 6))
        type(self).trained, type(self).scored = defaultdict(list), defaultdict(list)

    def training_step(self, batch, batch_idx):
        self.trained[self.client_id].append(batch[0][:, 0].long().tolist())
        return 0 * super().training_step(batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self.scored[self.client_id].append(batch[0][:, 0].long().tolist())
        return super().test_step(batch, batch_idx)


def record(data, algorithm=None, rounds=1):
    trainer = fit(model := Records(), data, algorithm or FedAvg(), rounds, executor="loop")
    if data.clients.test:
        trainer.test(verbose=False)
    return SimpleNamespace(trained=model.trained, scored=model.scored)


def test_shuffling_loaders_are_their_datasets():
    model, clients = Net(), datasets()
    loaders = {client: DataLoader(own, 4, shuffle=True) for client, own in clients.items()}
    given = [FederatedDataModule.from_clients(loaders), FederatedDataModule.from_clients(clients, batch_size=4)]
    assert_close(*(models(fit(model, data, FedAvg())) for data in given), 0)


def test_each_client_has_its_own_batch_size_order_and_last_batch():
    loaders = {"a": DataLoader(ROWS, 8), "b": DataLoader(ROWS, 6, shuffle=True, drop_last=True)}
    trained = record(FederatedDataModule.from_clients(loaders)).trained
    assert trained["a"] == [list(range(8)), list(range(8, 16)), list(range(16, 20))]
    assert list(map(len, trained["b"])) == [6, 6, 6] and len({row for own in trained["b"] for row in own}) == 18
    steps = record(FederatedDataModule.from_clients(loaders), FedAvg(steps=3)).trained
    assert steps["a"] == [list(range(8)), list(range(8, 16)), list(range(8))]


def test_loaders_of_different_batch_sizes_are_batched_exactly():
    sizes = zip(datasets().items(), (2, 4, 4, 4, 5), strict=True)
    model, data = Net(), FederatedDataModule.from_clients({c: DataLoader(own, size) for (c, own), size in sizes})
    assert_close(*(models(fit(model, data, FedRep(), executor=name)) for name in ("batched", "loop")))


class Backwards(Sampler):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return reversed(self.rows)


def test_samplers_that_share_a_dataset_keep_to_their_own_rows():
    train = {
        "a": DataLoader(ROWS, 3, sampler=SubsetRandomSampler([0, 1, 2, 3])),
        "b": DataLoader(ROWS, 2, sampler=Backwards([4, 5, 6])),
    }
    test = {"a": DataLoader(ROWS, 2, sampler=[10, 11, 12])}
    model = record(data := FederatedDataModule.from_clients(train, test=test))
    assert {client: len(own) for client, own in data.clients.train.items()} == {"a": 4, "b": 3}
    assert sorted(row for batch in model.trained["a"] for row in batch) == [0, 1, 2, 3]
    assert model.trained["b"] == [[6, 5], [4]] and model.scored["a"][0] + model.scored["a"][-1] == [10, 11, 12]


def test_a_weighted_sampler_follows_the_seed_and_never_draws_validation_rows():
    def run():
        sampler = WeightedRandomSampler([9.0] * 10 + [1.0] * 10, 400, generator=torch.Generator())
        data = FederatedDataModule.from_clients({"a": DataLoader(ROWS, 400, sampler=sampler)}, val_fraction=0.2)
        return record(data, rounds=2).trained["a"], {int(x) for x, _ in data.clients.val["a"]}

    (first, second), held = run()
    counts = Counter(row < 10 for row in first + second)
    assert first != second and run()[0] == [first, second]
    assert counts[True] > 4 * counts[False] and len(held) == 4 and not held & {*first, *second}


def test_each_loader_collates_for_itself():
    def shifted(shift):
        return lambda samples: [(batch := default_collate(samples))[0] + shift, batch[1]]

    train = {"a": DataLoader(ROWS, 20, collate_fn=shifted(100)), "b": DataLoader(ROWS, 20, collate_fn=shifted(200))}
    model = record(FederatedDataModule.from_clients(train, test={"a": DataLoader(ROWS, 20)}))
    assert (model.trained["a"][0][0], model.trained["b"][0][0], max(model.scored["a"][0])) == (100, 200, 19)


class Site(lightning.LightningDataModule):
    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def prepare_data(self):
        self.rows = ROWS

    def setup(self, stage):
        self.train, self.test = random_split(self.rows, [15, 5])

    def train_dataloader(self):
        return DataLoader(self.train, 15, shuffle=True)

    def test_dataloader(self):
        return [DataLoader(self.test, 5)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + self.offset, batch[1]


def test_a_data_module_for_each_client_is_set_up_once_for_all_its_splits():
    model = record(FederatedDataModule.from_datamodules({"a": Site(100), "b": Site(200)}))
    for client, offset in (("a", 100), ("b", 200)):
        assert sorted({*model.trained[client][0], *model.scored[client][0]}) == list(range(offset, offset + 20))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)

    def __len__(self):
        return 20


class Draws(Sampler):
    def __iter__(self):
        return iter(torch.randint(20, (5,)).tolist())


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (Stream(), ROWS, "'a' has an IterableDataset"),
        (ROWS, DataLoader(Stream()), "'a' has an IterableDataset"),
        (DataLoader(ROWS, None), ROWS, "batch_size=None"),
        (DataLoader(ROWS, sampler=Draws()), DataLoader(ROWS), "unclear which are the client's"),
    ],
)
def test_what_cannot_be_a_clients_data_is_refused_by_name(train, test, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FederatedDataModule.from_clients({"a": train}, test={"a": test})


def test_setup_sees_each_clients_own_data_module():
    class Own(Records):
        def setup(self, stage):
            self.offset = self.trainer.datamodule.offset

        def training_step(self, batch, batch_idx):
            if self.current_round:  # The trial before the first round is no client's.
                seen[self.client_id] = self.offset
            return super().training_step(batch, batch_idx)

    seen = {}
    fit(Own(), FederatedDataModule.from_datamodules({"a": Site(100), "b": Site(200)}), FedAvg(), 2)
    assert seen == {"a": 100, "b": 200}
