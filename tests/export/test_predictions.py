import csv
import io
import math
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cli.helpers import HOSTILE, TABLE, rows, run, write_visits


@pytest.mark.parametrize("algorithm", ["FedRep", "FedAvgFT"])
def test_predictions_on_raw_rows_are_the_ones_that_were_scored(algorithm):
    write_visits("visits.csv")
    write_visits("test.csv", seed=1, count=15)
    run(f"fit {TABLE} --data.test_path test.csv --algorithm {algorithm} --trainer.run_dir a")
    run("predict --config a/config.yaml --ckpt_path last --input test.csv --output p.csv")
    pairs = list(zip(rows("p.csv"), rows("test.csv"), strict=True))
    for logged in rows("a/clients.csv"):
        own = [(row, raw["outcome"]) for row, raw in pairs if raw["site"] == logged["client"]]
        accuracy = statistics.mean(row["prediction"] == outcome for row, outcome in own)
        loss = statistics.mean(-math.log(float(row[f"p_{outcome}"])) for row, outcome in own)
        assert accuracy == pytest.approx(float(logged["test/personal/accuracy"]))
        assert loss == pytest.approx(float(logged["test/personal/loss"]), rel=1e-5)


def test_raw_images_give_the_test_datas_predictions(capsys):
    cli = run("fit --model.hidden [8] --trainer.max_rounds 1 --data.new_clients [7] --trainer.run_dir a")
    np.save("x.npy", torch.stack([pixels for pixels, _ in cli.datamodule.newcomers.test["7"]]))
    run("predict --config a --client 7 --output test.csv")
    capsys.readouterr()
    run("predict --config a --client 7 --input x.npy")
    printed, tested = list(csv.DictReader(io.StringIO(capsys.readouterr().out))), rows("test.csv")
    assert [row["probability"] for row in printed] == [row["probability"] for row in tested]
    accuracy = statistics.mean(row["prediction"] == row["target"] for row in tested)
    assert accuracy == pytest.approx(run("adapt --config a").scores["new/personal/accuracy"])
    with pytest.raises(ValueError, match="--client"):
        run("predict --config a --input x.npy")


def test_regression_is_predicted_in_the_tables_units():
    write_visits("visits.csv")
    cli = run(f"fit {TABLE} --data.label_column age --trainer.run_dir a")
    run("predict --config a --output p.csv")
    errors = [abs(float(row["prediction"]) - float(row["target"])) for row in rows("p.csv")]
    assert statistics.mean(errors) == pytest.approx(cli.scores["test/personal/mae"], rel=1e-5)


def test_no_cell_is_a_formula_and_no_data_is_overwritten():
    write_visits("visits.csv", sites=HOSTILE, count=10, labels=["=cmd()", "@x"])
    run(f"fit {TABLE} --trainer.run_dir a")
    run("predict --config a --client =1+1 --input visits.csv --output p.csv")
    assert {row["client"] for row in rows("p.csv")} == {"'=1+1"}
    assert {row["prediction"] for row in rows("p.csv")} <= {"'=cmd()", "'@x"}
    original = Path("visits.csv").read_bytes()
    with pytest.raises(FileExistsError, match="something other than predictions"):
        run("predict --config a --output visits.csv")
    with pytest.raises(KeyError, match="no client '7'"):
        run("predict --config a --client 7 --input visits.csv")
    assert Path("visits.csv").read_bytes() == original
