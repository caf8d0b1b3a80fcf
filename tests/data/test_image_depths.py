from pathlib import Path

import numpy as np
import pytest
from PIL import Image, features

from plfed.data import ImageFolder


def grey_of(name, value, dtype, **options):
    for folder in ("a/cat", "a/dog"):
        Path("set", folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 8), value, dtype)).save(Path("set", folder, name))
    return ImageFolder("set", **options).load_samples()[0].dataset[0][0].unique().tolist()


@pytest.mark.parametrize("name", ["x.png", "x.pgm", "x.tif"])
def test_16_bits_are_scaled(name):
    assert grey_of(name, 100 * 257, "u2") == [100]


@pytest.mark.parametrize(
    ("value", "dtype", "pixel_range"),
    [(100 * 257, "i4", (0, 65535)), (100 / 255, "f4", (0, 1)), (-600, "i4", (-1000, 20))],
)
def test_32_bits_need_their_range(value, dtype, pixel_range):
    with pytest.raises(ValueError, match=r"x\.tif has pixels from.*`pixel_range`"):
        grey_of("x.tif", value, dtype)
    assert grey_of("x.tif", value, dtype, pixel_range=pixel_range) == [100]


def test_12_of_16_bits_are_reported(caplog):
    assert (grey_of("x.png", 1606, "u2", pixel_range=(0, 4095)), caplog.text) == ([100], "")
    assert grey_of("x.png", 1606, "u2") == [6] and "nearly black" in caplog.text


@pytest.mark.parametrize("name", ["x.jfif", "x.avif"])
def test_further_formats(name):
    if name == "x.avif" and not features.check("avif"):
        pytest.skip("this Pillow reads no AVIF")
    assert grey_of(name, 100, "u1") == pytest.approx([100], abs=1)
