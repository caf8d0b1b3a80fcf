"""A table that is read by its schema."""

import json
from pathlib import Path

import pytest
import torch

from plfed import algorithms as a
from plfed.cli import main
from plfed.data import Table
from plfed.export import export_models, load_export
from plfed.models import Linear
from plfed.privacy import SamplePrivacy
from tests.engine.support import fit

ROWS = """site,age,ward,seen,name,label
s,25,a ward,2020-01-06,Ann,yes
s,400,B ward,2020-02-01,Bo,no
t,-3,C ward,2020-01-01,Cy,no
t,,,,Di,yes
t,50,B ward,2020-01-01,Ed,maybe
"""
SCHEMA = {
    "Ward": {"categories": ["B ward", "A ward", None]},
    "age": {"low": 0, "high": 100, "flag_missing": True},
    "seen": {"low": "2020-01-01", "high": "2020-01-11"},
    "label": {"categories": ["yes", "no"]},
}
INPUTS = [[0, 1, 0, -0.5, 0, 0], [1, 0, 0, 1, 0, 1], [0, 0, 0, -1, 0, -1], [0, 0, 1, 0, 1, 0]]


def read(schema=SCHEMA, rows=ROWS, file="t.csv", **options):
    Path(file).write_text(rows)
    data = Table(file, client_column="site", schema=schema, test_fraction=0, **options)
    data.setup()
    return data


def samples(data):
    pairs = [own[row] for own in data.clients.train.values() for row in range(len(own))]
    return [inputs.tolist() for inputs, _ in pairs], [target.tolist() for _, target in pairs]


def test_numbers_are_clipped_and_scaled_and_what_is_not_listed_is_unknown_or_unread():
    data = read()
    assert samples(data) == (INPUTS, [0, 1, 1, 0])
    assert data.class_names == ("yes", "no")
    assert data.describe_columns()[1]["name"] == "not used"


def test_amounts_to_predict_are_clipped_and_scaled_by_their_range():
    data = read({name: SCHEMA[name] for name in ("Ward", "age")}, label_column="age")
    assert samples(data)[1] == [[25], [100], [0], [50]]
    assert (data.info.target_mean, data.info.target_std) == ((50,), (50,))


def test_an_export_and_new_clients_read_by_the_runs_schema():
    pytest.importorskip("opacus")
    trainer = fit(Linear(), read(), a.FedAvgFT(), 1, privacy=SamplePrivacy(noise_multiplier=4))
    export_models(trainer, "export")
    state = trainer.client_state_dict("s")
    expected = torch.tensor(INPUTS) @ state["head.0.weight"].T + state["head.0.bias"]
    found = [row["p_yes"] for row in load_export("export").predict("t.csv", "s")]
    assert found[:4] == pytest.approx(expected.softmax(1)[:, 0].tolist(), abs=1e-4)

    Path("new.csv").write_text(ROWS.replace("\ns,", "\nu,").replace("\nt,", "\nv,"))
    trainer.adapt(Linear(), new := Table("new.csv", client_column="site", test_fraction=0), verbose=False)
    assert samples(new) == (INPUTS, [0, 1, 1, 0])


def test_the_command_line():
    pytest.importorskip("opacus")
    Path("t.csv").write_text(ROWS + ROWS.partition("\n")[2].replace("2020-01", "2019-12"))
    Path("schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    data = "--data Table --data.path t.csv --data.client_column site --data.schema schema.json --model MLP"
    private = "--trainer.privacy SamplePrivacy --trainer.privacy.noise_multiplier 4 --trainer.privacy.noise_seed 7"
    main(f"fit {data} {private} --trainer.max_rounds 1 --trainer.run_dir run --trainer.accelerator cpu".split())
    main(["export", "--config", "run/config.yaml", "--output", "export"])
    assert json.loads(Path("export/preprocessing.json").read_text())["schema"] == SCHEMA


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        *(
            ({"age": entry}, "for 'age'. Write")
            for entry in (3, {"low": 1}, {"low": 1, "high": 1}, {"categories": "AB"})
        ),
        ({"age": {"low": 0, "high": float("nan")}}, "for 'age'"),
        ({"age": {"low": 0, "high": 9, "mean": 3}}, "for 'age'"),
        ({"seen": {"low": "1/2/2020", "high": "2020-03-01"}}, "for 'seen'"),
        ({"AGE": {"low": 0, "high": 9}}, "a column twice"),
        ({"height": {"low": 0, "high": 9}}, "height"),
        ({"Ward": {"categories": ["left", "Left"]}}, "a category of 'ward' twice"),
        ({"label": {"categories": ["yes"]}}, "two or more"),
        ({"label": {"categories": ["oui", "non"]}}, "no label in 'label' fits"),
    ],
)
def test_a_faulty_entry_is_named(change, complaint):
    with pytest.raises(ValueError, match=complaint):
        read(SCHEMA | change)


def test_a_faulty_schema_is_refused():
    Path("broken.json").write_text("{'age': 1}")
    for options, complaint in [
        ({"schema": "broken.json"}, "broken.json is not valid JSON"),
        ({"schema": {"age": SCHEMA["age"]}}, "does not list the label"),
        ({"schema": {"label": SCHEMA["label"]}}, "no column to learn from"),
        ({"feature_columns": ["name"]}, "does not list the feature column 'name'"),
        ({"scaling": "client"}, "Leave `scaling` out"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            read(**options)
