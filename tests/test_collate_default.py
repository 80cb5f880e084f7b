import collections
import dataclasses
import math
import types

import ml_dtypes
import numpy as np
import pytest
import torch
from datasets_for_tests import Calls
from hypothesis import given, settings
from hypothesis import strategies as st
from support import same

import batchline as bl
from batchline._native.core import stack_tensors
from batchline.torch import DataLoader as DropIn

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Box:
    size: int
    name: str


class Wrapper(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.inner = items

    __getitem__ = lambda self, key: self.inner[key]  # noqa: E731
    __setitem__ = lambda self, key, value: self.inner.__setitem__(key, value)  # noqa: E731
    __delitem__ = lambda self, key: self.inner.__delitem__(key)  # noqa: E731
    __iter__ = lambda self: iter(self.inner)  # noqa: E731
    __len__ = lambda self: len(self.inner)  # noqa: E731


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([1, 2], np.array([1, 2])),
        ([1, 2.5], np.array([1, 2.5])),
        ([True, False], np.array([True, False])),
        ([2**63, 1], np.array([2**63, 1], np.uint64)),
        ([np.float16(1)], np.ones(1, np.float16)),
        ([np.timedelta64(1, "ns")], np.array([1], "m8[ns]")),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        (["a", "b"], ["a", "b"]),
        ([b"a", None], [b"a", None]),
        ([["a", 1], ["b", 2]], [["a", "b"], np.array([1, 2])]),
        ([Pair(1, "a")], Pair(np.array([1]), ["a"])),
        ([Box(1, "a"), Box(2, "b")], Box(np.array([1, 2]), ["a", "b"])),
        ([{"a": 1, "b": 2}, {"b": 4, "a": 3}], {"a": np.array([1, 3]), "b": np.array([2, 4])}),
        ([np.ones(2, "f4"), np.ones(2, ">f8")], np.ones((2, 2))),
        ([(torch.ones(2), 1)], (torch.ones(1, 2), torch.tensor([1]))),
        ([torch.ones(1, dtype=torch.int8), torch.full((1,), 0.5)], torch.tensor([[1], [0.5]])),
        ([torch.ones(2, dtype=torch.bfloat16)], torch.ones(1, 2, dtype=torch.bfloat16)),
        ([torch.ones(0, 2)], torch.ones(1, 0, 2)),
    ],
)
def test_collates(samples, expected):
    assert same(bl.collate(samples), expected)


@pytest.mark.parametrize(
    "make",
    [
        collections.OrderedDict,
        collections.UserDict,
        Wrapper,
        lambda **items: types.MappingProxyType(items),
        lambda **items: collections.defaultdict(list, items),
    ],
)
def test_any_mapping_keeps_its_type_and_the_samples_are_left_alone(make):
    samples = [make(a=1), make(a=2)]
    batch = bl.collate(samples)
    assert type(batch) is type(samples[0]) and same(batch["a"], np.array([1, 2])) and same(samples[0]["a"], 1)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"a": (0, np.ones(2))}] * 2 + [{"a": (0, np.ones(3))}], r"sample\['a'\]\[1\].*0.*\(2,\).*sample 2.*\(3,\)"),
        ([torch.ones(2), torch.ones(1, 2)], r"shape \(2,\), but sample 1 has shape \(1, 2\)"),
        ([[1], [1, 2]], r"shape \(1,\), but sample 1 has shape \(2,\)"),
        ([[], [1]], r"shape \(0,\)"),
        ([(1,), (1, 2)], "length 1, but sample 1 has length 2"),
        ([{"a": 1}, {"b": 1}], "keys"),
        ([1, None], "kind int, but sample 1 has kind None"),
        ([None, 1], "kind None, but sample 1 has kind int"),
        ([{"a": 1}, (1,)], "kind dict"),
        ([], "empty"),
    ],
)
def test_a_mismatch_names_the_field_the_samples_and_both_sides(samples, message):
    with pytest.raises(ValueError, match=message):
        bl.collate(samples)


ODD_TENSORS = {
    "like": lambda t: t,
    "offset": lambda t: torch.stack([t + 1, t])[1],
    "strided": lambda t: torch.stack([t, t + 1], -1)[..., 0],
    "expanded": lambda t: t.new_ones(()).expand(t.shape),
    "wider": lambda t: t.double(),
    "as wide": lambda t: t.to(torch.int32),
    "negated": lambda t: torch.complex(t.float(), t.float() + 1).conj().imag,
    "gradient": lambda t: t.float().requires_grad_(),
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=False),
}


@settings(max_examples=400)
@given(
    shape=st.lists(st.integers(0, 3), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.uint8, torch.int64, torch.bool]),
    kinds=st.lists(st.sampled_from(["like"] * 9 + list(ODD_TENSORS)), min_size=1, max_size=4),
)
def test_tensors_are_stacked_as_torch_stacks_them(shape, dtype, kinds):
    values = torch.arange(len(kinds) * math.prod(shape)).reshape(len(kinds), *shape).to(dtype)
    tensors = [ODD_TENSORS[kind](row) for kind, row in zip(kinds, values, strict=True)]
    expected = torch.stack(tensors)
    for found in (bl.collate(tensors), next(iter(DropIn(tensors, len(tensors))))):
        assert (found.dtype, found.requires_grad) == (expected.dtype, expected.requires_grad)
        assert torch.equal(found, expected)


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this PyTorch is too old for it")
def test_only_plain_tensors_are_stacked_natively():
    out, row = torch.zeros(2, 2, 3), torch.ones(2, 3)
    for odd in (row.to_sparse(), row.to("meta"), row.reshape(3, 2), row[None], row.numpy(), row.int()):
        assert not stack_tensors([row, odd], out) and not out.any()
    assert not stack_tensors([row] * 3, out)
    assert stack_tensors([row, row], out) and out.all()
    conjugate = torch.tensor([1j]).conj()
    assert bl.collate([conjugate]).tolist() == [[-1j]]


def test_integers_are_never_rounded():
    with pytest.raises(OverflowError, match="no 64-bit type"):
        bl.collate([2**63, -1])


def test_a_sample_that_contains_itself_is_refused():
    sample = {}
    sample["self"] = sample
    with pytest.raises(ValueError, match="nested more than 64"):
        bl.collate([sample])


def test_a_loader_adds_the_datasets_indices_to_a_mismatch():
    with pytest.raises(ValueError) as caught:
        list(bl.DataLoader(Calls(9, lambda i: np.ones(1 + (i == 7))), 3))
    assert caught.value.__notes__ == ["sample 0 is at index 6; sample 1 is at index 7"]


def first(data, **arguments):
    return next(iter(bl.DataLoader(data, 2, **arguments)))


def test_functions_apply_field_by_field_and_in_chains():
    pairs, dicts = [(1, "a"), (2, "b")], [{"x": 1, "y": (1, 2)}] * 2
    assert same(first(pairs, transform=([lambda x: x + 1, float], None)), (np.array([2.0, 3.0]), ["a", "b"]))
    assert same(first(pairs, collate_fn=(None, "".join)), (np.array([1, 2]), "ab"))
    assert same(first(pairs, collate_fn=list), pairs)
    assert same(first(dicts, transform={"y": sum}, collate_fn={"x": sum}), {"x": 2, "y": np.array([3, 3])})
    assert same(first(dicts, collate_fn={"y": (sum, max)}), {"x": np.array([1, 1]), "y": (2, 2)})
    assert same(first([Pair(1, 2)], transform={"y": str}), Pair(np.array([1]), ["2"]))
    with pytest.raises(ValueError, match=r"names the field 'z', but the sample has only \['x', 'y'\]"):
        first(dicts, transform={"z": str})
    with pytest.raises(ValueError, match="tuple for 1 fields, but the sample has 2"):
        first(pairs, collate_fn=(None,))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "uint16", "float16", "complex64", "bool", "bfloat16"])
def test_outputs_keep_the_dtype(dtype):
    array = np.ones((2, 3), getattr(ml_dtypes, dtype, dtype))
    tensor = torch.ones(2, 3, dtype=getattr(torch, dtype))
    for data in (array, tensor, list(array), list(tensor)):
        assert same(first(data, output="torch"), tensor) and same(first(data, output="numpy"), array)


def test_jax_output_refuses_an_integer_that_narrowing_would_change():
    from support import run_script

    output = run_script("""
        import jax, numpy as np, batchline as bl
        data = {"x": np.ones((2, 2), np.complex64), "n": np.array([1, 2**31]), "s": ["a", "b"]}
        batches = iter(bl.DataLoader(data, output="jax", device="cpu"))
        batch = next(batches)
        print(isinstance(batch["x"], jax.Array), batch["x"].dtype, batch["n"].dtype, batch["s"])
        try:
            next(batches)
        except OverflowError as error:
            print(error)
    """).stdout
    assert output.startswith("True complex64 int32 ['a']\nJAX narrows int64 to int32, which cannot hold the 2147483648")


def test_a_dict_whose_keys_are_its_attributes_stays_one():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    assert same(bl.collate([Attributes(x=1), Attributes(x=2)]).x, np.array([1, 2]))


def test_lists_of_records_of_unequal_length_name_the_cure():
    samples = [(0, []), (1, [{"box": [0, 0, 1, 1]}])]
    with pytest.raises(ValueError, match=r"sample\[1\].*PadRecords"):
        bl.collate(samples)
