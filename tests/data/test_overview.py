from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from plfed.data import FederatedDataModule, Saved, SyntheticLinear
from plfed.data.overview import show_partition
from tests.data.samples import Tagged, ready


def test_prints_draws_and_saves(capsys):
    owners = ["[bold]$\\frac$"] * 5 + ["b\x1b[2J"] * 3
    data = Tagged([0, 0, 0, 1, 1, 2, 2, 2], [0, 2], owners, owners[4:6])
    show_partition(data, Path("out"))
    printed = capsys.readouterr().out
    assert [" ".join(line.split()) for line in printed.splitlines()[1:4]] == [
        "[bold]$\\frac$ 5 0 1 0: 3, 1: 2",
        "b\\x1b[2J 3 0 1 2: 3",
        "2 clients hold 8 training, 0 validation and 2 test samples.",
    ]
    assert "Warning" not in printed
    with Image.open("out/partition.png") as figure:
        assert (31, 119, 180) in {colour for _, colour in figure.convert("RGB").getcolors(10**6)}
    data.partition = Saved("out/partition.json")
    assert [len(held) for held in ready(data, seed=1).clients.train.values()] == [5, 3]


@pytest.mark.parametrize("arrange", [lambda dataset: dataset, list])
def test_warns_of_test_samples_that_are_trained_on(capsys, arrange):
    def held(*values):
        return arrange(TensorDataset(torch.tensor(values).float().view(-1, 1), torch.zeros(len(values)).long()))

    train, test = {"a": held(1, 2), "b": held(3, 4)}, {"a": held(5), "b": held(1, 2, 3, 6)}
    show_partition(FederatedDataModule.from_clients(train, test=test))
    assert "3 test samples have the same input as a training sample, 1 of them at the same client. Client 'b'" in (
        capsys.readouterr().out
    )


def test_many_clients_without_classes(capsys):
    show_partition(SyntheticLinear(num_clients=250, new_clients=10), Path("sizes.svg"))
    assert "240 clients and 10 newcomers hold 5,000 training" in capsys.readouterr().out
    assert "200 of 250" in Path("sizes.svg").read_text()


@pytest.mark.parametrize(
    ("levels", "copied", "leaks"), [(4, None, False), (8, None, False), (8, "to test", True), (1000, "before", True)]
)
def test_repeats_by_chance_are_told_from_a_leak(capsys, levels, copied, leaks):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(levels, (1000, 3), generator=generator).float()
    if copied == "before":
        rows = rows[:500].repeat(2, 1)[torch.randperm(1000, generator=generator)]
    train, test = rows[:800], rows[:200] if copied == "to test" else rows[800:]
    train, test = ({"a": TensorDataset(own, torch.zeros(len(own)).long())} for own in (train, test))
    show_partition(FederatedDataModule.from_clients(train, test=test))
    printed = capsys.readouterr().out
    assert ("Warning" in printed, "chance explains it" in printed) == (leaks, not leaks)
