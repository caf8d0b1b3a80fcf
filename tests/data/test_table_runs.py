"""Tables from the command line to predictions."""

from pathlib import Path

import numpy as np
import pytest
import torch

from plfed import FederatedTrainer
from plfed.algorithms import FedAvg
from plfed.cli import main
from plfed.data import Table
from plfed.models import Linear

QUIET = {"accelerator": "cpu", "enable_progress_bar": False}


def write_houses(name, sites, smallest=40):
    """Prices are exactly 100,000 + 2,000 a square metre, and 50,000 more by the sea."""
    sizes = np.random.RandomState(0).randint(smallest, smallest + 100, 120)
    rows = []
    for row, size in enumerate(sizes):
        view = ["sea", "town", "town", "town", ""][row % 5]
        rows.append(f"{sites[row % len(sites)]},{size},{view},{100_000 + 2000 * size + 50_000 * (view == 'sea')}")
    Path(name).write_text("\n".join(["site,size,view,price", *rows]))


def test_one_command_trains_on_a_table_by_its_client_column():
    rows = [
        f"{['007', 'Lyon'][row % 2]};{row},5;{'ill' if row > 50 else 'well'}"
        for row in range(100)
        if abs(row - 50) > 10
    ]
    Path("visits.csv").write_text("\n".join(["site;age;outcome", *rows]))
    table = "--data Table --data.path visits.csv --data.client_column site --data.label_column outcome"
    cli = main(f"fit {table} --model MLP --trainer.max_rounds 10".split())
    assert list(cli.datamodule.clients.train) == ["007", "Lyon"]
    assert cli.trainer.test(verbose=False)["test/personal/accuracy"] == 1


def test_a_reopened_run_predicts_and_adapts_in_the_tables_own_units():
    write_houses("old.csv", ["a", "b"])
    write_houses("new.csv", ["c"], smallest=400)
    Path("ask.csv").write_text("view,size\nsea,100\ntown,50\n")
    FederatedTrainer(150, run_dir="run", **QUIET).fit(Linear(lr=0.1), Table("old.csv", "price", "site"), FedAvg())

    trainer, model, data = FederatedTrainer(run_dir="run", **QUIET), Linear(lr=0), Table("old.csv", "price", "site")
    trainer.load(model, data, FedAvg())
    predicted = trainer.predict("a", data.read_inputs("ask.csv").dataset)
    torch.testing.assert_close(predicted, torch.tensor([[350_000.0], [200_000.0]]), rtol=1e-4, atol=0)
    # With statistics of their own, these far larger houses would look average, and be priced 720,000 too low.
    scores = trainer.adapt(model, Table("new.csv", "price", "site"), verbose=False)
    assert scores["new/personal/mae"] == pytest.approx(0, abs=100)
