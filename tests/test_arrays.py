import collections
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import check_promises, same

import batchline as bl
from batchline._native.core import Gather, empty

X, Y = np.arange(11 * 6, dtype=np.float32).reshape(11, 2, 3), np.arange(11)
Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    "data",
    [
        X,
        (X, Y),
        (X,),
        Pair(X, Y),
        {"x": X.astype(">f4"), "name": [f"n{i}" for i in Y], "text": Y.astype(str), "lists": X[:, 0].tolist()},
        (torch.from_numpy(X).bfloat16(), Y),
        (torch.from_numpy(X).permute(0, 2, 1), list("abcdefghijk")),
        (Y.astype("M8[s]"), Y.astype("m8[us]"), np.rec.fromarrays([Y, Y * 0.5]), Y.astype(object), X * 1j),
        bl.Subset((X, Y), [9, 0, 3, 3, -1]),
        bl.Concat((X, Y), bl.Subset((X, Y), Y % 2 == 0)),
        bl.Concat({"x": torch.ones(3, 2), "s": list("abc")}, {"x": torch.zeros(4, 2), "s": list("defg")}),
        bl.Concat(X, list(X)),
    ],
)
def test_the_native_path_keeps_the_promises_and_equals_the_plain_one(data):
    epochs = check_promises(data, batch_size=3, shuffle=True)
    assert same(list(bl.DataLoader(data, 3, True, seed=7, transform=lambda sample: sample)), epochs[0])


@given(hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(max_dims=4, max_side=7)), st.data())
def test_gather_equals_indexing_for_any_layout(array, data):
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    array = array[tuple(slice(None, None, data.draw(st.sampled_from([1, 1, -1, 2]))) for _ in array.shape)]
    array.flags.writeable = False
    rows = data.draw(st.lists(st.integers(0, len(array) - 1), max_size=9))
    expected = array[np.array(rows, int)]
    assert same(bl.Arrays(array).__getbatch__(np.array(rows, int)), expected.astype(array.dtype.newbyteorder("=")))


@pytest.mark.parametrize("width", [0, 3, 63, 64, 65, 128, 784, 4097, 16385])
def test_gather_copies_rows_of_every_width(width):
    array = np.random.default_rng(0).integers(0, 256, (50, width), np.uint8)
    rows = np.random.default_rng(1).integers(0, 50, 70)
    assert same(Gather([array])(rows)[0], array[rows]) and same(bl.collate(list(array)), array)


@pytest.mark.parametrize("index", [-1, 11, 2**63 - 1, -(2**63)])
def test_gather_never_reads_out_of_bounds(index):
    with pytest.raises(IndexError, match=f"index {index} is out of range for a length of 11"):
        bl.Arrays(X).__getbatch__([0, index])


def test_files_are_mapped_and_travel_as_their_paths(tmp_path):
    big = np.random.default_rng(0).random((500, 100))
    np.save(tmp_path / "x.npy", big)
    view = np.load(tmp_path / "x.npy", mmap_mode="r")[400:100:-2, 5:9]
    for source, expected in ((bl.Arrays(tmp_path / "x.npy"), big), (bl.Arrays(view), big[400:100:-2, 5:9])):
        pickled = pickle.dumps(source)
        assert len(pickled) < 2000
        assert same(next(iter(bl.DataLoader(pickle.loads(pickled), 500))), expected.copy())
    assert len(bl.DataLoader({"x": str(tmp_path / "x.npy")}, 100)) == 5


@pytest.mark.parametrize("keep", [0, 3, 40, 200])
def test_a_cut_npy_file_is_named(tmp_path, keep):
    np.save(path := tmp_path / "x.npy", X)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(bl.FormatError, match=r"x\.npy is not a whole"):
        bl.Arrays(path)


def test_unequal_lengths_are_named():
    with pytest.raises(ValueError, match="array 'x' has 11, array 'y' has 10"):
        bl.DataLoader({"x": X, "y": Y[1:]})
    with pytest.raises(TypeError, match="array 1 must be an array"):
        bl.Arrays(X, np.float32(1))


def test_writing_to_a_sample_or_batch_leaves_the_data_alone():
    data = X.copy()
    for arguments in ({"batch_size": None}, {"batch_size": 2}, {"transform": lambda x: np.negative(x, out=x)}):
        for batch in bl.DataLoader(data, **arguments):
            batch[...] = 0
    assert same(data, X)


def test_a_subclass_with_its_own_getitem_is_not_bypassed():
    class Doubled(bl.Arrays):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert same(next(iter(bl.DataLoader(bl.Subset(Doubled(Y), [1, 2]), 2))), np.array([2, 4]))


def test_batch_memory_is_reused_only_once_no_view_is_left():
    first = empty((100, 1000), np.uint8)
    address, view = first.ctypes.data, torch.from_numpy(first[3:5]).view(-1)
    del first
    other = empty((100, 1000), np.uint8)
    assert other.ctypes.data != address
    del view
    assert empty((100, 1000), np.uint8).ctypes.data == address


@pytest.mark.parametrize("workers", [0, 2])
def test_kept_batches_stay_as_they_were(workers):
    data = np.random.default_rng(0).random((300, 1000))
    assert same(np.concatenate(list(bl.DataLoader(data, 7, num_workers=workers))), data)


def test_random_split_parts_the_data():
    parts = bl.random_split(np.arange(103), [0.7, 0.2, 0.1], seed=1)
    assert [len(part) for part in parts] == [72, 21, 10]
    assert sorted(int(x) for part in parts for x in part) == list(range(103))
    assert [len(part) for part in bl.random_split(Y, [8, 3])] == [8, 3]
    assert not np.array_equal(parts[0].indices, bl.random_split(np.arange(103), [0.7, 0.2, 0.1], seed=2)[0].indices)
    with pytest.raises(ValueError, match="must sum to 1"):
        bl.random_split(Y, [0.5, 0.4])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 5), max_size=60), st.sampled_from([[0.8, 0.2], [0.5, 0, 0.5], [0.7, 0.15, 0.15]]))
def test_a_stratified_split_shares_out_each_class(labels, fractions):
    data, classes = np.arange(len(labels)), np.array(labels, np.int64)
    parts = bl.random_split(data, fractions, stratify=classes)
    assert list(map(len, parts)) == list(map(len, bl.random_split(data, fractions)))
    assert sorted(index for part in parts for index in part.indices) == data.tolist()
    for part, most in zip(parts, (1, 1.5, 1.5), strict=False):
        fair = np.bincount(classes, minlength=6) * len(part) / max(len(data), 1)
        assert np.abs(np.bincount(classes[part.indices], minlength=6) - fair).max() < most


def test_a_stratified_split_follows_from_the_seed_and_the_classes():
    def held_out(labels, seed):
        return bl.random_split(np.arange(12), [9, 3], seed, stratify=labels)[1].indices.tolist()

    assert held_out(list("aaaaaaaabbbb"), 0) == held_out(np.repeat([7, 2], [8, 4]), 0) == [1, 4, 11]
    assert held_out(list("aaaaaaaabbbb"), 1) != held_out(list("aaaaaaaabbbb"), 0)
    with pytest.raises(ValueError, match="each of the 12 samples, but has 2"):
        held_out([0, 1], 0)
    with pytest.raises(TypeError, match=r"table\.column\('y'\)"):
        held_out("y", 0)


def test_views_check_their_indices_and_keep_fast_paths():
    with pytest.raises(IndexError, match=r"indices\[1\] is 11"):
        bl.Subset(Y, [0, 11])
    with pytest.raises(IndexError, match="index 22 is out of range"):
        bl.Concat(Y, Y)[22]
    assert bl.Concat(bl.Subset(X, [1]), X).__getbatch__ is not None
    assert bl.Concat(X, list(X)).__getbatch__ is None


def test_any_column_with_rows_serves_and_others_are_named():
    class Lazy:
        def __len__(self):
            return 11

        def __getitem__(self, index):
            return index

    frame = pd.DataFrame({"a": Y * 0.5, "b": Y > 0})
    [batch] = bl.DataLoader((Lazy(), tuple(Y), {"x": X}, frame), 11)
    assert same(batch, (Y, Y, {"x": X}, np.stack([Y * 0.5, Y > 0], 1)))
    assert len(bl.DataLoader((Lazy(), Lazy()))) == 11 and len(bl.DataLoader(((1, "a"), (2, "b"), (3, "c")))) == 3


@pytest.mark.parametrize("wrap", [list, bl.Arrays])
def test_a_transform_that_works_in_place_leaves_a_list_of_samples_alone(wrap):
    def halve(sample):
        sample["x"] /= 2
        return sample

    loader = bl.DataLoader(wrap([{"x": np.full(1, 8.0)}]), transform=halve)
    assert [batch["x"].item() for _ in range(3) for batch in loader] == [4, 4, 4]


def test_signed_and_unsigned_64_bit_parts_are_never_rounded():
    big, small = np.array([2**63 + 1], np.uint64), np.array([1])
    assert next(iter(bl.DataLoader(bl.Concat(big, small), 2))).tolist() == [2**63 + 1, 1]
    with pytest.raises(ValueError, match="dtype uint64, but sample 1 has dtype int64"):
        next(iter(bl.DataLoader(bl.Concat(big[None], small[None]), 2)))


def test_concat_takes_a_list_and_keeps_lists_of_samples_in_order():
    class Ragged(list):
        def __getitem__(self, index):
            return np.arange(super().__getitem__(index))

        def __getbatch__(self, indices):
            return [self[index] for index in indices]

    assert len(bl.Concat([X, X])) == 22
    [batch] = bl.DataLoader(bl.Concat(Ragged([1, 5]), Ragged([3, 4])), 4, sampler=[2, 0, 3, 1])
    assert [len(sample) for sample in batch] == [3, 1, 4, 5]
