import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from plfed.data import DataInfo, PFLlib
from tests.data.samples import Exploit, columns, ready

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 1, 2, 2)


def write(split, client, x, y):
    """As PFLlib's generators do."""
    Path("set", split).mkdir(parents=True, exist_ok=True)
    np.savez_compressed(f"set/{split}/{client}.npz", data={"x": x, "y": y})
    return Path(f"set/{split}/{client}.npz")


def test_clients_keep_their_numbers_splits_and_scaling():
    write("train", 10, X[:2], np.array([0, 1]))
    write("train", 2, X[2:5], [np.int64(1)] * 3)
    write("test", 2, X[5:], np.array([4]))
    Path("set/train/._2.npz").write_bytes(b"\0")
    data = ready(PFLlib("set"))
    assert (list(data.clients.train), list(data.clients.test)) == (["2", "10"], ["2"])
    assert np.array_equal(columns(data.clients.train["2"])[0], X[2:5])
    assert (data.info, data.transform) == (DataInfo((1, 2, 2), num_classes=5), None)


def test_token_windows_are_moved_off_the_padding_id():
    write("train", 0, np.array([[0, 5, 79], [5, 79, 2]]), np.array([2, 0]))
    data = ready(PFLlib("set", test_fraction=0))
    assert data.transform(columns(data.clients.train["0"])[0]).tolist() == [[1, 6, 80], [6, 80, 3]]
    assert data.info.vocab_size == 81


def test_news_pairs_keep_their_padding():
    write("train", 0, np.array([([7, 3, 0], 2), ([4, 0, 0], 1)], dtype=object), np.array([1, 0]))
    data = ready(PFLlib("set", test_fraction=0))
    assert columns(data.clients.train["0"])[0].tolist() == [[7, 3, 0], [4, 0, 0]]
    assert (data.info.vocab_size, data.transform) == (8, None)


def test_an_archive_cannot_run_code():
    write("train", 0, Exploit(), [0])
    with pytest.raises(ValueError, match=r"0\.npz.*only NumPy arrays"):
        ready(PFLlib("set"))
    assert not Path("exploited").exists()


def test_a_damaged_archive_reads_right_or_is_named():
    file = write("train", 0, X, np.arange(6))
    whole, rng = file.read_bytes(), np.random.RandomState(0)
    for position in rng.permutation(len(whole))[:150]:
        file.write_bytes(whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :])
        try:
            x, y = columns(ready(PFLlib("set", test_fraction=0)).clients.train["0"])
        except ValueError as error:
            assert "0.npz" in str(error)
        else:
            assert np.array_equal(x, X)
            assert y.tolist() == list(range(6))


@pytest.mark.skipif("PLFED_TEST_DATA" not in os.environ, reason="PLFED_TEST_DATA is not set")
def test_real_folder_agrees_with_its_config():
    folder = Path(os.environ["PLFED_TEST_DATA"], "mnist-pfllib")
    data = ready(PFLlib(folder))
    listed = json.loads((folder / "config.json").read_text())["Size of samples for labels in clients"]
    for client, counts in enumerate(listed):
        held = [part.labels[rows[str(client)]] for part, rows in zip(data.samples, data.rows, strict=True)]
        assert Counter(np.concatenate(held).tolist()) == dict(counts)
