"""A map of the docstrings in Python's standard library: embed them, store them as Parquet, fit from that, and plot.

python examples/umap_text.py out    # needs transformers, and downloads a model of 90 MB
"""

import ast
import random
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoModel, AutoTokenizer

import batchline as bl
from batchline.umap import ParametricUMAP

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "email", "http", "importlib", "logging", "tkinter", "unittest", "xml"]


def docstrings(package, most):
    paths = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    found = {ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    texts = sorted(text for text in found if text and len(text) > 40)
    return random.Random(0).sample(texts, min(most, len(texts)))


@torch.no_grad()
def embed(texts):
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    for batch in bl.DataLoader(texts, 32):
        tokens = tokenizer(batch, padding=True, truncation=True, max_length=48, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        yield ((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()


def main(folder, packages=PACKAGES, most=200):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    labels, texts = zip(*((name, text) for name in packages for text in docstrings(name, most)), strict=True)
    vectors = np.concatenate(list(embed(list(texts))))
    pq.write_table(pa.table({"package": labels, "text": texts, "embedding": list(vectors)}), folder / "texts.parquet")

    table = bl.Table(folder / "texts.parquet")
    model = ParametricUMAP(metric="cosine", random_state=0).fit(table)  # takes the one column of arrays
    model.plot(labels=labels, path=folder / "texts.png")
    print(f"wrote {folder / 'texts.png'}: {len(table):,} docstrings")
    return model, labels


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else ".")
