"""Windows over files of tokens."""

import warnings

import numpy as np
from numpy.typing import DTypeLike, NDArray

from batchline._errors import EmptyError, integer
from batchline._formats.file_rows import FileRows, RowField
from batchline._formats.find_files import Paths, find_files
from batchline._formats.token_file import TOKEN_SUFFIXES, check_one_type, inspect_tokens, token_type
from batchline._io.file import LocalFile
from batchline._sources.dataset import BuiltinDataset


class Tokens(BuiltinDataset):
    """A dataset of fixed windows over local files of tokens. A sample is an `int64` array.

    No window spans two files, and a file's last tokens are left out if they do not fill one. To keep documents apart,
    use `batchline.text`.

    Args:
        paths: A file, a folder, a glob or a list of them.
        length: The number of tokens in a window.
        dtype: The tokens' type in a raw file: by default `uint16`. A `.npy` header, llm.c's header and Megatron's
            `.idx` file state the type themselves.
        stride: The distance between the starts of two windows: by default `length`.
    """

    def __init__(self, paths: Paths, length: int, dtype: DTypeLike | None = None, *, stride: int | None = None) -> None:
        self._length = length = integer("length", length, 1)
        self._stride = stride = length if stride is None else integer("stride", stride, 1, 2**56)
        wanted = None if dtype is None else token_type(dtype)
        files = [inspect_tokens(LocalFile(path, path), wanted) for path in find_files(paths, TOKEN_SUFFIXES)]
        first = files[0]
        check_one_type(files, "join one Tokens for each type with Concat")
        windows = [max(0, (file.tokens - length) // stride + 1) for file in files]
        if not any(windows):
            longest = max(files, key=lambda file: file.tokens)
            raise EmptyError(f"no file fills a window of {length} tokens: {longest.path} has only {longest.tokens}")
        if not all(windows):
            short = files[windows.index(0)]
            warnings.warn(
                f"{windows.count(0)} of {len(files)} files are left out, being shorter than a window of {length} "
                f"tokens: {short.path} has {short.tokens}",
                stacklevel=2,
            )
        field = RowField(first.dtype, (length,), stride * first.dtype.itemsize, [file.offset for file in files])
        self._rows = FileRows([file.path for file in files], [file.size for file in files], windows, [field])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        return self._rows.row(index)[0]

    def __getbatch__(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._rows.gather(indices)[0]

    def _describe(self, index: int) -> str:
        path, window = self._rows.place(index)
        return f"the window at token {window * self._stride} of {path}"

    def __repr__(self) -> str:
        return f"<Tokens: {len(self)} windows of {self._length}>"
