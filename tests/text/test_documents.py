"""Documents from token files and from samples, and saving them."""

import os
import pickle
import signal
import struct

import numpy as np
import pytest
from corpora import EOS, GOLDEN, bare, ended, listed, llmc, megatron, npy, numbered
from hypothesis import given
from hypothesis import strategies as st
from shard_server import serving
from support import check_promises, run_script

import batchline as bl
from batchline import text

DOCUMENTS = ended([3, 0, 9000, 1, 40])
FILES = {
    "Megatron": (lambda folder: megatron(folder / "a.bin", DOCUMENTS), {}),
    "llm.c": (lambda folder: llmc(folder / "a.bin", DOCUMENTS), {"eos": EOS}),
    "nanoGPT": (lambda folder: bare(folder / "a.bin", DOCUMENTS), {"eos": EOS}),
    "Dolma": (lambda folder: bare(folder / "a.npy", DOCUMENTS, "u4"), {"eos": EOS, "dtype": "uint32"}),
    "NumPy": (lambda folder: npy(folder / "a.npy", DOCUMENTS), {"eos": EOS}),
}


@pytest.fixture
def server():
    with serving() as running:
        yield running


def upload(server, folder):
    server.files |= {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("place", ["local", "remote", "remote without ranges"])
@pytest.mark.parametrize("kind", FILES)
def test_token_files_are_cut_into_their_documents(tmp_path, server, kind, place):
    write, options = FILES[kind]
    path = write(tmp_path)
    upload(server, tmp_path)
    server.ranges = place == "remote"
    name = path if place == "local" else f"{server.url}/{path.name}"
    documents = pickle.loads(pickle.dumps(text.Documents(name, cache_dir=tmp_path / "cache", **options)))
    assert listed(documents) == listed(DOCUMENTS) and documents[-1].dtype == np.int64
    assert documents.lengths.tolist() == list(map(len, DOCUMENTS))
    assert documents.describe(2) == f"document 2 (counting from 0) of {name}"


def test_files_in_a_bucket_are_found_by_a_glob_and_read_across_chunks(tmp_path, server, monkeypatch):
    lengths = [2**22 - 5, 10, 7]
    long = [document % 60_000 + 1 for document in numbered(lengths)]
    megatron(tmp_path / "p-9.bin", long, "u2"), megatron(tmp_path / "p-10.bin", DOCUMENTS, "u2")
    server.files |= {f"bucket/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    for name, value in {"ENDPOINT": server.url, "SKIP_SIGNATURE": "true", "ALLOW_HTTP": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    documents = text.Documents("s3://bucket/*")
    assert listed(documents[n] for n in range(1, 8)) == listed(long[1:] + DOCUMENTS)
    assert documents.describe(3) == "document 0 (counting from 0) of s3://bucket/p-10.bin"


def test_a_document_ends_with_its_file(tmp_path):
    (
        bare(tmp_path / "p-10.bin", [[7, 8]]),
        bare(tmp_path / "p-9.bin", [[5, EOS, EOS, 6]]),
        bare(tmp_path / "p-1.bin", [[]]),
    )
    for name in (tmp_path, tmp_path / "*", tmp_path / "p-{9,10}.bin"):
        documents = text.Documents(name, eos=EOS)
        assert listed(documents) == [[5, EOS], [EOS], [6], [7, 8]]
        assert documents.describe(3).startswith("document 0 ") and documents.describe(3).endswith("p-10.bin")


def test_megatrons_documents_may_be_several_sequences_and_go_by_their_prefix(tmp_path):
    megatron(tmp_path / "a.bin", numbered([2, 1, 3]), bounds=[0, 2, 2, 3])
    assert listed(text.Documents(tmp_path / "a")) == [[1, 2, 3], [], [4, 5, 6]]


def test_eos_is_needed_without_an_index_and_must_agree_with_one(tmp_path):
    with pytest.raises(ValueError, match=r"a\.bin has no Megatron index beside it, so give eos"):
        text.Documents(bare(tmp_path / "a.bin", DOCUMENTS))
    with pytest.raises(ValueError, match=r"eos=100257 cannot occur in .*a\.bin, which reads as uint16"):
        text.Documents(tmp_path / "a.bin", eos=100257)
    assert len(text.Documents(megatron(tmp_path / "b.bin", DOCUMENTS), eos=EOS)) == 5
    with pytest.raises(ValueError, match=r"document 0 .*b\.bin ends with 0 by the file's index, and not with eos=2"):
        text.Documents(tmp_path / "b.bin", eos=2)


@pytest.mark.parametrize(
    ("at", "value", "cause"),
    [
        (34 + 4, struct.pack("<i", 2), "disagrees with its .bin file of 9 tokens: sequence 1 has 2 tokens"),
        (34 + 12 + 8, struct.pack("<q", 4), "disagrees .* sequence 0 has 2 tokens, but lies from byte 0 to 4"),
        (34 + 8, struct.pack("<i", 5), "a.bin should have 40 bytes"),
        (34 + 36 + 8, struct.pack("<q", 7), "document 1 cannot start at sequence 7 of 3"),
        (34 + 36 + 24, struct.pack("<q", 2), "document 3 cannot start at sequence 2 of 3"),
    ],
)
def test_an_index_that_disagrees_with_its_tokens_is_named(tmp_path, at, value, cause):
    path = megatron(tmp_path / "a.bin", numbered([2, 3, 4]))
    index = path.with_suffix(".idx").read_bytes()
    path.with_suffix(".idx").write_bytes(index[:at] + value + index[at + len(value) :])
    with pytest.raises(bl.FormatError, match=cause):
        text.Documents(path)


def test_a_forbidden_index_is_not_taken_for_an_absent_one(tmp_path, server):
    megatron(tmp_path / "a.bin", DOCUMENTS)
    upload(server, tmp_path)
    server.faults["a.idx"] += [403] * 9
    with pytest.raises(PermissionError, match=r"(?s)a\.idx.*give their dtype"):
        text.Documents(f"{server.url}/a.bin", eos=EOS)
    assert listed(text.Documents(f"{server.url}/a.bin", eos=EOS, dtype="int32")) == listed(DOCUMENTS)


@pytest.mark.parametrize("remote", [False, True])
def test_changed_token_files_are_cut_anew(tmp_path, server, remote):
    name = f"{server.url}/a.bin" if remote else tmp_path / "a.bin"
    for documents, eos in [(ended([2, 3]), EOS), (ended([3, 2]), EOS), ([[1, 2], [3, EOS, 4, 5, EOS]], 2)]:
        if eos == EOS:
            bare(tmp_path / "a.bin", documents)
            upload(server, tmp_path)
        assert listed(text.Documents(name, eos=eos, cache_dir=tmp_path / "cache")) == list(map(list, documents))


def test_a_file_that_changes_while_it_is_open_is_an_error(tmp_path, server):
    path = megatron(tmp_path / "a.bin", DOCUMENTS)
    upload(server, tmp_path)
    local, remote = text.Documents(path), text.Documents(f"{server.url}/a.bin")
    assert len(local[2]) == 9001
    os.truncate(path, 8)
    server.files["a.bin"] = server.files["a.bin"][::-1]
    for documents in (local, remote):
        with pytest.raises((bl.FormatError, OSError), match=r"a\.bin .*changed"):
            documents[2]


@pytest.mark.parametrize(
    "form",
    [
        list,
        listed,
        lambda documents: [{"input_ids": document, "title": "none"} for document in documents],
        lambda documents: bl.Subset(documents, range(5)),
        lambda documents: text.Documents(documents),
    ],
)
def test_token_arrays_are_documents(form):
    documents = numbered([3, 0, 70_000, 1, 0])
    assert listed(text.Documents(form(documents))) == listed(documents)


def test_samples_keep_their_labels_and_lose_their_padding():
    samples = [
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": [0, 8, 9], "labels": [-100, -100, 9], "attention_mask": [0, 1, 1]},
    ]
    documents = text.Documents(samples)
    assert [listed(sample.values()) for sample in documents] == [[[5, 6, 7], [-100, -100, 7]], [[8, 9], [-100, 9]]]
    assert text.Sequences(documents, 6)[0]["labels"].tolist() == [-100, -100, 7, -100, 9, -100]


def test_documents_keep_the_loaders_promises():
    check_promises(text.Documents(numbered([3, 0, 5, 1, 9, 2, 2])), batch_size=2, shuffle=True, collate_fn=text.flatten)


@pytest.mark.parametrize(
    ("source", "options", "kind", "cause"),
    [
        ([[1], [2, 70_000]], {"dtype": "uint16"}, ValueError, "token 1 of the document at index 1 is 70000, .* uint16"),
        ([[1], [-3]], {}, ValueError, "token 0 of the document at index 1 is -3"),
        ([[1], [2**31]], {}, ValueError, "index 1 is 2147483648, which does not fit the dtype int32"),
        ([[1], [1.5]], {}, TypeError, "tokens of the document at index 1 must be a flat list of integers"),
        ([[1], None], {}, TypeError, "index 1 must be a flat list of integers, not None"),
        ([[[1], [2, 3]]], {}, TypeError, "index 0 must be a flat list"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, ValueError, "index 0 has 2 tokens, but 1 in its labels"),
        ([{"input_ids": [1], "labels": [1]}, {"input_ids": [1]}], {}, ValueError, "index 1 has no labels"),
        ([{"text": "some words"}], {}, ValueError, "has no 'input_ids', .* needs a tokenizer"),
        (["some words"], {}, TypeError, "index 0 is text, which needs a tokenizer"),
        ([], {}, bl.EmptyError, "no document"),
        ([[1]], {"eos": 0}, ValueError, "these documents need neither"),
        (iter([[1]]), {}, TypeError, "must be token files, or have __len__"),
        ("a.jsonl", {"tokenizer": len}, TypeError, r"give Table\(path\)"),
        ([__file__], {"tokenizer": len}, TypeError, r"give Table\(path\)"),
        (["words"], {"tokenizer": "gpt2"}, TypeError, "AutoTokenizer"),
    ],
)
def test_bad_samples_and_arguments_are_named(source, options, kind, cause):
    with pytest.raises(kind, match=cause):
        text.Documents(source, **options)


def test_save_writes_what_megatron_does(tmp_path):
    """Megatron's own IndexedDatasetBuilder wrote the golden files."""
    documents = [[1, 2, 3], [], [50_256], [7, 8]]
    assert listed(text.Documents(GOLDEN / "megatron.bin")) == documents
    text.Documents(documents, dtype="uint16").save(tmp_path / "megatron")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        path.name: path.read_bytes() for path in GOLDEN.glob("megatron.*")
    }


@given(st.lists(st.integers(0, 9), min_size=1, max_size=9), st.sampled_from(["u1", "u2", "i4", "u4", "u8"]))
def test_saved_documents_open_as_they_were(tmp_path_factory, lengths, dtype):
    prefix = tmp_path_factory.mktemp("saved") / "a.v1"
    text.Documents(numbered(lengths), dtype=dtype).save(prefix)
    assert listed(text.Documents(prefix)) == listed(numbered(lengths))


def test_what_megatron_cannot_hold_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="have labels"):
        text.Documents([{"input_ids": [1], "labels": [1]}]).save(tmp_path / "a")
    with pytest.raises(ValueError, match="2147483648 in document 1 does not fit Megatron's int32"):
        text.Documents([[1], [2**31]], dtype="uint32").save(tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "number", "expected"),
    [
        ("fsync", signal.SIGKILL, [[1], [2, 3]]),
        ("fsync", signal.SIGINT, [[1], [2, 3]]),
        ("replace", signal.SIGINT, [[4, 5], [6]]),
    ],
)
def test_an_interrupted_save_leaves_one_whole_pair_of_files(tmp_path, call, number, expected):
    text.Documents([[1], [2, 3]]).save(tmp_path / "a")
    code = f"""
        import os, signal
        from batchline import text
        signal.signal(signal.SIGINT, signal.default_int_handler)
        call = os.{call}
        def interrupted(*arguments):
            call(*arguments)
            os.{call} = call
            os.kill(os.getpid(), {number:d})
        os.{call} = interrupted
        text.Documents([[4, 5], [6]]).save("a")
    """
    assert run_script(code, check=False, cwd=tmp_path).returncode == -number
    assert listed(text.Documents(tmp_path / "a")) == expected


def test_a_document_of_a_hundred_million_tokens_is_packed(tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:
        file.seek(2 * (10**8 - 2))
        file.write(struct.pack("<2H", 5, 9))
    rows = text.Sequences(text.Documents(tmp_path / "a.bin", eos=9), 4096)
    assert (len(rows), rows.padding_tokens) == (24_415, -(10**8) % 4096)
    (last,) = [number for number in range(len(rows)) if "padding" in rows.describe(number)]
    assert rows[last]["input_ids"][10**8 % 4096 - 2 :][:3].tolist() == [5, 9, 0]
