"""Files that commit 3f10ede read differently, with runs and exports of them that it stored.

Run in a checkout of that commit, ``python stored_runs.py FILE`` writes ``tests/fixtures/first-reading-rules.tar.xz``.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from plfed import FederatedTrainer
from plfed.algorithms import FedPer
from plfed.cli import main
from plfed.data import ImageFolder, Sent140, Table
from plfed.models import MLP

ARCHIVE = Path(__file__).parents[1] / "fixtures/first-reading-rules.tar.xz"
CASES = {
    "spaces": lambda: Table("spaces"),
    "marks": lambda: Table("marks", "y"),
    "gaps": lambda: Table("gaps.csv", "y", "site", missing_values=[-999.0]),
    "names": lambda: Table("names", "y"),
    "totals": lambda: Table("totals.csv", "y", "site"),
    "images": lambda: ImageFolder("images"),
}
EXPORTS = {
    "table": ("--data Table --data.path visits.csv --data.client_column site --model.hidden [3]", "a", "visits.csv"),
    "amounts": (
        "--data Table --data.path visits.csv --data.client_column site --data.label_column age --model.hidden [2]",
        "b",
        "visits.csv",
    ),
    "pixels": ("--data ImageFolder --data.path images --model.hidden [2]", "a", "images/a/cat/0.png"),
    "words": (
        "--data HuggingFace --data.path texts.csv --data.client_column site --model LSTM --model.hidden_size 2 "
        "--model.embedding_dim 2",
        "a",
        "texts.txt",
    ),
}


# The fingerprints that commit 67fb4ec gives the data of :func:`doubtful`.
SECOND_RELEASE = {
    "tweets": "2b5519e60409c951",
    "units": "e21f6106c570eec4",
    "currencies": "bcc138b08f452cbe",
    "splits": "e722dd2e8f69b04c",
    "ids": "9885b144049d59cd",
}


def doubtful(case):
    """Data that a new run refuses, or reads in another way than the second release did."""
    if case == "tweets":
        line = "0,1,day,NO_QUERY,ann,café\n"
        Path("t.csv").write_bytes(line.encode() * 5 + line.encode("cp1252") * 5)
        return Sent140("t.csv", tokenizer=str.split)
    cell = {
        "units": lambda i: f"{i % 13} kg",
        "currencies": lambda i: f"{'$€'[i % 2]}{i}",
        "splits": lambda i: ("train", "test")[i % 2],
        "ids": lambda i: f"P{i // 4}",
    }[case]
    rows = [f"{('north', 'North')[case == 'splits' and i < 9]},{i},{cell(i)},{i // 4 % 2}" for i in range(120)]
    Path("t.csv").write_text("\n".join(["site,v,x,y", *rows]), encoding="utf-8")
    return Table("t.csv", "y", "site")


def reopened(case):
    trainer = FederatedTrainer(2, run_dir=f"runs/{case}", accelerator="cpu", enable_progress_bar=False)
    return trainer, (MLP([2]), CASES[case](), FedPer())


def write(path, header, row, count=24, end=""):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join([header, *map(row, range(count))]) + f"\n{end}")


def write_files():
    write("spaces/a.csv", "time, blood pressure, label", lambda i: f"2024-01-05 10:{i % 5:02}:00, {90 + i}.25, {i % 2}")
    write("marks/uk.csv", "v,d,y", lambda i: f"{2000 + i}.5,{i + 1:02}/03/2024,{i % 2}")
    write("marks/de.csv", "v;d;y", lambda i: f"2.{100 + i};03/{i % 12 + 1:02}/2024;{i % 2}")
    signs, labels = ["+", "-", "#REF!", "-999"], ["0", "1", "-999", "#VALUE!", "1"]
    write("gaps.csv", "site,sign,y", lambda i: f"{'ab'[i % 2]},{signs[i // 2 % 4]},{labels[i % 5]}")
    for name in ("north.csv", "north_test.csv", "south.txt"):
        write(f"names/{name}", "v,y", lambda i: f"{i},{i % 2}")
    write("totals.csv", "site,v,y", lambda i: f"{'ab'[i % 2]},{i},{i // 2 % 2}", end="Total,276,1\nAverage,11.5,0\n")
    write("visits.csv", "site,age,ward,label", lambda i: f"{'ab'[i % 2]},{20 + i}.5,w{i % 3},{['no', 'yes'][i > 11]}")
    write("texts.csv", "site,text,label", lambda i: f"{'ab'[i % 2]},a {['bad', 'good'][i // 2 % 2]} day,{i // 2 % 2}")
    Path("texts.txt").write_text("Good!\na bad night\n")
    rng = np.random.RandomState(0)
    for folder in map(Path, ("images/a/cat", "images/a/dog")):
        folder.mkdir(parents=True)
        for number in range(3):
            Image.fromarray(rng.randint(0, 256, (2, 2), np.uint8)).save(folder / f"{number}.png")
            Image.fromarray(rng.randint(0, 60_000, (2, 2), np.uint16)).save(folder / f"{number}.pgm")
        Image.fromarray(rng.randint(0, 256, (2, 2), np.uint8)).save(folder / "3.jfif", "JPEG")


def record(target):
    os.chdir(tempfile.mkdtemp())
    write_files()
    scores = {}
    for case in CASES:
        trainer, parts = reopened(case)
        trainer.fit(*parts)
        scores[case] = trainer.test(verbose=False)
    Path("scores.json").write_text(json.dumps(scores))
    scratch = tempfile.mkdtemp()
    for name, (options, client, inputs) in EXPORTS.items():
        run = f"{scratch}/{name}"
        main(f"fit {options} --trainer.max_rounds 2 --trainer.run_dir {run}".split())
        main(f"export --config {run} --output exports/{name} --compact {name == 'table'}".split())
        main(f"predict --config {run} --client {client} --input {inputs} --output exports/{name}.csv".split())
    with tarfile.open(target, "w:xz") as archive:
        for name in sorted(os.listdir()):
            archive.add(name)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
