import bz2
import csv
import gzip
import io
import lzma
import random
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchline as bl

pytest.importorskip("pyarrow")

CLEAN = "city,price,count\nZürich,1234.5,12000\nOslo,-0.25,7\nKöln,3.0,-3\n"
EXPECTED = {"city": ["Zürich", "Oslo", "Köln"], "price": [1234.5, -0.25, 3.0], "count": [12000, 7, -3]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def columns(table):
    batch = table.__getbatch__(np.arange(len(table)))
    return {name: values if isinstance(values, list) else values.tolist() for name, values in batch.items()}


@pytest.fixture
def read(tmp_path):
    def read(data, wanted=None, name="mine.csv", **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return columns(bl.Table(tmp_path / name, wanted, **options))

    return read


SAVED_FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "decimal commas": GERMAN,
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands points": GERMAN.replace("1234", "1.234").replace("12000", "12.000"),
    "thousands spaces": GERMAN.replace("1234", "1\u202f234").replace("12000", "12\u00a0000"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("12000", '"12,000"'),
    "minus signs": CLEAN.replace("-", "−"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 unmarked": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows line ends": CLEAN.replace("\n", "\r\n") + "\x1a",
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n"),
    "rows of spaces and delimiters": CLEAN.replace("\nOslo", "\n  \n,,\n,\nOslo") + ",,\n",
    "title": "Prices\n" + CLEAN,
    "title with commas": "Prices, by city, 2024\n\n" + CLEAN,
    "padded title": "Prices;;\n;;\n" + GERMAN,
    "title at the right": ",,Prices\n" + CLEAN,
    "export details": "Source:,a shop\nRows:,3\n" + CLEAN,
    "comments": "# made, by, hand\n# twice\n" + CLEAN + "# the end\n",
    "savetxt header": "# " + CLEAN,
    "sep line": "sep=;\r\n" + GERMAN,
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "spaces and quotes": 'price, city, count\n1234.5, "Zürich" , 12000\n-0.25, Oslo, 7\n3.0, Köln, -3\n',
    "joined files": CLEAN.replace("Oslo", "\ufeffcity,price,count\nOslo"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    found = read(SAVED_FORMS[form])
    assert found == EXPECTED
    assert type(found["count"][0]) is int


def test_western_text_from_windows_reads_with_a_warning_that_names_the_option(read):
    data = "city,n\nOslo,1\nZürich,2\n".encode("cp1252")
    with pytest.warns(UserWarning, match="line 3 has the byte 0xfc.*Windows-1252.*Zürich.*encoding="):
        assert read(data) == read(data, encoding="cp1252") == read(data.decode("cp1252").encode())


@pytest.mark.parametrize(("word", "encoding"), [("Москва", "cp1251"), ("東京", "shift_jis")])
def test_a_code_page_must_be_named(read, word, encoding):
    data = f"city,n\nOslo,1\n{word},2\n".encode(encoding)
    with pytest.raises(bl.FormatError, match=r"mine\.csv is not utf-8: line 3 has the byte.*encoding="):
        read(data)
    assert read(data, encoding=encoding)["city"] == ["Oslo", word]


def test_zstandard_may_open_with_a_skippable_frame(read):
    zstandard = pytest.importorskip("zstandard")
    assert read(b"P*M\x18\2\0\0\0ab" + zstandard.compress(CLEAN.encode())) == EXPECTED


def test_a_compressed_file_may_not_expand_without_limit(read, monkeypatch):
    monkeypatch.setattr("batchline._formats.compression.FREE_EXPANSION", 2**20)
    with pytest.raises(bl.FormatError, match=r"mine\.csv expands past the limit of 1 MiB.*uncompressed"):
        read(gzip.compress(b"1\n" * 2**20))
    numbers = "\n".join(map(str, range(200_000)))
    assert len(read(gzip.compress(f"n\n{numbers}".encode(), 1))["n"]) == 200_000


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n1,05\n2,25\n3\n", {"x": [1.05, 2.25, 3]}),
        ('text\n"a, b"\nc\nd\ne\n""\nf\n', {"text": ["a, b", "c", "d", "e", None, "f"]}),
        ("name\nroom 1\nroom 2\n", {"name": ["room 1", "room 2"]}),
        ("a\tb\n" + '"Yes" she said\t1\nNo\t2\n', {"a": ['"Yes" she said', "No"], "b": [1, 2]}),
        ('n\ttext\n1\t"open\n2\tb\n3\t"again\n', {"n": [1, 2, 3], "text": ['"open', "b", '"again']}),
        ('n\ttext\n1\t"whole"\n2\t5" nail\n', {"n": [1, 2], "text": ['"whole"', '5" nail']}),
        ('n\ttext\n1\t"two\nlines"\n2\t"a ""b"""\n', {"n": [1, 2], "text": ["two\nlines", 'a "b"']}),
        ('"n"\t"text"\n1\t"a"\n', {"n": [1], "text": ["a"]}),
        ("Title\n\nx\n1\n2\n", {"x": [1, 2]}),
        ("text\nyes; no\nmaybe\nwell, then\nno\n", {"text": ["yes; no", "maybe", "well, then", "no"]}),
        ("Price, EUR;Mass, kg\n1,5;2,5\n", {"Price, EUR": [1.5], "Mass, kg": [2.5]}),
        ("tags,n\na;b;c,1\nd;e;f,2\n", {"tags": ["a;b;c", "d;e;f"], "n": [1, 2]}),
        ("a,b\n1.234,2\n", {"a": [1.234], "b": [2]}),
        (",a\n0,5\n1,6\n", {"column_0": [0, 1], "a": [5, 6]}),
        (",,a\nx,u,p\ny,v,q\n", {"column_0": ["x", "y"], "column_1": ["u", "v"], "a": ["p", "q"]}),
        (",,a\nx,u,1.5\ny,v,2\n", {"column_0": ["x", "y"], "column_1": ["u", "v"], "a": [1.5, 2]}),
        (f"a,b\n+{2**53 + 1},+{2**64}\n-1,+1\n", {"a": [2**53 + 1, -1], "b": [f"+{2**64}", "+1"]}),
        ('a,b\n"1,05","-0,5"\n"2,25",1\n', {"a": [1.05, 2.25], "b": [-0.5, 1]}),
        (
            'a,b,c\n1.10,1.9,"100,200,300"\n2.50,1.11,"1,050"\n',
            {"a": [1.1, 2.5], "b": [1.9, 1.11], "c": [100200300, 1050]},
        ),
        ("a,b\n0,0.5\n-0,0e0\n10,1e3\n", {"a": [0, 0, 10], "b": [0.5, 0, 1000]}),
        ("0,1\n0.5,2\n", {"0": [0.5], "1": [2]}),
        ("land,2019,2020\nNA,1,2\n,3,4\nNO,5,6\n", {"land": ["NA", None, "NO"], "2019": [1, 3, 5], "2020": [2, 4, 6]}),
        ("zip,n\n01234,1\n99501,2\n", {"zip": ["01234", "99501"], "n": [1, 2]}),
        (f"a,b,c\n{2**63 - 1},{2**63},{2**64}\n", {"a": [2**63 - 1], "b": [2**63], "c": [str(2**64)]}),
        ("day;ok\n31.01.2024;TRUE\n01.02.2024;false\n", {"day": ["31.01.2024", "01.02.2024"], "ok": [True, False]}),
        ('q,a\n"two\nlines", yes\n5" nail,"say ""no"""\n', {"q": ["two\nlines", '5" nail'], "a": [" yes", 'say "no"']}),
        ("a,b\n", {"a": [], "b": []}),
    ],
)
def test_unusual_files_keep_their_values(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "codes",
    [
        ["250.01", "008.45"],
        ["7", "-007"],
        ["12", "0x1F"],
        ["12E590003", "15"],
        ["2310009E13", "15"],
        ["1e999", "15"],
        ["192.168.100.200", "172.217.160.142"],
        ["+14155552671", "+4930123456"],
        [str(2**53 + 1), None],
    ],
)
def test_codes_stay_text(read, codes, delimiter):
    assert read(f"n{delimiter}code\n" + "".join(f"1{delimiter}{code or ''}\n" for code in codes))["code"] == codes


@pytest.mark.parametrize(
    ("text", "message", "readings"),
    [
        (
            'n,v\n1,"19,582"\n2,776\n',
            r"row 0 .* has '19,582' in column 'v'.*decimal=",
            [({"decimal": "."}, [19582, 776]), ({"decimal": ","}, [19.582, 776])],
        ),
        (
            "n\tv\n1\t3\n2\t2,14\n",
            r"row 1 .* has '2,14' in column 'v'.*decimal=','.*dtypes=",
            [({"decimal": ","}, [3, 2.14]), ({"dtypes": {"v": str}}, ["3", "2,14"])],
        ),
        (
            "n,v\n1,101 102\n2,7\n",
            r"'101 102'.*dtypes=",
            [({"decimal": "."}, [101102, 7]), ({"dtypes": {"v": str}}, ["101 102", "7"])],
        ),
        (
            "v\na|v\nb|c\nd|e\n",
            "line 1 .* taken as the name.*header=1 or header=2",
            [({"header": 1}, ["a|v", "b|c", "d|e"]), ({"header": 2}, ["c", "e"]), ({"delimiter": "|"}, ["c", "e"])],
        ),
        (
            "v\na, v\nb, c\nd, e\n",
            "line 1 .* taken as a title.*header=",
            [({"header": 1}, ["a, v", "b, c", "d, e"]), ({"delimiter": "\t"}, ["a, v", "b, c", "d, e"])],
        ),
        (
            "a|b,v\nc|d,e\n",
            r"line 1 .* split at '\|', but ',' fits too.*delimiter=",
            [({"delimiter": ","}, ["e"])],
        ),
        (
            'v\ttag\nHe\tO\n"\tO\nParis\tLOC\n"\tO\n',
            "line 3, are taken as text.*quotechar=",
            [({"quotechar": ""}, ["He", '"', "Paris", '"']), ({"quotechar": '"'}, ["He", "\tO\nParis\tLOC\n"])],
        ),
        (
            'n\tv\n1\t"Hello"\n',
            "line 2, are taken as quoting.*quotechar=",
            [({"quotechar": ""}, ['"Hello"']), ({"quotechar": '"'}, ["Hello"])],
        ),
        ('n,v\n1,"Yes" she said\n', "line 2 .*quotechar=''", [({"quotechar": ""}, ['"Yes" she said'])]),
        ("n,v\n1,'a,b'\n", "line 2 has 3 values", [({"quotechar": "'"}, ["a,b"])]),
        ("1,0.5\n2,0.7\n", "line 1 .*header=", [({"header": ["n", "v"]}, [0.5, 0.7])]),
        ("  n   v\n  1  20 \n 10   3\n", "line 3: give delimiter=' '", [({"delimiter": " "}, [20, 3])]),
        ("mass,speed\nu,v\n1,2\n3,4\n", "row 0 .* has 'u'.*row of units", [({"header": 2}, [2, 4])]),
        (
            "n,v\n1,1.9\n2,1.10\n",
            r"row 1 .* has '1.10' in column 'v'.*decimal='\.'.*dtypes=",
            [({"decimal": "."}, [1.9, 1.1]), ({"dtypes": {"v": str}}, ["1.9", "1.10"])],
        ),
        (
            'n,v\n0.5,7\n2,"100,200,300"\n',
            r"row 1 .* has '100,200,300' in column 'v'.*decimal='\.'.*dtypes=",
            [({"decimal": "."}, [7, 100_200_300]), ({"dtypes": {"v": str}}, ["7", "100,200,300"])],
        ),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_a_file_leaves_open_is_settled_by_the_option_that_the_message_names(read, text, message, readings):
    with pytest.raises((bl.FormatError, UserWarning), match=message):
        read(text)
    for options, expected in readings:
        assert read(text, **options)["v"] == expected


@pytest.mark.parametrize(
    ("name", "values"),
    [("t.csv", ["Action|Drama", "War|Crime", "A|B"]), ("t.tsv", ["Well, yes", "No, sir"]), ("t.csv", ["x;", "y;"])],
)
def test_one_column_keeps_its_name_rows_and_text(read, name, values):
    with pytest.warns(UserWarning, match="taken as the name"):
        assert read("\n".join(["text", *values]), name=name) == {"text": values}


def test_columns_without_a_header_are_named_by_position(read):
    assert read("# a note\n1;a\n2;b\n", header=False) == {"column_0": [1, 2], "column_1": ["a", "b"]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"header": 0}, "counting from 1"),
        ({"header": 9}, "empty from line 9"),
        ({"header": "city"}, "header must be"),
        ({"header": ["a", "b"]}, "line 1 has 3 values"),
        ({"delimiter": "::"}, "one ASCII character"),
        ({"delimiter": '"'}, "cannot both"),
        ({"decimal": "'"}, "decimal must be"),
        ({"encoding": "base64"}, "text encoding"),
    ],
)
def test_bad_options_are_refused(read, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        read(CLEAN, **options)


def test_a_gap_among_whole_numbers_is_nan_unless_it_is_filled(read):
    text = "n,ok,s,none\n31,true,a,\n,,,\nNA,,,\n"
    np.testing.assert_equal(read(text), {"n": [31, np.nan], "ok": [1, np.nan], "s": ["a", None], "none": [np.nan] * 2})
    filled = read(text, nulls={"n": -1, "ok": False, "s": "?", "none": "x"})
    assert repr(filled) == repr({"n": [31, -1], "ok": [True, False], "s": ["a", "?"], "none": ["x", "x"]})


def test_dtypes_say_what_the_text_is(read):
    dtypes = {"zip": str, "month": "int8", "day": "datetime64[D]"}
    found = read("zip,month,day\n99501,01,9999-12-31\n", dtypes=dtypes)
    assert (found["zip"], found["month"], str(found["day"][0])) == (["99501"], [1], "9999-12-31")


CELLS = st.sampled_from(["1", "007", "2.5", "1.234", "1.234.567", "None", "Mild", "", "true", "-0,5", str(2**63)])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(CELLS, max_size=3), min_size=2, max_size=3))
@pytest.mark.filterwarnings("ignore:row .* has")
def test_parts_read_as_their_joined_file_does(tmp_path_factory, parts):
    paths = [tmp_path_factory.getbasetemp() / f"{number}.tsv" for number in range(len(parts) + 1)]
    for path, cells in zip(paths, [[cell for part in parts for cell in part], *parts], strict=True):
        path.write_text("n\tv\n" + "".join(f"1\t{cell}\n" for cell in cells))
    assert repr(list(bl.Table(paths[1:]))) == repr(list(bl.Table(paths[0])))


def test_any_bytes_are_read_or_get_one_of_our_errors(read):
    draw = random.Random(0)
    bits = [*',,;\t|""\n\n\n\r #.-01ab', "é", "NA", "1e999", "sep=", "\ufeff", "\x1f"]
    options = [{}, {}, {"header": False}, {"header": 2}, {"header": ["a", "b"]}, {"delimiter": " "}, {"quotechar": ""}]
    outcomes = set()
    for _ in range(1500):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            try:
                found = read("".join(draw.choices(bits, k=draw.randrange(30))), **draw.choice(options))
                outcomes.add(len({len(column) for column in found.values()}))
            except bl.Error:
                outcomes.add("refused")
    assert outcomes == {1, "refused"}


def test_missing_numbers_are_nan(read):
    np.testing.assert_array_equal(read("a;b\n1,5;x\n;x\nN/A;x\n - ;x\n")["a"], [1.5, np.nan, np.nan, np.nan])


def test_a_value_may_be_longer_than_a_parsers_block(read):
    assert read(f'text,n\n"{"word " * 500_000}",1\nb,2\n') == {"text": ["word " * 500_000, "b"], "n": [1, 2]}


def test_a_late_value_decides_the_type_too(read):
    assert read("a;b\n" + "1;x\n" * 20_000 + "2,5;y\n")["a"][-2:] == [1, 2.5]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("1.5,2,a\n2.5,3,b\n", "no header: line 1"),
        ("a,b\nrow1,1,2\nrow2,3,4\n", "line 2 has 3 values, but the header has 2"),
        ("a b\n1 2\n3 4\n", "separated by spaces"),
        ("a,a\n1,2\n", "2 columns named 'a'"),
        (CLEAN + "Rome,1", "line 5 has 2 values.*cut short"),
        (CLEAN + "Rome, Italy,1,2\n", "line 5 has 4 values.*needs quotes"),
        (CLEAN + "#1, Rome,1,2\n", "line 5 has 4 values"),
        ('n,text\n1,a\n2,"cut sh', "line 3 has a quote that is not closed"),
        ('n,text\n1,"open\n2,b\n3,"again\n', "line 2 has a quote that is not closed"),
        ("a;b\n1.234;2\n", "'1.234' in column 'a'.*decimals or thousands"),
        ("a\tb\n1,234\t2\n", "'1,234' in column 'a'.*decimals or thousands"),
        (b"\x89HDF\r\n\x1a\n\0\0", "HDF5.*Arrays"),
        (CLEAN.encode() + "Malmö,1,2\n".encode("cp1252"), "line 5.*mixes encodings"),
        (CLEAN.encode("utf-16")[:-1], "cut short"),
        (CLEAN.encode() + bytes(100), "line 5 has a NUL byte"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut off"),
        (b"PK\x03\x04\x14\0", "Excel workbook"),
        ('{"a": 1, "b": 2}\n', "JSON"),
        ("<!DOCTYPE html>\n<html>", "web page"),
        (" \n\n", "is empty"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_read_safely_gets_a_message_with_the_cause(read, data, cause):
    with pytest.raises(bl.Error, match=rf"mine\.csv.*{cause}"):
        read(data)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,x\n#DIV/0!,y\n3,z\n", "row 1 .* has '#DIV/0!' in column 'a'"),
        ("a,b\n$1.50,x\n$2,y\n", r"'\$1.50' in column 'a'"),
        ('ids,x\n"1,2",0.5\n"3,4",1.5\n', "'1,2' in column 'ids'"),
        (CLEAN + "Total,1237.25,12004\n", "starts with 'Total'"),
        ("Guests\n\nname\nAnna\nBo\n", "'Guests', is taken as the header.*header=1 or header=3"),
    ],
)
def test_a_doubtful_reading_is_a_warning(read, text, cause):
    with pytest.warns(UserWarning, match=cause):
        read(text)


def test_stacked_columns_must_be_numbers_and_others_are_not_looked_at(read):
    text = "month,x,dirty\n01,0.5,1\n02,1.5,oops\n03,2.5,3\n"
    assert read(text, {"x": ["month", "x"]}) == {"x": [[1, 0.5], [2, 1.5], [3, 2.5]]}
    with pytest.raises(bl.FormatError, match=r"row 1 .* has 'oops' in column 'dirty'.*stacked"):
        read(text, {"x": ["x", "dirty"]})


ROWS = st.tuples(
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.text('ab é;,|\t"\n#', max_size=8).map(lambda text: f"x{text}"),
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(ROWS, min_size=1, max_size=6), st.sampled_from(",;\t|"), st.booleans(), st.booleans(), st.booleans())
def test_what_pythons_writer_wrote_comes_back(tmp_path_factory, rows, delimiter, commas, quote_all, title):
    rows = [(1, -0.5, "first"), *rows]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([["A title"]] * title + [["n", "x", "text"]])
    writer.writerows((n, repr(x).replace(".", "," if commas else "."), words) for n, x, words in rows)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    assert list(zip(*columns(bl.Table(path)).values(), strict=True)) == rows


def test_a_long_file_whose_columns_convert_on_threads_gives_the_same_values_warnings_and_error(tmp_path):
    lines = [f"{row},{row}.5,{row},{row}" for row in range(12_000)]
    lines[11_000] = "11000,11000.5,5 %,7 %"
    (path := tmp_path / "a.csv").write_text("\n".join(["a,b,c,d", *lines]))
    with pytest.warns(UserWarning, match="row 11000 .*read as text") as caught:
        table = bl.Table(path)
    assert len(caught) == 2 and table[11_999] == {"a": 11_999, "b": 11_999.5, "c": "11999", "d": "11999"}
    with pytest.raises(bl.FormatError, match=r"row 11000 .*column 'c'"):
        bl.Table(path, {"x": ["a", "c", "d"]})
