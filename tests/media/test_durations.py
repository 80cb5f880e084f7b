import numpy as np
import pytest
from recordings import sound
from support import check_promises

import batchline as bl
from batchline import audio
from batchline._formats.media import sound as sound_files

SECONDS = [0.25, 1.5, 0.5, 1.25, 0.25, 1.5]
KINDS = ["wav", "flac", "mp3", "opus", "vorbis", "alac"]


def files():
    return [sound(kind, 8000, 2, seconds) for kind, seconds in zip(KINDS, SECONDS, strict=True)]


def write_shard(path, sounds):
    with bl.ShardWriter(str(path / "%d.tar")) as writer:
        for number, data in enumerate(sounds):
            writer.write({"__key__": f"k{number}", "txt": "a.wav", KINDS[number % 6]: data})
    return bl.Shards(path / "0.tar")


def from_cache(source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(sound_files, "describe_sound")
        return audio.durations(source).tolist()


def test_shards_are_read_once_until_they_change(tmp_path, monkeypatch):
    assert audio.durations(write_shard(tmp_path, files() * 12)).tolist() == SECONDS * 12
    assert from_cache(bl.Shards(tmp_path / "0.tar"), monkeypatch) == SECONDS * 12
    assert audio.durations(bl.Subset(bl.Shards(tmp_path / "0.tar"), [3, 0])).tolist() == [1.25, 0.25]
    (tmp_path / "new").mkdir()
    write_shard(tmp_path / "new", files()[::-1] * 12)
    (tmp_path / "new" / "0.tar").replace(tmp_path / "0.tar")
    assert audio.durations(bl.Shards(tmp_path / "0.tar")).tolist() == SECONDS[::-1] * 12


def test_paths_are_read_once_until_a_file_changes(tmp_path, monkeypatch):
    paths = [tmp_path / f"{number}.wav" for number in range(6)]
    for path, data in zip(paths, files(), strict=True):
        path.write_bytes(data)
    assert audio.durations(paths).tolist() == SECONDS
    assert from_cache([{"text": "no.wav", "file": str(path)} for path in paths], monkeypatch) == SECONDS
    paths[0].write_bytes(files()[1])
    assert audio.durations([(7, {"bytes": None, "path": path}) for path in paths]).tolist() == [1.5, *SECONDS[1:]]


def test_buckets_of_a_hugging_face_column_have_the_right_mask(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    cells = [{"bytes": data, "path": "gone.wav"} for data in files()]
    parquet.write_table(arrow.table({"id": range(6), "audio": cells}), tmp_path / "a.parquet")
    table = bl.Table(tmp_path / "a.parquet", in_memory=False)
    batches, _ = check_promises(
        table,
        batch_sampler=bl.BucketSampler(audio.durations(table), batch_size=2),
        transform={"audio": audio.Decode(4000, mono=False)},
        collate_fn={"audio": bl.Pad(axis=-1, mask=True)},
    )
    assert sorted(sorted(SECONDS[n] for n in batch["id"]) for batch in batches) == [[0.25] * 2, [0.5, 1.25], [1.5] * 2]
    for batch in batches:
        values, mask = batch["audio"]
        lengths = [4000 * SECONDS[number] for number in batch["id"]]
        assert values.shape == (2, 2, max(lengths)) and mask.sum(axis=1).tolist() == lengths
        assert not np.where(mask[:, None], 0, values).any()


def test_a_bad_sample_and_a_wrong_source_are_named(tmp_path):
    with pytest.raises(bl.FormatError, match=r"(?s)cut short.*key 'k1'"):
        audio.durations(write_shard(tmp_path, [files()[0], files()[1][:999]]))
    with pytest.raises(ValueError, match="no field holds"):
        audio.durations([{"text": "hello"}])
    with pytest.raises(TypeError, match="a list of paths"):
        audio.durations("a.wav")
