from pathlib import Path

import numpy as np
import pytest

from plfed.data import IID, NPZ
from tests.data.samples import ready


def medmnist(shape, labels=1):
    rng, arrays = np.random.RandomState(0), {}
    for split, count in {"train": 8, "val": 2, "test": 4}.items():
        arrays[f"{split}_images"] = rng.randint(0, 256, (count, *shape), np.uint8)
        arrays[f"{split}_labels"] = (np.arange(count * labels).reshape(labels, count).T % 2).astype(np.uint8)
    np.savez_compressed("m.npz", **arrays)
    return arrays


@pytest.mark.parametrize(("shape", "served"), [((4, 5), (1, 4, 5)), ((4, 5, 3), (3, 4, 5)), ((4, 5, 6), (1, 4, 5, 6))])
def test_medmnists_images_and_volumes_keep_their_splits(shape, served):
    arrays, data = medmnist(shape), ready(NPZ("m.npz", partition=IID(2)))
    assert (data.info.input_shape, data.info.num_classes) == (served, 2)
    for split, datasets in vars(data.clients).items():
        held = [(x.numpy(), int(y)) for own in datasets.values() for x, y in own]
        found = {((x.transpose(1, 2, 0) if shape[-1] == 3 else x).tobytes(), y) for x, y in held}
        assert found == set(zip(map(bytes, arrays[f"{split}_images"]), arrays[f"{split}_labels"][:, 0], strict=True))


def test_several_labels_a_sample():
    medmnist((4, 4), labels=3)
    assert ready(NPZ("m.npz", partition=IID(2))).info.targets.indicators == "multilabel"


def test_client_ids_from_an_array_or_from_the_files_names():
    np.savez("a.npz", X=[[1.5], [2.5], [3.5]], y=["cat", "dog", "cat"], site=[7, 7, 10])
    data = ready(NPZ("a.npz", client_key="site", test_fraction=0))
    held = {client: [(float(x), int(y)) for x, y in own] for client, own in data.clients.train.items()}
    assert (held, data.class_names) == ({"7": [(1.5, 0), (2.5, 1)], "10": [(3.5, 0)]}, ("cat", "dog"))
    np.savez("b.npz", x_train=[[4.5]], y_train=["dog"], x_test=[[5.5]], y_test=["cat"])
    data = ready(NPZ("."))
    assert (list(data.clients.train), float(data.clients.test["b"][0][0])) == (["a", "b"], 5.5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"signal": [[1]], "y": [0]}, r"\['signal', 'y'\]. Set `input_key`"),
        ({"x": [[1], [2]], "y": [0]}, "differ in length"),
        ({"x": np.array([{}]), "y": [0]}, "no plain array"),
        ({"x": [[np.nan]], "y": [0]}, "missing or infinite"),
        ({"x_test": [[1]], "y_test": [0]}, "no training samples"),
        ({"x": [[1], [2]], "y": [0, 1]}, "does not say whose"),
        (None, "Cannot read"),
    ],
)
def test_what_is_wrong_is_named(arrays, message):
    np.savez("a.npz", **arrays) if arrays else Path("a.npz").write_text("no archive")
    with pytest.raises(ValueError, match=message):
        ready(NPZ("a.npz"))
