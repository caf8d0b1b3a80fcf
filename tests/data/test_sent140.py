import csv
import html
import io
import json
import ssl
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from plfed.data import Natural, Sent140
from plfed.data.words import read_vectors

TWEETS = [
    (0, "null", "Bad, bad day &amp; no café"),
    (0, "007", "bad"),
    (4, "null", 'A "good" day!'),
    (4, "007", "good good good"),
    (4, "solo", "unique"),
]


def raw(tweets=TWEETS, **dialect):
    stream = io.StringIO()
    rows = [(polarity, 1, "Mon Apr 06 22:19:45 PDT 2009", "NO_QUERY", user, text) for polarity, user, text in tweets]
    csv.writer(stream, quoting=csv.QUOTE_ALL, **dialect).writerows(rows)
    return stream.getvalue()


def load(content=None, root="tweets.csv", **options):
    if root == "tweets.csv":
        Path(root).write_bytes(raw().encode("latin-1") if content is None else content)
    data = Sent140(root, **({"tokenizer": str.split, "test_fraction": 0} | options))
    data.setup()
    return data


def words(data, split="train"):
    vocabulary = data.preprocessing()["vocabulary"]
    return {
        client: [([vocabulary[token] for token in tokens if token], int(label)) for tokens, label in rows]
        for client, rows in getattr(data.clients, split).items()
    }


def test_the_raw_file_by_author_with_torchtext():
    pytest.importorskip("torchtext")
    verification = ssl._create_default_https_context
    data = load(tokenizer="basic_english", partition=Natural(min_samples=2), max_length=6)
    assert words(data) == {
        "007": [(["bad"], 0), (["good"] * 3, 1)],
        "null": [(["bad", ",", "bad", "day", "&", "no"], 0), (["a", "good", "day", "!"], 1)],
    }
    assert data.preprocessing()["vocabulary"][:6] == ["<pad>", "<unk>", "good", "bad", "day", "!"]
    assert (data.info.vocab_size, data.info.input_shape, data.info.num_classes) == (10, (6,), 2)
    assert ssl._create_default_https_context is verification


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text("ab É'\".,!<br />\x85\t&;", max_size=12), max_size=8))
def test_tokenising_in_bulk_equals_torchtext_on_each_text(texts):
    tokenize, texts = pytest.importorskip("torchtext").data.get_tokenizer("basic_english"), ["<br", "/>", *texts]
    content = raw([(0, "u", text) for text in texts]).encode()
    data = load(content, tokenizer="basic_english")
    assert words(data) == {"u": [(tokenize(html.unescape(text)), 0) for text in texts]}
    assert data.fingerprint == load(content, tokenizer=tokenize).fingerprint


@pytest.mark.parametrize(
    "content",
    [
        raw().encode("utf-8-sig"),
        raw(delimiter="\t").encode("utf-16"),
        ("target;id;date;flag;user;text\n\n" + raw([*TWEETS, (2, "x", "neutral")], delimiter=";")).encode(),
    ],
)
def test_a_saving_changes_nothing(content):
    assert words(load(content)) == words(load())


def test_the_archive_its_folder_and_leaf_json_agree():
    Path("data").mkdir()
    with zipfile.ZipFile("data/trainingandtestdata.zip", "w") as archive:
        archive.writestr("testdata.manual.2009.06.14.csv", raw([(4, "other", "x")]))
        archive.writestr("training.1600000.processed.noemoticon.csv", raw().encode("latin-1"))
    for split, tweets in (("train", TWEETS), ("test", [(4, "solo", "good novelty")])):
        users = {user: {"x": [], "y": []} for _, user, _ in tweets}
        for polarity, user, text in tweets:
            users[user]["x"].append(["1", "date", "NO_QUERY", user, text, "training"])
            users[user]["y"].append(polarity // 4)
        Path("leaf", split).mkdir(parents=True)
        Path("leaf", split, "all.json").write_text(json.dumps({"users": list(users), "user_data": users}))
    leaf = load(root="leaf")
    assert words(load(root="data")) == words(leaf) == words(load())
    assert words(leaf, "test") == {"solo": [(["good", "<unk>"], 1)]}


def test_the_vocabulary_comes_from_training_texts_alone():
    content = raw([(0, f"u{row % 3}", f"word{row}") for row in range(30)]).encode()
    data = load(content, test_fraction=0.2, val_fraction=0.25, new_clients=1)
    assert data.info.vocab_size == 2 + 12
    assert {text[0] for split in ("val", "test") for rows in words(data, split).values() for text, _ in rows} == {
        "<unk>"
    }


def test_the_vocabulary_is_capped_by_rank_and_by_count():
    assert load(max_words=2).preprocessing()["vocabulary"] == ["<pad>", "<unk>", "good", "bad"]
    assert load(max_words=3).preprocessing()["vocabulary"][-1] == '"good"'
    assert load(min_count=3).preprocessing()["vocabulary"] == ["<pad>", "<unk>", "good"]


def test_new_texts_become_the_inputs_that_scoring_used():
    data = load()
    Path("new.txt").write_text(f"\n{TWEETS[0][2]}\n", encoding="utf-16")
    inputs = data.read_inputs("new.txt")
    assert (inputs.dataset[0][0].tolist(), inputs.names) == (data.clients.train["null"][0][0].tolist(), ["2"])


def test_glove_vectors_follow_the_vocabulary():
    Path("glove.txt").write_text("the 9 9\nbad -1 0.5\ngood 1 2\n")
    data = load(vectors="glove.txt")
    assert data.preprocessing()["vocabulary"] == ["<pad>", "<unk>", "good", "bad"]
    assert data.info.word_vectors.tolist() == [[0, 0], [0, 0], [1, 2], [-1, 0.5]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v.txt", "a 1 2\n. . . 3 4\n\x85 5 6\n. 7 8\n"),
        ("v.vec", "4 2\r\na 1 2 \r\n. . . 3 4 \r\n\x85 5 6 \r\n. 7 8 \r\n"),
        (
            "v.json",
            json.dumps({"vocab": ["a", ". . .", "\x85", "."], "emba": [[1, 2], [3, 4], [5, 6], [7, 8], [0, 0]]}),
        ),
    ],
)
def test_tokens_that_are_or_hold_white_space(name, content):
    Path(name).write_bytes(content.encode())
    found = {word: vector.tolist() for word, vector in read_vectors(name, {". . .", "\x85", "."}).items()}
    assert found == {". . .": [3, 4], "\x85": [5, 6], ".": [7, 8]}


@pytest.mark.parametrize(("content", "message"), [("a 1 2\ngood 1\n", "row 2"), ("", "row 1"), ("a 1\n", "no word")])
def test_broken_vectors_are_refused(content, message):
    Path("glove.txt").write_text(content)
    with pytest.raises(ValueError, match=message):
        load(vectors="glove.txt")


@pytest.mark.parametrize("line", ['"1","1","d","q","u","t"', '"0","1","d","q","u"', "0,1,d,q,u,a,b", '0,1,d,q,u,"t'])
def test_a_broken_row_is_named(line):
    with pytest.raises(ValueError, match=r"tweets\.csv, row 6"):
        load((raw() + line).encode())


def test_missing_things_are_named(monkeypatch, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"trainingandtestdata\.zip"):
        load(root=tmp_path)
    with pytest.raises(TypeError, match="list of strings"):
        load(tokenizer=str.lower)
    monkeypatch.setitem(sys.modules, "torchtext", None)
    assert load().info.vocab_size > 2
    with pytest.raises(ImportError, match=r"\[text\]"):
        load(tokenizer="basic_english")
