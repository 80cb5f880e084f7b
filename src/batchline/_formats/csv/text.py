"""From the bytes of a text file to UTF-8."""

import codecs
import json
import re

from batchline._errors import FormatError
from batchline._formats.compression import compression, decompress_whole

# A compressed file may expand to the larger of these. Real tables shrink 3 to 30 times.
MOST_BYTES = 2**29
MOST_RATIO = 200

_OTHER_FORMATS = {
    rb"PK\x03\x04": "an Excel workbook or another zip archive; save or unpack it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    rb"\x93NUMPY": "a NumPy array; read it with Arrays",
    rb"\x89HDF\r\n|MATLAB 7\.3": "HDF5; give its arrays to Arrays, as in Arrays(x=h5py.File(path)['x'])",
    rb"\s*(\[\s*)?\{\s*\"": "JSON; pass the table that pyarrow.json.read_json or pandas.read_json gives",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
}


def to_utf8(name: str, data: bytes, encoding: str | None) -> bytes:
    """A file's text, decompressed, with no byte-order mark."""
    if kind := compression(data[:512]):
        data = decompress_whole(data, kind, name, max(MOST_BYTES, MOST_RATIO * len(data)))
    _refuse_other_formats(name, data)
    encoding = encoding or json.detect_encoding(data)  # which of UTF-8, UTF-16 and UTF-32 it is
    try:
        if encoding != "utf-8" or not data.isascii():  # which needs no work
            data = data.decode(encoding).encode()
            # Files that were joined have a mark at each seam.
            data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace").encode()
        raise FormatError(
            f"{name} is not {encoding}: line {_last_line(before)} has the byte 0x{error.object[error.start]:02x}. Give "
            "its encoding, such as encoding='cp1252' for Western text from Windows, or save it as UTF-8. If other "
            f"lines are {encoding}, it is damaged, is cut short or mixes encodings"
        ) from None
    data = data.removesuffix(b"\x1a")  # DOS tools end a file with Ctrl-Z
    if fenced := re.fullmatch(rb"```\w*(\r?\n.*\n)```\s*", data, re.DOTALL):  # pasted from Markdown
        data = fenced[1]
    _refuse_other_formats(name, data)
    if (at := data.find(b"\0")) >= 0:
        raise FormatError(
            f"{name} is not Parquet, Arrow or CSV, is damaged, or needs encoding=: line {_last_line(data[:at])} has a "
            "NUL byte"
        )
    return data


def _refuse_other_formats(name: str, data: bytes) -> None:
    for start, what in _OTHER_FORMATS.items():
        if re.match(start, data):
            raise FormatError(f"{name} is not Parquet, Arrow or CSV: it is {what}")


def _last_line(data: bytes) -> int:
    return 1 + max(data.count(b"\n"), data.count(b"\r"))
