"""Draws docs/benchmarks.svg from the tables in docs/benchmarks.md."""

import html
import math
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"

# A bar's label, the peer's name, and the text by which its row is found: the first row that has all of it.
BARS = [
    ("Tar shards of small samples", "webdataset", ["`Shards`, two workers"]),
    ("Arrays in memory", "PyTorch", ["Fashion-MNIST `uint8`", "torch"]),
    ("Packed rows of tokens", "Megatron", ["shuffled packed rows"]),
    ("Shuffled rows of HDF5", "PyTorch with h5py", ["gzip HDF5"]),
    ("Shuffled rows of Parquet", "Hugging Face datasets", ["| Parquet |", "`datasets`"]),
    ("Image classification recipe", "torchvision", ["`TrivialAugmentWide`, normalise", "torchvision"]),
    ("Image segmentation recipe", "torchvision", ["Segmentation:", "torchvision"]),
    ("Speech to spectrograms", "lhotse", ["log-mels", "lhotse"]),
    ("UMAP fit", "umap-learn", ["Fashion-MNIST: fit"]),
    ("Video clips", "torchcodec", ["stride 1", "torchcodec"]),
    ("Sparse rows, first epoch", "annbatch", ["80,000 sparse rows", "blocks of 512"]),
]
LEFT, DECADE, ROW = 460, 130, 26


def ratio(rows, marks):
    row = next(row for row in rows if all(mark in row for mark in marks))
    return float(row.split("|")[4].replace(",", "").removesuffix("× "))


def text(x, y, words, anchor="start", colour="#1f2328"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{html.escape(words)}</text>'


def main():
    rows = [line for line in (DOCS / "benchmarks.md").read_text().splitlines() if line.startswith("| ")]
    bars = sorted(((ratio(rows, marks), label, peer) for label, peer, marks in BARS), reverse=True)
    bottom = 44 + ROW * len(bars)
    parts = [text(16, 24, "Speed as a multiple of the peer's, on two cores (log scale)")]
    for power in range(3):
        x = LEFT + DECADE * power
        parts.append(f'<path d="M{x} 38V{bottom}" stroke="#d0d7de"/>')
        parts.append(text(x, bottom + 16, f"{10**power} ×", "middle", "#59636e"))
    for place, (times, label, peer) in enumerate(bars):
        y, end = 44 + ROW * place, LEFT + DECADE * math.log10(times)
        colour = "#2f6fb3" if times >= 1 else "#c4622d"
        parts += [text(16, y + 14, label), text(220, y + 14, f"vs {peer}", colour="#59636e")]
        parts.append(f'<path d="M{LEFT} {y + 9}H{end:.0f}" stroke="{colour}" stroke-width="16"/>')
        parts.append(text(max(end, LEFT) + 6, y + 14, f"{times:.{(times < 10) + (times < 2)}f} ×"))
    size = f'width="840" height="{bottom + 28}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (DOCS / "benchmarks.svg").write_text("\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
