"""The scikit-learn face of parametric UMAP."""

import contextlib
import math
import numbers
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from batchline._errors import FormatError
from batchline._formats import canvas
from batchline._io.locations import local_only
from batchline._types import Batch
from batchline.umap import _fitting, _onnx, _store
from batchline.umap._control import Control, Progress
from batchline.umap._given import checked_labels
from batchline.umap._model import Fitted
from batchline.umap._network import full_precision
from batchline.umap._plot import scatter_plot
from batchline.umap._rows import Float32s, InputRows
from batchline.umap._settings import Settings, checked_device, checked_encoder, generator

if TYPE_CHECKING:
    from PIL.Image import Image


class ParametricUMAP(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """UMAP with a neural network as the map, so that new rows are placed by one forward pass.

    It is a scikit-learn transformer, and needs the `umap` extra.

    Args:
        n_components: The number of dimensions of the output.
        n_neighbors: The size of a row's neighbourhood, counting the row. `fit` needs at least this many rows.
        min_dist: How tightly points may pack. It is at most `spread`.
        spread: The scale of the picture.
        metric: `"euclidean"`, `"cosine"`, `"manhattan"` or `"minkowski"`.
        metric_kwds: The order of `"minkowski"`, from 1 to infinity, as in `{"p": 3}`.
        normalize: Bring each column to mean 0 and standard deviation 1, as learned in `fit`.
        target_weight: Above 0, and up to 1, how strongly the classes in `y` are kept apart. At 0, `y` is ignored.
        hidden_sizes: The layers of the built-in ReLU network, which sees the rows' leading principal components.
        encoder: A network to use instead. A copy is trained, on rows in their own shape, and must give
            (rows, `n_components`).
        pca_warmstart: Lay the rows out as free points, starting from their principal components, and spend 95 % of the
            steps learning that layout. With `False` every step trains on UMAP's loss, which needs more steps.
        negative_sample_rate: The number of random pairs that repel each other, for each edge.
        repulsion_strength: The weight of each such pair. A lower product of the two gives tighter clusters.
        learning_rate: AdamW's peak rate. By default it is 0.003 for an `encoder`, and 0.005 for the built-in network,
            or 0.01 where its warm start is native: on an x86 CPU with AVX2, with layers of up to 256 units.
        betas: AdamW's two decay rates.
        weight_decay: AdamW's weight decay.
        batch_size: The number of edges in a step. Twice as many rows pass through the network.
        max_steps: The number of steps. By default it is 200 + 10 × √rows with a native warm start and 16 × √rows
            without, from 200 to 20,000. Raise it for more detail.
        patience: End the warm start, and then the fit, after this many steps without a better loss.
        target_loss: Stop when the loss is this low.
        timeout: Stop after this many seconds.
        cooldown: The seconds to pause between steps.
        device: Where the network runs. The graph and the layout are always made on the CPU.
        random_state: A seed or a NumPy generator. On the CPU a seed fixes the result, for one machine, thread count and
            set of library versions.
        verbose: Show a progress bar.

    Attributes:
        embedding_: The points of the rows of the fit: `float32`, of shape (rows, `n_components`).
        loss_history_: Each evaluation of UMAP's loss, on one fixed set of edges.
        best_loss_: The lowest of them. The model has the weights that gave it.
        stop_reason_: `"max_steps"`, `"patience"`, `"target_loss"`, `"timeout"`, `"cancelled"` or `"diverged"`.
        n_features_in_: The number of values in a row.
        feature_names_in_: The names of the columns, if the rows of the fit had any.
    """

    __module__ = "batchline.umap"
    target_weight = 0.0  # for a model that was pickled before it had one

    def __init__(
        self,
        n_components: int = 2,
        *,
        n_neighbors: int = 15,
        min_dist: float = 0.1,
        spread: float = 1.0,
        metric: str = "euclidean",
        metric_kwds: Mapping[str, float] | None = None,
        normalize: bool = False,
        target_weight: float = 0.0,
        hidden_sizes: Sequence[int] = (96, 96, 96, 96, 96, 96, 96),
        encoder: torch.nn.Module | None = None,
        pca_warmstart: bool = True,
        negative_sample_rate: int = 10,
        repulsion_strength: float = 1.0,
        learning_rate: float | None = None,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        batch_size: int = 256,
        max_steps: int | None = None,
        patience: int | None = None,
        target_loss: float | None = None,
        timeout: float | None = None,
        cooldown: float = 0.0,
        device: str | torch.device | None = "cpu",
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.n_neighbors = n_neighbors
        self.min_dist = min_dist
        self.spread = spread
        self.metric = metric
        self.metric_kwds = metric_kwds
        self.normalize = normalize
        self.target_weight = target_weight
        self.hidden_sizes = hidden_sizes
        self.encoder = encoder
        self.pca_warmstart = pca_warmstart
        self.negative_sample_rate = negative_sample_rate
        self.repulsion_strength = repulsion_strength
        self.learning_rate = learning_rate
        self.betas = betas
        self.weight_decay = weight_decay
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.patience = patience
        self.target_loss = target_loss
        self.timeout = timeout
        self.cooldown = cooldown
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Batch,
        y: Batch = None,
        *,
        neighbors: tuple[Batch, Batch] | None = None,
        callback: Callable[[Progress], object] | None = None,
        cancel: threading.Event | None = None,
    ) -> Self:
        """Train on the rows of `X`, and return the model. A fit that raises leaves the model as it was.

        Args:
            X: An array, a tensor, a DataFrame, a SciPy sparse matrix, the path of an array, or an indexed dataset. Rows
                may have any shape. Of a tuple, the first field is used; of a dict, the array `"x"`, or its only array,
                or else all its numbers. The rows are read in pieces, and need not fit in memory.
            y: With a `target_weight`, each row's class, as whole numbers or text. -1, `None` and NaN are unlabelled.
            neighbors: `(indices, distances)`, both of shape (rows, k), to use in place of a search. A row's neighbours
                may be in any order, with or without the row itself.
            callback: Called whenever the loss is evaluated, with a record of `step`, `max_steps`, `loss`, `best_loss`
                and `elapsed` seconds.
            cancel: Setting this event, like Ctrl-C, ends the fit early with the best weights so far.
        """
        settings, rng = Settings.of(self.get_params(deep=False)), generator(self.random_state)
        rows = InputRows(X)
        # Column names are noted on another model, so that a fit that fails leaves this model as it was.
        named = ParametricUMAP()
        if rows.is_frame and rows.names is None:
            validate_data(named, X, skip_check_array=True)
        control = Control(settings.limits, settings.steps_for(len(rows)), callback, cancel, bool(self.verbose))
        with contextlib.closing(control), full_precision(settings.device):
            fitted = _fitting.fit(rows, y, neighbors, settings, control, rng)
        return self._adopt(fitted, named._names or rows.names)

    def fit_transform(self, X: Batch, y: Batch = None, **fit_params: Batch) -> Float32s:
        """Call `fit` with these arguments, and return a copy of `embedding_`, which is what `transform(X)` gives."""
        return self.fit(X, y, **fit_params).embedding_.copy()

    def transform(self, X: Batch) -> Float32s:
        """The points of the rows of `X`, which is anything that `fit` takes: `float32`, (rows, `n_components`)."""
        check_is_fitted(self)
        model, rows = self._model, InputRows(X)
        if rows.names is not None:
            if (known := self._names or rows.names) != rows.names:
                raise ValueError(f"X has the columns {rows.names}, but the model was fitted on {known}, in that order")
        elif rows.is_frame or self._names is not None:
            validate_data(self, X if rows.is_frame else np.empty((0, rows.width)), skip_check_array=True, reset=False)
        if rows.width != self.n_features_in_:
            raise ValueError(
                f"X has {rows.width} features, but ParametricUMAP is expecting {self.n_features_in_} features as input"
            )
        layouts = [[size for size in shape if size > 1] for shape in (rows.shape, model.row_shape)]
        if min(map(len, layouts)) > 1 and layouts[0] != layouts[1]:
            raise ValueError(f"the rows of X have shape {rows.shape}, but the model was fitted on {model.row_shape}")
        model.encoder.to(device := checked_device(self.device))
        with full_precision(device):
            return model.embed(rows)

    def plot(self, X: Batch = None, labels: Batch = None, path: str | os.PathLike[str] | None = None) -> "Image":
        """A scatter plot of the first two coordinates, as a Pillow image.

        Args:
            X: The rows to draw. By default they are those of the fit.
            labels: A value for each row, which decides its colour. Over 30 different numbers get a colour scale.
            path: A local image file to save it to.
        """
        check_is_fitted(self)
        if path is not None and not (path := local_only(path)).lower().endswith(canvas.SUFFIXES):
            raise ValueError(f"path must end in {' or '.join(canvas.SUFFIXES)}, not {path}")
        points = self.embedding_ if X is None else np.asarray(self.transform(X))
        image = scatter_plot(points, None if labels is None else checked_labels("labels", labels, len(points)), "")
        if path is not None:
            canvas.save(image, os.fspath(path))
        return image

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write all of `transform` to a local file as one ONNX model. It needs the `onnx` extra.

        The model's input `x` is `float32` rows in their own shape, and is not checked for NaN. Its output is `points`.
        """
        check_is_fitted(self)
        _onnx.write(local_only(path), self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one local safetensors file, which holds no code. An older file is replaced atomically."""
        check_is_fitted(self)
        parameters = self.get_params(deep=False)
        del parameters["encoder"], parameters["device"]
        if not self.target_weight:  # so that a release without it still reads the file
            del parameters["target_weight"]
        if not isinstance(self.random_state, numbers.Integral):
            parameters["random_state"] = None
        fitted = Fitted(self._model, self.embedding_, self.loss_history_, self.stop_reason_)
        _store.write(local_only(path), fitted, parameters, self._names)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], encoder: torch.nn.Module | None = None, *, device: str | torch.device = "cpu"
    ) -> Self:
        """Read a model that `save` wrote.

        Args:
            path: The local file.
            encoder: For a model that was fitted with an `encoder`, a network of the same shape. It is copied.
            device: Where the network is to run.

        Raises:
            FormatError: The file is damaged, of another kind, or from a newer release.
        """
        place = checked_device(device)
        fitted, parameters, names = _store.read(local_only(path), checked_encoder(encoder))
        if unknown := sorted(parameters.keys() - set(cls._get_param_names())):
            raise FormatError(f"{path} has the parameters {unknown}: it is from a newer batchline, so upgrade")
        fitted.model.encoder.to(place)
        parameters = {name: tuple(value) if isinstance(value, list) else value for name, value in parameters.items()}
        return cls(encoder=encoder, device=device).set_params(**parameters)._adopt(fitted, names)

    def _adopt(self, fitted: Fitted, feature_names: list[str] | None) -> Self:
        self._model = fitted.model
        self._n_features_out = fitted.model.dims
        self.n_features_in_ = math.prod(fitted.model.row_shape)
        self.embedding_ = fitted.embedding
        self.loss_history_ = fitted.losses
        self.best_loss_ = min(fitted.losses, default=math.inf)
        self.stop_reason_ = fitted.stop_reason
        self.__dict__.pop("feature_names_in_", None)
        if feature_names is not None:
            self.feature_names_in_ = np.asarray(feature_names, object)
        return self

    @property
    def _names(self) -> list[str] | None:
        return list(self.feature_names_in_) if "feature_names_in_" in vars(self) else None

    @property
    def encoder_(self) -> torch.nn.Module:
        """The trained network. Its output times `spread` is the points. The built-in one takes principal components."""
        check_is_fitted(self)
        return self._model.encoder

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        tags.target_tags.required = bool(self.target_weight)
        return tags
