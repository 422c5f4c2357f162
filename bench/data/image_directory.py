"""Directories of images, with one subdirectory for each class."""

import mimetypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from rejectbench.bench.data.class_names import match_class_names
from rejectbench.bench.data.dataset import Dataset, Split
from rejectbench.errors import BadInput
from rejectbench.models.inputs import check_size, convert_inputs

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "QOI")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_TRAINING_NAMES = ("train", "training")


class _ImageForm(NamedTuple):
    size: tuple[int, int]  # height and width
    has_color: bool
    wide_divisor: int  # takes the values of images with more than 8 bits to bytes


def load_image_directory(root: Path, class_names: Sequence[str] | None = None) -> Dataset:
    """Load `root/CLASS/*`, or `root/train/CLASS/*` beside `root/test/CLASS/*`."""
    parts = {path.name.lower(): path for path in _list_subdirectories(root) if _list_subdirectories(path)}
    test_root = next((parts[name] for name in _TEST_NAMES if name in parts), None)
    training_root = next((parts[name] for name in _TRAINING_NAMES if name in parts), None)
    if training_root and not test_root:
        raise BadInput(f"{root} has {training_root.name}/ but no test/ or val/ directory beside it.")
    test_root = test_root or root
    names = {path.name for part in (test_root, training_root) if part for path in _list_subdirectories(part)}
    is_numeric = all(name.isdecimal() for name in names)
    if class_names:
        labels = match_class_names(names, class_names)
    else:  # sorted, as torchvision numbers them
        labels = {name: int(name) if is_numeric else index for index, name in enumerate(sorted(names))}
    test_files = _list_files(test_root, labels)
    training_files = _list_files(training_root, labels) if training_root else []
    form = _find_common_form([path for path, _ in test_files + training_files], str(root))
    return Dataset(
        root.resolve().name,
        _load_split(test_files, form),
        partial(_load_split, training_files, form) if training_files else None,
        None if class_names or is_numeric else len(names),
        labels_inferred_from=None if class_names else "numbers" if is_numeric else "sorted names",
    )


def has_class_images(root: Path) -> bool:
    return any(_is_image(path) for directory in _list_subdirectories(root) for path in _iterate_files(directory))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__"))


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.is_dir() and _is_visible(path.name))


def _iterate_files(directory: Path) -> Iterator[Path]:
    paths = directory.rglob("*")
    return (path for path in paths if all(map(_is_visible, path.relative_to(directory).parts)) and not path.is_dir())


def _is_image(path: Path) -> bool:
    """A file that is named like an image counts even if it can't be decoded, so that it is refused and not skipped."""
    if (mimetypes.guess_type(path.name)[0] or "").startswith("image/"):
        return True
    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except (OSError, SyntaxError, ValueError):
        return Image.registered_extensions().get(path.suffix.lower()) in _FORMATS


def _list_files(root: Path, labels: dict[str, int]) -> list[tuple[Path, int]]:
    """Return the images with their labels, the classes taking turns."""
    turns = []
    for directory in _list_subdirectories(root):
        paths = filter(_is_image, sorted(_iterate_files(directory)))
        turns += [(turn, labels[directory.name], path) for turn, path in enumerate(paths)]
    if not turns:
        raise BadInput(f"{root} holds no images in class directories. Expected files like {root / 'cat' / '1.png'}.")
    return [(path, label) for _, label, path in sorted(turns)]


def _find_common_form(paths: list[Path], source: str) -> _ImageForm:
    """The first image sets the size, and one with color channels gives them to all."""
    with _open_image(paths[0]) as image:
        width, height = ImageOps.exif_transpose(image).size
    check_size(len(paths) * height * width, source)
    has_color, wide_extremes = False, list[int]()
    for path in paths:
        with _open_image(path) as image:
            if image.mode == "F":
                raise BadInput(f"{path} has floating-point pixels of unknown range. Put them in an .npz, in [0,1].")
            has_color = has_color or _has_color(image)
            wide_extremes += _find_wide_extremes(image)
    check_size(len(paths) * height * width * (3 if has_color else 1), source)
    return _ImageForm((height, width), has_color, _find_wide_divisor(wide_extremes, source))


def _has_color(image: Image.Image) -> bool:
    if image.mode == "P":
        return any(len(set(rgb)) > 1 for _, rgb in image.convert("RGB").getcolors() or ())  # type: ignore[arg-type]
    return Image.getmodebase(image.mode) != "L"


def _find_wide_extremes(image: Image.Image) -> list[int]:
    """Return the smallest and largest value of an image with more than 8 bits, as far as its mode keeps them."""
    if image.mode.startswith("I"):
        pixels = np.asarray(image)
        return [int(pixels.min()), int(pixels.max())]
    if any(";16" in str(tile.args) for tile in getattr(image, "tile", ())):  # Pillow keeps 16-bit color's high bytes
        return [0, 256 * int(np.asarray(image.convert("RGB")).max()) + 255]
    return []


def _find_wide_divisor(extremes: list[int], source: str) -> int:
    """A file doesn't say how many of its bits are used, so the values must fill either 8 or 16."""
    low, high = min(extremes, default=0), max(extremes, default=255)
    if low >= 0 and high.bit_length() in (8, 16):
        return 1 if high <= 255 else 257
    raise BadInput(
        f"{source}: the images with more than 8 bits range from {low} to {high}, so their scale is unknown. "
        "Divide them by their largest possible value, such as 4095 for 12 bits, and save them in an .npz."
    )


def _load_split(files: list[tuple[Path, int]], form: _ImageForm) -> Split:
    x = torch.empty(len(files), 3 if form.has_color else 1, *form.size, dtype=torch.uint8)
    for row, (path, _) in enumerate(files):
        pixels = _decode_image(path, form)
        if pixels.shape[1:] != form.size:
            raise BadInput(
                f"{path} is {pixels.shape[2]}x{pixels.shape[1]}, but the first image is {form.size[1]}x{form.size[0]}. "
                "Resize the images to one size."
            )
        x[row] = torch.from_numpy(pixels)
    return Split(convert_inputs(x, str(files[0][0].parent), "NCHW"), torch.tensor([label for _, label in files]))


def _decode_image(path: Path, form: _ImageForm) -> np.ndarray:
    """Return uint8 [channels, height, width]. Alpha is dropped, as torchvision drops it."""
    with _open_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # `convert` would clip it
            image = Image.fromarray((np.asarray(image) / form.wide_divisor).round().astype(np.uint8))
        return np.atleast_3d(np.array(image.convert("RGB" if form.has_color else "L"))).transpose(2, 0, 1)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=(*_FORMATS, "TGA", "PCX", "ICO")) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInput(f"Can't read the image {path}: {error}") from error
