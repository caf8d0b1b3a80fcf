"""Rows that belong together stay in one split, and a table that hides such rows is refused."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedAvg
from plfed.data import IID, Dirichlet
from plfed.models import Linear
from tests.data.test_table import PROPERTY, load
from tests.data.test_table_guesses import amounts, columns

TOSSES = np.random.RandomState(0).randint(2, size=1000).tolist()


def visits(name="P{}".format, label=TOSSES.__getitem__, patients=60):
    """Four visits of each patient. The whole part of ``x`` is the patient's number."""
    rows = [f"s{own % 2},{own}.{visit + 1},{name(own)},{label(own)}" for visit in range(4) for own in range(patients)]
    return "\n".join(["site,x,patient,y", *rows])


def patients(data, split):
    return [int(x) for own in amounts(data, split).values() for x in own]


@pytest.mark.parametrize(
    "options",
    [
        {"group_column": "patient"},
        {"group_column": "patient", "stratify": True},
        {"group_column": "patient", "partition": IID(2), "client_column": None, "feature_columns": ["x"]},
        {"ignore_columns": ["patient"]},
        {"feature_columns": ["x"]},
    ],
)
def test_each_split_has_its_share_of_whole_patients(options):
    data = load(visits(), test_fraction=0.2, val_fraction=0.25, **options)
    splits = [patients(data, split) for split in ("train", "val", "test")]
    assert [(len(set(own)), len(own)) for own in splits] == [(36, 144), (12, 48), (12, 48)]
    assert len(set().union(*splits)) == 60 and "patient" not in columns(data)


def test_each_patient_is_tested_on_in_one_fold():
    folds = [load(visits(), group_column="patient", test_fraction=0.2, folds=3, fold=fold) for fold in (1, 2, 3)]
    assert sorted(own for data in folds for own in patients(data, "test")) == sorted([*range(60)] * 4)
    assert not any(set(patients(data, "test")) & set(patients(data, "train")) for data in folds)


def test_a_partition_by_class_deals_whole_patients():
    data = load(visits(), group_column="patient", client_column=None, feature_columns=["x"], partition=Dirichlet(5))
    assert sorted(own for held in amounts(data).values() for own in set(map(int, held))) == list(range(60))


def test_the_patients_who_came_last_are_tested_on():
    data = load(visits(), group_column="patient", time_column="x", feature_columns=["x"], test_fraction=0.2)
    assert sorted(patients(data, "test")) == sorted([*range(48, 60)] * 4)


@settings(PROPERTY, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 7)), min_size=2, max_size=30), st.sampled_from([None, 2]))
def test_a_patient_of_several_clients_is_in_one_split_everywhere(rows, folds):
    lines = [f"s{site},{own}.{row + 10},p{own},{row % 2}" for row, (site, own) in enumerate(rows)]
    options = {"group_column": "patient", "test_fraction": 0.4, "val_fraction": 0.4, "folds": folds}
    data = load("\n".join(["site,x,patient,y", *lines]), **options)
    splits = [patients(data, split) for split in ("train", "val", "test")]
    assert sorted(own for split in splits for own in split) == sorted(own for _, own in rows)
    assert sum(len(set(own)) for own in splits) == len({own for _, own in rows})
    assert set(data.clients.train) == {f"s{site}" for site, _ in rows}


def test_a_given_split_may_not_part_a_group():
    content = "site,x,patient,part,y\na,1,7,train,0\na,2,8,train,1\na,3,9,test,0\na,4,7.0,test,1\n"
    with pytest.raises(ValueError, match=r"row 5 and .*row 2 are in different splits, and have the same 'patient'"):
        load(content, group_column="patient", split_column="part")
    with pytest.raises(ValueError, match=r"row 3.*no group"):
        load(content.replace(",8,", ",,"), group_column="patient", split_column="part")


@pytest.mark.parametrize(
    ("content", "option"),
    [
        (visits(), "categorical_columns"),
        (visits(name=str), "numeric_columns"),
        (visits(label=lambda own: own // 30), "categorical_columns"),
        (visits(name=str, label=lambda own: own * 37 % 61 + 0.5), "numeric_columns"),
        ("\n".join(sorted(visits(name=str, label=lambda own: own // 30).split("\n"), reverse=True)), "numeric_columns"),
    ],
    ids=["texts", "numbers", "cases, then controls", "regression", "numbers in runs"],
)
def test_an_id_is_refused_until_it_is_a_group_or_an_input(content, option):
    with pytest.raises(ValueError, match=rf"60 values of column 'patient'.*`group_column`.*`{option}`"):
        load(content)
    for own in (option, "feature_columns"):
        assert "patient" in columns(load(content, **{own: ["patient"]}))


@pytest.mark.parametrize(
    "content",
    [
        visits(name=str, label=lambda own: own // 30),
        visits(name=str, label=lambda own: own + 0.5),
        visits(label=lambda own: own % 2),
        visits(name=lambda own: f"ward{own // 2 % 10}", label=lambda own: own // 2 % 2),
        visits(name=lambda own: f"town{own // 8}", patients=400),
    ],
    ids=["an age decides", "an amount decides", "the client decides", "few values decide", "many labels a value"],
)
def test_an_input_is_not_taken_for_an_id(content):
    assert "patient" in columns(load(content))


def test_a_finer_group_does_not_excuse_an_id():
    content = "\n".join(f"{line},v{row}" for row, line in enumerate(visits().split("\n")))
    with pytest.raises(ValueError, match="column 'patient'"):
        load(content, group_column="v0")


def test_copies_of_a_row_stay_in_one_split():
    lines = [f"a,{row}.5,{row * 37 % 101},{row * 7 % 97}.5,{TOSSES[row]}" for row in range(100)]
    options = {"numeric_columns": ["u"], "test_fraction": 0.2}
    data = load("\n".join(["site,x,u,v,y", *lines, *lines]), **options)
    tested, trained = patients(data, "test"), patients(data, "train")
    assert (len(tested), len(set(tested)), set(tested) & set(trained)) == (40, 20, set())
    Path("held.csv").write_text("\n".join(["site,x,u,v,y", *lines[:30]]))
    with pytest.raises(ValueError, match=r"held\.csv, row 2 and t\.csv, row 2.*same cells"):
        load("\n".join(["site,x,u,v,y", *lines]), test_path="held.csv", **options)


def test_rows_that_are_equal_by_chance_are_split_one_by_one():
    rows = np.random.RandomState(0).randint(4, size=(500, 4))
    data = load("\n".join(["site,x,u,v,y", *(f"a,{x},{u},{v},{y}" for x, u, v, y in rows)]), test_fraction=0.2)
    assert data.samples[0].groups is None and len(data.clients.test["a"]) == 100


@pytest.mark.parametrize("arrange", [lambda dataset: dataset, list])
def test_fit_says_that_given_test_samples_are_trained_on(arrange, caplog):
    def fit(tested):
        inputs = torch.arange(12.0).view(-1, 1)
        train, test = ({"a": arrange(TensorDataset(inputs[own], inputs[own]))} for own in (slice(8), tested))
        FederatedTrainer(1, enable_checkpointing=False, enable_progress_bar=False).fit(
            Linear(lr=0), FederatedDataModule.from_clients(train, test=test), FedAvg()
        )
        return [record.message[:40] for record in caplog.records if record.levelno == logging.WARNING]

    assert fit(slice(8, 12)) == []
    assert fit(slice(5, 12)) == ["3 test samples have the same input as a "]
