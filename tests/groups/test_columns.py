"""Tables whose clients each keep their own columns."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from plfed import algorithms as a
from plfed.data import Table
from plfed.export import export_models, load_export, write_predictions
from plfed.models import MLP
from tests.groups.support import fit

HEART = Path(os.environ.get("PLFED_TEST_DATA", "absent"), "heart-disease/heart.csv").absolute()
KEPT = {"east": ["age", "dose"], "north": ["age", "ward"], "south": ["dose", "weight"], "west": ["age", "dose"]}


def patients(seed):
    random = np.random.default_rng(seed)
    numbers = {name: random.normal(50 + 9 * seed, 5, 24).round(2) for name in ("age", "dose", "weight")}
    return pd.DataFrame(numbers | {"ward": ["A", "B", "C"] * 8, "label": ["no", "yes"] * 12})


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "sites").mkdir()
    for seed, (client, columns) in enumerate(KEPT.items()):
        frame = patients(seed)[[*columns, "label"]].assign(split=["train"] * 18 + ["test"] * 6)
        frame.to_csv(folder / f"{client}.csv", index=False)
    return folder


def own(path, **options):
    return Table(path, split_column="split", columns="own", **options)


@pytest.mark.parametrize("in_one_file", [False, True])
def test_a_client_is_scaled_by_its_own_training_rows(folder, in_one_file):
    frames = {client: pd.read_csv(folder / f"{client}.csv") for client in KEPT}
    pd.concat(frames, names=["site"]).reset_index("site").to_csv(whole := folder.with_name("all.csv"), index=False)
    (data := own(whole, client_column="site") if in_one_file else own(folder)).setup()
    for client, frame in frames.items():
        numbers = frame.select_dtypes("number")
        expected = (numbers - numbers[:18].mean()) / numbers[:18].std(ddof=0)
        expected = expected.join(pd.get_dummies(frame["ward"])) if "ward" in frame else expected
        found = torch.cat([data.clients.train[client][:][0], data.clients.test[client][:][0]])
        torch.testing.assert_close(found, torch.tensor(expected.to_numpy(np.float32)))
    assert data.describe_columns()[1]["age"] == "used by 3 of 4 clients"


def test_equal_shapes_are_not_equal_columns(folder):
    (folder / "north.csv").unlink()
    with pytest.raises(ValueError, match="input 0 is 'age: number' in member east and 'dose: number' in member south"):
        fit(MLP([4]), a.FedPer(), data=own(folder))


def test_refusals(folder):
    with pytest.raises(ValueError, match="`columns: own` lets each client"):
        Table(folder).setup()
    with pytest.raises(ValueError, match="No file has the column 'wards'"):
        own(folder, categorical_columns=["wards"]).setup()
    patients(9)[["age", "label"]].to_csv(folder / "east_test.csv", index=False)
    with pytest.raises(ValueError, match=r"lacks the columns \['dose', 'split'\]"):
        Table(folder, columns="own").setup()


def test_a_reopened_run_exports_each_clients_own_columns(folder, tmp_path):
    trainer = fit(
        MLP([4]), a.LGFedAvg(), data=(data := own(folder, categorical_columns=["ward"])), run_dir=tmp_path / "run"
    )
    assert trainer.client_models().simulation.member_names() == {c: c.replace("west", "east") for c in KEPT}
    expected = {client: trainer.predict(client, data.clients.test[client]).softmax(1) for client in KEPT}
    trainer.load(MLP([4]), own(folder, categorical_columns=["ward"]), a.LGFedAvg())
    for client in KEPT:
        export_models(trainer, tmp_path / client, [client])
        assert list(json.loads((tmp_path / client / "preprocessing.json").read_text())["own_columns"]) == [client]
        rows = load_export(tmp_path / client).predict(folder / f"{client}.csv")
        assert [row["p_yes"] for row in rows[18:]] == pytest.approx(expected[client][:, 1].tolist(), abs=1e-6)
    with pytest.raises(ValueError, match=r"Each client has its own columns. Give `--client`"):
        write_predictions(trainer, inputs=folder)


def test_a_new_client_brings_other_columns(folder, tmp_path):
    trainer = fit(MLP([4]), a.LGFedAvg(), data=own(folder))
    (tmp_path / "new").mkdir()
    patients(7).assign(split=["train"] * 18 + ["test"] * 6).to_csv(tmp_path / "new/lyon.csv", index=False)
    assert "new/personal/accuracy" in trainer.adapt(MLP([4]), own(tmp_path / "new"), verbose=False)
    state = trainer.client_state_dict("lyon")
    assert state["body.1.weight"].shape == (4, 6)
    assert torch.equal(state["head.0.weight"], trainer.global_state_dict()["head.0.weight"])


@pytest.mark.skipif(not HEART.exists(), reason="needs the heart-disease data")
def test_four_hospitals_that_each_lack_another_column(tmp_path):
    (folder := tmp_path / "sites").mkdir()
    for (name, rows), lost in zip(pd.read_csv(HEART).groupby("hospital"), ("age", "sex", "chol", "cp"), strict=True):
        rows.drop(columns=["hospital", lost]).to_csv(folder / f"{name}.csv", index=False)
    trainer = fit(MLP([16]), a.LGFedAvg(), 20, data := own(folder, label_column="disease"), precision="32-true")
    assert (scores := trainer.test(verbose=False))["test/personal/accuracy"] > 0.7
    for name in data.clients.train:
        export_models(trainer, tmp_path / name, [name])
        rows = pd.read_csv(folder / f"{name}.csv")
        found = [row["prediction"] for row in load_export(tmp_path / name).predict(folder / f"{name}.csv")]
        right = (rows["disease"].astype(str) == found)[rows["split"] == "test"].mean()
        assert right == pytest.approx(scores[f"test/member_{name}/accuracy"])
