"""For PyTorch: a drop-in for its `DataLoader`, and a mixin for Hugging Face's `Trainer`."""

from typing import TYPE_CHECKING

from batchline._errors import require

require("torch", "torch")

from batchline.torch._loader import DataLoader  # noqa: E402

if TYPE_CHECKING:
    from batchline.torch._trainer import TrainerMixin

__all__ = ["DataLoader", "TrainerMixin"]


def __getattr__(name: str) -> object:
    if name == "TrainerMixin":
        from batchline.torch._trainer import TrainerMixin

        return TrainerMixin
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
