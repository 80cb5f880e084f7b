import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchline as bl

DTYPES = ["?", "u1", "i2", "i8", "u8", "f2", "f4", "c8", "c16"]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@st.composite
def batches(draw):
    dtype, random = draw(st.sampled_from(DTYPES)), np.random.default_rng(draw(st.integers(0, 9)))
    others = draw(st.lists(st.sampled_from([st.just(2), st.integers(1, 3)]), max_size=2))
    shapes = draw(st.lists(st.tuples(st.integers(0, 9), *others), min_size=1, max_size=5))
    return [random.integers(0, 100, shape).astype(dtype) for shape in shapes]


options = st.fixed_dictionaries(
    {
        "length": st.none() | st.integers(1, 12),
        "multiple_of": st.none() | st.integers(1, 5),
        "side": st.sampled_from(["left", "right"]),
    }
)


def by_numpy(samples, length, multiple_of, side):
    first = math.ceil((length or max(map(len, samples))) / (multiple_of or 1)) * (multiple_of or 1)
    shape = (first, *np.max([sample.shape for sample in samples], axis=0)[1:])

    def padded(array, value):
        gaps = [(0, want - have) for want, have in zip(shape, array.shape, strict=False)]
        return np.pad(array, [gaps[0][::-1] if side == "left" else gaps[0], *gaps[1:]], constant_values=value)

    cut = [sample[:length] for sample in samples]
    return np.stack([padded(s, 1) for s in cut]), np.stack([padded(np.ones(len(s), bool), False) for s in cut])


@settings(max_examples=250)
@given(batches(), options, st.sampled_from(["array", "strided", "swapped", "tensor"]))
def test_padding_equals_numpys(torch, samples, options, kind):
    expected, real = by_numpy(samples, **options)
    convert = {
        "array": np.array,
        "strided": lambda array: np.repeat(array, 2, axis=0)[::2],
        "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
        "tensor": torch.from_numpy,
    }[kind]
    values, mask = bl.Pad(1, truncate=bool(options["length"]), mask=True, **options)([*map(convert, samples)])
    assert type(values) is type(mask) is (torch.Tensor if kind == "tensor" else np.ndarray)
    np.testing.assert_array_equal(np.asarray(values), expected, strict=True)
    np.testing.assert_array_equal(np.asarray(mask), real, strict=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_large_tensors_equal_pad_sequence(torch, side):
    samples = [torch.randn(n, 3) for n in (40_000, 1, 0, 5000)]
    flip = (lambda tensor, axis: tensor.flip(axis)) if side == "left" else (lambda tensor, axis: tensor)
    expected = flip(torch.nn.utils.rnn.pad_sequence([flip(s, 0) for s in samples], True, -2.5), 1)
    assert torch.equal(bl.Pad(-2.5, side=side)(samples), expected)


@pytest.mark.parametrize(
    ("samples", "expected", "dtype"),
    [
        ([[1, 2], [], [3]], [[1, 2], [0, 0], [3, 0]], "i8"),
        ([(1, 2), range(1)], [[1, 2], [0, 0]], "i8"),
        ([[1, 2], [0.5]], [[1, 2], [0.5, 0]], "f8"),
        ([[2**63 - 1, -(2**63)], [1]], [[2**63 - 1, -(2**63)], [1, 0]], "i8"),
        ([[1, 2**64 - 1], [1]], [[1, 2**64 - 1], [1, 0]], "u8"),
        ([np.array([2**62 + 1]), np.array([])], [[2**62 + 1], [0]], "i8"),
        ([np.array([-1]), np.array([2**62 + 1], "u8")], [[-1], [2**62 + 1]], "i8"),
        ([np.ones(2, "u1"), np.array([300], "i2")], [[1, 1], [300, 0]], "i2"),
        ([[True], [False, True]], [[True, False], [False, True]], "?"),
        ([[1 + 2j], []], [[1 + 2j], [0]], "c16"),
        ([[], []], [[], []], "i8"),
        ([[], np.ones((1, 2), "f4")], [[[0, 0]], [[1, 1]]], "f4"),
        ([[[1], [2, 3]], [[4, 5, 6]]], [[[1, 0, 0], [2, 3, 0]], [[4, 5, 6], [0, 0, 0]]], "i8"),
        ([["a", "naïve"], ["b"]], [["a", "naïve"], ["b", ""]], "U5"),
        ([["a\0", "b"], ["c"]], [["a\0", "b"], ["c", ""]], "O"),
        ([[b"a\0", b"b"], []], [[b"a\0", b"b"], [b"", b""]], "O"),
        ([np.array(["a", "b"], object), []], [["a", "b"], ["", ""]], "O"),
    ],
)
def test_values_arrive_unchanged(samples, expected, dtype):
    values = bl.Pad()(samples)
    assert (values.tolist(), values.dtype) == (expected, np.dtype(dtype))


def test_a_string_value_is_not_cut_to_the_samples_width():
    assert bl.Pad("<pad>")([["a"], []]).tolist() == [["a"], ["<pad>"]]


def test_tensors_keep_types_that_numpy_lacks_and_their_gradients(torch):
    values = bl.Pad(-math.inf)([torch.ones(2, dtype=torch.bfloat16), torch.ones(1, dtype=torch.bfloat16)])
    assert (values.dtype, values.tolist()) == (torch.bfloat16, [[1, 1], [1, -math.inf]])
    learned = torch.ones(2, requires_grad=True)
    bl.Pad()([learned, torch.ones(3)]).sum().backward()
    assert learned.grad.tolist() == [1, 1]


def test_tensors_mix_with_lists_and_other_types(torch):
    values = bl.Pad()([torch.tensor([2**62 + 1, 2]), torch.tensor([]), [3], torch.ones(1, dtype=torch.int8)])
    assert values.tolist() == [[2**62 + 1, 2], [0, 0], [3, 0], [1, 0]]


def test_the_batch_is_the_callers_own_and_pad_can_be_pickled():
    sample = np.arange(3)
    pickle.loads(pickle.dumps(bl.Pad()))([sample])[:] = 9
    assert sample.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-100, "u2"), (256, "u1"), (0.5, "i8"), (math.nan, "i4"), (-1e9, "f2"), (1j, "f4"), (1j, "i8"), ("0", "i8")],
)
def test_a_value_that_the_type_would_change_is_refused(value, dtype):
    with pytest.raises(ValueError, match=f"cannot pad {np.dtype(dtype)} with value="):
        bl.Pad(value)([np.ones(2, dtype), np.ones(1, dtype)])


def nested_in_itself():
    sample = []
    sample.append(sample)
    return sample


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([[1], [1] * 5], ValueError, "sample 1 of the batch has 5 entries, more than length=4"),
        ([], ValueError, "empty list"),
        ([np.ones(2), np.ones((2, 2))], ValueError, r"shapes \(2,\) and \(2, 2\)"),
        ([[1], ["a"]], ValueError, "into one array"),
        ([[1, None]], ValueError, "NoneType and int"),
        ([[np.ones(2), 1]], ValueError, "int and ndarray"),
        ([[2**53 + 1], [0.5]], ValueError, "would round"),
        ([[2**53 + 1, 0.5]], ValueError, "would round"),
        ([(np.ones(2), np.ones(2))], TypeError, r"collate_fn=\(Pad\(\), None\)"),
        ([{"ids": [1]}], TypeError, r"collate_fn=\{'ids': Pad\(\)\}"),
        ([[{"box": 1}]], TypeError, "PadRecords"),
        (["a long text"], TypeError, "sample 0 of the batch, of type str"),
        ([[1], None], TypeError, "sample 1 of the batch, of type NoneType"),
        ([np.array(1)], TypeError, "at least one axis"),
        ([np.ma.array([1], mask=[True])], TypeError, "masked array"),
        ([nested_in_itself()], ValueError, "contains itself"),
    ],
)
def test_bad_samples_are_named(samples, error, message):
    with pytest.raises(error, match=message):
        bl.Pad(length=4)(samples)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"value": None}, TypeError, "pad token"),
        ({"length": 0}, ValueError, "length must be at least 1"),
        ({"multiple_of": 2.5}, TypeError, "multiple_of must be an integer"),
        ({"side": "both"}, ValueError, "side must be one of"),
        ({"truncate": True}, ValueError, "needs a length"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        bl.Pad(**arguments)


def test_truncating_names_a_sample_that_is_no_sequence():
    with pytest.raises(TypeError, match="cannot pad sample 1"):
        bl.Pad(length=1, truncate=True)([[1], {"a": 1, "b": 2}])


@settings(max_examples=150)
@given(batches(), options, st.sampled_from([np.ascontiguousarray, np.asarray, "tensor"]), st.data())
def test_any_axis_is_padded_as_the_first_is(torch, samples, options, kind, data):
    expected, real = by_numpy(samples, **options)
    axis = data.draw(st.integers(-samples[0].ndim, samples[0].ndim - 1))
    convert = (lambda array: torch.from_numpy(array.copy())) if kind == "tensor" else kind
    moved = [convert(np.moveaxis(sample, 0, axis)) for sample in samples]
    values, mask = bl.Pad(1, truncate=bool(options["length"]), mask=True, axis=axis, **options)(moved)
    np.testing.assert_array_equal(np.asarray(values), np.moveaxis(expected, 1, axis + (axis >= 0)), strict=True)
    np.testing.assert_array_equal(np.asarray(mask), real, strict=True)


def test_the_last_axis_of_nested_and_empty_lists():
    values, mask = bl.Pad(axis=-1, mask=True, length=2, truncate=True)([[[1], [2]], [], [[3, 4, 5], [6, 7, 8]]])
    assert values.tolist() == [[[1, 0], [2, 0]], [[0, 0], [0, 0]], [[3, 4], [6, 7]]]
    assert mask.tolist() == [[True, False], [False, False], [True, True]]
    assert bl.Pad(axis=1)([[], []]).shape == (2, 0)


def test_mistakes_with_an_axis_are_named():
    with pytest.raises(ValueError, match=r"axis=2, but the samples have shapes like \(2, 3\)"):
        bl.Pad(axis=2)([np.ones((2, 3))])
    with pytest.raises(ValueError, match="differ in their number of axes"):
        bl.Pad(axis=-1)([np.ones(3), np.ones((2, 3))])
    with pytest.raises(ValueError, match="sample 1 of the batch has 5 entries, more than length=4"):
        bl.Pad(axis=-1, length=4)([np.ones((9, 3)), np.ones((9, 5))])


def test_a_mask_over_the_channels_is_pointed_out_once(caplog):
    stereo, pad = [np.ones((2, 5)), np.ones((2, 9))], bl.Pad(mask=True)
    bl.Pad(mask=True, axis=0)(stereo), bl.Pad()(stereo), pad([sample.T for sample in stereo])
    assert not caplog.records
    assert pad(stereo).mask.shape == pad(stereo).mask.shape == (2, 2)
    assert ["Pass axis=-1" in record.getMessage() for record in caplog.records] == [True]
