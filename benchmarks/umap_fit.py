"""ParametricUMAP beside umap-learn: the quality of the picture for unseen rows, and the time to fit and to transform.

Both run with their default settings on all cores, after an untimed fit and transform of 5,000 rows, in which
umap-learn compiles. umap-learn gets no seed, because a seed confines it to one thread. Each gets the same `float32`
rows. Quality is judged on rows that the fit did not see: scikit-learn's trustworthiness (k = 5, the first 5,000 rows),
and the accuracy of a 5-nearest-neighbour classifier fitted on the training rows' points.

- Fashion-MNIST: 60,000 rows to fit, 10,000 unseen. Our figures are medians over three seeds; umap-learn fits once. Its
  first transform builds a search index, so for both the time is that of a second transform.
- UCI's Letter Recognition, Landsat Satellite and DNA sets, from R's mlbench, which played no part in choosing the
  defaults: every fourth row is unseen. Ours are again medians over three seeds.
- With labels: the first 10,000 rows of Fashion-MNIST, with all their labels or with every second one at -1.

This takes some minutes, and several more the first time, until umap-learn has cached its compiled code. With a file
name as argument, it also draws Fashion-MNIST there.
"""

import os
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rdata
import umap
from harness import fashion_mnist, figure, row, seconds
from sklearn.manifold import trustworthiness
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from batchline.umap import ParametricUMAP

CLASSES = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


class Scores(NamedTuple):
    trust: float
    accuracy: float
    fit: float
    transform: float


def measure(model, x, y, new, new_y):
    """The scores, and the points of the training rows and of the unseen rows."""
    fit = seconds(lambda: model.fit(x))
    first = seconds(lambda: model.transform(new))
    start = time.perf_counter()
    points = model.transform(new)
    transform = time.perf_counter() - start
    accuracy = KNeighborsClassifier(5).fit(model.embedding_, y).score(points, new_y)
    scores = Scores(trustworthiness(new[:5000], points[:5000], n_neighbors=5), accuracy, fit, transform)
    print(type(model).__name__, scores, f"first transform {first:.3f} s", file=sys.stderr)
    return scores, (model.embedding_, points)


def flat(images, labels):
    return images.reshape(len(images), -1).astype(np.float32), labels


def draw(path, panels):
    import matplotlib.pyplot as plt
    from PIL import Image

    canvas, axes = plt.subplots(1, len(panels), figsize=(12, 4.5), dpi=90, layout="constrained")
    for ax, (title, points, labels) in zip(axes, panels, strict=True):
        dots = ax.scatter(
            *points.T, c=labels, s=(30_000 / len(points)) ** 0.7, linewidths=0, cmap="tab10", vmin=-0.5, vmax=9.5
        )
        ax.set(title=title, xticks=[], yticks=[])
        ax.set_aspect("equal", "datalim")
    canvas.legend(
        dots.legend_elements()[0], CLASSES, loc="outside lower center", ncols=10, frameon=False, columnspacing=1
    )
    canvas.savefig(path)
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def fashion(x, y, new, new_y):
    runs = [measure(ParametricUMAP(random_state=seed), x, y, new, new_y) for seed in range(3)]
    ours = Scores(*np.median([scores for scores, _ in runs], axis=0))
    peer, peer_points = measure(umap.UMAP(), x, y, new, new_y)
    work = "UMAP, Fashion-MNIST"
    row(f"{work}: trustworthiness", f"{ours.trust:.3f}", f"umap-learn {peer.trust:.3f}")
    row(f"{work}: 5-NN accuracy", f"{ours.accuracy:.3f}", f"umap-learn {peer.accuracy:.3f}")
    for name in ("fit", "transform"):
        mine, theirs = getattr(ours, name), getattr(peer, name)
        row(f"{work}: {name}", f"{figure(mine)} s", f"umap-learn {figure(theirs)} s", theirs / mine)
    if len(sys.argv) > 1:
        seen, unseen = runs[0][1]
        panels = [("ParametricUMAP: 60,000 fitted", seen, y), ("ParametricUMAP: 10,000 unseen", unseen, new_y)]
        draw(sys.argv[1], [*panels, ("umap-learn: 10,000 unseen", peer_points[1], new_y)])


def mlbench(name):
    """The rows and their classes."""
    path = Path(os.environ.get("MLBENCH", "/usr/lib/R/site-library/mlbench/data"), f"{name}.rda")
    if not path.exists():
        sys.exit("install Debian's r-cran-mlbench, or set MLBENCH to the data folder of R's mlbench")
    frame = rdata.read_rda(path)[name]
    labels = frame.pop(frame.columns[0 if name == "LetterRecognition" else -1])
    return frame.astype(np.float32).to_numpy(), labels.cat.codes.to_numpy()


def held_out(name):
    x, y = mlbench(name)
    unseen = np.arange(len(x)) % 4 == 0
    data = x[~unseen], y[~unseen], x[unseen], y[unseen]
    ours = np.median([measure(ParametricUMAP(random_state=seed), *data)[0] for seed in range(3)], axis=0)
    ours, peer = (f"{scores[0]:.3f}, {scores[1]:.3f}" for scores in (ours, measure(umap.UMAP(), *data)[0]))
    row(f"UMAP, {name}: trustworthiness, 5-NN accuracy", ours, f"umap-learn {peer}")


def supervised(x, y, new, new_y):
    def accuracies(model, given):
        points = model.fit(x, given).embedding_
        within = cross_val_score(KNeighborsClassifier(5), points, y).mean()
        return f"{within:.3f}, {KNeighborsClassifier(5).fit(points, y).score(model.transform(new), new_y):.3f}"

    for name, given in (("all", y), ("half", np.where(np.arange(len(y)) % 2, y, -1))):
        ours = accuracies(ParametricUMAP(target_weight=0.5, random_state=0), given)
        work = f"UMAP, Fashion-MNIST with {name} of the labels: 5-NN accuracy of fitted rows, of unseen rows"
        row(work, ours, f"umap-learn {accuracies(umap.UMAP(), given)}")


def main():
    warnings.simplefilter("ignore")
    x, y = flat(*fashion_mnist())
    new, new_y = flat(*fashion_mnist("t10k"))
    for model in (ParametricUMAP(max_steps=50), umap.UMAP(n_epochs=20)):
        model.fit(x[:5000]).transform(new[:500])
    fashion(x, y, new, new_y)
    for name in ("LetterRecognition", "Satellite", "DNA"):
        held_out(name)
    supervised(x[:10_000], y[:10_000], new[:5000], new_y[:5000])


if __name__ == "__main__":
    main()
