"""What a sampler is.

Besides its two methods a sampler may have these:

- `fingerprint()`: a small JSON value that tells this order from others. It goes into the state.
- `set_epoch(e)`: called as each pass begins. It is also called for another epoch, and then set back, when the loader
  looks ahead or rebuilds a batch, so it must do no more than record `e`.
- `state_dict()` and `load_state_dict(s)`: saved with the loader's state, under "extra".
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, Self, TypeAlias, runtime_checkable

from batchline._types import Indices, StateDict

Fingerprint: TypeAlias = Mapping[str, object]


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


class SamplerHooks:
    """What the loader asks of our own samplers, beyond their order. Each default is right for most of them."""

    _made_for: int | None = None  # the number of samples that it chooses from

    def _adapt(self, world_size: int, saved: Fingerprint | None) -> Self:
        """The sampler to use on that many ranks, given the fingerprint in a loaded state."""
        return self

    def _replacements(self, positions: Indices, seed: int, count: int) -> Indices | None:
        """`count` rows of indices that may replace failed samples. `None` leaves the choice to the loader."""
        return None

    def _remembers(self, epoch: int) -> bool:
        """Whether the sampler can still give that epoch's order."""
        return True

    def _swap_epoch(self, epoch: int) -> int | None:
        """Where it matters that an epoch has begun: set it, and return the one before, so that this can be undone."""
        return None

    def _begun_stages(self, epoch: int, position: int) -> dict[str, str]:
        """For a state: a digest of each stage but the first that has begun there, by its starting position."""
        return {}

    def _check_stages(self, saved: StateDict, epoch: int, position: int) -> None:
        """Name the stage in which a state's order differs from this one, if it is a stage that does."""
