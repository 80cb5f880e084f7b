"""What a sampler is.

Besides its two methods a sampler may have these:

- `fingerprint()`: a small JSON value that tells this order from others. It goes into the state.
- `set_epoch(e)`: called as each pass begins. It is also called for another epoch, and then set back, when the loader
  looks ahead or rebuilds a batch, so it must do no more than record `e`.
- `state_dict()` and `load_state_dict(s)`: saved with the loader's state, under "extra".

Ours may also have `_adapt(world_size, saved_fingerprint)`, which returns the sampler to use on that many ranks, and
`_spares(positions, seed, count)`, which gives `count` rows of indices that may stand in for failed samples.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from batchline._types import Indices


@runtime_checkable
class Sampler(Protocol):
    """An epoch's order as a pure function, which is why every sampler splits over ranks and resumes."""

    def __len__(self) -> int:
        """The positions in an epoch."""

    def indices_at(self, positions: Indices, seed: int) -> Indices:
        """The dataset's indices at these positions, under the epoch's seed."""


class BatchSampler(Protocol):
    """A sampler whose positions count batches."""

    def __len__(self) -> int: ...

    def batches_at(self, positions: Indices, seed: int) -> Sequence[Indices]: ...
