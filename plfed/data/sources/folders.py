"""Image files in folders that are named after classes and clients."""

import hashlib
import logging
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from plfed.data.inputs import FIRST_IMAGE_SUFFIXES, IMAGE_SUFFIXES, Images, check_pixel_range, open_image, range_of_bits
from plfed.data.io.files import FIRST_RULES, existing, natural_key, tidy_name, visible_files
from plfed.data.partitioned import PartitionedDataModule
from plfed.data.partitions import Samples
from plfed.data.samples.labels import check_class_names, class_indices
from plfed.data.transforms import CropAndFlip, Normalize
from plfed.utils.checks import check_choice, check_count, check_positive

log = logging.getLogger("plfed")

MAX_SIDE = 4096
_UNREAD_SUFFIXES = (".heic", ".heif", ".dcm", ".jxl", ".dng", ".cr2", ".nef", ".nii", ".nii.gz")
_DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".jp2")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")


class _Entry(NamedTuple):
    file: Path
    split: str
    client: str
    label: str


class ImageFolder(PartitionedDataModule):
    """Image files as ``<client>/<class>/``, or as ``<class>/`` for a partition to deal. They are decoded on demand.

    Folders named ``train``, ``val`` and ``test`` may stand before or after ``<client>``.

    Args:
        path: The top folder.
        layout: Whether the top folders are ``clients`` or ``classes``. With ``auto``, the depth of the files decides.
        image_size: The side, or the height and width, to which images are scaled and centre-cropped. The default is
            the first training image's size, or 224 if that is larger.
        grayscale: Read one channel, not three.
        mean: What is subtracted from each channel, once scaled to [0, 1]. The default is ImageNet's, or 0.5 for grey.
        std: What each channel is then divided by. The default is ImageNet's, or 0.5 for grey.
        augment: Shift training images at random by up to an eighth of their side, and mirror half of them.
        pixel_range: The values that are black and white in grey images of 16 or 32 bits, such as ``[0, 4095]``.
            For 16 bits, the default is the range of the bits that the training images use.
        class_names: The classes, in place of the folders that are found. Privacy needs them, and ``image_size``.
    """

    transform: Normalize
    _has_rules = _surveys_images = True
    _found_range = False

    def __init__(
        self,
        path: str | Path,
        layout: Literal["auto", "clients", "classes"] = "auto",
        image_size: int | tuple[int, int] | None = None,
        grayscale: bool = False,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        augment: bool = False,
        pixel_range: tuple[float, float] | None = None,
        class_names: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path = Path(path)
        self.layout = check_choice("layout", layout, ("auto", "clients", "classes"))
        self.image_size = (image_size, image_size) if isinstance(image_size, int) else image_size
        if self.image_size and max(check_count("image_size", side) for side in self.image_size) > MAX_SIDE:
            raise ValueError(f"`image_size` is {image_size}. Give at most {MAX_SIDE}.")
        self.channels = 1 if grayscale else 3
        mean = mean or ([0.5] if grayscale else [0.485, 0.456, 0.406])
        std = [check_positive("std", value) for value in std or ([0.5] if grayscale else [0.229, 0.224, 0.225])]
        if {len(mean), len(std)} != {self.channels}:
            raise ValueError(f"`mean` is {mean} and `std` is {std}. Give {self.channels} of each, one a channel.")
        self.transform = Normalize(mean, std)
        self._augments, self._pixel_range = augment, check_pixel_range(pixel_range)
        self.class_names = self._stated_classes = check_class_names(class_names)

    def load_samples(self) -> tuple[Samples, Samples | None]:
        top = existing(self.path)
        entries = _one_spelling(self._entries(top))
        splits = {split: [entry for entry in entries if entry.split == split] for split in ("train", "val", "test")}
        if not splits["train"]:
            raise ValueError(f"{top} has validation or test images only. Give the folder that holds `train` too.")
        if splits["val"] and not splits["test"]:
            log.warning("%s has no test folder, so its validation folder is used as the test data.", top)
            splits["val"], splits["test"] = [], splits["val"]
        names = self.class_names = self.class_names or tuple(sorted({e.label for e in entries}, key=natural_key))
        if len(names) < 2:
            raise ValueError(f"{top} has the one class {names[0]!r}. Give a folder for each class.")
        if self._surveys_images and self._pixel_range is None:
            deep = (entry.file for entry in splits["train"] if entry.file.suffix.lower() in _DEEP_SUFFIXES)
            self._pixel_range = range_of_bits(deep)
            self._found_range = self._pixel_range is not None
        first = open_image(splits["train"][0].file, self._reading_range)
        width, height = self.image_size[::-1] if self.image_size else first.size
        if not self.image_size and max(width, height) > 224:
            width = height = 224
        shape = self.channels, height, width
        self.augment = CropAndFlip(max(min(width, height) // 8, 1)) if self._augments else None

        def samples(part: list[_Entry]) -> Samples:
            files, labels = [entry.file for entry in part], class_indices((entry.label for entry in part), names, top)
            listing = [(file.relative_to(top).as_posix(), file.stat().st_size) for file in files]
            scale = self._reading_range if isinstance(self._reading_range, tuple) else ()
            digest = hashlib.sha256(ascii((shape, listing, *scale)).encode()).hexdigest()
            images = Images(files, shape, self._reading_range, targets=labels, fingerprint=digest)
            return Samples(images, labels, [entry.client for entry in part] if part[0].client else None)

        self._val, test = (samples(splits[split]) if splits[split] else None for split in ("val", "test"))
        return samples(splits["train"]), test

    def state_dict(self) -> dict[str, Any]:
        """The classes and the image size, which another folder given to the trained model must agree with."""
        names, size = list(self.info.class_names or ()), list(self.info.input_shape[1:])
        return {"class_names": names, "image_size": size, "rules": self._rules, "pixel_range": self._pixel_range}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Number the classes and size the images as an earlier run did."""
        self._forget_setup()
        self.class_names = self._stated_classes = tuple(state_dict["class_names"])
        self.image_size = tuple(state_dict["image_size"])
        self._pixel_range = self._pixel_range or check_pixel_range(state_dict.get("pixel_range"))
        self._surveys_images = False

    def undeclared(self) -> dict[str, str]:
        found = super().undeclared() | ({} if self._stated_classes else {"its classes": "list `class_names`"})
        found |= {"the images' range": "set `pixel_range`"} if self._found_range else {}
        return found | ({} if self.image_size else {"the images' size": "set `image_size`"})

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {"resize": "bilinear, to cover the input shape, then cropped at the centre"}

    def _entries(self, top: Path) -> list[_Entry]:
        files = visible_files(top, FIRST_IMAGE_SUFFIXES if self._rules == FIRST_RULES else IMAGE_SUFFIXES)
        unread = [] if self._reopened else visible_files(top, _UNREAD_SUFFIXES)
        converted = {file.with_suffix("") for file in files} if unread else ()
        if unread := [file for file in unread if file.with_suffix("") not in converted]:
            advice = "Save each as PNG beside it, or move them."
            raise ValueError(f"{len(unread)} images cannot be read, such as {unread[0]}. {advice}")
        if not files:
            raise FileNotFoundError(f"{top} is no folder of images. Give one laid out as <client>/<class>/<image>.")
        placed = [(file, *_without_split(file.relative_to(top).parts[:-1])) for file in files]
        depths = np.array([len(folders) for *_, folders in placed])
        usual = int(np.bincount(depths).argmax())
        by_client = self.layout == "clients" or (self.layout == "auto" and usual > 1)
        odd = depths < 1 + by_client if self.layout != "auto" else depths != min(max(usual, 1), 2)
        if odd.any():
            cause = f"{files[odd.argmax()]} is not at {'<client>/' * by_client}<class>/<image>."
            raise ValueError(f"{cause} Move it; or, if classes have subfolders, set `layout` to clients or classes.")
        return [_Entry(file, split, names[0] if by_client else "", names[by_client]) for file, split, names in placed]


def _without_split(folders: tuple[str, ...]) -> tuple[str, list[str]]:
    """The split that a file's folders name, and the other folders. The last is a class, even if it is `train`."""
    names = [tidy_name(name) or name for name in folders]
    for position, name in enumerate(names[:-1][:2]):
        if name.lower() in _SPLITS:
            return _SPLITS[name.lower()], names[:position] + names[position + 1 :]
    return "train", names


def _one_spelling(entries: list[_Entry]) -> list[_Entry]:
    """Take `Cat` at one client and `cat` at another for one class, unless some folder tells classes apart by case."""
    folders = {(entry.split, entry.client, entry.label) for entry in entries}
    if len({(split, client, label.casefold()) for split, client, label in folders}) < len(folders):
        return entries
    names = sorted({entry.label for entry in entries})
    spelling = {name.casefold(): name for name in names}
    if merged := [name for name in names if spelling[name.casefold()] != name]:
        log.warning("Class folders that differ only in letter case are one class: %s", ", ".join(merged[:5]))
    return [entry._replace(label=spelling[entry.label.casefold()]) for entry in entries]
