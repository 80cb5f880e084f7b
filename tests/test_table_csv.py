import bz2
import csv
import gzip
import io
import lzma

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
    def read(data, wanted=None):
        (tmp_path / "mine.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        return columns(bl.Table(tmp_path / "mine.csv", wanted))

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


def test_a_windows_code_page_is_read_with_a_word_of_doubt(read):
    with pytest.warns(UserWarning, match="line 2 has the byte 0xfc.*Windows-1252.*Zürich"):
        assert read(GERMAN.encode("cp1252")) == EXPECTED


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n1,5\n2,25\n3\n", {"x": [1.5, 2.25, 3]}),
        ("Title\n\nx\n1\n2\n", {"x": [1, 2]}),
        ("text\nyes; no\nmaybe\nwell, then\nno\n", {"text": ["yes; no", "maybe", "well, then", "no"]}),
        ("Price, EUR;Mass, kg\n1,5;2,5\n", {"Price, EUR": [1.5], "Mass, kg": [2.5]}),
        ("tags,n\na;b;c,1\nd;e;f,2\n", {"tags": ["a;b;c", "d;e;f"], "n": [1, 2]}),
        ("a,b\n1.234,2\n", {"a": [1.234], "b": [2]}),
        (",a\n0,5\n1,6\n", {"column_0": [0, 1], "a": [5, 6]}),
        (",,a\nx,u,p\ny,v,q\n", {"column_0": ["x", "y"], "column_1": ["u", "v"], "a": ["p", "q"]}),
        (",,a\nx,u,1.5\ny,v,2\n", {"column_0": ["x", "y"], "column_1": ["u", "v"], "a": [1.5, 2]}),
        (f"a,b\n+{2**53 + 1},+{2**64}\n-1,+1\n", {"a": [2**53 + 1, -1], "b": [f"+{2**64}", "+1"]}),
        ('a,b\n"1,50",x\n"2,25",y\n', {"a": [1.5, 2.25], "b": ["x", "y"]}),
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


def test_decimal_commas_that_may_be_lists_are_read_with_a_word_of_doubt(read):
    with pytest.warns(UserWarning, match="row 2 below the header has '1,10' in column 'labels'.*If it is a list"):
        assert read('text,labels\nhe,3\nhi,"1,10"\n')["labels"] == [3, 1.1]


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
        ("a,b\nrow1,1,2\nrow2,3,4\n", "line 2 has 3 values, but the header on line 1 has 2"),
        ("mass,speed\nkg,m/s\n1,2\n3,4\n", "second header: line 2"),
        ("a b\n1 2\n3 4\n", "separated by spaces"),
        ("a,a\n1,2\n", "2 columns named 'a'"),
        (CLEAN + "Rome,1", "line 5 has 2 values.*cut short"),
        (CLEAN + "Rome, Italy,1,2\n", "line 5 has 4 values.*needs quotes"),
        (CLEAN + "#1, Rome,1,2\n", "line 5 has 4 values"),
        ('n,text\n1,a\n2,"cut sh', "line 3 has a quote that is not closed"),
        ('n\ttext\n1\t"open\n2\tb\n3\t"again\n', "line 2 has a quote that is not closed"),
        ("a;b\n1.234;2\n", "'1.234' in column 'a'.*decimals or thousands"),
        ("a\tb\n1,234\t2\n", "'1,234' in column 'a'.*decimals or thousands"),
        ("город,n\nМосква,1\n".encode("cp1251"), "line 1.*save it as UTF-8"),
        ("a,n\n東京,1\n".encode("shift_jis"), "line 2.*save it as UTF-8"),
        (CLEAN.encode() + "Malmö,1,2\n".encode("cp1252"), "line 5.*mixes encodings"),
        (CLEAN.encode("utf-16")[:-1], "cut short"),
        (CLEAN.encode() + bytes(100), "line 5 has a NUL byte"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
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
        ("a,b\n1,x\n#DIV/0!,y\n3,z\n", "row 2 below the header has '#DIV/0!' in column 'a'"),
        ("a,b\n$1.50,x\n$2,y\n", r"'\$1.50' in column 'a'"),
        ('ids,x\n"1,2",0.5\n"3,4",1.5\n', "'1,2' in column 'ids'"),
        (CLEAN + "Total,1237.25,12004\n", "starts with 'Total'"),
        ("Guests\n\nname\nAnna\nBo\n", "if 'Guests' is a title"),
    ],
)
def test_a_doubtful_reading_is_a_warning(read, text, cause):
    with pytest.warns(UserWarning, match=cause):
        read(text)


def test_stacked_columns_must_be_numbers_and_others_are_not_looked_at(read):
    text = "month,x,dirty\n01,0.5,1\n02,1.5,oops\n03,2.5,3\n"
    assert read(text, {"x": ["month", "x"]}) == {"x": [[1, 0.5], [2, 1.5], [3, 2.5]]}
    with pytest.raises(bl.FormatError, match=r"row 2 below the header has 'oops' in column 'dirty'.*stacked"):
        read(text, {"x": ["x", "dirty"]})


ROWS = st.tuples(
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.text('ab é;,|\t"\n#', max_size=8).map(lambda text: f"x{text}"),
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(ROWS, min_size=1, max_size=6), st.sampled_from(",;\t|"), st.booleans(), st.booleans(), st.booleans())
def test_what_pythons_writer_wrote_comes_back(tmp_path_factory, rows, delimiter, commas, quote_all, title):
    rows = [(1, 0.5, "first"), *rows]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([["A title"]] * title + [["n", "x", "text"]])
    writer.writerows((n, repr(x).replace(".", "," if commas else "."), words) for n, x, words in rows)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    assert list(zip(*columns(bl.Table(path)).values(), strict=True)) == rows


@pytest.mark.parametrize("rows", ['"Yes" she said\t1\nNo\t2\n', '1\t"Yes" she said\n2\tNo\n'])
def test_a_value_that_only_begins_in_quotes_does_not_lose_them(tmp_path, rows):
    (tmp_path / "t.tsv").write_text("a\tb\n" + rows)
    with pytest.raises(bl.FormatError, match=r"line 2 .* a quote inside a value is not doubled"):
        bl.Table(tmp_path / "t.tsv")
