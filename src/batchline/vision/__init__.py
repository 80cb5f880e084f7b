"""Image transforms with the names, arguments and results of `torchvision.transforms.v2`, run as one native call."""

from typing import TYPE_CHECKING, NoReturn

from batchline.vision._color import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from batchline.vision._geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from batchline.vision._mixing import CutMix, MixUp
from batchline.vision._output import Normalize, RandomErasing, ToDtype, ToImage, ToTensor
from batchline.vision._policies import RandAugment, TrivialAugmentWide
from batchline.vision._structure import Compose, RandomApply, RandomChoice, Views

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "CutMix",
    "GaussianBlur",
    "MixUp",
    "Normalize",
    "RandAugment",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ToDtype",
    "ToImage",
    "ToTensor",
    "TrivialAugmentWide",
    "Views",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        advice = ": import it from torchvision.transforms.v2, whose transforms can stand anywhere in a Compose"
        raise AttributeError(f"batchline.vision has no {name}{advice if name[:1].isupper() else ''}")
