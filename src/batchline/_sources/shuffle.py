"""What `shuffle=True` means for a dataset."""

from typing import Any

from batchline._order.basic import RandomSampler
from batchline._order.protocol import Sampler


def shuffler(dataset: Any, saved: dict[str, Any] | None) -> Sampler:
    """The sampler to shuffle with. `saved` is the fingerprint in a loaded state."""
    return RandomSampler(len(dataset))
