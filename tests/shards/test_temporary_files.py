"""What a killed writer leaves behind, and what a living one keeps."""

import os

from support import run_script

import batchline as bl
from batchline._io.atomic import new_file


def hidden(folder):
    return sorted(name.rsplit(".", 2)[0] for name in os.listdir(folder) if name.endswith(".part"))


def test_the_next_run_removes_a_killed_writers_files_and_not_a_living_ones(tmp_path):
    with bl.ShardWriter(tmp_path / "living-%d.tar") as living:
        living.write({"cls": 7})
        killed = f"""
            import os, batchline as bl
            writer = bl.ShardWriter({f"{tmp_path}/s-%d.tar"!r}, max_count=1)
            for number in range(3):
                writer.write(dict(cls=number))
            os._exit(0)
        """
        run_script(killed)
        assert hidden(tmp_path) == [".living-0.tar", ".s-2.tar"]
        bl.ShardWriter(tmp_path / "s-%d.tar").close()
        assert hidden(tmp_path) == [".living-0.tar"]
    assert list(bl.Shards(tmp_path / "living-index.json", "cls")) == [(7,)]


def test_of_another_machines_files_only_those_of_the_same_name_are_removed(tmp_path):
    with new_file(str(tmp_path / "probe")):
        (ours,) = os.listdir(tmp_path)
    other = f"{int(ours.split('.')[2], 16) ^ 2**47:012x}"
    (folder := tmp_path / "data").mkdir()
    for name in ["a.bin", "b.bin", "s-5.tar", "s-1-5.tar"]:
        (folder / f".{name}.{other}.part").touch()
    with new_file(str(folder / "a.bin")):
        bl.ShardWriter(folder / "s-%d.tar").close()
    assert hidden(folder) == [".b.bin", ".s-1-5.tar"]
