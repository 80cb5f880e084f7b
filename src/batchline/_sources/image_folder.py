"""Images in a folder, with their classes and their masks."""

import functools
import os
import warnings
from array import array
from collections.abc import Callable, Iterator
from typing import ParamSpec

import numpy as np

from batchline._errors import EmptyError, FormatError, choice
from batchline._io.locations import local_only
from batchline._sources.dataset import BuiltinDataset
from batchline._sources.packed import Packed
from batchline._types import Sample

# torchvision's list. A longer one would number the samples differently.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".gif")
_CURES = {
    "transform": "give it to the loader, as in DataLoader(folder, transform=(transform, None))",
    "target_transform": "give it to the loader, as in DataLoader(folder, transform=(None, target_transform))",
    "loader": "samples hold a file's bytes, so decode them in DataLoader(folder, transform=(decode, None))",
}

P = ParamSpec("P")


def _explaining_torchvisions_arguments(constructor: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(constructor)
    def checked(*arguments: P.args, **options: P.kwargs) -> None:
        for name in ["transform"] if len(arguments) > 2 else options:
            if name in _CURES:
                raise TypeError(f"ImageFolder takes no argument {name!r}: {_CURES[name]}")
        constructor(*arguments, **options)

    return checked


class ImageFolder(BuiltinDataset):
    """A dataset of the image files under a folder. A sample is `(encoded bytes, class number)`.

    Give the transform that decodes the bytes to the loader. Files and folders whose names start with a dot are ignored.

    Args:
        root: A local folder with a subfolder for each class.
        masks: A folder laid out like `root`, whose files pair with the images by name. A sample then has the mask's
            bytes after the image's.
        classes: `False` takes all images under `root`, and leaves the class number out of a sample.

    Attributes:
        classes: The subfolders' names, in torchvision's order.
        targets: Every sample's class number, as an array.
    """

    _masks: Packed | None = None  # each sample's mask, or "" where it has none

    @_explaining_torchvisions_arguments
    def __init__(
        self, root: str | os.PathLike[str], *, masks: str | os.PathLike[str] | None = None, classes: bool = True
    ) -> None:
        self._root = os.path.abspath(local_only(root))
        self._mask_root = "" if masks is None else os.path.abspath(local_only(masks))
        if self._mask_root == self._root:
            raise ValueError(f"masks must be a folder of their own, or the images in {self._root} would be masks too")
        self.classes: list[str] = []
        if choice("classes", classes, False, True):
            self.classes = sorted(e.name for e in _visible(self._root) if e.is_dir() and e.path != self._mask_root)
            if not self.classes:
                raise EmptyError(
                    f"{self._root} has no folders in it; ImageFolder expects root/class_name/image.jpg, "
                    "or classes=False"
                )
        targets = array("q")
        self._paths = Packed(self._find(targets))
        if not len(self._paths):
            where = f"the folders in {self._root} hold" if classes else f"{self._root} holds"
            raise EmptyError(f"{where} no file that ends in {', '.join(IMAGE_SUFFIXES)}")
        counts = np.bincount(targets, minlength=len(self.classes))
        if classes and (unused := [name for name, count in zip(self.classes, counts, strict=True) if not count]):
            message = f"these folders in {self._root} hold no image, but count as classes: {_some(unused)}"
            warnings.warn(message, stacklevel=3)
        if masks is not None:
            self._pair(targets)
        self.targets = np.array(targets if classes else (), np.int64)

    def _find(self, targets: "array[int]") -> Iterator[str]:
        for number, name in enumerate(self.classes or [""]):
            for folder, files in sorted(_walk(self._root, name, IMAGE_SUFFIXES, self._mask_root)):
                targets.extend([number] * len(files))
                yield from (os.path.join(folder, file) for file in sorted(files))

    def _pair(self, targets: "array[int]") -> None:
        """A file without its partner is a sample too, so that it is reported as any bad sample is."""
        masks: dict[str, str] = {}
        for folder, files in sorted(_walk(self._mask_root, "", _MASK_SUFFIXES, self._root)):
            for path in (os.path.join(folder, file) for file in sorted(files)):
                if (other := masks.setdefault(_stem(path), path)) != path:
                    raise FormatError(f"{other} and {path} in {self._mask_root} are masks of the same image")
        found = [masks.get(_stem(path), "") for path in self._paths]
        if not any(found):
            raise EmptyError(
                f"no file in {self._mask_root} pairs with an image: the mask of {self._paths[0]} would be "
                f"{_stem(self._paths[0])}.png, but the masks are {_some(list(masks.values())) or 'missing'}"
            )
        spare = sorted(set(masks.values()).difference(found))
        if unpaired := [path for path, mask in zip(self._paths, found, strict=True) if not mask] + spare:
            message = f"these files have no mask or no image, and are errors when they are read: {_some(unpaired)}"
            warnings.warn(message, stacklevel=4)
        for path in spare if self.classes else ():
            if (name := path.partition(os.sep)[0]) not in self.classes:
                raise FormatError(f"the mask {os.path.join(self._mask_root, path)} is in no class's folder")
            targets.append(self.classes.index(name))
        self._paths, self._masks = Packed([*self._paths, *[""] * len(spare)]), Packed(found + spare)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Sample:
        files = self._files(index)
        if self._masks is not None and len(files) == 1:
            kind, folder = ("mask", self._mask_root) if self._paths[index] else ("image", self._root)
            raise FileNotFoundError(f"{files[0]} has no {kind} of the same name in {folder}")
        sample = (*map(_read, files), int(self.targets[index])) if self.classes else tuple(map(_read, files))
        return sample if len(sample) > 1 else sample[0]

    def _files(self, index: int) -> list[str]:
        if self._masks is None:
            return [os.path.join(self._root, self._paths[index])]
        both = (self._root, self._paths[index]), (self._mask_root, self._masks[index])
        return [os.path.join(root, path) for root, path in both if path]

    def _describe(self, index: int) -> str:
        return " and ".join(self._files(index))

    def __repr__(self) -> str:
        masks = "" if self._masks is None else " with masks"
        classes = f" in {len(self.classes)} classes" if self.classes else ""
        return f"<ImageFolder {self._root!r}: {len(self)} images{masks}{classes}>"


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _stem(path: str) -> str:
    return os.path.splitext(path)[0]


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _visible(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".")]


def _walk(
    root: str, folder: str, suffixes: tuple[str, ...], apart: str, above: tuple[tuple[int, int], ...] = ()
) -> Iterator[tuple[str, list[str]]]:
    """Each folder from `folder` down, except `apart`, with its images. Unlike `os.walk`, it hides no error or cycle."""
    path = os.path.join(root, folder)
    status = os.stat(path)
    identity = (status.st_dev, status.st_ino)
    if identity in above:
        raise FormatError(f"{path} leads back to a folder that contains it; remove the link")
    files = []
    for entry in _visible(path):
        if entry.is_dir():
            if entry.path != apart:
                yield from _walk(root, os.path.join(folder, entry.name), suffixes, apart, (*above, identity))
        elif entry.name.lower().endswith(suffixes):
            files.append(entry.name)
    yield folder, files
