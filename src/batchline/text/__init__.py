"""Documents of tokens, and rows packed from them, for training language models."""

from batchline.text._documents import Documents
from batchline.text._flatten import flatten
from batchline.text._sequences import Sequences

__all__ = ["Documents", "Sequences", "flatten"]
