"""The rows of a SciPy matrix in memory, made dense."""

import numpy as np

from batchline._formats.array_reader import check_sparse, dense_rows
from batchline._sources.batch_column import BatchColumn
from batchline._types import Indices, Sample


class SparseRows(BatchColumn):
    def __init__(self, name: str, matrix: Sample) -> None:
        if matrix.format != "csr":
            raise TypeError(
                f"{name} is a {matrix.format.upper()} matrix, whose rows are slow to read: give its .tocsr()"
            )
        check_sparse(name, matrix.shape, matrix.dtype)
        self._shape = matrix.shape
        parts = (matrix.indptr, np.int64), (matrix.indices, np.int32), (matrix.data, matrix.dtype.newbyteorder("="))
        self._parts = [np.ascontiguousarray(part, dtype) for part, dtype in parts]

    def __len__(self) -> int:
        return self._shape[0]

    def _take(self, rows: Indices) -> np.ndarray:
        return dense_rows([self._parts], np.zeros_like(rows), rows, self._shape[1], self._parts[2].dtype)
