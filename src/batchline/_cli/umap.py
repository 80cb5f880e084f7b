"""`batchline umap`."""

import itertools
import math
import os
import re
import sys
from collections.abc import Iterable

import click
import numpy as np
from click.core import ParameterSource

from batchline._cli.features import read_rows
from batchline._cli.fields import Label
from batchline._cli.output import LocalPath, Report, check_destination, counted, reports, some, tell
from batchline._cli.source import SourceSpec
from batchline._cli.source_options import SourceCommand, takes_source
from batchline._formats import canvas
from batchline._formats.images import pillow
from batchline._io.atomic import new_file

# How a cell that a spreadsheet would run starts, also in full-width signs.
_FORMULA = re.compile(r"[\t\r\n]|[\s\0-\x1f\ufeff]*[=+@＝＋＠－-]")


@click.command(cls=SourceCommand, short_help="Map samples to two dimensions, and plot them.")
@click.option("-o", "--out", required=True, metavar="FILE", help="Where to write the points: .npy or .csv.")
@click.option("--plot", metavar="FILE.png", help="Where to write the plot. By default, beside --out.")
@click.option("--no-plot", is_flag=True, help="Write no plot.")
@click.option(
    "--input",
    "inputs",
    metavar="A,B",
    help="The fields to map. By default, the first array or image, or else all numbers.",
)
@click.option("--label", metavar="FIELD", help="The field to colour by. By default, one like cls or label.")
@click.option("--size", type=click.IntRange(1, 1024), help="Scale and crop images to this side. By default, 32.")
@click.option(
    "--model",
    "model_path",
    type=LocalPath(exists=True, dir_okay=False),
    help="Use this saved model instead of fitting one.",
)
@click.option("--save", metavar="FILE", help="Where to save the fitted model.")
@click.option("--components", "n_components", type=click.IntRange(1), default=2, help="Dimensions of the points.")
@click.option("--neighbors", "n_neighbors", type=click.IntRange(2), default=15, help="Neighbours of each sample.")
@click.option("--min-dist", type=click.FloatRange(0), default=0.1, help="How tightly points may pack.")
@click.option(
    "--metric",
    type=click.Choice(["euclidean", "cosine", "manhattan"]),
    default="euclidean",
    help="The distance between samples.",
)
@click.option("--normalize", is_flag=True, help="Scale each column to mean 0 and variance 1.")
@click.option("--max-steps", type=click.IntRange(1), help="Training steps. By default, more for more samples.")
@click.option("--seed", "random_state", type=click.IntRange(0), default=0, help="The seed for the fit.")
@click.option("--device", default="cpu", help="The PyTorch device for the network, such as cuda.")
@takes_source
@reports
def umap(
    source: SourceSpec,
    report: Report,
    out: str,
    plot: str | None,
    no_plot: bool,
    inputs: str | None,
    label: str | None,
    size: int | None,
    model_path: str | None,
    save: str | None,
    device: str,
    **settings: object,
) -> int:
    """Fit a parametric UMAP to SOURCE, or load one, and write a point for each sample and a plot."""
    if model_path:
        _refuse_fit_options({*settings, "save"})
    if no_plot and plot:
        raise click.UsageError("--plot cannot go with --no-plot")
    plot = None if no_plot else plot or f"{os.path.splitext(out)[0]}.png"
    used = [*source.names, *(source.files if source.kind in ("npy", "arrays") else ()), *filter(None, [model_path])]
    for option, path, suffixes in (
        ("--out", out, (".npy", ".csv")),
        ("--plot", plot, canvas.SUFFIXES),
        ("--save", save, ()),
    ):
        if path:
            check_destination(option, path, suffixes, used)
            used.append(path)

    from batchline.umap import ParametricUMAP
    from batchline.umap._plot import scatter_plot

    if plot:
        try:
            pillow()
        except ImportError as error:
            error.add_note("or pass --no-plot")
            raise
    if model_path:
        model = ParametricUMAP.load(model_path, device=device)
        side = math.isqrt(model.n_features_in_ // 3) or 1
    else:
        model, side = ParametricUMAP(device=device, verbose=sys.stderr.isatty()).set_params(**settings), 32
    fitted_on = list(model.__dict__.pop("feature_names_in_", ()))  # the rows are put in this order, and have no names
    with read_rows(source, inputs, label, size or side, fitted_on) as (rows, labels, features):
        if size and not features.crop:
            raise click.UsageError(f"--size is for encoded images, and there is none in {some(features.inputs)}")
        points = model.transform(rows) if model_path else model.fit_transform(rows)

    _write_points(out, points, labels)
    report.line(f"wrote {out}: {counted(len(points), 'point')} from {some(features.inputs)}")
    if save:
        os.makedirs(os.path.dirname(save) or ".", exist_ok=True)
        if len(features.inputs) == model.n_features_in_ > 1:
            model.feature_names_in_ = np.asarray(features.inputs, object)
        model.set_params(verbose=False).save(save)
        report.line(f"wrote {save}: the model")
    if plot:
        canvas.save(scatter_plot(points, labels, features.label or ""), plot)
        report.line(f"wrote {plot}: the plot" + (f", coloured by {features.label}" if features.label else ""))
    reason = None if model_path else model.stop_reason_
    report.result(
        samples=len(points),
        inputs=features.inputs,
        label=features.label,
        out=out,
        plot=plot,
        model=model_path or save,
        loss=model.best_loss_ if reason and math.isfinite(model.best_loss_) else None,
        stop_reason=reason,
    )
    if reason in ("cancelled", "diverged"):
        tell(f"error: the fit ended early ({reason}); the files hold its best result until then")
    return {"cancelled": 130, "diverged": 1}.get(reason or "", 0)


def _refuse_fit_options(names: set[str]) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} is for a fit, and cannot go with --model")


def _write_points(path: str, points: np.ndarray, labels: list[Label] | None) -> None:
    with new_file(path) as file:
        if path.lower().endswith(".npy"):
            np.save(file, points)
            return
        heading = [f"umap{axis}" for axis in range(points.shape[1])]
        rows: Iterable[Iterable[object]] = points
        if labels is not None:
            heading.append("label")
            rows = ([*point, _cell(label)] for point, label in zip(points, labels, strict=True))
        for row in itertools.chain([heading], rows):
            file.write(f"{','.join(map(str, row))}\n".encode(errors="backslashreplace"))


def _cell(label: Label) -> str:
    """Not the csv module, which may leave a carriage return unquoted where lines end in a line feed."""
    if not isinstance(label, str):
        return "" if label is None or label != label else str(label)
    if _FORMULA.match(label) and not re.fullmatch(r"[+-][0-9]+(\.[0-9]+)?", label):
        label = f"'{label}"
    plain = label.isprintable() and not set(label) & set(',;"')
    return label if plain else '"' + label.replace('"', '""') + '"'
