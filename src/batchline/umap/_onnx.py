"""The whole of `transform` as one ONNX model."""

import copy
import warnings

import torch

from batchline._errors import require
from batchline._io.atomic import new_file
from batchline.umap._model import Model


class _Transform(torch.nn.Module):
    """`Model.embed` for `float32` rows. Each step has the same precision as there, so that the points agree."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        self.encoder = copy.deepcopy(model.encoder).cpu()
        self._dtype = next(weights.dtype for weights in self.encoder.parameters() if weights.is_floating_point())
        precision = torch.float64 if model.scaling else torch.float32
        if scaling := model.scaling:
            self.register_buffer("mean", torch.tensor(scaling.mean))
            self.register_buffer("deviation", torch.tensor(scaling.deviation))
        if projection := model.projection:
            self.register_buffer("center", torch.tensor(projection.center, dtype=precision))
            self.register_buffer("size", torch.tensor(projection.size, dtype=precision))
            self.register_buffer("axes", torch.tensor(projection.axes))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        model, values = self._model, x.flatten(1)
        if model.scaling:
            values = (values.double() - self.mean) / self.deviation
        if model.projection is None:
            values = values.reshape(-1, *model.row_shape).to(self._dtype)
        else:
            if model.projection.unit_rows:
                largest = values.abs().amax(1, keepdim=True)
                values = values / (largest + (largest == 0).to(values.dtype))
                values = values / (values * values).sum(1, keepdim=True).clamp(min=1).sqrt()
            values = ((values - self.center) / self.size).float() @ self.axes
        return self.encoder(values).float() * model.spread


def write(path: str, model: Model) -> None:
    require("onnxscript", "onnx")
    example = torch.zeros((2, *model.row_shape), dtype=torch.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of PyTorch's exporter, about its own code
        program = torch.onnx.export(
            _Transform(model).eval(),
            (example,),
            input_names=["x"],
            output_names=["points"],
            dynamic_shapes={"x": {0: torch.export.Dim("rows")}},
            dynamo=True,
            verbose=False,
        )
    with new_file(path) as file:
        file.write(program.model_proto.SerializeToString())
