import os
import pickle

import numpy as np
import pytest
from shard_server import serving
from support import run_script, same

import batchline as bl

h5py = pytest.importorskip("h5py")

VALUES = np.arange(50 * 6 * 5).reshape(50, 6, 5)
PADDED = np.dtype({"names": ["a", "b"], "formats": ["i1", (">f8", 2)], "offsets": [0, 8], "itemsize": 32})
ORDER = np.array([49, 0, 7, 8, 23, 7, -1])


def write(path, **datasets):
    with h5py.File(path, "w") as file:
        for name, options in datasets.items():
            file.create_dataset(name, **options)
    return path


def check(path, name="x", source=None):
    """That rows and batches are those of the open dataset, which h5py reads."""
    ours = bl.Arrays(source or f"{path}/{name}")
    with h5py.File(path) as file:
        rows = list(bl.Arrays(file[name]))
    for each in (ours, pickle.loads(pickle.dumps(ours))):
        batch = each.__getbatch__(ORDER % len(rows))
        assert len(each) == each.counts.sum() == len(rows)
        for at, index in enumerate(ORDER):
            assert type(each[index]) is type(rows[index])
            assert np.asarray(each[index]).dtype == np.asarray(rows[index]).dtype
            assert np.array_equal(each[index], rows[index]) and np.array_equal(batch[at], rows[index])
    assert not h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)


LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (8, 6, 5)},
    "gzip": {"chunks": (8, 6, 5), "compression": "gzip"},
    "shuffle, cut on every axis": {"chunks": (7, 4, 2), "compression": "gzip", "shuffle": True},
    "by column": {"chunks": (50, 1, 1), "shuffle": True},
    "larger than the array": {"chunks": (64, 8, 5), "maxshape": (None, None, 5), "compression": "gzip"},
    "LZF": {"chunks": (8, 3, 5), "compression": "lzf", "shuffle": True},
    "checksum": {"chunks": (8, 6, 5), "compression": "gzip", "fletcher32": True},
    "scale and offset": {"chunks": (8, 6, 5), "scaleoffset": 0},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_as_h5py_has_it_from_a_path_and_a_url(tmp_path, layout):
    path = write(tmp_path / "a.h5", **{"g/x": {"data": VALUES, **LAYOUTS[layout]}})
    check(path, "g/x")
    with serving() as server:
        server.files["a.h5"] = path.read_bytes()
        check(path, "g/x", f"{server.url}/a.h5/g/x?signature=1")


@pytest.mark.parametrize(
    "options", [{}, {"chunks": True, "compression": "gzip", "shuffle": True}], ids=["plain", "gzip"]
)
def test_every_type_reads_as_h5py_has_it(tmp_path, options):
    records = np.zeros(50, PADDED)
    records["a"], records["b"] = np.arange(50), VALUES[:, 0, :2]
    arrays = [VALUES.astype(dtype) for dtype in (">i4", ">f8", "f2", "c8", ">c16", "?")]
    arrays += [records, VALUES[:, 0, 0].astype("S5"), VALUES[:, 0, 0].astype(str).astype(object), np.zeros((50, 0))]
    arrays = arrays[:-1] if options else arrays
    path = write(tmp_path / "a.h5", **{str(at): {"data": each, **options} for at, each in enumerate(arrays)})
    for at in range(len(arrays)):
        check(path, str(at))


def test_the_filters_of_hdf5plugin_are_loaded_when_they_are_needed(tmp_path):
    plugin = pytest.importorskip("hdf5plugin")
    path = write(tmp_path / "a.h5", x={"data": VALUES, "chunks": (8, 6, 5), **plugin.Zstd()})
    code = f"""
        import sys, pytest, batchline as bl
        sys.modules["hdf5plugin"] = None
        with pytest.raises(ModuleNotFoundError, match="a.h5/x is packed .* install hdf5plugin"):
            bl.Arrays("{path}/x")
        del sys.modules["hdf5plugin"]
        assert bl.Arrays("{path}/x")[49][5, 4] == 1499
    """
    run_script(code)


def test_what_was_never_written_holds_the_fill_value(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (50, 4), "f4", chunks=(4, 2), compression="gzip", fillvalue=-1)[6:9, 2:] = 5
        file.create_dataset("empty", (50, 4), "i2", fillvalue=3)
        file.create_dataset("none", (0, 4), "i2", chunks=(4, 4), maxshape=(None, 4))
    check(path)
    check(path, "empty")
    assert bl.Arrays(f"{path}/x")[7].tolist() == [-1, -1, 5, 5] and list(bl.Arrays(f"{path}/none")) == []


@pytest.mark.parametrize("options", [{}, {"chunks": (8, 6, 5)}])
def test_a_file_with_a_header_of_its_own_is_known_by_its_content(tmp_path, options):
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        file.create_dataset("x", data=VALUES, **options)
    check(path)


def test_links_and_virtual_datasets_follow_their_files(tmp_path):
    write(tmp_path / "b.h5", pad={"data": VALUES * 0}, y={"data": VALUES})
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
        layout[:] = h5py.VirtualSource("b.h5", "y", VALUES.shape)
        file.create_virtual_dataset("virtual", layout)
        file["link"] = h5py.ExternalLink("b.h5", "y")
    for sign in (1, -1):
        write(tmp_path / "b.h5", y={"data": sign * VALUES})
        assert [bl.Arrays(f"{path}/{name}")[1][0, 0] for name in ("link", "virtual")] == [sign * 30] * 2
    (tmp_path / "b.h5").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.h5"):
        bl.Arrays(f"{path}/virtual")


def test_a_message_lists_the_arrays_and_names_the_cure(tmp_path):
    path = write(tmp_path / "a.h5", **{"g/x": {"data": VALUES}, "y": {"data": VALUES[:9]}, "one": {"data": 1}})
    for name in ("", "/z", "/y/z"):
        with pytest.raises(bl.FormatError, match=r"its arrays are g/x \(50, 6, 5\), y \(9, 6, 5\)$"):
            bl.Arrays(f"{path}{name}")
    with pytest.raises(ValueError, match=r"'x' \(.*a.h5/g/x\) has 50, array 'y' \(.*a.h5/y\) has 9"):
        bl.Arrays(x=f"{path}/g/x", y=f"{path}/y")
    with pytest.raises(bl.FormatError, match="single value"):
        bl.Arrays(f"{path}/one")
    with pytest.raises(FileNotFoundError, match=r"b\.h5"):
        bl.Arrays(tmp_path / "b.h5" / "x")
    with h5py.File(path, "r+"), pytest.raises(ValueError, match="open for writing"):
        bl.Arrays(f"{path}/y")
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(bl.FormatError, match=r"a\.h5 is damaged or cut short"):
        bl.Arrays(f"{path}/y")


def test_a_chunk_past_the_limit_is_refused(tmp_path):
    path = write(tmp_path / "a.h5", x={"shape": (2, 2**40), "dtype": "u1", "chunks": (1, 1024)})
    with pytest.raises(bl.FormatError, match="past the limit of 4 GiB"):
        bl.Arrays(f"{path}/x")


@pytest.mark.parametrize("layout", ["gzip", "checksum"])
def test_a_damaged_chunk_costs_its_own_rows_and_names_them(tmp_path, layout):
    path = write(tmp_path / "a.h5", x={"data": VALUES, **LAYOUTS[layout]})
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(2).byte_offset
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"damage", offset + 40)
    data = bl.Arrays(f"{path}/x")
    with pytest.raises(bl.FormatError, match=r"rows 16 to 23 of .*a\.h5/x: .*damaged"):
        list(bl.DataLoader(data, 10))
    kept = np.concatenate(list(bl.DataLoader(data, 10, on_error="skip")))
    assert same(kept, np.delete(VALUES, range(16, 24), 0))


@pytest.mark.parametrize("layout", ["contiguous", "gzip", "LZF"])
@pytest.mark.parametrize("cut", [True, False])
def test_a_file_that_changes_while_in_use_is_an_error_and_is_read_anew(tmp_path, layout, cut):
    path = write(tmp_path / "a.h5", x={"data": VALUES, **LAYOUTS[layout]})
    data = bl.Arrays(f"{path}/x")
    assert same(data[0], VALUES[0])
    if cut:
        os.truncate(path, 2500)
    else:
        write(path, x={"data": -VALUES, **LAYOUTS[layout]})
        assert same(bl.Arrays(f"{path}/x")[0], -VALUES[0])
    with pytest.raises(
        bl.FormatError, match=r"(?s)changed since.*row 4\d of .*a\.h5/x|rows 40 to 47 of .*a\.h5/x.*changed"
    ):
        list(bl.DataLoader(data, 8, sampler=range(40, 48)))


@pytest.mark.parametrize("layout", ["gzip", "LZF"])
def test_a_servers_refusal_is_not_taken_for_damage(tmp_path, layout):
    with serving() as server:
        server.files["a.h5"] = write(tmp_path / "a.h5", x={"data": VALUES, **LAYOUTS[layout]}).read_bytes()
        data = bl.Arrays(f"{server.url}/a.h5/x")
        server.usual = lambda handler: 403
        with pytest.raises(PermissionError, match=r"rows 0 to 7 of .*a\.h5/x"):
            data[0]
        with pytest.raises(PermissionError):
            bl.Arrays(f"{server.url}/a.h5/x")


def test_only_packed_arrays_are_shuffled_by_chunk(tmp_path):
    path = write(tmp_path / "a.h5", plain={"data": VALUES}, packed={"data": VALUES, **LAYOUTS["gzip"]})
    with h5py.File(path) as file:
        sources = [f"{path}/plain", file["packed"], f"{path}/packed"]
        states = [bl.DataLoader(bl.Arrays(each), 8, shuffle=True).state_dict() for each in sources]
    assert [state["order"]["sampler"]["kind"] for state in states] == ["random", "random", "shard"]
    assert bl.Arrays(f"{path}/packed").counts.tolist() == [8] * 6 + [2]
