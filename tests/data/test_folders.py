from pathlib import Path

import pytest
import torch
from PIL import Image

from plfed.data import IID, ImageFolder, inputs
from tests.data.samples import columns, ready


def write(*names, size=(4, 4)):
    """The n-th image is all grey of the shade n."""
    for shade, name in enumerate(names):
        Path("top", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, shade).save(Path("top", name), "PNG")


def contents(datasets):
    return {
        client: [(int(x[0, 0, 0]), y) for x, y in map(held.__getitem__, range(len(held)))]
        for client, held in datasets.items()
    }


def test_a_folder_a_client_with_classes_numbered_across_clients():
    write("01/dog/a.png", "01/train/b.PNG", "1/Dog /a.png", "1/ant/a.png", "1/ant/._a.png", "__MACOSX/1/ant/a.png")
    Path("top/1/ant/Thumbs.db").write_bytes(b"\0")
    Path("top/1/ant/loop").symlink_to(Path("top").absolute())
    data = ready(ImageFolder("top", test_fraction=0))
    assert contents(data.clients.train) == {"01": [(0, 1), (1, 2)], "1": [(2, 1), (3, 0)]}
    assert (data.info.class_names, data.info.input_shape) == (("ant", "dog", "train"), (3, 4, 4))


@pytest.mark.parametrize("pattern", ["{split}/a/{label}/0.png", "a/{split}/{label}/0.png"])
def test_split_folders_before_or_after_the_client(pattern):
    places = [("train", "x"), ("train", "y"), ("valid", "y"), ("Test", "x")]
    write(*(pattern.format(split=split, label=label) for split, label in places))
    clients = ready(ImageFolder("top")).clients
    held = [contents(split)["a"] for split in (clients.train, clients.val, clients.test)]
    assert held == [[(0, 0), (1, 1)], [(2, 1)], [(3, 0)]]


def test_one_tree_is_partitioned_without_decoding_it(monkeypatch):
    write(*(f"{label}/{index}.png" for label in "ab" for index in range(10)))
    decoded, decode = [], inputs.read_image
    monkeypatch.setattr(inputs, "read_image", lambda file, shape, **_: decoded.append(file) or decode(file, shape))
    data = ready(ImageFolder("top", partition=IID(2), label_groups=2, image_size=(2, 3), grayscale=True))
    assert (data.info.input_shape, len(data.fingerprint), len(decoded)) == ((1, 2, 3), 16, 1)
    shades = []
    for split in (data.clients.train, data.clients.test):
        for client, held in contents(split).items():
            assert [label for _, label in held] == [(shade // 10) ^ data.clusters[client] for shade, _ in held]
            shades += [shade for shade, _ in held]
    assert sorted(shades) == list(range(20))


def test_new_images_are_read_as_training_images_are():
    write("c/a/0.png", "c/b/0.png", size=(300, 240))
    data = ready(ImageFolder("top", test_fraction=0, augment=True))
    (new,), (stored, _) = columns(data.read_inputs("top/c").dataset), columns(data.clients.train["c"])
    assert torch.equal(new, stored)
    assert data.augment(stored, torch.Generator()).shape == (2, 3, 224, 224)


def test_layout_settles_what_nested_folders_mean():
    write("a/0.png", "a/more/0.png", "b/0.png")
    with pytest.raises(ValueError, match=r"more/0.png is not at <class>/<image>.*`layout`"):
        ready(ImageFolder("top"))
    data = ready(ImageFolder("top", layout="classes", partition=IID(1), test_fraction=0))
    assert contents(data.clients.train) == {"0": [(0, 0), (1, 0), (2, 1)]}


def test_a_broken_image_is_named():
    write("c/a/0.png", "c/b/0.png")
    Path("top/c/b/0.png").write_bytes(b"not a picture")
    with pytest.raises(ValueError, match=r"c/b/0\.png"):
        columns(ready(ImageFolder("top", test_fraction=0)).clients.train["c"])


def test_another_folder_is_read_as_the_trained_model_expects():
    write("old/c/a/0.png", "old/c/b/0.png")
    write("new/d/b/0.png", size=(9, 9))
    trained, new = ready(ImageFolder("top/old")), ImageFolder("top/new")
    new.load_state_dict(trained.state_dict())
    assert (contents(ready(new).clients.train), new.info) == ({"d": [(0, 1)]}, trained.info)
    write("new/d/z/0.png")
    with pytest.raises(ValueError, match="class 'z', which the trained model lacks"):
        ready(new, seed=1)
