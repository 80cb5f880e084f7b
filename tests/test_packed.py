import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchline as bl

ITEMS = st.recursive(
    st.none() | st.integers() | st.binary() | st.text(st.characters()),
    lambda inner: st.tuples(inner, inner) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(ITEMS, max_size=8), st.slices(8))
def test_it_reads_like_the_list(items, part):
    packed = bl.Packed(iter(items))
    assert list(packed) == items
    assert [packed[i - len(items)] for i in range(len(items))] == items
    assert packed[part] == packed.__getitems__(range(len(items))[part]) == items[part]
    assert list(pickle.loads(pickle.dumps(packed))) == items


def test_items_keep_their_types():
    items = [Path("a/b.jpg"), np.str_("c"), "caf\udce9.jpg", "\ud83d\ude00", bytearray(b"d"), "", b""]
    assert [(type(item), item) for item in bl.Packed(items)] == [(type(item), item) for item in items]


def test_an_item_is_the_readers_to_change():
    packed = bl.Packed([{"boxes": np.zeros(3)}])
    packed[np.int64(0)]["boxes"] += 1
    assert packed[0]["boxes"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("index", [2, -3])
def test_an_index_out_of_range_is_refused(index):
    with pytest.raises(IndexError, match=f"{index} is out of range for a length of 2"):
        bl.Packed(["a", "b"])[index]


def test_an_item_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match="item 1, a generator"):
        bl.Packed(["a", (i for i in range(2))])


@pytest.mark.parametrize("items", ["a.jpg", b"a.jpg", {"a.jpg": 1}])
def test_one_value_is_not_taken_apart(items):
    with pytest.raises(TypeError, match="not one"):
        bl.Packed(items)


def test_a_row_of_a_tensor_is_kept_without_the_other_rows():
    torch = pytest.importorskip("torch")
    rows = torch.rand(100, 1000)
    packed = bl.Packed(torch.utils.data.TensorDataset(rows, torch.arange(100)))
    assert len(pickle.dumps(packed)) < 2 * rows.nbytes
    assert torch.equal(packed[7][0], rows[7]) and packed[7][1] == 7


def test_a_data_frame_is_not_taken_for_its_column_names():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"path": ["a", "b"]})
    assert list(bl.Packed(frame["path"])) == ["a", "b"]
    with pytest.raises(TypeError, match="use Table"):
        bl.Packed(frame)
