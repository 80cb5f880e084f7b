"""The tokenizing pass and its cache."""

import gc
import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import PARAGRAPHS, as_bytes, listed, small_tokenizer
from shard_server import serving

import batchline as bl
from batchline import text

TEXTS = [*PARAGRAPHS[:40], "", "naïve 文字 🙂"]


def write(path, texts):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=7)
    else:
        lines = "".join(json.dumps({"text": value}) + "\n" for value in texts).encode()
        path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)
    return path


def logged(words):
    """A tokenizer that records, in the current folder, who called it for what."""
    with open("calls", "a") as file:
        file.write(f"{os.getpid()} {words}\n")
    if os.environ.get("STOP_AT") == words:
        raise ConnectionError("the tokenizer broke")
    return as_bytes(words)


def calls():
    """Those since this was last asked."""
    found = [line.split() for line in Path("calls").read_text().splitlines()]
    Path("calls").write_text("")
    return found


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHLINE_CACHE", str(tmp_path / "cache"))


TABLES = [("a.parquet", True), ("a.parquet", False), ("a.jsonl", None), ("a.jsonl.gz", None)]


@pytest.mark.parametrize(("name", "in_memory"), TABLES)
def test_a_tables_text_is_tokenized_and_eos_is_appended(tmp_path, name, in_memory):
    tokenizer = small_tokenizer()
    table = bl.Table(write(tmp_path / name, TEXTS), in_memory=in_memory)
    documents = text.Documents(table, tokenizer=tokenizer, eos=0)
    assert listed(documents) == [[*tokenizer.encode(words).ids, 0] for words in TEXTS]
    assert name in documents.describe(9) and "row 9 " in documents.describe(9)


def test_a_remote_table_is_not_fetched_again_to_be_recognized(tmp_path):
    with serving() as server:
        for texts in (TEXTS, TEXTS[::-1]):
            server.files["a.parquet"] = write(tmp_path / "a.parquet", texts).read_bytes()
            first = text.Documents(bl.Table(f"{server.url}/a.parquet"), tokenizer=as_bytes, cache_dir="kept")
            assert listed(first) == list(map(as_bytes, texts))
        table, before = bl.Table(f"{server.url}/a.parquet", cache_dir="empty"), len(server.sent)
        assert listed(text.Documents(table, tokenizer=as_bytes, cache_dir="kept")) == listed(first)
        assert len(server.sent) <= before + 1


def test_a_tokenizers_own_truncation_and_padding_do_not_apply():
    tokenizer = small_tokenizer()
    expected = [tokenizer.encode(words).ids for words in TEXTS]
    tokenizer.enable_truncation(8), tokenizer.enable_padding(length=8)
    assert listed(text.Documents(TEXTS, tokenizer=tokenizer)) == expected
    assert len(tokenizer.encode(TEXTS[0]).ids) == 8


@pytest.mark.parametrize(("name", "in_memory"), TABLES)
def test_the_cache_serves_only_the_same_files_and_eos(tmp_path, name, in_memory):
    def tokens(**options):
        return listed(text.Documents(bl.Table(name, in_memory=in_memory), tokenizer=logged, **options))

    status = write(tmp_path / name, ["a", "b"]).stat()
    assert tokens() == tokens() == [[97], [98]] and len(calls()) == 2
    assert tokens(eos=1) == [[97, 1], [98, 1]] and tokens(eos=2) == [[97, 2], [98, 2]]
    os.utime(write(tmp_path / name, ["a", "c"]), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tokens() == [[97], [99]]


def test_the_cache_serves_only_the_same_column(tmp_path):
    Path("a.jsonl").write_text('{"text": "a", "title": "b"}\n')
    for columns, column, token in [(None, "text", 97), (None, "title", 98), ({"text": "title"}, "text", 98)]:
        assert listed(text.Documents(bl.Table("a.jsonl", columns), tokenizer=as_bytes, column=column)) == [[token]]


class Shifted:
    def __init__(self, shift):
        self.shift = shift

    def encode(self, words):
        return [byte + self.shift for byte in words.encode()]


def test_the_cache_serves_only_the_same_tokenizer():
    grown = small_tokenizer()
    grown.add_tokens(["assert statement"])
    functions = [lambda words: [1], lambda words: [2], *map(lambda n: lambda words: [n], (3, 4))]
    for number in (5, 6):
        exec(f"NUMBER = {number}\ndef tokenize(words): return [NUMBER]", scope := {"__name__": "__main__"})
        functions.append(scope["tokenize"])
    tokenizers = [small_tokenizer(), small_tokenizer(400), grown, Shifted(0), Shifted(1), *functions]
    found = [text.Documents(["the assert statement"], tokenizer=tokenizer)[0].tolist() for tokenizer in tokenizers]
    assert len(set(map(tuple, found))) == len(tokenizers) and found[5:] == [[n] for n in range(1, 7)]


def test_a_tokenizer_that_cannot_be_told_from_another_is_not_cached():
    with open(__file__) as file, pytest.warns(UserWarning, match="kept in memory"):
        assert listed(text.Documents(["a"], tokenizer=lambda words: [int(file.readable())])) == [[1]]
    assert not Path("cache/text").exists()


def test_hugging_face_datasets_are_told_apart():
    import datasets

    datasets.Dataset.from_dict({"text": ["a", "b", "c"]}).save_to_disk("saved")
    whole = datasets.load_from_disk("saved")
    for dataset in (whole, whole.select([2, 0]), whole.map(lambda row: {"text": row["text"] * 2})):
        assert listed(text.Documents(dataset, tokenizer=as_bytes)) == list(map(as_bytes, dataset["text"]))


def test_a_damaged_cache_is_made_again(tmp_path):
    text.Documents(TEXTS, tokenizer=as_bytes)
    for name in ("tokens", "offsets", "progress.json"):
        (path,) = tmp_path.glob(f"cache/text/*/{name}")
        path.write_bytes(path.read_bytes()[::-1])
        assert listed(text.Documents(TEXTS, tokenizer=as_bytes)) == list(map(as_bytes, TEXTS))


def test_a_new_pass_evicts_the_oldest_tokens_that_no_one_uses_if_the_disk_is_filling(tmp_path, monkeypatch):
    def tokenized(letter, days_ago=0):
        before = set(tmp_path.glob("cache/text/*"))
        documents = text.Documents([letter * 10_000], tokenizer=as_bytes)
        (folders[letter],) = set(tmp_path.glob("cache/text/*")) - before
        os.utime(folders[letter], (time.time() - days_ago * 86_400,) * 2)
        return documents

    def kept():
        return "".join(letter for letter, folder in folders.items() if folder.exists())

    folders = {}
    in_use = tokenized("a", 9)
    for letter, days_ago in ("b", 8), ("c", 7), ("d", 6), ("e", 0):
        tokenized(letter, days_ago)
    text.Documents(["b" * 10_000], tokenizer=as_bytes)
    assert kept() == "abcde"
    gc.collect()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=free))
    free = 160_000  # the five take 40 kB each
    tokenized("f")
    assert kept() == "abdef"
    free = 0
    tokenized("g")
    assert kept() == "abefg"
    assert listed(pickle.loads(pickle.dumps(in_use))) == [as_bytes("a" * 10_000)]


def test_a_failed_pass_names_the_document_and_goes_on_from_there(monkeypatch):
    texts = list(map(str, range(100)))
    monkeypatch.setenv("STOP_AT", "80")
    with pytest.raises(ConnectionError, match="while tokenizing the document at index 80"):
        text.Documents(texts, tokenizer=logged)
    calls(), monkeypatch.delenv("STOP_AT")
    assert listed(text.Documents(texts, tokenizer=logged)) == list(map(as_bytes, texts))
    assert sorted(int(words) for _, words in calls()) == list(range(80, 100))


RANK = """
import os, signal, time
from batchline import text

def tokenize(words):
    with open("calls", "a") as file:
        file.write(f"{os.getpid()} {words}\\n")
    if os.environ.get("KILL") and words in ("20", "60"):
        time.sleep(1.1)  # past the pass's next checkpoint, and until it shows its progress
    if os.environ.get("KILL") and words == "199":
        os.killpg(0, signal.SIGKILL)
    return [int(words)]

print([int(tokens[0]) for tokens in text.Documents(list(map(str, range(200))), tokenizer=tokenize)])
"""


def rank(**variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", RANK], env=os.environ | variables, start_new_session=True, **pipes)


def test_the_ranks_of_a_machine_share_one_pass_on_several_cores():
    for process in [rank() for _ in range(3)]:
        assert process.communicate()[0] == f"{list(range(200))}\n"
    made = calls()
    assert sorted(int(words) for _, words in made) == list(range(200))
    assert len({worker for worker, _ in made}) >= min(len(os.sched_getaffinity(0)), 2)


def test_a_killed_pass_has_shown_its_progress_and_goes_on():
    assert "Tokenizing" in rank(KILL="1").communicate()[1] and calls()
    assert rank().communicate()[0] == f"{list(range(200))}\n"
    assert min(int(words) for _, words in calls()) >= 20


@pytest.mark.parametrize(
    ("values", "options", "kind", "cause"),
    [
        (["a", None], {}, TypeError, r"index 1 \(row 1 .*a\.parquet\) must be a string, but is null"),
        ([b"a"], {}, TypeError, r"row 0 .*a\.parquet\) must be a string, but is bytes"),
        (["a"], {"column": "body"}, ValueError, r"has no 'body', but only \['text'\]; name it with column="),
        (["a", "aé"], {"dtype": "int8"}, ValueError, r"token 1 of .*row 1 .*a\.parquet\) is 195, .* dtype int8"),
        (["a"], {"dtype": "uint8", "eos": 256}, ValueError, "eos=256 does not fit the dtype uint8"),
    ],
)
def test_bad_text_is_named_by_file_and_row(tmp_path, values, options, kind, cause):
    with pytest.raises(kind, match=cause):
        text.Documents(bl.Table(write(tmp_path / "a.parquet", values)), tokenizer=as_bytes, **options)
