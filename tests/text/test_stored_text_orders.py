"""A seed gives the same shuffle of a remote corpus in every release. It follows groups of tokens, so this has three."""

import json

import numpy as np
from corpora import GOLDEN, megatron
from shard_server import serving

import batchline as bl
from batchline import text


def orders(folder):
    tokens = np.zeros(9000, "u2")
    path = megatron(folder / "a.bin", [tokens[: 1 + number * 7919 % 9000] for number in range(9000)], "u2")
    found = {}
    with serving() as server:
        server.files |= {file.name: file.read_bytes() for file in (path, path.with_suffix(".idx"))}
        documents = text.Documents(f"{server.url}/a.bin")
        for name, data in {"documents": documents, "rows": text.Sequences(documents, 4096)}.items():
            loader = bl.DataLoader(data, 32, shuffle=True, seed=5)
            found[name] = {"state": loader.state_dict(), "step 100": loader.indices(100).tolist()}
    return found


def test_the_shuffle_of_a_remote_corpus_is_the_one_that_was_released(tmp_path):
    assert orders(tmp_path) == json.loads((GOLDEN / "orders.json").read_text())
