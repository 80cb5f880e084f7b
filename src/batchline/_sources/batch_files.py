"""A folder of numbered batch files as a dataset."""

import itertools
import os
import re
import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from batchline._errors import EmptyError, FormatError, checked_index, choice
from batchline._formats.batch_file import read_layout
from batchline._formats.file_rows import FileRows, RowField
from batchline._io.locations import local_only
from batchline._sources.dataset import BuiltinDataset

_NAME = re.compile(r"batch_([0-9]+)\.bin")


class BatchFiles(BuiltinDataset):
    """A dataset of the files `batch_<number>.bin` in a folder, in numeric order, as `write_batch_file` writes them.

    A sample is one row, `(input, target)`, so a loader can use any batch size. Opening reads only the files' headers.

    Args:
        folder: A local folder.
        whole: Make a sample one whole file, `(inputs, targets)`.
    """

    def __init__(self, folder: str | os.PathLike[str], whole: bool = False) -> None:
        self._paths = find_batch_files(os.path.abspath(local_only(folder)))
        self._whole = choice("whole", whole, True, False)
        layouts = [read_layout(path) for path in self._paths]
        fields = []
        for name, tensors in zip(("inputs", "targets"), zip(*layouts, strict=True), strict=True):
            shape = tensors[0].shape[1:]
            for path, tensor in zip(self._paths, tensors, strict=True):
                if tensor.shape[1:] != shape:
                    raise FormatError(
                        f"the {name} in {path} have rows of shape {tensor.shape[1:]}, "
                        f"but those in {self._paths[0]} have rows of shape {shape}"
                    )
            fields.append(RowField(np.dtype("f4"), shape, 4 * int(np.prod(shape)), [t.offset for t in tensors]))
        sizes, rows = [targets.end for _, targets in layouts], [inputs.shape[0] for inputs, _ in layouts]
        if not any(rows):
            raise EmptyError(f"the batch files in {os.fsdecode(folder)} hold no rows")
        self._rows = FileRows(self._paths, sizes, rows, fields)

    def __len__(self) -> int:
        return len(self._paths) if self._whole else len(self._rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        if not self._whole:
            return tuple(self._rows.row(index))
        file = checked_index(index, len(self))
        return self._gather(np.arange(self._rows.starts[file], self._rows.starts[file + 1]))

    @property
    def __getbatch__(self) -> Callable[[NDArray[np.int64]], tuple[np.ndarray, ...]] | None:
        return None if self._whole else self._gather

    def _gather(self, indices: NDArray[np.int64]) -> tuple[np.ndarray, ...]:
        return tuple(self._rows.gather(indices))

    def _describe(self, index: int) -> str:
        if self._whole:
            return self._paths[index]
        path, row = self._rows.place(index)
        return f"row {row} of {path}"

    def __repr__(self) -> str:
        return f"<BatchFiles: {len(self._rows)} rows in {len(self._paths)} files of {os.path.dirname(self._paths[0])}>"


def find_batch_files(folder: str) -> list[str]:
    names = sorted(os.listdir(folder))
    found = sorted((int(match[1]), name) for name in names if (match := _NAME.fullmatch(name)))
    if not found:
        holds = f"it holds {', '.join(names[:3])}{' …' * (len(names) > 3)}" if names else "it is empty"
        raise EmptyError(f"{folder} has no files named batch_<number>.bin: {holds}")
    gaps = []
    for (before, first), (after, second) in itertools.pairwise(found):
        if before == after:
            raise FormatError(f"{first} and {second} in {folder} have the same number")
        if after > before + 1:
            gaps.append(f"{before + 1}" if after == before + 2 else f"{before + 1} to {after - 1}")
    if gaps:
        numbers = ", ".join(gaps[:5]) + " …" * (len(gaps) > 5)
        warnings.warn(f"the batch files in {folder} have a gap in their numbers: no {numbers}", stacklevel=3)
    return [os.path.join(folder, name) for _, name in found]
