import json

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, StackDataset, Subset, TensorDataset

from plfed import FederatedTrainer
from plfed.algorithms import FedAvg
from plfed.data import Clients, DataInfo, FederatedDataModule
from plfed.models import Linear
from tests.data.samples import all_tags, ready, tags

from_clients = FederatedDataModule.from_clients


def rows(start, stop, label=0):
    return TensorDataset(torch.arange(start, stop).float().view(-1, 1), torch.full((stop - start,), label))


class Lazy(Dataset):
    def __init__(self, labels, listed=False):
        self._labels, self.reads = labels, 0
        if listed:
            self.targets = list(labels)

    def __len__(self):
        return len(self._labels)

    def __getitem__(self, index):
        self.reads += 1
        return torch.rand(2, 3), self._labels[index]


class Untouchable(Dataset):
    def __len__(self):
        raise AssertionError("test data was measured")

    def __getitem__(self, index):
        raise AssertionError("test data was read")


def test_info_counts_a_class_that_only_one_client_has():
    data = from_clients({"a": rows(0, 3), "b": rows(3, 6, label=6)}, transform=lambda x: x.expand(-1, 5))
    assert data.info == DataInfo((5,), num_classes=7)


def test_info_covers_validation_and_newcomers():
    assert from_clients({"a": rows(0, 3)}, val={"a": rows(3, 4, label=4)}).info.num_classes == 5
    assert from_clients({"a": rows(0, 3), "b": rows(3, 4, label=8)}, new_clients=["b"]).info.num_classes == 9


def test_float_targets_in_dict_samples_are_regression():
    data = from_clients({"a": StackDataset(x=torch.zeros(4, 2, 7), y=torch.zeros(4, 3))})
    assert data.info == DataInfo((2, 7), num_classes=None, num_targets=3)


def test_info_reads_lazy_data_only_as_far_as_it_must():
    labels = [0] * 500 + [9]
    listed, declared, opaque = Lazy(labels, listed=True), Lazy(labels), Lazy(labels)
    clients = {"a": Subset(listed, range(300)), "b": ConcatDataset([Subset(listed, range(300, 501))])}
    assert from_clients(clients).info == DataInfo((2, 3), 10)
    assert from_clients({"a": declared}, num_classes=10).info.num_classes == 10
    assert from_clients({"a": opaque}).info.num_classes == 10
    assert (listed.reads, declared.reads) == (2, 1)


def test_info_distrusts_targets_that_the_samples_contradict():
    dataset = Lazy([1, 2, 3], listed=True)
    dataset.targets = [0, 1, 2]
    assert from_clients({"a": dataset}).info.num_classes == 4


def test_info_uses_the_collate_function_and_leaves_the_global_generator_alone():
    def collate(samples):
        return torch.stack([x.flatten() for x, _ in samples]), torch.tensor([2 * y for _, y in samples])

    before = torch.get_rng_state()
    assert from_clients({"a": Lazy([0, 3])}, collate_fn=collate).info == DataInfo((6,), 7)
    assert torch.equal(torch.get_rng_state(), before)


def test_test_data_is_never_touched():
    train = {"a": rows(0, 4), "b": rows(4, 8), "c": rows(8, 12)}
    options = {"val_fraction": 0.25, "new_clients": 1}
    data = ready(from_clients(train, test=dict.fromkeys(train, Untouchable()), **options))
    assert data.fingerprint == from_clients(train, **options).fingerprint
    assert json.loads(json.dumps(data.preprocessing())) == {"input_shape": [1]}


def test_fingerprint_follows_content_and_holders():
    lazy = Lazy([0] * 4)
    federations = [
        {"a": rows(0, 2), "b": rows(2, 4)},
        {"a": rows(2, 4), "b": rows(0, 2)},
        {"a": rows(0, 3), "b": rows(3, 4)},
        {"a": rows(0, 2), "c": rows(2, 4)},
        {"a": rows(0, 2), "b": rows(2, 4, label=1)},
        {"a": [(torch.ones(1), 0)]},
        {"a": [(torch.ones(1), 1)]},
        {"a": Subset(lazy, [0, 1])},
        {"a": Subset(lazy, [0, 2])},
    ]
    assert len({from_clients(train).fingerprint for train in federations}) == len(federations)
    assert lazy.reads == 0
    same = {"b": Subset(rows(0, 9), [2, 3]), "a": rows(0, 2)}
    assert from_clients(same).fingerprint == from_clients(federations[0]).fingerprint


def test_validation_is_carved_by_seed_whatever_other_clients_there_are():
    train = {"a": rows(0, 20), "b": rows(20, 40), "tiny": rows(40, 41)}
    data = ready(from_clients(train, val_fraction=0.25))
    first = tags(data.clients.val)
    assert {client: len(held) for client, held in first.items()} == {"a": 5, "b": 5}
    assert all_tags(data.clients.train, data.clients.val) == list(range(41))
    assert tags(ready(from_clients({"b": train["b"]}, val_fraction=0.25)).clients.val)["b"] == first["b"]
    assert tags(ready(data, seed=1).clients.val) != first
    assert tags(ready(data, seed=0).clients.val) == first


def test_several_labels_a_sample_are_not_stratified():
    data = from_clients({"a": TensorDataset(torch.zeros(8, 1), torch.eye(8).long())}, val_fraction=0.5, stratify=True)
    with pytest.raises(ValueError, match="one class for each sample"):
        ready(data)


def test_each_loader_keeps_its_collate_fn_under_another_seed():
    class Own(FederatedDataModule):
        def load_clients(self):
            return Clients({"a": DataLoader([1, 2]), "b": DataLoader([3, 4], collate_fn=sum)})

    data = Own()
    for seed in (0, 1):
        a, b = (data.collate_fn([own[0], own[1]]) for own in ready(data, seed).clients.train.values())
        assert (str(a), b) == ("tensor([1, 2])", 7)


def test_windows_are_split_contiguously_with_a_gap():
    data = from_clients({"a": rows(0, 25)}, val_fraction=0.25)
    data.window_gap = 5
    ready(data)
    assert (tags(data.clients.train), tags(data.clients.val)) == ({"a": [*range(15)]}, {"a": [*range(20, 25)]})


def test_newcomers_take_their_test_data_with_them():
    train = {f"c{index}": rows(index, index + 1) for index in range(20)}
    data = ready(from_clients(train, test=train, new_clients=5))
    assert len(data.newcomers.train) == 5
    assert list(data.clients.train) == [client for client in train if client not in data.newcomers.train]
    assert list(data.clients.test) == list(data.clients.train)
    assert list(data.newcomers.test) == list(data.newcomers.train)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"new_clients": 2}, "all 2 clients"),
        ({"new_clients": ["z"]}, "not clients"),
        ({"new_clients": -1}, "new_clients"),
        ({"val": {"z": rows(0, 1)}}, "`train` lacks"),
        ({"test": {"A ": rows(0, 1)}}, "spells otherwise"),
        ({"val": rows(0, 1)}, "Give a dict"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ready(from_clients({"a": rows(0, 2), "b": rows(2, 4)}, **options))


def test_a_subclass_may_read_info_while_it_fits_its_preprocessing():
    class Widened(FederatedDataModule):
        def load_clients(self):
            return Clients({"a": rows(0, 2)})

        def fit_preprocessing(self):
            self.transform = torch.nn.Linear(self.info.input_shape[0], 3)

    assert Widened().info.input_shape == (3,)


def test_a_model_that_fails_on_clients_of_different_widths_names_them():
    sites = {name: TensorDataset(torch.ones(4, width), torch.arange(4) % 2) for name, width in {"a": 3, "b": 5}.items()}
    with pytest.raises(ValueError, match=r"\(3,\), \(\)\] in `train` of 'a', \[\(5,\), \(\)\] in `train` of 'b'"):
        FederatedTrainer(1, barebones=True).fit(Linear(), FederatedDataModule.from_clients(sites), FedAvg())
