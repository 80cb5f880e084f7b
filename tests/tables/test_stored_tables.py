"""A table's list opens in every later release, and a seed gives the same order over its chunks."""

import json
from pathlib import Path

import numpy as np
import pytest

import batchline as bl
from batchline._order.chunks import chunk_lanes

GOLDEN = Path(__file__).parents[1] / "golden" / "tables"
ORDERS = json.loads((GOLDEN / "orders.json").read_text())


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_lists_and_orders_are_those_that_were_released(suffix):
    stored, listed = ORDERS[suffix], json.loads((GOLDEN / f"{suffix}-index.json").read_text())
    for source in (f"{suffix}-index.json", f"rows.{suffix}"):
        table = bl.Table(GOLDEN / source, in_memory=False)
        assert table._rows._spans.tolist() == listed["files"][0]["chunks"]  # whose sizes decide the lanes
        loader = bl.DataLoader(table, 8, shuffle=True, seed=5)
        assert np.concatenate([batch["id"] for batch in loader]).tolist() == stored["order"]
        loader.load_state_dict(stored["state"])
        assert np.concatenate([batch["id"] for batch in loader]).tolist() == stored["order"][8:]


def test_json_lines_are_cut_at_the_line_that_reaches_four_mib(tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"t": "{"x" * 1014}"}}\n' * 9000)
    assert bl.Table(tmp_path).counts.tolist() == [4096, 4096, 808]


@pytest.mark.parametrize(
    ("chunks", "size", "ranks", "lanes"),
    [(5, 10, 1, 16), (100, 10, 1, 25), (9999, 10, 1, 64), (9999, 2**24, 2, 64), (9999, 10**8, 4, 32), (20, 10, 4, 8)],
)
def test_the_lanes_follow_from_the_chunks_and_the_ranks(chunks, size, ranks, lanes):
    assert chunk_lanes(chunks, size, ranks) == lanes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: found.update(version=2), "later version"),
        (lambda found: found.update(schemas=["AAAA"]), "is damaged"),
        (lambda found: found["files"][0].update(rows=3), "do not add up"),
        (lambda found: found["files"][0]["chunks"].append(["1"]), "not whole numbers"),
        (lambda found: found["files"][0].update(url="pipe:true"), "may name only files"),
    ],
    ids=range(5),
)
def test_a_bad_list_is_refused(tmp_path, change, message):
    change(document := json.loads((GOLDEN / "parquet-index.json").read_text()))
    (tmp_path / "a-index.json").write_text(json.dumps(document))
    with pytest.raises(bl.FormatError, match=rf"a-index\.json.*{message}"):
        bl.Table(tmp_path / "a-index.json")
