from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plfed.data import IID, Dirichlet, Natural, Partition, Samples, Shards
from plfed.utils.seeding import numpy_generator
from tests.data.samples import TEST_OFFSET, Tagged, all_tags, ready, tags


def class_counts(partition, labels, seed=0):
    held = partition.assign(Samples(labels, labels), numpy_generator(seed))
    assert sorted(np.concatenate(list(held.values()))) == list(range(len(labels)))
    return np.stack([np.bincount(labels[rows], minlength=labels.max() + 1) for rows in held.values()])


clients = st.integers(1, 12)
partitions = st.one_of(
    st.builds(IID, clients, st.floats(0, 10)),
    st.builds(Shards, clients, st.integers(1, 4), st.booleans(), st.floats(0, 10)),
    st.builds(Dirichlet, clients, st.floats(1e-320, 1e12), st.none() | st.integers(1, 9), st.booleans()),
)
label_lists = st.lists(st.integers(0, 4), min_size=1, max_size=80)


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(partitions, label_lists, st.none() | label_lists, st.sampled_from([0, 0.3]), st.integers(0, 3))
def test_every_sample_lands_once_or_the_error_names_an_option(partition, labels, test_labels, val_fraction, seed):
    try:
        held = ready(Tagged(labels, test_labels, partition=partition, val_fraction=val_fraction), seed).clients
    except ValueError as error:
        assert any(f"`{option}`" in str(error) for option in vars(partition))
        return
    assert len(held.train) == partition.num_clients
    official = [TEST_OFFSET + row for row, label in enumerate(test_labels or []) if label in labels]
    assert all_tags(held.train, held.val, held.test) == [*range(len(labels)), *official]
    assert test_labels is None or all_tags(held.test) == official


def test_shards_give_the_fedrep_split_of_cifar10():
    labels, test_labels = np.arange(50_000) % 10, np.arange(10_000) % 10
    train, test = ready(Tagged(labels, test_labels, partition=Shards(100, 2))).rows
    hands = [Counter(labels[train[client]]) for client in train]
    assert {tuple(hand.values()) for hand in hands} == {(250, 250), (500,)}
    for client, hand in zip(train, hands, strict=True):
        assert Counter(test_labels[test[client]]) == {label: count // 5 for label, count in hand.items()}


@pytest.mark.parametrize(("num_clients", "each"), [(150, 3), (7, 3), (13, 10)])
def test_distinct_shards_give_exactly_that_many_classes(num_clients, each):
    counts = class_counts(Shards(num_clients, each, distinct=True), np.arange(3000) % 10)
    assert set((counts > 0).sum(1)) == {each}


def test_a_tiny_alpha_leaves_no_client_empty():
    counts = class_counts(Dirichlet(500, alpha=0.01), np.arange(60_000) % 100)
    assert len(counts) == 500
    assert counts.sum(1).min() >= 10


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_distribution_s_second_moment(alpha):
    shares = class_counts(Dirichlet(10, alpha), np.arange(200_000) % 400) / 500
    assert (shares**2).sum(0).mean() == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.06)


def test_balance_gives_a_full_client_no_further_class():
    counts = class_counts(Dirichlet(20, 0.1, min_size=1, balance=True), np.arange(20_000) % 50)
    held_before = counts.cumsum(1) - counts
    assert not counts[held_before >= 1000].any()


def test_quantity_skew_is_log_normal():
    labels = np.zeros(200_000, dtype=np.int64)
    assert set(class_counts(IID(500), labels)[:, 0]) == {400}
    assert np.log(class_counts(IID(500, size_skew=0.8), labels)).std() == pytest.approx(0.8, rel=0.1)
    assert np.log(class_counts(Shards(500, 1, size_skew=0.8), labels)).std() == pytest.approx(0.8, rel=0.1)


def test_the_official_test_set_is_dealt_in_each_client_s_proportions_and_never_trained_on():
    labels, test_labels = np.arange(5000) % 10, np.arange(1000) % 10
    data = ready(Tagged(labels, test_labels, partition=Dirichlet(50, 0.2), val_fraction=0.1))
    assert all_tags(data.clients.train, data.clients.val) == list(range(5000))
    assert list(data.clients.test) == list(data.clients.train)
    for client, rows in data.rows[0].items():
        tested = np.bincount(test_labels[data.rows[1][client]], minlength=10)
        assert np.abs(tested - np.bincount(labels[rows], minlength=10) / 5).max() < 1


def test_natural_joins_by_id_and_reports_who_is_left_out(caplog):
    owners, test_owners = ["10", "9", "10", "small", "9", "10"], ["9", "stranger", "10", "small"]
    data = ready(Tagged([0] * 6, [0] * 4, owners, test_owners, partition=Natural(min_samples=2)))
    assert list(tags(data.clients.train).items()) == [("9", [1, 4]), ("10", [0, 2, 5])]
    assert tags(data.clients.test) == {"9": [TEST_OFFSET], "10": [TEST_OFFSET + 2]}
    assert "1 of 3 clients, which have fewer than 2 samples: ['small']" in caplog.text
    assert "test data only: ['stranger']" in caplog.text


def test_natural_draws_the_same_clients_whatever_the_order_of_the_rows():
    owners = list("abcdefghij")
    forward, backward = (Tagged([0] * 10, owners=ids, partition=Natural(3)) for ids in (owners, owners[::-1]))
    assert len(ready(forward).clients.train) == 3
    assert list(ready(backward).clients.train) == list(forward.clients.train)


class Twice(Partition):
    def assign(self, samples, rng):
        return {"a": [0, 1], "b": [1, 2]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dirichlet(alpha=0), "`alpha` is 0"),
        (lambda: IID(10**12), "there are 20 samples"),
        (lambda: Shards(2, 2), "cannot cover 10 classes"),
        (lambda: Shards(15, 2), "cannot be cut"),
        (lambda: Dirichlet(4, min_size=6), "at most 5"),
        (Natural, "does not say whose"),
        (Twice, "deals a sample twice"),
    ],
)
def test_what_cannot_be_dealt_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        ready(Tagged(np.arange(20) % 10, partition=make()))
