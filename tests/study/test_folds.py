from collections import Counter

import pytest
import torch
from torch.utils.data import TensorDataset

from plfed.data import FederatedDataModule, Table
from tests.cli.helpers import rows, write_visits


def numbers(dataset):
    return [int(dataset[row][0]) for row in range(len(dataset))]


def test_each_sample_is_tested_once_and_each_fold_has_its_share_of_each_class():
    def dataset(start, stop):
        return TensorDataset(torch.arange(start, stop), (torch.arange(start, stop) % 4 == 0).long())

    tested = []
    for fold in range(1, 6):
        train, test = {"a": dataset(0, 30), "single": dataset(0, 1)}, {"a": dataset(30, 40)}
        data = FederatedDataModule.from_clients(train, test=test, folds=5, fold=fold, val_fraction=0.25)
        data.setup()
        train, val, test = (numbers(split["a"]) for split in vars(data.clients).values())
        assert sorted(train + val + test) == list(range(40))
        assert Counter(number % 4 == 0 for number in test) == {True: 2, False: 6}
        assert "single" not in data.clients.test
        tested += test
    assert sorted(tested) == list(range(40))


@pytest.mark.parametrize("fold", [1, 2, 3])
def test_a_table_is_standardised_by_the_folds_own_training_rows(fold):
    write_visits("train.csv", count=20)
    write_visits("test.csv", count=10, seed=1, shift=50)
    data = Table("train.csv", "outcome", "site", test_path="test.csv", folds=3, fold=fold)
    data.setup()
    train, test = (
        torch.stack([own[row][0][0] for own in split.values() for row in range(len(own))])
        for split in (data.clients.train, data.clients.test)
    )
    assert (len(train), len(test)) == (60, 30)
    assert [train.mean(), train.std(correction=0)] == pytest.approx([0, 1], abs=1e-5)
    rule = data.preprocessing()["columns"][0]
    ages = sorted(float(row["age"]) for name in ("train.csv", "test.csv") for row in rows(name))
    assert sorted((torch.cat([train, test]) * rule["std"] + rule["mean"]).tolist()) == pytest.approx(ages, abs=1e-3)
