"""For PyTorch: a drop-in for its `DataLoader`, and a mixin for Hugging Face's `Trainer`."""

from typing import TYPE_CHECKING

from batchline._errors import require

_torch = require("torch", "torch")

try:
    from batchline.torch._loader import DataLoader
except ImportError as error:
    if not (error.name or "").startswith("torch"):
        raise
    raise ImportError(
        f"batchline.torch follows private parts of PyTorch's loader, and PyTorch {_torch.__version__} lacks one "
        f"({error}). It is tested with PyTorch 2.6 to 2.16: upgrade batchline, or use batchline.DataLoader, which "
        "needs none of them"
    ) from error

if TYPE_CHECKING:
    from batchline.torch._trainer import TrainerMixin

__all__ = ["DataLoader", "TrainerMixin"]


def __getattr__(name: str) -> object:
    if name == "TrainerMixin":
        from batchline.torch._trainer import TrainerMixin

        return TrainerMixin
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
