import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plfed.data import IID, LEAF, DataInfo
from tests.data.samples import all_tags, columns, ready, tags, write_leaf

USERS = {"zoë": ([[1], [2], [3]], [0.0, 3.0, 1.0]), "007": ([[4], [5]], [1, 1])}


def read(users, **options):
    return ready(LEAF(write_leaf(Path("all.json"), users), **options))


def test_one_file_is_split_within_each_user():
    data = read(USERS)
    assert data.info == DataInfo((1,), num_classes=4)
    assert [len(held) for held in data.clients.test.values()] == [1, 1]
    assert all_tags({"": data.clients.train["007"]}, {"": data.clients.test["007"]}) == [4, 5]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/all_data_train_{}.json", "test/all_data_test.json"),
        ("data/Train/{}.JSON", "data/Test/0.json"),
        ("mytrain{}.json", "mytest.json"),
    ],
)
def test_files_are_merged_and_joined_by_user(train, test):
    write_leaf(Path("set", train.format(0)), {"b": ([[1]], [0]), "empty": ([], [])})
    write_leaf(Path("set", train.format(1)), {"a": ([[2]], [0]), "b": ([[3]], [0])})
    write_leaf(Path("set", test), {"b": ([[4]], [0]), "a": ([[5]], [2])}).with_name("._0.json").write_bytes(b"\0\5")
    data = ready(LEAF("set"))
    assert (tags(data.clients.train), tags(data.clients.test)) == ({"a": [2], "b": [1, 3]}, {"a": [5], "b": [4]})
    assert data.info.num_classes == 3


def test_a_split_by_user_needs_pooling_to_be_asked_for():
    write_leaf(Path("set/train/0.json"), {"zoë": USERS["zoë"]})
    write_leaf(Path("set/test/0.json"), {"007": USERS["007"]})
    with pytest.raises(ValueError, match="No client of the test data"):
        ready(LEAF("set"))
    assert list(ready(LEAF("set", merge_splits=True)).clients.test) == ["007", "zoë"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_again_reads_the_same(encoding):
    expected = read(USERS, partition=IID(2)).fingerprint
    text = json.dumps(json.loads(Path("all.json").read_text()), indent=2, sort_keys=True, ensure_ascii=False)
    Path("again.txt").write_text(text.replace('"x"', '"X "'), encoding=encoding, newline="\r\n")
    assert ready(LEAF("again.txt", partition=IID(2))).fingerprint == expected


def test_an_id_is_the_same_however_its_accents_are_stored():
    write_leaf(Path("set/train/0.json"), {"zo\u00eb": ([[1]], [0])})
    write_leaf(Path("set/test/0.json"), {"zoe\u0308": ([[2]], [0])})
    assert tags(ready(LEAF("set")).clients.test) == {"zo\u00eb": [2]}


@pytest.mark.parametrize(
    ("y", "options", "targets", "names"),
    [
        (["pos", "neg"], {}, [1, 0], ("neg", "pos")),
        ([1, -1], {}, [1, 0], ("-1", "1")),
        (["2", 0], {}, [2, 0], None),
        ([0.5, 2], {}, [[0.5], [2.0]], None),
        ([1, 2], {"task": "regression"}, [[1.0], [2.0]], None),
    ],
)
def test_targets(y, options, targets, names):
    data = read({"a": ([[1, 2, 3, 4]] * 2, y)}, test_fraction=0, input_shape=[1, 2, 2], **options)
    assert columns(data.clients.train["a"])[1].tolist() == targets
    assert (data.info.class_names, data.info.input_shape) == (names, (1, 2, 2))


@pytest.mark.parametrize(
    ("old", "new", "target"), [(["a", "b"], "b", 1), ([-1, 1], 1, 1), ([0, 7], 2, 2), ([0.5, 1], 3, [3.0])]
)
def test_another_file_is_labelled_as_the_trained_model_expects(old, new, target):
    trained = read({"a": ([[0], [0]], old)})
    data = LEAF(write_leaf(Path("new.json"), {"b": ([[0]], [new])}))
    data.load_state_dict(json.loads(json.dumps(trained.state_dict())))
    assert (columns(ready(data).clients.train["b"])[1].tolist(), data.info) == ([target], trained.info)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1], [None]], [0, 0], "`x` of sample 1 has a missing"),
        ([[1], [1, 2]], [0, 0], r"`x` of sample 1 has the shape \(2,\)"),
        ([[1, 2]], [0], "same shape"),
        ([[1]], [0, 0], "`x` has 1 samples and `y` has 2"),
        ([[1]], [None], "`y` of sample 0"),
        (["to be or not to b"], ["e"], "Shakespeare"),
        ([["1", "Mon", "NO_QUERY", "b", "hi", "training"]], [1], "Sent140"),
    ],
)
def test_faults_are_named_with_file_user_and_sample(x, y, message):
    with pytest.raises(ValueError, match=f"all.json, client 'b': .*{message}"):
        read({"a": ([[0]], [0]), "b": (x, y)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"user_data": {"a": {"x": [1], "y": [1]}, "a": {"x": [2], "y": [1]}}}', "'a' occurs twice"),
        ('{"users": ["a"], "user_data": {}}', "lists the user 'a'"),
        ('{"user_data": {"a": {"x": [1', "line 1 column"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not LEAF data"),
    ],
    ids=range(5),
)
def test_broken_files(text, message):
    Path("all.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        ready(LEAF("all.json"))


scalars = st.integers(0, 3) | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner))
pairs = st.lists(st.tuples(st.just([1.5]) | values, st.just(1) | values), max_size=3)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.text(max_size=2), pairs, max_size=3))
def test_any_content_gives_every_sample_once_or_an_error_that_names_the_file(users):
    with tempfile.TemporaryDirectory() as folder:
        content = {user: ([x for x, _ in held], [y for _, y in held]) for user, held in users.items()}
        try:
            clients = ready(LEAF(write_leaf(Path(folder, "any.json"), content))).clients
        except ValueError as error:
            assert "any.json" in str(error)
            return
    rows = [row for held in [*clients.train.values(), *clients.test.values()] for row in held.indices]
    assert sorted(rows) == list(range(sum(map(len, users.values()))))


@pytest.mark.skipif("PLFED_TEST_DATA" not in os.environ, reason="PLFED_TEST_DATA is not set")
def test_real_file():
    folder = Path(os.environ["PLFED_TEST_DATA"], "leaf-synthetic")
    content = json.loads((folder / "all_data.json").read_text())
    data = ready(LEAF(folder, test_fraction=0))
    assert [len(data.clients.train[user]) for user in content["users"]] == content["num_samples"]
    assert data.info == DataInfo((60,), num_classes=10)
