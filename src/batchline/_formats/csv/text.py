"""From the bytes of a text file, however it was saved, to UTF-8."""

import bz2
import codecs
import gzip
import lzma
import re
import warnings
import zlib

from batchline._errors import FormatError, require

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_OTHER_FORMATS = {
    rb"PK\x03\x04": "an Excel workbook or another zip archive; save or unpack it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    rb"\x93NUMPY": "a NumPy array; read it with Arrays",
    rb"\s*(\[\s*)?\{\s*\"": "JSON; pass the table that pyarrow.json.read_json or pandas.read_json gives",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
}


def read_text(path: str) -> bytes:
    """A file's text as UTF-8, with no byte-order mark."""
    with open(path, "rb") as file:
        data = _decompress(path, file.read())
    if encoding := _wide_encoding(data):
        try:
            data = data.decode(encoding).encode()
        except UnicodeDecodeError as error:
            raise FormatError(f"{path} is damaged or cut short: byte {error.start} is not {encoding}") from None
    # Files that were joined have a mark at each seam, and DOS tools end a file with Ctrl-Z.
    data = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
    if not data.isascii():
        data = data.replace(b"\n" + codecs.BOM_UTF8, b"\n")
    if fenced := re.fullmatch(rb"```\w*(\r?\n.*\n)```\s*", data, re.DOTALL):  # pasted from Markdown
        data = fenced[1]
    for start, what in _OTHER_FORMATS.items():
        if re.match(start, data):
            raise FormatError(f"{path} is not Parquet, Arrow or CSV: it is {what}")
    if (at := data.find(b"\0")) >= 0:
        raise FormatError(f"{path} is not Parquet, Arrow or CSV, or is damaged: line {_line(data, at)} has a NUL byte")
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        return _from_windows(path, data, error.start)
    return data


def _decompress(path: str, data: bytes) -> bytes:
    try:
        if data.startswith(b"\x1f\x8b"):
            return gzip.decompress(data)
        if re.match(rb"BZh[1-9]1AY&SY", data):
            return bz2.decompress(data)
        if data.startswith(b"\xfd7zXZ\0"):
            return lzma.decompress(data)
        if data.startswith(b"\x28\xb5\x2f\xfd"):
            arrow = require("pyarrow", "table")
            return arrow.input_stream(arrow.py_buffer(data), compression="zstd").read()
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise FormatError(f"{path} is damaged or cut short: {error}") from None
    return data


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero that is every other byte of Latin text.
    even, odd = data[0:400:2], data[1:400:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.8 * len(zeros) and 0 not in letters:
            return encoding
    return None


def _from_windows(path: str, data: bytes, at: int) -> bytes:
    """Nothing marks a code page. Western text is told by its accents, which stand alone among ASCII letters."""
    problem = f"{path} is not UTF-8: line {_line(data, at)} has the byte 0x{data[at]:02x}"
    runs = re.findall(rb"[\x80-\xff]+", data[at : at + 100_000])
    western = sum(len(run) for run in runs if len(run) > 2) <= 0.25 * sum(map(len, runs))
    if not data[:at].isascii() or any(not run.decode(errors="ignore").isascii() and len(run) == 2 for run in runs):
        raise FormatError(f"{problem}, though other text is. It is damaged or mixes encodings; save it as UTF-8")
    try:
        text = data.decode("cp1252") if western else None
    except UnicodeDecodeError:
        text = None
    if text is None:
        raise FormatError(f"{problem}. Nor is its encoding Windows-1252; save it as UTF-8")
    word = text[max(0, at - 12) : at + 12]
    warnings.warn(f"{problem}. It is read as Windows-1252; if {word!r} is wrong, save it as UTF-8", stacklevel=2)
    return text.encode()


def _line(data: bytes, at: int) -> int:
    return 1 + max(data.count(b"\n", 0, at), data.count(b"\r", 0, at))
