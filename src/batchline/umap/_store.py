"""A fitted model as one safetensors file. docs/formats.md describes the format."""

import copy
import hashlib
import json

import numpy as np
import safetensors
import safetensors.torch
import torch

from batchline._errors import FormatError
from batchline._io.atomic import new_file
from batchline.umap._features import Projection, Scaling
from batchline.umap._model import Fitted, Model
from batchline.umap._network import Mlp

FORMAT = "batchline.umap"
VERSION = 1
_ENCODER = "encoder."


def write(path: str, fitted: Fitted, parameters: dict[str, object], feature_names: list[str] | None) -> None:
    model = fitted.model
    arrays: dict[str, np.ndarray] = {"embedding": fitted.embedding, "loss_history": np.array(fitted.losses, np.float64)}
    if scaling := model.scaling:
        arrays |= {"scaling.mean": scaling.mean, "scaling.deviation": scaling.deviation}
    if projection := model.projection:
        arrays |= {"projection.center": projection.center, "projection.axes": projection.axes}
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    for name, value in model.encoder.state_dict().items():
        # Copies, because safetensors refuses tied weights.
        tensors[_ENCODER + name] = value.to("cpu", copy=True).contiguous()
    description = {
        "parameters": parameters,
        "row_shape": model.row_shape,
        "n_components": model.dims,
        "spread": model.spread,
        "mlp": projection
        and {"widths": model.encoder.widths, "unit_rows": projection.unit_rows, "size": projection.size},
        "feature_names": feature_names,
        "stop_reason": fitted.stop_reason,
    }
    text = json.dumps(description, default=_plain)
    metadata = {"format": FORMAT, "version": str(VERSION), "model": text, "sha256": _digest(text, tensors)}
    with new_file(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def read(path: str, encoder: torch.nn.Module | None) -> tuple[Fitted, dict[str, object], list[str] | None]:
    """What `write` was given, with the encoder on the CPU."""
    text, tensors = _verified(path)
    try:
        description = json.loads(text)
        weights = {
            name.removeprefix(_ENCODER): tensors.pop(name) for name in list(tensors) if name.startswith(_ENCODER)
        }
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        scaling = Scaling(arrays["scaling.mean"], arrays["scaling.deviation"]) if "scaling.mean" in arrays else None
        projection = network = None
        if mlp := description["mlp"]:
            projection = Projection(
                mlp["unit_rows"], arrays["projection.center"], mlp["size"], arrays["projection.axes"]
            )
            with torch.device("meta"):  # takes no memory
                network = Mlp(mlp["widths"])
            network.load_state_dict(weights, assign=True)
        shape, dims, spread = tuple(description["row_shape"]), description["n_components"], description["spread"]
        results = arrays["embedding"], arrays["loss_history"].tolist(), description["stop_reason"]
        parameters, feature_names = dict(description["parameters"]), description["feature_names"]
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise FormatError(f"{path} does not describe a whole model: {error!r}") from None
    if network is None:
        network = _with_weights(path, encoder, weights)
    elif encoder is not None:
        raise ValueError(f"{path} holds the built-in network, so load it without an encoder")
    return Fitted(Model(shape, dims, spread, scaling, projection, network.eval()), *results), parameters, feature_names


def _verified(path: str) -> tuple[str, dict[str, torch.Tensor]]:
    open(path, "rb").close()  # for Python's own errors, which name the path
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise FormatError(f"{path} is a safetensors file, but not one that ParametricUMAP.save wrote")
            if (version := metadata.get("version", "")) != str(VERSION):
                newer = version.isdecimal() and len(version) < 10 and int(version) > VERSION
                cause = "it is from a newer batchline, so upgrade" if newer else "it is damaged"
                raise FormatError(f"{path} has format version {version:.20}, and this release reads {VERSION}: {cause}")
            # Copies, so that the model does not depend on a mapping of the file.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except safetensors.SafetensorError as error:
        raise FormatError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    text = metadata.get("model", "")
    if _digest(text, tensors) != metadata.get("sha256"):
        raise FormatError(f"{path} is damaged: its contents do not match its checksum")
    return text, tensors


def _with_weights(path: str, encoder: torch.nn.Module | None, weights: dict[str, torch.Tensor]) -> torch.nn.Module:
    if encoder is None:
        raise ValueError(f"{path} holds the weights of your own encoder: pass a network of the same shape as encoder=")
    network = copy.deepcopy(encoder).cpu()
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"the encoder does not fit the weights in {path}: {error}") from None
    return network


def _digest(text: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"cannot save the parameter value {value!r}: it is not a number, text, list or dict")
