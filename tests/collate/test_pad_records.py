import dataclasses
import math
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchline as bl

FIELDS = {
    "id": st.integers(-(2**63), 2**63 - 1),
    "name": st.text(max_size=4),
    "iq": st.complex_numbers(max_magnitude=9),
}
samples = st.lists(st.lists(st.fixed_dictionaries({}, optional=FIELDS), max_size=4), min_size=1, max_size=4)


@settings(max_examples=100)
@given(samples, st.sampled_from([None, 4, 6]))
def test_every_value_is_in_its_place_and_the_rest_are_gaps(samples, length):
    values, mask = bl.PadRecords(-1, length=length)(samples)
    slots = range(length or max(map(len, samples)))
    assert mask.tolist() == [[slot < len(sample) for slot in slots] for sample in samples]
    assert set(values) == {key for sample in samples for record in sample for key in record}
    for key, array in values.items():
        gap = "" if key == "name" else -1
        assert array.tolist() == [[s[slot].get(key, gap) if slot < len(s) else gap for slot in slots] for s in samples]


def test_types_and_axes_are_kept():
    record = {"box": np.ones(4, "f4"), "iq": np.ones(3, "c8"), "class": np.uint8(7), "crowd": True, "extra": {"a": 1}}
    values, _ = bl.PadRecords()([[record, {**record, "iq": np.ones(5, "c8"), "class": None}], []])
    assert {key: (array.shape, array.dtype.name) for key, array in values.items()} == {
        "box": ((2, 2, 4), "float32"),
        "iq": ((2, 2, 5), "complex64"),
        "class": ((2, 2), "uint8"),
        "crowd": ((2, 2), "bool"),
        "extra": ((2, 2), "object"),
    }
    assert values["iq"][0, 0].tolist() == [1, 1, 1, 0, 0]
    assert values["class"].tolist() == [[7, 0], [0, 0]]


def test_keys_fix_the_fields_also_of_a_batch_without_records():
    pad = bl.PadRecords(keys=["b", "a"])
    assert {key: array.tolist() for key, array in pad([[{"a": 1, "c": 2}]]).values.items()} == {"b": [[0]], "a": [[1]]}
    values, mask = pad([[], []])
    assert (list(values), values["a"].shape, mask.shape) == (["b", "a"], (2, 0), (2, 0))
    assert bl.PadRecords()([[], []]).values == {}


def test_each_key_may_have_its_own_value():
    values, _ = bl.PadRecords({"class": -1, "snr": math.inf})([[{"class": 3, "snr": 0.5, "start": 4}], []])
    assert [array[1, 0] for array in values.values()] == [-1, math.inf, 0]


def test_a_gap_among_booleans_is_false():
    assert bl.PadRecords(-1)([[{"crowd": True}], []]).values["crowd"].tolist() == [[True], [False]]


def test_records_may_be_dataclasses_or_named_tuples():
    for kind in (dataclasses.make_dataclass("Box", ["x"]), namedtuple("Box", "x")):
        assert bl.PadRecords()([[kind(1), kind(2)], (kind(3),)]).values["x"].tolist() == [[1, 2], [3, 0]]


def test_a_tensor_makes_all_numbers_tensors():
    torch = pytest.importorskip("torch")
    record = {"box": torch.ones(2, dtype=torch.bfloat16), "score": torch.tensor(0.5), "class": 3, "name": "cat"}
    values, mask = bl.PadRecords()([[], [record]])
    assert [values[key].dtype for key in ("box", "score", "class")] == [torch.bfloat16, torch.float32, torch.int64]
    assert (mask.dtype, values["box"].tolist()) == (torch.bool, [[[0, 0]], [[1, 1]]])
    assert values["name"].tolist() == [[""], ["cat"]]


@pytest.mark.parametrize(
    ("arguments", "samples", "error", "message"),
    [
        ({"length": 1}, [[], [{}, {}]], ValueError, "sample 1 of the batch has 2 records, more than length=1"),
        ({"value": -1}, [[{"a": np.uint8(1)}]], ValueError, "key 'a': cannot pad uint8 with value=-1"),
        ({}, [[{"a": 1}, {"a": "x"}]], ValueError, "key 'a': cannot put int and str"),
        ({}, [[{"a": 2**64}]], OverflowError, "key 'a'"),
        ({}, [[], {"a": 1}], TypeError, "sample 1 of the batch is of type dict"),
        ({}, [(np.ones(2), [{"a": 1}])], TypeError, r"collate_fn=\(None, PadRecords\(\)\)"),
        ({}, [], ValueError, "empty list"),
        ({"keys": "box"}, [[]], TypeError, r"keys=\['box'\]"),
        ({"keys": ["a"], "value": {"b": 1}}, [[]], ValueError, r"value names \['b'\]"),
    ],
)
def test_mistakes_are_named(arguments, samples, error, message):
    with pytest.raises(error, match=message):
        bl.PadRecords(**arguments)(samples)


EXAMPLES = {"box": np.zeros(4, "f4"), "score": 0.0, "name": "", "class": np.uint8(0), "crowd": False, "raw": b""}


@pytest.mark.parametrize(
    "records",
    [[], [{}], [{"box": [1, 2], "score": 1, "name": "cat", "class": 7, "crowd": True, "raw": b"x"}, {"score": None}]],
)
def test_examples_give_every_batch_the_same_types_and_shapes(records):
    values, _ = bl.PadRecords({"score": math.nan}, length=3, keys=EXAMPLES)([records, []])
    assert [array.shape for array in values.values()] == [(2, 3, 4)] + [(2, 3)] * 5
    assert "".join(array.dtype.char for array in values.values()) == "fdUB?O"
    assert values["raw"][1, 0] == b"" and values["name"][1, 0] == "" and math.isnan(values["score"][1, 0])
    if len(records) == 2:
        assert [array[0].tolist()[0] for array in values.values()] == [[1, 2, 0, 0], 1, "cat", 7, True, b"x"]


def test_an_example_decides_between_arrays_and_tensors():
    torch = pytest.importorskip("torch")
    pad = bl.PadRecords(keys={"box": torch.zeros(2, dtype=torch.bfloat16), "open": None})
    assert pad([[]]).values["box"].dtype == pad([[{"box": [0.5, 2]}]]).values["box"].dtype == torch.bfloat16
    values, _ = bl.PadRecords(keys={"box": [0.0]})([[{"box": torch.ones(3)}]])
    np.testing.assert_array_equal(values["box"], np.ones((1, 1, 3)), strict=True)


@pytest.mark.parametrize(
    ("example", "value", "message"),
    [
        (0, 2.5, "int64, which cannot hold 2.5"),
        (np.uint8(0), 300, "uint8, which cannot hold 300"),
        (np.float16(0), 1e9, "float16, which cannot hold 1000000000"),
        (0.0, 1j, "the records hold complex128"),
        (0.0, "x", "cannot put float and str"),
        ([0], [[1]], "number of axes"),
        (np.float32, 1, "example value for 'a'.* not a type"),
    ],
)
def test_a_value_that_does_not_fit_its_example_is_refused(example, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bl.PadRecords(keys={"a": example})([[{"a": value}]])


@pytest.mark.parametrize(
    "lists",
    [
        [[{"a": 1}], []],
        [[], [{"a": 1}]],
        [[{"a": 1}], None],
        [[{"a": 1}], [{"b": 1}]],
        [[{"a": 1}], [{"a": None}]],
        [[{"a": [1]}], [{"a": [1, 2]}]],
        [np.array([{"a": 1}]), np.array([{"a": 1}] * 2)],
    ],
)
def test_lists_of_dicts_that_the_default_cannot_collate_name_the_cure(lists):
    with pytest.raises(ValueError, match=r"as in collate_fn=\{'objects': PadRecords\(\)\}"):
        next(iter(bl.DataLoader([{"objects": records} for records in lists], 2)))
    with pytest.raises(ValueError, match=r"pass collate_fn=batchline.PadRecords\(\)"):
        bl.collate(lists)
