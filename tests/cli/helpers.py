"""Small runs of the command line, and readers for what they write."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml

from plfed.cli import main

TINY = (
    "--data SyntheticClusters --data.num_clients 4 --data.num_clusters 2 --data.num_features 5 --data.num_classes 3 "
    "--data.size_factor 1 --model.hidden [6] --trainer.max_rounds 2 --trainer.enable_progress_bar false "
    "--trainer.accelerator cpu"
)
TABLE = (
    "--data Table --data.path visits.csv --data.client_column site --data.label_column outcome --model.hidden [8] "
    "--model.lr 0.2 --trainer.max_rounds 3 --trainer.enable_progress_bar false --trainer.accelerator cpu"
)
HOSTILE = ("../x", "<b>", "=1+1", "007", "$a_1$ & |b|")


def run(command):
    return main(shlex.split(command))


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def config(folder):
    return yaml.safe_load((Path(folder) / "config.yaml").read_text(encoding="utf-8"))


def scores(folder):
    return {name: value for name, value in summary(folder).items() if "/" in name}


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_as_written(predicted, path):
    """The rows that an export gives in Python are those of a file of predictions."""
    for row, written in zip(predicted, rows(path), strict=True):
        assert list(row) == list(written)
        for key, value in row.items():
            assert value == (written[key] if isinstance(value, str) else pytest.approx(float(written[key]), rel=1e-5))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_visits(path, sites=("north", "south", "east"), count=40, seed=0, labels=("home", "ward"), shift=0.0):
    """A table in which the outcome rises with age, from a threshold that differs by site."""
    rng = np.random.default_rng(seed)
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["site", "age", "unit", "outcome"])
        for row in range(count * len(sites)):
            site, age = row % len(sites), rng.uniform(20, 80)
            label = int(np.clip((age - 20 + 4 * site) / 60 * len(labels), 0, len(labels) - 1))
            writer.writerow([sites[site], f"{age + shift:.1f}", rng.choice(["a", "b"]), labels[label]])


def code_blocks(page):
    """The language and the text of each fenced block of a page under docs/."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
