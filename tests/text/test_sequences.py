"""Packed rows, their plan, and `flatten`."""

import hashlib
import json
import pickle
import re

import numpy as np
import pytest
from corpora import GOLDEN, listed, megatron, numbered, pieces
from hypothesis import example, given
from hypothesis import strategies as st
from shard_server import serving
from support import check_promises, same

import batchline as bl
from batchline import text

PAD = -1
lengths = st.lists(st.integers(0, 12) | st.integers(0, 300), min_size=1, max_size=40).filter(any)
row_lengths = st.integers(1, 20) | st.sampled_from([63, 64, 65, 200, 4097])
seeds = st.just(0) | st.integers(0, 2**64 - 1)
# More than two windows of the plan, the last one short.
MANY = (np.arange(40_000) ** 2 * 2654435761 % 1009 % 47).tolist()


def packed(lengths, length, **options):
    """The rows, and their pieces of documents. Checks what holds for every kind of packing."""
    rows = text.Sequences(text.Documents(numbered(lengths)), length, pad=PAD, **options)
    batch = rows.__getbatch__(np.arange(len(rows)))
    ids, positions, labels = batch.values()
    assert list(batch) == ["input_ids", "position_ids", "labels"] and ids.shape == (len(rows), length)
    assert same(rows[-1], {key: array[-1] for key, array in batch.items()})
    assert (positions[:, 0] == 0).all() and ((np.diff(positions) == 1) | (positions[:, 1:] == 0)).all()
    assert np.array_equal(labels, np.where((positions == 0) | (ids == PAD), -100, ids))
    assert (ids[:, 0] != PAD).all() and rows.padding_tokens == (ids == PAD).sum()
    assert rows.dropped_tokens == sum(lengths) - (ids != PAD).sum()
    found = listed(pieces({key: array.ravel() for key, array in batch.items()}))
    return rows, sorted(piece for piece in found if set(piece) != {PAD})


@given(lengths, row_lengths, seeds)
@example(MANY, 32, 1)
def test_best_fit_has_every_token_once_and_cuts_only_what_is_longer_than_a_row(lengths, length, seed):
    expected = [
        tokens[at : at + length] for tokens in listed(numbered(lengths)) for at in range(0, len(tokens), length)
    ]
    assert packed(lengths, length, seed=seed)[1] == expected


@given(lengths, row_lengths, seeds)
def test_truncation_keeps_each_documents_start(lengths, length, seed):
    found = packed(lengths, length, overlong="truncate", seed=seed)[1]
    assert found == [tokens[:length] for tokens in listed(numbered(lengths)) if tokens]


@given(lengths, row_lengths, seeds)
@example(MANY, 100, 1)
def test_concat_has_every_token_once_and_pads_only_the_last_row(lengths, length, seed):
    rows, found = packed(lengths, length, packing="concat", seed=seed)
    assert [token for piece in found for token in piece] == list(range(1, sum(lengths) + 1))
    assert {piece[0] for piece in found} >= {tokens[0] for tokens in numbered(lengths) if len(tokens)}
    assert rows.padding_tokens < length


@given(lengths, row_lengths)
def test_best_fit_takes_as_many_rows_as_the_plain_algorithm(lengths, length):
    rooms = []
    for size in sorted((min(size, length) for size in lengths if size), reverse=True):
        room = min((room for room in rooms if room >= size), default=length)
        if room < length:
            rooms.remove(room)
        rooms.append(room - size)
    assert len(packed(lengths, length, overlong="truncate")[0]) == len(rooms)


def plan_digests():
    documents, found = text.Documents(numbered(MANY)), {}
    for options in ({}, {"overlong": "truncate"}, {"packing": "concat"}):
        for length, seed in [(32, 0), (32, 1), (5000, 2**64 - 1)]:
            rows = text.Sequences(documents, length, seed=seed, **options)
            ids = rows.__getbatch__(np.arange(len(rows)))["input_ids"]
            found[f"{length} {seed} {options}"] = [len(rows), hashlib.sha256(ids.tobytes()).hexdigest()[:16]]
    return found


def test_the_plan_is_the_one_that_was_released():
    assert plan_digests() == json.loads((GOLDEN / "plans.json").read_text())


def test_a_cached_plan_serves_only_the_same_arguments(tmp_path):
    path = megatron(tmp_path / "a.bin", numbered(MANY[:99]))
    for options in [{}, {}, {"seed": 1}, {"overlong": "truncate"}, {"packing": "concat"}, {"length": 33}]:
        plain, cached = (
            text.Sequences(text.Documents(path, cache_dir=folder), **{"length": 32, **options})
            for folder in (None, tmp_path / "cache")
        )
        assert same(list(pickle.loads(pickle.dumps(cached))), list(plain))
    assert len(list(tmp_path.glob("cache/text/*/rows"))) == 5


def test_a_corpus_shorter_than_a_row_is_one_row():
    rows = text.Sequences(text.Documents([[], [7, 8], []]), 5)
    assert [listed(row.values()) for row in rows] == [[[7, 8, 0, 0, 0], [0, 1, 0, 1, 2], [-100, 8, -100, -100, -100]]]
    assert repr(rows) == "<Sequences: 1 rows of 5, with 3 tokens of padding and 0 dropped>"


@pytest.mark.parametrize(
    ("documents", "options", "kind", "cause"),
    [
        ([[1], [1] * 5], {"overlong": "error"}, ValueError, "document 1 has 5 tokens, more than a row of 4"),
        ([[], []], {}, bl.EmptyError, "all 2 documents are empty"),
        ([[1]], {"packing": "concat", "overlong": "truncate"}, ValueError, "cannot go with overlong='truncate'"),
        ([[1]], {"packing": "bfd"}, ValueError, "packing must be one of"),
        ([[1]], {"length": 2**24 + 1}, ValueError, "length must be at most 16777216"),
        ([[1]], {"pad": None}, TypeError, "pad must be an integer"),
    ],
)
def test_bad_arguments_are_named(documents, options, kind, cause):
    with pytest.raises(kind, match=cause):
        text.Sequences(text.Documents(documents), **{"length": 4, **options})


def test_a_packed_mixed_remote_corpus_keeps_the_promises_and_leads_back_to_its_documents(tmp_path):
    documents = numbered(MANY[:60])
    files = {"web.bin": documents[:40], "code.bin": documents[40:]}
    for name, own in files.items():
        megatron(tmp_path / name, own)
    with serving() as server:
        server.files |= {path.name: path.read_bytes() for path in tmp_path.iterdir()}
        both = bl.Concat(*(text.Sequences(text.Documents(f"{server.url}/{name}"), 64) for name in files))
        sampler = bl.MixSampler(both, {0: [0.7, 0.3], 10: [0.2, 0.8]}, num_samples=24)
        batches = check_promises(both, batch_size=4, sampler=sampler)[0]
        check_promises(both.datasets[0], batch_size=4, shuffle=True)

        loader = bl.DataLoader(both, 4, sampler=sampler, seed=7)
        assert same(loader.batch(3), batches[3])
        for row, index in zip(batches[3]["input_ids"], loader.indices(3), strict=True):
            rebuilt = np.zeros_like(row)
            told = re.findall(
                r"\[(\d+):(\d+)\] from token (\d+) of document (\d+) .*?/(\w+\.bin)", both.describe(index)
            )
            for *numbers, name in told:
                start, stop, first, document = map(int, numbers)
                rebuilt[start:stop] = files[name][document][first:][: stop - start]
            assert np.array_equal(rebuilt, row)


def test_a_run_goes_on_when_its_files_move_to_a_server_or_from_one(tmp_path):
    megatron(tmp_path / "a.bin", numbered(MANY[:200]))

    def loader(folder, mixed):
        rows = bl.Concat(
            text.Sequences(text.Documents(f"{folder}/a.bin"), 64), text.Sequences(text.Documents([[1]]), 64)
        )
        return bl.DataLoader(rows, 8, not mixed, sampler=bl.MixSampler(rows, [9, 1]) if mixed else None, seed=0)

    with serving() as server:
        server.files |= {path.name: path.read_bytes() for path in tmp_path.iterdir()}
        for mixed in (False, True):
            for folders in [(tmp_path, server.url), (server.url, tmp_path)]:
                before, after = (loader(folder, mixed) for folder in folders)
                next(batches := iter(before))
                after.load_state_dict(before.state_dict())
                assert same(list(after), list(batches))


def test_flatten_gives_one_row_with_its_lengths():
    samples = [
        [1, 2, 3],
        [],
        {"input_ids": [0, 4, 5], "labels": [-100, 4, -100], "attention_mask": [0, 1, 1]},
        {"input_ids": [6, 7, 8], "position_ids": [0, 0, 1]},
    ]
    bounds = np.array([0, 3, 5, 6, 8], np.int32)
    expected = {
        "input_ids": np.arange(1, 9)[None],
        "position_ids": np.array([[0, 1, 2, 0, 1, 0, 0, 1]]),
        "labels": np.array([[-100, 2, 3, -100, -100, -100, -100, 8]]),
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": 3,
        "max_length_k": 3,
    }
    assert same(text.flatten(samples), expected)


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"input_ids": [1, 2], "labels": [1]}, "sample 1 of the batch has 2 tokens, but 1 in its labels"),
        ({"text": "a"}, "sample 1 of the batch has no 'input_ids'"),
        ("words", "input_ids of sample 1 of the batch must be a flat list of integers"),
        ({"input_ids": [1], "position_ids": [4]}, "position_ids of sample 1 of the batch must start at 0"),
    ],
)
def test_flatten_names_a_bad_sample(sample, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        text.flatten([[1], sample])
