from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class RowGather:
    """Rows of many files. A field is (item type such as "u2", items in a row, bytes between rows, offset per file)."""

    def __init__(
        self,
        paths: Sequence[bytes],
        sizes: Sequence[int],
        rows: Sequence[int],
        fields: Sequence[tuple[str, int, int, Sequence[int]]],
        most_mapped: int,
        /,
    ) -> None: ...
    def gather(self, indices: NDArray[np.int64], outs: list[np.ndarray], /) -> tuple[int, int] | None:
        """Fill one array per field, integers as `int64`. A failure is (file, errno), with 0 for a changed file."""
