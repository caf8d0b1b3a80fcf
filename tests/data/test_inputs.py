import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

from plfed.data import Digits, SyntheticLinear
from plfed.data.inputs import read_image, read_inputs
from tests.data.samples import columns, ready

RAW = load_digits().images[:3]


@pytest.fixture(scope="module")
def digits():
    return ready(Digits())


@pytest.mark.parametrize("array", [RAW, RAW.reshape(3, 64), RAW[:, None].astype(">i4"), RAW[..., None], RAW[0]])
def test_arrays_become_stored_samples(digits, array):
    np.save("new.npy", array)
    dataset, names = digits.read_inputs("new.npy")
    (inputs,) = columns(dataset)
    assert names == ["0", "1", "2"][: array.size // 64]
    assert inputs.dtype == torch.uint8
    assert np.array_equal(inputs[:, 0], RAW[: len(names)])


def test_images_are_scaled_as_the_training_data_and_preprocessing_says_the_rest(digits):
    Path("new/.hidden").mkdir(parents=True)
    for name, image in zip(("2.png", "10.PNG", ".hidden/3.png"), RAW, strict=True):
        Image.fromarray(np.rint(image * 255 / 16).astype(np.uint8)).convert("RGB").save(f"new/{name}")
    dataset, names = digits.read_inputs("new")
    rule = json.loads(json.dumps(digits.preprocessing()))["normalize"]
    expected = (RAW[:2, None] / rule["scale"] - rule["mean"][0]) / rule["std"][0]
    assert names == ["2.png", "10.PNG"]
    np.testing.assert_allclose(digits.transform(columns(dataset)[0]), expected, atol=1e-6)


def test_channels_last_arrays_are_transposed():
    np.save("new.npy", array := np.arange(60, dtype=np.uint8).reshape(1, 4, 5, 3))
    dataset, _ = read_inputs("new.npy", torch.zeros(3, 4, 5, dtype=torch.uint8))
    assert dataset[0][0][2].tolist() == array[0, :, :, 2].tolist()


def test_sixteen_bit_transparent_and_rotated_images():
    Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], np.uint16)).save("deep.png")
    assert read_image(Path("deep.png"), (1, 1, 3)).tolist() == [[[0, 128, 255]]]
    Image.new("RGBA", (1, 1), (0, 0, 0, 0)).save("clear.png")
    assert read_image(Path("clear.png"), (1, 1, 1)).item() == 255
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.fromarray(np.array([[1, 2, 3]], np.uint8)).save("turned.png", exif=exif)
    assert read_image(Path("turned.png"), (1, 1, 3)).tolist() == [[[3, 2, 1]]]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (RAW / 16, "scaled already"),
        (RAW * 15, "from 0 to 16"),
        (RAW[:, :7], r"shape \(3, 7, 8\)"),
        (RAW * np.array([1, np.nan, 1])[:, None, None], "Row 1"),
        (np.array([{}], dtype=object), "not a plain array"),
    ],
)
def test_input_that_would_be_misread_is_refused(digits, array, message):
    np.save("new.npy", array)
    with pytest.raises(ValueError, match=message):
        digits.read_inputs("new.npy")


def test_images_are_refused_where_their_scaling_is_unknown():
    Image.new("L", (10, 1)).save("new.png")
    with pytest.raises(ValueError, match="not 8-bit images"):
        SyntheticLinear().read_inputs("new.png")
