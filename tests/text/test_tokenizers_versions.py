"""`tokenizers` 1.0 has another interface. These tests pass with it and with earlier versions."""

import json

import pytest
from cli.commanding import run
from corpora import listed

from batchline import text
from batchline.text._tokenizer import as_encoder, compiled

tokenizers = pytest.importorskip("tokenizers")


def tokenizer_of(*words):
    """It would cut or pad each text to two tokens."""
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="?"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    padding = {"strategy": {"Fixed": 2}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "?"}
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    settings = json.loads(made.to_str()) | {"padding": padding, "truncation": truncation}
    return tokenizers.Tokenizer.from_str(json.dumps(settings))


@pytest.mark.parametrize("prepare", [lambda tokenizer: tokenizer, compiled], ids=["as loaded", "compiled"])
def test_texts_are_whole_and_vocabularies_are_told_apart(prepare):
    first, again, other = (prepare(tokenizer_of(*words)) for words in ("?ab", "?ab", "?ba"))
    assert listed(text.Documents(["a b a", "b"], tokenizer=first)) == [[1, 2, 1], [2]]
    assert as_encoder(first).identity == as_encoder(again).identity != as_encoder(other).identity


def test_the_command_finds_the_last_token_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer_of("?", "a", "b", "end").save("tokenizer.json")
    (tmp_path / "a.jsonl").write_text('{"text": "a b a"}\n')
    run("tokenize", "a.jsonl", "--out", "out", "--tokenizer", "tokenizer.json", "--eos", "end")
    assert listed(text.Documents("out")) == [[1, 2, 1, 3]]
