"""Parametric UMAP: a network that lays data out in a few dimensions, and places new rows at once."""

from batchline._errors import require

for _module in ("torch", "sklearn", "scipy", "safetensors"):
    require(_module, "umap")

from batchline.umap._estimator import ParametricUMAP  # noqa: E402

__all__ = ["ParametricUMAP"]
