"""The types that every layer shares. `Any` is named here alone: it stands for a user's own data."""

from typing import Any, TypeAlias

import numpy as np

# What a dataset or stream gives, or any field of that.
Sample: TypeAlias = Any
# What collating samples gives, or any field of that.
Batch: TypeAlias = Any
# What `state_dict()` gives. It may hold whatever the user's own sampler or stream saves.
StateDict: TypeAlias = dict[str, Any]

# Not `NDArray`, since importing `numpy.typing` would add a twentieth to the time that importing the loader takes.
Indices: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[np.int64]]
