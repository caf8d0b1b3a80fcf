"""Reads new, unlabelled input for prediction: NumPy arrays and image files."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from plfed.data.io.files import existing, visible_files

FIRST_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
IMAGE_SUFFIXES = (*FIRST_IMAGE_SUFFIXES, ".jfif", ".jpe", ".avif", ".pbm", ".pnm", ".jp2")
_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)

# The values that are black and white in images of more than 8 bits. The first reading rules `clip` most such images.
PixelRange = tuple[float, float] | Literal["clip"] | None


class Inputs(NamedTuple):
    """Input to predict on.

    Attributes:
        dataset: A map-style dataset of 1-tuples ``(input,)``, to be collated and transformed as scored data is.
        names: What to call each row in the output.
    """

    dataset: Any
    names: list[str]


@dataclass
class Request:
    """Raw input that is to be predicted on.

    Attributes:
        client: Whose all of it is. Without one, a table may say.
        known: The clients that there are models for.
        keep: The columns of a table to carry into the output.
        options: How the file is written, where that differs from the training data.
    """

    path: str | Path
    client: str | None = None
    known: Sequence[str] = ()
    keep: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def refuse_columns(self) -> None:
        """For input that is no table."""
        if self.keep or self.options.keys() - {"pixel_range"}:
            cause = f"`{'keep' if self.keep else 'input_format'}` is for tables, and {self.path} is not read as one."
            raise ValueError(f"{cause} Leave it out; the output's `input` column names each file or row.")


class NewInput(NamedTuple):
    """:class:`Inputs`, with each row's client if the file says, and by column the cells to carry along."""

    dataset: Any
    names: list[str]
    clients: list[str] | None = None
    kept: Mapping[str, list[str]] = {}


@dataclass(eq=False, repr=False)
class Images(Dataset):
    """Files that are decoded when they are asked for, each with its target if there are any."""

    files: list[Path]
    shape: tuple[int, ...]
    pixel_range: PixelRange
    white: int = 255
    targets: Any = ()
    fingerprint: str | None = None

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        image = read_image(self.files[row], self.shape, white=self.white, pixel_range=self.pixel_range)
        return (image, int(self.targets[row])) if len(self.targets) else (image,)


def read_inputs(path: str | Path, like: Tensor, white: int = 255, pixel_range: PixelRange = None) -> Inputs:
    """Read a ``.npy`` file, an image, or a folder of either, into the shape and dtype of the stored sample ``like``."""
    path = existing(path)
    files = visible_files(path, (".npy", *IMAGE_SUFFIXES)) if path.is_dir() else [path]
    names = [file.relative_to(path).as_posix() if path.is_dir() else file.name for file in files]
    kinds = {file.suffix.lower() for file in files}
    if kinds == {".npy"}:
        arrays = [_read_array(file, like, white) for file in files]
        prefixes = [f"{name}:" if path.is_dir() else "" for name in names]
        rows = [f"{prefix}{row}" for prefix, array in zip(prefixes, arrays, strict=True) for row in range(len(array))]
        return Inputs(TensorDataset(torch.cat(arrays)), rows)
    if not kinds or not kinds <= set(IMAGE_SUFFIXES):
        raise ValueError(f"Cannot predict on {path}. Give a .npy file, an image, or a folder of one of the two kinds.")
    if like.dtype != torch.uint8 or like.ndim != 3 or len(like) not in (1, 3):
        cause = f"The training inputs are {like.dtype} of shape {tuple(like.shape)}, not 8-bit images"
        raise ValueError(f"{cause}, so {path} cannot be scaled. Give a .npy file of inputs prepared as they were.")
    return Inputs(Images(files, tuple(like.shape), pixel_range, white), names)


def check_pixel_range(pixel_range: Sequence[float] | None) -> tuple[float, float] | None:
    """Return it as a pair of a lower and a higher number."""
    if pixel_range is not None and (len(pixel_range) != 2 or not pixel_range[0] < pixel_range[1]):
        raise ValueError(f"`pixel_range` is {pixel_range}. Give the values of black and white, as in [0, 4095].")
    return None if pixel_range is None else (pixel_range[0], pixel_range[1])


def open_image(file: Path, pixel_range: PixelRange = None) -> Image.Image:
    """Decode an image to 8-bit RGB, upright, and on white where it is transparent."""
    try:
        with Image.open(file) as opened:
            image, kind = ImageOps.exif_transpose(opened), opened.format
    except _UNREADABLE as error:
        raise ValueError(f"Cannot read the image {file}: {error}. Replace it or remove it.") from error
    if image.mode[0] in "IF":
        image = _to_8_bits(image, kind, pixel_range, file)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def range_of_bits(files: Iterable[Any]) -> tuple[int, int] | None:
    """The range of the bits that 16-bit grey images use, if they leave some unused, as scanners and microscopes do."""
    brightest = -1
    for file in files:
        with suppress(*_UNREADABLE), Image.open(file) as image:  # A damaged one is reported when it is read.
            if image.mode.startswith("I;16") and (brightest := max(brightest, int(np.asarray(image).max()))) >= 2**15:
                return None
    return None if brightest < 0 else (0, 2 ** max(brightest.bit_length(), 8) - 1)


def is_grey(file: Any) -> bool:
    """Whether an image has no colour. Only one that is stored with colours is decoded."""
    with suppress(*_UNREADABLE), Image.open(file) as image:
        return Image.getmodebase(image.mode) == "L" or not np.ptp(np.asarray(image.convert("RGB")), axis=2).any()
    return True


def _to_8_bits(image: Image.Image, kind: str | None, pixel_range: PixelRange, file: Path) -> Image.Image:
    """Scale a grey image of 16 or 32 bits, which Pillow would clip. Only 16 bits imply which value is white."""
    pixels = np.asarray(image)
    if isinstance(pixel_range, tuple):
        low, high = pixel_range
        shares = np.nan_to_num((pixels.astype(float) - low) / (high - low)).clip(0, 1)
        return Image.fromarray(np.rint(255 * shares).astype(np.uint8))
    if image.mode.startswith("I;16") or (image.mode == "I" and kind == "PPM" and pixel_range != "clip"):
        return Image.fromarray((pixels >> 8).astype(np.uint8))
    low, high = pixels.min(), pixels.max()
    if pixel_range == "clip" or (low >= 0 and high <= 255 and not (image.mode == "F" and 0 < high <= 1)):
        return image
    advice = "Set `pixel_range` to the values of black and white, such as [0, 1] or [0, 65535]."
    raise ValueError(f"{file} has pixels from {low:g} to {high:g}, and does not say which value is white. {advice}")


def read_image(file: Path, shape: tuple[int, ...], white: int = 255, pixel_range: PixelRange = None) -> Tensor:
    """Decode an image to uint8 ``[C, H, W]``, scaled to cover ``shape`` and cropped about its centre."""
    channels, height, width = shape
    image = open_image(file, pixel_range).convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.array(image)).view(height, width, channels).permute(2, 0, 1).contiguous()
    return pixels if white == 255 else (pixels * (white / 255)).round().to(torch.uint8)


def _read_array(file: Path, like: Tensor, white: int) -> Tensor:
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, OSError, EOFError) as error:
        raise ValueError(f"{file} is not a plain array. Write it with `numpy.save`, without objects.") from error
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or not array.size:
        raise ValueError(f"{file} holds no array of numbers. Write one with `numpy.save`, a row an input.")
    values = _shaped(np.array(array, dtype=array.dtype.newbyteorder("=")), tuple(like.shape), file)
    if not (finite := np.isfinite(values).reshape(len(values), -1).all(1)).all():
        raise ValueError(f"Row {finite.argmin()} of {file} has a missing or infinite value. Fill it in or remove it.")
    if not like.is_floating_point():
        high = white if like.dtype == torch.uint8 else np.inf
        if (values % 1 != 0).any() or values.min() < 0 or values.max() > high:
            raise ValueError(f"{file} looks scaled already. Give the raw values: whole numbers from 0 to {high}.")
        values = values.astype(like.numpy(force=True).dtype)
    return torch.from_numpy(np.ascontiguousarray(values)).to(like.dtype)


def _shaped(array: np.ndarray, shape: tuple[int, ...], file: Path) -> np.ndarray:
    """``array`` as ``[N, *shape]``, from that, from flat rows, from channels-last images or from a single input."""
    squeezed = tuple(size for size in shape if size != 1)
    for batch in (array, array[None]):
        if batch.ndim and batch.shape[1:] in (shape, squeezed, (int(np.prod(shape)),)):
            return batch.reshape(-1, *shape)
        if len(shape) == 3 and batch.shape[1:] == (*shape[1:], shape[0]):
            return batch.transpose(0, 3, 1, 2)
    raise ValueError(f"{file} has the shape {array.shape}. Give rows of shape {shape}, as in the training data.")
