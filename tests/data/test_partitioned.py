import json
from pathlib import Path

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser

import plfed.data
from plfed.data import IID, Dirichlet, FederatedDataModule, Saved
from tests.data.samples import TEST_OFFSET, Tagged, all_tags, columns, ready, tags

LABELS, TEST_LABELS = np.arange(600) % 5, np.arange(200) % 5


def test_only_the_seed_governs_the_partition():
    def fingerprint(seed, global_seed):
        np.random.seed(global_seed)
        torch.manual_seed(global_seed)
        return ready(Tagged(LABELS, partition=Dirichlet(6), val_fraction=0.1, new_clients=1), seed).fingerprint

    assert fingerprint(0, 1) == fingerprint(0, 2) != fingerprint(1, 1)


def test_official_test_samples_are_trained_on_only_if_pooling_is_asked_for():
    data = ready(Tagged(LABELS, TEST_LABELS, partition=IID(4), merge_splits=True, test_fraction=0.25))
    assert [len(held) for held in data.clients.test.values()] == [50] * 4
    assert max(all_tags(data.clients.train)) >= TEST_OFFSET
    assert len(set(all_tags(data.clients.train, data.clients.test))) == 800


@pytest.mark.parametrize("test_labels", [None, TEST_LABELS])
def test_each_label_group_permutes_its_training_and_test_labels_alike(test_labels):
    data = ready(Tagged(LABELS, test_labels, partition=IID(6), label_groups=2))
    renamings = {0: set(), 1: set()}
    for split in (data.clients.train, data.clients.test):
        for client, dataset in split.items():
            tag, label = columns(dataset)
            renamings[data.clusters[client]] |= set(zip((tag.flatten() % 5).tolist(), label.tolist(), strict=True))
    assert sorted(data.clusters.values()) == [0, 0, 0, 1, 1, 1]
    assert renamings[0] == {(label, label) for label in range(5)} != renamings[1]
    assert sorted(new for _, new in renamings[1]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("test_labels", [None, TEST_LABELS])
def test_a_saved_partition_deals_the_same_under_another_seed(test_labels):
    first = ready(Tagged(LABELS, test_labels, partition=Dirichlet(6)))
    first.save_partition("kept/partition.json")
    again = ready(Tagged(LABELS, test_labels, partition=Saved("kept/partition.json")), seed=7)
    assert tags(again.clients.train) == tags(first.clients.train)
    assert tags(again.clients.test) == tags(first.clients.test)
    assert again.fingerprint == first.fingerprint


@pytest.mark.parametrize(
    ("labels", "change", "message"),
    [
        (LABELS[::-1].copy(), {}, "made for other samples"),
        (LABELS, {"train": {"0": [0]}}, "was changed"),
        (LABELS, {"format_version": 2}, "format version 2"),
    ],
)
def test_a_saved_partition_that_does_not_fit_is_refused(labels, change, message):
    file = Path("partition.json")
    Tagged(LABELS, partition=IID(3)).save_partition(file)
    file.write_text(json.dumps(json.loads(file.read_text()) | change, indent=2))
    with pytest.raises(ValueError, match=message):
        ready(Tagged(labels, partition=Saved(file)))


def test_another_partition_is_never_overwritten():
    for _ in range(2):
        Tagged(LABELS, partition=IID(3)).save_partition("partition.json")
    with pytest.raises(FileExistsError, match="another partition"):
        Tagged(LABELS, partition=IID(4)).save_partition("partition.json")
    assert len(ready(Tagged(LABELS, partition=Saved())).clients.train) == 3


def parsed(*args):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(FederatedDataModule, "data")
    config = parser.parse_string(parser.dump(parser.parse_args(args)))
    return getattr(parser, "instantiate", parser.instantiate_classes)(config).data


@pytest.mark.parametrize("name", ["Digits", "CIFAR100", "FEMNIST", "FEMNISTLetters", "LEAF", "PFLlib", "ImageFolder"])
def test_options_reach_every_source_from_the_command_line_and_nothing_is_read(name):
    path = ["--data.path=absent"] * (name in ("LEAF", "PFLlib", "ImageFolder"))
    partition = ["--data.partition=Dirichlet", "--data.partition.alpha=0.3", "--data.partition.num_clients=7"]
    data = parsed(f"--data={name}", *path, *partition, "--data.val_fraction=0.1", "--data.batch_size=3")
    assert type(data) is getattr(plfed.data, name)
    assert (data.partition.alpha, data.partition.num_clients, data.val_fraction, data.batch_size) == (0.3, 7, 0.1, 3)


def test_the_default_partition_takes_options_without_being_named():
    data = parsed("--data=Digits", "--data.partition.num_clients=5")
    assert (data.partition.num_clients, data.partition.classes_per_client) == (5, 3)


@pytest.mark.parametrize("seed", range(5))
def test_stratified_splits_keep_each_clients_class_proportions(seed):
    labels, owners = [0] * 75 + [1] * 25 + [0] * 9 + [1], ["a"] * 100 + ["b"] * 10
    clients = ready(Tagged(labels, owners=owners, val_fraction=0.25, stratify=True), seed).clients

    def counts(client):
        return [columns(split[client])[1].bincount(minlength=2).tolist() for split in vars(clients).values()]

    assert counts("a") == [[45, 15], [15, 5], [15, 5]]
    assert counts("b") == [[5, 1], [2, 0], [2, 0]]
