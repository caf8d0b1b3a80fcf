from pathlib import Path

import numpy as np
import pytest
from PIL import Image, features

from plfed.data import ImageFolder
from plfed.runs.migration import Migration


def grey_of(name, value, dtype, **options):
    for folder in ("a/cat", "a/dog"):
        Path("set", folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 8), value, dtype)).save(Path("set", folder, name))
    return ImageFolder("set", **options).load_samples()[0].dataset[0][0].unique().tolist()


@pytest.mark.parametrize("name", ["x.png", "x.pgm", "x.tif"])
def test_16_bits_are_scaled(name):
    assert grey_of(name, 200 * 257, "u2") == [200]


@pytest.mark.parametrize(
    ("value", "dtype", "pixel_range"),
    [(100 * 257, "i4", (0, 65535)), (100 / 255, "f4", (0, 1)), (-600, "i4", (-1000, 20))],
)
def test_32_bits_need_their_range(value, dtype, pixel_range):
    with pytest.raises(ValueError, match=r"x\.tif has pixels from.*`pixel_range`"):
        grey_of("x.tif", value, dtype)
    assert grey_of("x.tif", value, dtype, pixel_range=pixel_range) == [100]


def test_12_of_16_bits_fill_the_range_for_new_images_too_but_not_in_a_stored_run():
    assert grey_of("bright.png", 4095, "u2") == grey_of("dim.png", 1606, "u2") == [255]
    (data := ImageFolder("set")).setup()
    assert data.samples[0].dataset[1][0].unique().tolist() == [100]
    assert data.read_inputs("set/a/cat/dim.png").dataset[0][0].unique().tolist() == [100]
    Migration(1).attributes(stored := ImageFolder("set"))
    assert stored.load_samples()[0].dataset[1][0].unique().tolist() == [1606 >> 8]
    state = data.state_dict()
    for file in Path("set").rglob("bright.png"):
        file.unlink()
    (new := ImageFolder("set")).load_state_dict(state)
    assert new.load_samples()[0].dataset[0][0].unique().tolist() == [100]


def test_an_image_that_cannot_be_read_is_refused_unless_it_has_been_converted():
    grey_of("x.png", 9, "u1")
    Path("set/a/cat/x.heic").touch()
    assert grey_of("x.png", 9, "u1") == [9]
    Path("set/a/cat/y.heic").touch()
    with pytest.raises(ValueError, match=r"1 images cannot be read, such as .*y\.heic"):
        grey_of("x.png", 9, "u1")


@pytest.mark.parametrize("name", ["x.jfif", "x.avif"])
def test_further_formats(name):
    if name == "x.avif" and not features.check("avif"):
        pytest.skip("this Pillow reads no AVIF")
    assert grey_of(name, 100, "u1") == pytest.approx([100], abs=1)
