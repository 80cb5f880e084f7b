"""What a sampler is."""

from collections.abc import Mapping, Sequence
from typing import Protocol, Self, TypeAlias, runtime_checkable

from batchline._types import Indices, StateDict

Fingerprint: TypeAlias = Mapping[str, object]


@runtime_checkable
class Sampler(Protocol):
    """The protocol for a sampler of your own: `__len__`, and `indices_at`, which must depend only on its arguments.

    Because the order is a pure function, the loader can split it over ranks and resume it anywhere. A sampler may also
    have these methods:

    - `fingerprint()` gives a small JSON value that tells this order from others. It goes into the loader's state.
    - `set_epoch(e)` is called as each epoch begins. It is also called for another epoch, and then set back, when the
      loader looks ahead or rebuilds a batch, so it must do no more than record `e`.
    - `state_dict()` and `load_state_dict(s)` keep the sampler's own state within the loader's.
    """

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
