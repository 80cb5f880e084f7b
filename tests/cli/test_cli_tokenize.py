import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commanding import fails, run, run_without
from text.corpora import PARAGRAPHS, listed, small_tokenizer

from batchline import text

TEXTS = PARAGRAPHS[:30]
USUAL = ["--out", "out/a", "--tokenizer", "tokenizer.json"]


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"body": words, "id": 1}) + "\n" for words in TEXTS))
    pq.write_table(pa.table({"body": TEXTS, "id": [None, 1] * 15}), "a.parquet")
    (made := small_tokenizer()).save("tokenizer.json")
    return made


@pytest.mark.parametrize("source", ["a.jsonl", "a.parquet"])
def test_a_table_becomes_token_files(tmp_path, tokenizer, source):
    result = run("tokenize", source, *USUAL, "--column", "body", "--eos", "<eos>", "--json").json
    expected = [[*tokenizer.encode(words).ids, 0] for words in TEXTS]
    assert listed(text.Documents("out/a")) == expected
    assert result == {"out": ["out/a.bin", "out/a.idx"], "documents": 30, "tokens": sum(map(len, expected)), "eos": 0}
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.bin", "a.idx"]


def test_the_tokenizer_may_be_a_function_and_files_are_replaced_only_by_force(tmp_path):
    (tmp_path / "counting.py").write_text("def words(text): return [len(text)]")
    assert (
        "--eos does that"
        in run("tokenize", "a.parquet", "--out", "out/a.bin", "--tokenizer", ".", "--column", "body").out
    )
    again = ["tokenize", "a.parquet", "--out", "out/a", "--tokenizer", "counting.py:words", "--column", "body"]
    assert "out/a.bin exists; --force" in fails(*again)
    run(*again, "--force", "--eos", 7, "--dtype", "int64")
    assert listed(text.Documents("out/a", dtype="int64")) == [[len(words), 7] for words in TEXTS]


def test_mistakes_are_named(tmp_path):
    assert "body" in fails("tokenize", "a.parquet", *USUAL)
    assert "must be a string" in fails("tokenize", "a.jsonl", *USUAL, "--column", "id")
    assert "</s> is neither" in fails("tokenize", "a.parquet", *USUAL, "--eos", "</s>", status=2)
    assert "cannot load the tokenizer no.json" in fails("tokenize", "a.parquet", "--out", "a", "--tokenizer", "no.json")
    assert "batchline[text]" in run_without(["tokenizers"], "tokenize", "a.parquet", *USUAL).err
    (tmp_path / "out/a.unfinished/mine").mkdir(parents=True)
    assert "holds other files" in fails("tokenize", "a.parquet", *USUAL)
    assert not list(tmp_path.glob("out/*.bin"))
