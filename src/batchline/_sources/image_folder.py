"""Images in one folder a class."""

import os
import warnings
from array import array
from collections.abc import Iterator
from typing import Never

import numpy as np

from batchline._errors import EmptyError, FormatError
from batchline._io.locations import local_only
from batchline._sources.dataset import BuiltinDataset
from batchline._sources.packed import Packed

# torchvision's list. A longer one would number the samples differently.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


class ImageFolder(BuiltinDataset):
    """The images under `root`, which has a folder for each class. A sample is (encoded bytes, class number).

    `classes` lists the folders' names and `targets` holds every sample's class number. Both are in torchvision's order.
    Files and folders whose names start with a dot are passed over.
    """

    def __init__(self, root: str | os.PathLike[str], *refused: Never, **refused_options: Never) -> None:
        if refused or refused_options:
            raise _refusal(next(iter(refused_options), "transform"))
        self._root = os.path.abspath(local_only(root))
        self.classes = sorted(entry.name for entry in _visible(self._root) if entry.is_dir())
        if not self.classes:
            raise EmptyError(f"{self._root} has no folders in it; ImageFolder expects root/class_name/image.jpg")
        targets = array("q")
        self._paths = Packed(self._find(targets))
        self.targets = np.array(targets, np.int64)
        if not targets:
            raise EmptyError(f"the folders in {self._root} hold no file that ends in {', '.join(IMAGE_SUFFIXES)}")
        counts = np.bincount(self.targets, minlength=len(self.classes))
        if unused := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            names = ", ".join(map(repr, unused[:5])) + (f" and {len(unused) - 5} more" if len(unused) > 5 else "")
            warnings.warn(f"these folders in {self._root} hold no image, but count as classes: {names}", stacklevel=2)

    def _find(self, targets: "array[int]") -> Iterator[str]:
        for number, name in enumerate(self.classes):
            for folder, files in sorted(_walk(self._root, name, ())):
                targets.extend([number] * len(files))
                yield from (folder + os.sep + file for file in sorted(files))

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        with open(self._describe(index), "rb", buffering=0) as file:
            return file.readall(), int(self.targets[index])

    def _describe(self, index: int) -> str:
        return os.path.join(self._root, self._paths[index])

    def __repr__(self) -> str:
        return f"<ImageFolder {self._root!r}: {len(self)} images in {len(self.classes)} classes>"


def _refusal(name: str) -> TypeError:
    """For the arguments of torchvision's `ImageFolder`."""
    cures = {
        "transform": "give it to the loader, as in DataLoader(folder, transform=(transform, None))",
        "target_transform": "give it to the loader, as in DataLoader(folder, transform=(None, target_transform))",
        "loader": "samples hold a file's bytes, so decode them in DataLoader(folder, transform=(decode, None))",
    }
    return TypeError(f"ImageFolder takes no argument {name!r}" + (f": {cures[name]}" if name in cures else ""))


def _visible(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".")]


def _walk(root: str, folder: str, above: tuple[tuple[int, int], ...]) -> Iterator[tuple[str, list[str]]]:
    """Each folder at or below `folder`, with its images' names. Unlike `os.walk`, it hides no error and no cycle."""
    path = os.path.join(root, folder)
    status = os.stat(path)
    identity = (status.st_dev, status.st_ino)
    if identity in above:
        raise FormatError(f"{path} leads back to a folder that contains it; remove the link")
    files = []
    for entry in _visible(path):
        if entry.is_dir():
            yield from _walk(root, os.path.join(folder, entry.name), (*above, identity))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            files.append(entry.name)
    yield folder, files
