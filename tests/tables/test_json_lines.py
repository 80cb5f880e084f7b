import gzip
import json
import math
from random import Random

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from support import same
from table_files import rows_of

import batchline as bl
from batchline._formats import compression, json_lines, table_format
from batchline._native.columns import parse_json

CLEAN = '{"n": 1, "text": "a"}\n{"n": 2, "text": "é"}\n{"n": 3, "text": "2020-01-01"}\n'


@pytest.fixture
def opened(tmp_path):
    def table(content, *columns, name="a.jsonl", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return bl.Table(tmp_path / name, *columns, **options)

    return table


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\n \n" + CLEAN.replace("\n", "\n\n\t\r\n  "),
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN.replace("\n{", "\n\ufeff{"),
        CLEAN.replace("é", "\\u00e9").replace('"n": 2', '"\\u006e": 2'),
        gzip.compress(CLEAN[:22].encode()) + gzip.compress(CLEAN[22:].encode()),
        zstandard.compress(CLEAN.encode()),
        "\ufeff[\n" + CLEAN.strip().replace("\n", ",\n") + "\n]",
    ],
    ids=range(9),
)
def test_files_as_people_write_them(opened, content):
    expected = [{"n": np.int64(n), "text": text} for n, text in enumerate(["a", "é", "2020-01-01"], 1)]
    assert same(rows_of(opened(content)), expected)


def test_keys_that_some_rows_lack(opened, tmp_path):
    text = '{"n": 1, "id": 1, "meta": {"a": 1}}\n{"id": 2, "late": "x", "ok": true, "meta": {"b": "y"}}\n'
    batch = opened(text).__getbatch__([0, 1])
    gap = np.array([1, math.nan])
    expected = {"n": gap, "id": np.array([1, 2]), "meta": {"a": gap, "b": [None, "y"]}, "late": [None, "x"]}
    assert same(batch, expected | {"ok": gap[::-1]})
    assert same(opened(text, "n", nulls=0).column("n"), np.array([1, 0]))
    (tmp_path / "b.jsonl").write_text('{"meta": {"c": 0.5}, "tags": ["t"]}\n')
    assert bl.Table(tmp_path, nulls={"tags": ["none"]})[0]["tags"] == ["none"]
    both = bl.Table(tmp_path).__getbatch__([0, 2])
    assert same([both["id"], both["meta"]["c"], both["tags"]], [gap, gap[::-1] / 2, [[], ["t"]]])


def test_a_missing_object_is_one_whose_keys_are_all_missing(opened):
    table = opened('{"a": {"b": {"spans": [[1, 2]], "n": 3, "s": "x"}}}\n{"a": {}}\n{"a": null}\n')
    for row in (table[1], table[2]):
        assert same(row, {"a": {"b": {"spans": np.empty((0, 2), np.int64), "n": np.float64("nan"), "s": None}}})


def test_no_number_changes(opened):
    rows = [{"u": 2**64 - 1, "f": 1, "odd": math.inf}, {"u": 1, "f": 0.1, "odd": -math.inf}]
    assert rows_of(opened("\n".join(map(json.dumps, rows)))) == rows


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"n": 5, "text": "cut', "cut short"),
        (b"{'n': 5}", "not valid JSON"),
        (b"null", "not a JSON object"),
        (b'{"n": 5, "text": ""} {"n": 6}', "a line of its own"),
        (b'{"n": 5, "text": "a\tb"}', "control character"),
        (b'{"n": "five", "text": ""}', "'n' is a string, but in most rows a number"),
        (b'{"n": 5, "text": "\xff"}', "UTF"),
        (b'{"n": 5' + b"0" * 30 + b', "text": ""}', "64 bits"),
        (b'{"n": 5, "n": 5, "text": ""}', "twice"),
        (b'{"n":' + b"[" * 100_000, "limit of 32 levels"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_bad_line_is_named_and_costs_one_row(opened, monkeypatch, line, cause, pack):
    monkeypatch.setattr(json_lines, "_RUN_BYTES", 80)
    lines = [b'{"n": %d, "text": "x"}\n' % n for n in range(10)]
    table = opened(pack(b"".join([*lines[:5], b"\n", line + b"\n", *lines[6:]])))
    with pytest.raises(bl.FormatError, match=rf"a\.jsonl, line 7 \(row 5\): .*{cause}"):
        list(bl.DataLoader(table, 4))
    loader = bl.DataLoader(table, 4, on_error="skip")
    found = np.concatenate([batch["n"] for batch in loader])
    assert found.dtype == np.int64
    assert sorted(set(found.tolist())) == [0, 1, 2, 3, 4, 6, 7, 8, 9]


def test_the_commonest_kind_of_value_decides(opened):
    table = opened('{"n": "?"}\n{"n": 1}\n{"n": 2}\n')
    assert [table[1]["n"], table[2]["n"]] == [1, 2]
    as_text = opened('{"n": "?"}\n{"n": 1.50}\n{"n": {"a": [1]}}\n{}', dtypes={"n": str})
    assert as_text.column("n") == ["?", "1.50", '{"a": [1]}', None]


def test_a_gap_never_rounds_a_whole_number(opened):
    text = '{"id": 9007199254740993}\n{}\n'
    with pytest.raises(bl.FormatError, match=r"line 1 .*would round; give nulls="):
        opened(text)[0]
    assert opened(text, nulls=-1).column("id").tolist() == [9007199254740993, -1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps({"data": [{"n": 1}]}, indent=1), "spreads an object over many lines"),
        ("[1, 2]\n[3, 4]\n", "not one JSON array"),
        ("[1, 2]", "not a JSON object"),
        ("n,text\n1,a\n", "is not JSON Lines.*line 1"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (gzip.compress(CLEAN.encode())[:-5], "cut off"),
        (json.dumps({str(n): n for n in range(5000)}), "4,096 different keys"),
        ("\n\n", "no row"),
    ],
    ids=range(8),
)
def test_what_is_not_json_lines_gets_its_cause(opened, content, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        opened(content)
    assert "a.jsonl" in str(caught.value)


def test_a_column_whose_keys_are_data_can_be_left_out(opened):
    text = "".join(json.dumps({"n": n, "seen": {str(n): 1}}) + "\n" for n in range(5000))
    with pytest.raises(bl.FormatError, match=r"'seen' of .*a\.jsonl has too many different keys.*columns="):
        opened(text)
    assert opened(text, "n")[4999]["n"] == 4999
    assert opened(text, dtypes={"seen": str})[7]["seen"] == '{"7": 1}'


def test_long_rows_and_small_files_that_unpack_far_are_refused(opened, monkeypatch):
    monkeypatch.setattr(table_format, "MOST_ROW_BYTES", 2**23)
    with pytest.raises(bl.FormatError, match=r"a\.jsonl, line 4: a row is past the limit of 8 MiB"):
        opened(zstandard.compress(CLEAN.encode() + b"a" * 2**24))
    monkeypatch.setattr(compression, "FREE_EXPANSION", 2**20)
    with pytest.raises(bl.FormatError, match=r"a\.jsonl unpacks past the limit of 1 MiB"):
        opened(zstandard.compress(CLEAN.encode() * 50_000))


def test_format_names_what_the_name_does_not(opened):
    assert len(opened(CLEAN, name="rows.txt", format="jsonl")) == 3
    with pytest.raises(bl.FormatError, match="format='jsonl'"):
        opened(CLEAN, name="rows.txt")


_TEXT = st.text('a"\\\né😀', max_size=12)
_LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | _TEXT
_VALUES = st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=8)


@given(_VALUES, st.booleans(), st.integers())
def test_a_line_is_sound_exactly_if_python_reads_it(value, ascii, seed):
    whole, random = json.dumps({"v": value}, ensure_ascii=ascii), Random(seed)
    for _ in range(50):
        at = random.randrange(len(whole))
        line = whole[:at] + random.choice(["", *'{}[]",:\\-+.eE01 u\t\0']) + whole[at + random.randrange(2) :]
        try:
            sound = isinstance(json.loads(line), dict)
        except ValueError:
            sound = False
        faults = [why for _, _, why in parse_json(line.encode(), ("", "record", []))[3] if "surrogate" not in why]
        assert bool(faults) != sound or "\\ud" in line, line


_ROWS = st.fixed_dictionaries(
    {"s": st.text(), "f": st.floats(allow_nan=False), "i": st.integers(-(2**63), 2**63 - 1)},
    optional={"deep": st.lists(st.fixed_dictionaries({"b": st.booleans(), "t": st.lists(_TEXT | st.none())}))},
)


@given(st.lists(_ROWS, min_size=1, max_size=4), st.booleans())
@settings(max_examples=25)
def test_values_are_those_that_python_reads(tmp_path_factory, rows, ascii):
    path = tmp_path_factory.mktemp("rows") / "a.jsonl"
    rows = [{"s": "", "f": 0.5, "i": 0, "deep": [{"b": True, "t": ["t"]}]}, *rows]
    path.write_text("\n".join(json.dumps(row, ensure_ascii=ascii) for row in rows), "utf-8")
    assert rows_of(bl.Table(path)) == [{"deep": []} | row for row in rows]


def test_lists_that_are_empty_throughout_a_file_take_the_type_of_the_others(tmp_path):
    (tmp_path / "0.jsonl").write_text('{"ids": [], "tags": [], "never": []}\n')
    (tmp_path / "1.jsonl").write_text('{"ids": [7], "tags": ["a"], "never": []}\n')
    for in_memory in (False, True):
        first, second = bl.Table(tmp_path, in_memory=in_memory).__getitems__([0, 1])
        assert [len(cell) for cell in (*first.values(), second["never"])] == [0, 0, 0, 0]
        assert (first["ids"].dtype, second["ids"].tolist(), second["tags"]) == ("int64", [7], ["a"])
