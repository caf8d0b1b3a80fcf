"""Whatever the file's format, HuggingFace gives each text once, to its own client and with its own label."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from plfed.data import IID, HuggingFace
from tests.data.test_hub import offline  # noqa: F401
from tests.data.test_table import PROPERTY

NAMES = ("who", "text", "label")
WORDS = st.sampled_from(["null", "NA", '"', '"so"', "a,b", "x;y", "é", "007", "#1", "Total", "中文", "\\", "it's"])
ROWS = st.lists(
    st.tuples(
        st.sampled_from(["007", "7", "NA", "é", "1.0"]),
        st.lists(WORDS, min_size=1, max_size=3).map(lambda words: " ".join([*words, "end"])),
        st.sampled_from(["no", "yes", None]),
    ),
    max_size=8,
).map(lambda rows: [("7", "good", "yes"), ("7", "bad", "no"), *rows])


def write(kind, rows):
    path = Path(f"{len(list(Path().iterdir()))}.{kind}")
    records = [dict(zip(NAMES, row, strict=True)) for row in rows]
    if kind == "parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    elif kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    elif kind == "tsv":  # Without quoting, as GLUE's files are.
        path.write_text("".join("\t".join(cell or "" for cell in row) + "\n" for row in [NAMES, *rows]), "utf-8")
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([NAMES, *rows])
    return path


def held(data):
    data.keep_text(True)
    data.setup()
    return [
        sorted((client, text, data.class_names[label]) for client, own in split.items() for text, label in own)
        for split in vars(data.clients).values()
    ]


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "parquet"])
@settings(PROPERTY, max_examples=15)
@given(rows=ROWS, test=st.floats(0, 0.9), val=st.floats(0, 0.9))
def test_every_labelled_row_lands_once_and_unchanged(kind, rows, test, val):
    data = HuggingFace(write(kind, rows), client_column="who", test_fraction=test, val_fraction=val)
    assert sorted(row for split in held(data) for row in split) == sorted(row for row in rows if row[2])


@settings(PROPERTY, max_examples=40)
@given(st.lists(st.sampled_from([*'\t\n",; \0', "a", "1", "é", "text", "label"]), max_size=20).map("".join))
def test_any_text_gives_samples_or_a_clear_error(ending):
    Path("t.tsv").write_text(f"text\tlabel\ngood\tyes\nbad\tno\n{ending}", "utf-8")
    try:
        train, _, _ = held(HuggingFace("t.tsv", partition=IID(1), test_fraction=0))
    except ValueError as error:
        assert "t.tsv" in str(error)
    else:
        assert {("0", "good", "yes"), ("0", "bad", "no")} <= set(train)


def test_a_folder_of_glues_files():
    Path("sst").mkdir()
    Path("sst/train.tsv").write_text('sentence\tlabel\n"so good \t1\nnull \t0\n')
    Path("sst/dev.tsv").write_text("sentence\tlabel\nfine \t1\n")
    train, _, test = held(HuggingFace("sst", test_split="dev", partition=IID(1)))
    assert (train, test) == ([("0", '"so good', "1"), ("0", "null", "0")], [("0", "fine", "1")])
