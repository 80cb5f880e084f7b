import itertools
import os
import pickle
import time

import numpy as np
import pytest
from shard_server import serving
from support import same

import batchline as bl

zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore::zarr.errors.ZarrFutureWarning")

VALUES = np.arange(50 * 6, dtype=np.int32).reshape(50, 6)
LAYOUTS = {
    "3": {"chunks": (8, 6)},
    "3, plain, cut on both axes": {"chunks": (7, 4), "compressors": None},
    "3, sharded": {"chunks": (4, 3), "shards": (16, 6)},
    "3, sharded by rows": {"chunks": (4, 6), "shards": (32, 6), "compressors": zarr.codecs.BloscCodec(cname="lz4")},
    "3, index first": {
        "chunks": (3, 6),
        "shards": {"shape": (12, 6), "index_location": "start"},
        "compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()],
    },
    "3, big-endian": {"chunks": (8, 6), "serializer": zarr.codecs.BytesCodec(endian="big")},
    "3, transposed": {"chunks": (6, 6), "filters": zarr.codecs.TransposeCodec(order=(1, 0))},
    "2, by rows": {"chunks": (8, 6), "zarr_format": 2},
    "2": {"chunks": (8, 4), "zarr_format": 2},
    "2, by column": {"chunks": (8, 6), "zarr_format": 2, "order": "F"},
}


def write(path, values=VALUES, layout="3"):
    return zarr.create_array(path, data=values, overwrite=True, **LAYOUTS[layout])


def whole(data):
    return data.__getbatch__(np.arange(len(data)))


def serve(server, folder, prefix=""):
    server.files |= {f"{prefix}{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_from_a_path_a_url_and_an_open_array(tmp_path, layout):
    values = VALUES * (np.arange(50) // 16 != 1)[:, None]  # whose chunks of zeros are not stored
    opened = write(tmp_path / "a.zarr", values, layout)
    with serving() as server:
        serve(server, tmp_path)
        for source in (tmp_path / "a.zarr", opened, f"{server.url}/a.zarr/?signature=1"):
            assert same(whole(pickle.loads(pickle.dumps(bl.Arrays(source)))), values)
        assert all(request.endswith("?signature=1") for request in server.requests)
        server.ranges, server.files = False, {f"b{name}": content for name, content in server.files.items()}
        assert same(whole(bl.Arrays(f"{server.url}/ba.zarr")), values)
    assert same(next(iter(bl.DataLoader(opened, 50))), values)


@pytest.mark.parametrize("layout", ["3", "3, sharded by rows", "3, index first", "2, by rows"])
def test_any_rows_of_a_usual_layout_are_read_without_the_pipeline_of_zarr(tmp_path, layout):
    from batchline._formats.zarr_files import ZarrFiles
    from batchline._formats.zarr_rows import read_rows

    metadata = write(tmp_path / "a.zarr", layout=layout).metadata
    for start, stop in itertools.combinations_with_replacement([0, 1, 8, 12, 31, 33, 50], 2):
        assert same(read_rows(ZarrFiles(str(tmp_path / "a.zarr"), None), "", metadata, start, stop), VALUES[start:stop])


@pytest.mark.parametrize("rows", [5, 20])
def test_a_blosc_chunk_of_another_size_is_an_error(tmp_path, rows):
    for name, height in ("a", 10), ("b", rows):
        options = {"chunks": (height, *VALUES.shape[1:]), "compressors": zarr.codecs.BloscCodec()}
        zarr.create_array(tmp_path / f"{name}.zarr", data=VALUES, **options)
        assert same(whole(bl.Arrays(tmp_path / f"{name}.zarr")), VALUES)
    (tmp_path / "a.zarr/c/0/0").write_bytes((tmp_path / "b.zarr/c/0/0").read_bytes())
    with pytest.raises(bl.FormatError, match=r"rows 0 to 9 .*damaged"):
        whole(bl.Arrays(tmp_path / "a.zarr"))


def test_a_damaged_shard_index_is_an_error(tmp_path):
    write(tmp_path / "a.zarr", layout="3, sharded by rows")
    content = (path := tmp_path / "a.zarr/c/0/0").read_bytes()
    path.write_bytes(content[:-132] + content[-116:-100] + content[-116:])  # the first chunk now points at the second
    with pytest.raises(bl.FormatError, match=r"rows 0 to 3 .*checksum"):
        bl.Arrays(tmp_path / "a.zarr")[0]


def test_an_array_on_a_bucket_keeps_the_keys_that_it_was_opened_with(tmp_path):
    obstore = pytest.importorskip("obstore")
    zarr.open_group(tmp_path / "a.zarr").create_array("x", data=VALUES, chunks=(8, 6))
    with serving() as server:
        serve(server, tmp_path, "bucket/data/")
        options = {"endpoint": server.url, "skip_signature": True, "client_options": {"allow_http": True}}
        store = zarr.storage.ObjectStore(obstore.store.S3Store("bucket", prefix="data", **options), read_only=True)
        opened = zarr.Array(
            zarr.AsyncArray(zarr.open(tmp_path / "a.zarr/x").metadata, zarr.storage.StorePath(store, "a.zarr/x"))
        )
        assert same(whole(pickle.loads(pickle.dumps(bl.Arrays(opened)))), VALUES)


@pytest.mark.parametrize("dtype", [">i2", "c8", "?", "M8[s]", "U3", "S3", "T", [("a", "i1"), ("b", "<f4")]], ids=str)
def test_every_type_gives_the_batches_of_an_array_in_memory(tmp_path, dtype):
    if dtype == "T" and np.__version__.startswith("1."):
        pytest.skip("strings of any length came with NumPy 2")
    values = np.arange(20).astype(dtype)
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(8,), zarr_format=2)
    ours, expected = bl.Arrays(tmp_path / "a.zarr"), bl.Arrays(values)
    assert same(whole(ours), whole(expected)) and same(ours[-1], expected[-1])


@pytest.mark.parametrize("version", [2, 3])
def test_a_message_lists_the_arrays(tmp_path, version):
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=version)
    group.create_array("g/x", data=VALUES)
    group.create_array("y", data=VALUES[:, 0])
    for name in ("", "z"):
        with pytest.raises(bl.FormatError, match=r"its arrays are g/x \(50, 6\), y \(50,\)$"):
            bl.Arrays(tmp_path / "a.zarr" / name)
    with pytest.raises(FileNotFoundError, match=r"b\.zarr"):
        bl.Arrays(tmp_path / "b.zarr")
    zarr.consolidate_metadata(tmp_path / "a.zarr")
    with serving() as server, pytest.raises(bl.FormatError, match="its arrays are g/x"):
        serve(server, tmp_path)
        bl.Arrays(f"{server.url}/a.zarr")


def test_a_missing_codec_is_no_bad_sample(tmp_path):
    write(tmp_path / "a.zarr", layout="2")
    path = tmp_path / "a.zarr/.zarray"
    path.write_text(path.read_text().replace("zstd", "new"))
    with pytest.raises(ModuleNotFoundError, match=r"needs a codec.*new"):
        bl.Arrays(tmp_path / "a.zarr")


def test_a_store_that_workers_cannot_reopen_is_refused(tmp_path):
    assert same(whole(bl.Arrays(zarr.array(VALUES))), VALUES)
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store, pytest.raises(TypeError, match="ZipStore"):
        bl.Arrays(zarr.create_array(store, data=VALUES))


@pytest.mark.parametrize("size", [0, 10])
@pytest.mark.parametrize(
    "layout", ["3", "3, plain, cut on both axes", "3, sharded", "3, sharded by rows", "3, index first"]
)
def test_a_cut_chunk_names_its_rows(tmp_path, layout, size):
    write(tmp_path / "a.zarr", layout=layout)
    os.truncate(tmp_path / "a.zarr/c/0/0", size)
    data = bl.Arrays(tmp_path / "a.zarr")
    with pytest.raises(bl.FormatError, match=r"rows 0 to \d of .*a\.zarr: .*(damaged|cut short)"):
        data[0]
    assert same(data[49], VALUES[49])


def test_a_store_that_changes_while_in_use_is_an_error_and_is_read_anew(tmp_path):
    opened = write(tmp_path / "a.zarr")
    data = bl.Arrays(opened)
    assert same(data[0], VALUES[0])
    time.sleep(0.02)  # a tick of the file system's clock
    opened[:16], opened[16:24] = -1, 0  # which deletes a chunk
    for row in (8, 16):
        with pytest.raises(bl.FormatError, match=rf"rows {row} to .*a\.zarr: .*has changed"):
            data[row]
    assert same(whole(bl.Arrays(opened)), opened[:])


def test_only_a_chunk_that_the_server_calls_absent_is_the_fill_value(tmp_path):
    write(tmp_path / "a.zarr")
    with serving() as server:
        serve(server, tmp_path)
        url = f"{server.url}/a.zarr"
        data = bl.Arrays(url)
        server.faults["a.zarr/c/0/0"], server.faults["a.zarr/c/1/0"] = [403], [503, "cut"]
        kept = server.files.pop("a.zarr/c/2/0")
        with pytest.raises(PermissionError, match=r"rows 0 to 7 of .*a\.zarr"):
            data[0]
        assert same(data[8], VALUES[8]) and not data[16].any()
        server.files["a.zarr/c/2/0"], server.files["a.zarr/c/1/0"] = kept, kept
        assert same(whole(bl.Arrays(url))[8:24], np.tile(VALUES[16:24], (2, 1)))
