import csv
import json
import os
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from plfed import FederatedTrainer
from plfed.algorithms import FedAvg
from plfed.data import IID, Natural, Shakespeare
from plfed.models import LSTM

SPEECH = "To be, or not to be: that is the question."


def load(root="plays.txt", **options):
    data = Shakespeare(root, **options)
    data.setup()
    return data


def pairs(data, dataset):
    names = data.preprocessing()["vocabulary"]
    return [("".join(names[token] for token in tokens.tolist()), data.info.class_names[y]) for tokens, y in dataset]


def windows(text, size):
    return [(text[start : start + size], text[start + size]) for start in range(len(text) - size)]


def test_speeches_are_joined_by_speaker():
    Path("plays.txt").write_bytes(
        "A Play\r\n\r\nA:\r\nIt’s\r\nlate.\r\n\r\nB:\r\nNo.\r\n\r\nA:\r\nGo ñ\r\n".encode("cp1252")
    )
    data = load(window=11, test_fraction=0)
    assert list(data.clients.train) == ["A"]
    assert pairs(data, data.clients.train["A"]) == [*windows("It's late. Go ", 11), ("s late. Go ", "<unk>")]


def assert_parts_are_contiguous_and_apart(length, window, stride, **fractions):
    Path("plays.txt").write_text("HAMLET:\n" + "x" * length)
    data, spans = load(window=window, stride=stride, **fractions), []
    for split in vars(data.clients).values():
        for dataset in split.values():
            rows = range(len(dataset))
            while hasattr(dataset, "indices"):
                rows, dataset = [dataset.indices[row] for row in rows], dataset.dataset
            assert rows == list(range(rows[0], rows[-1] + 1))
            spans += [rows[0] * stride, rows[-1] * stride + window]  # The first character read and the last predicted.
    assert spans == sorted(set(spans))
    return len(spans) // 2


def test_no_test_or_validation_character_lies_in_a_training_window():
    assert assert_parts_are_contiguous_and_apart(1000, 80, 1, test_fraction=0.2, val_fraction=0.2) == 3


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.integers(21, 300), st.integers(1, 20), st.integers(1, 25), st.floats(0, 0.9), st.floats(0, 0.9))
def test_parts_are_apart_for_any_window_and_stride(length, window, stride, test, val):
    assert assert_parts_are_contiguous_and_apart(length, window, stride, test_fraction=test, val_fraction=val) >= 1


def test_leaf_json_and_the_hubs_csv_give_their_windows():
    stored = {"train": windows(SPEECH[:20], 5) + windows("Ay, there", 5), "test": windows(SPEECH[20:], 5)}
    for split, samples in stored.items():
        user = dict(zip("xy", zip(*samples, strict=True), strict=True))
        Path("leaf", split).mkdir(parents=True)
        Path("leaf", split, "a.json").write_text(json.dumps({"num_samples": [99], "user_data": {"H": user}}))
    with open("hub.csv", "w", newline="") as file:
        csv.writer(file).writerows([("character_id", "x", "y"), *(("H", *pair) for pair in stored["train"])])
    leaf, hub = load("leaf", window=5), load("hub.csv", window=5, test_fraction=0)
    assert pairs(leaf, leaf.clients.train["H"]) == pairs(hub, hub.clients.train["H"]) == stored["train"]
    assert pairs(leaf, leaf.clients.test["H"]) == stored["test"]


def test_a_new_line_is_read_from_its_end():
    Path("plays.txt").write_text(f"H:\n{SPEECH}")
    Path("new.txt").write_text("Well: To be\nTo\n")
    data = load(window=5)
    long, short = data.read_inputs("new.txt").dataset.tensors[0].tolist()
    assert long == data.clients.train["H"][0][0].tolist()
    assert short == [*long[:2], 0, 0, 0]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [("Just prose.", {}, "no speeches"), ("H:\nHi", {}, "Lower `window`"), ("", {"partition": IID(2)}, "Natural")],
)
def test_what_cannot_work_is_refused(content, options, message):
    Path("plays.txt").write_text(content)
    with pytest.raises(ValueError, match=message):
        load(**options)


def test_an_lstm_beats_the_most_frequent_character_on_the_real_plays():
    plays = Path(os.environ.get("PLFED_TEST_DATA", "absent"), "shakespeare")
    if not plays.exists():
        pytest.skip("PLFED_TEST_DATA does not hold the plays")
    data = Shakespeare(plays, window=3, stride=3, partition=Natural(num_clients=2, min_samples=8000))
    trainer = FederatedTrainer(2, accelerator="cpu", enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(LSTM(hidden_size=32, lr=1), data, FedAvg())
    labels = [int(label) for dataset in data.clients.test.values() for _, label in dataset]
    baseline = max(Counter(labels).values()) / len(labels)
    assert trainer.test(verbose=False)["test/personal/accuracy"] > baseline + 0.05


def test_overlapping_windows_out_of_order_are_refused():
    def write(starts):
        x, y = [SPEECH[i : i + 8] for i in starts], [SPEECH[i + 8] for i in starts]
        Path("all.json").write_text(json.dumps({"users": ["HAMLET"], "user_data": {"HAMLET": {"x": x, "y": y}}}))

    write(range(0, 30, 2))
    assert len(load("all.json", window=8, test_fraction=0).clients.train["HAMLET"]) == 15
    write([i * 13 % 30 for i in range(30)])
    with pytest.raises(ValueError, match=r"'HAMLET' in all\.json overlap"):
        load("all.json", window=8)
