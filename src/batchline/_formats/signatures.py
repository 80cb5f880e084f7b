"""Files that are given in place of a table, known by their first bytes."""

import codecs
import re

from batchline._errors import FormatError

_OTHER_FORMATS = {
    rb"PK\x03\x04": "an Excel workbook or another zip archive; save or unpack it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    rb"\x93NUMPY": "a NumPy array; read it with Arrays",
    rb"\x89HDF\r\n|MATLAB 7\.3": "HDF5; give its arrays to Arrays, as in Arrays('file.h5/x')",
    rb"\s*(\[\s*)?\{\s*\"": "JSON; give format='jsonl', or a name that ends in .jsonl",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
}


def refuse_other_formats(name: str, data: bytes) -> None:
    start = data[:4096].translate(None, b"\0").lstrip(codecs.BOM_UTF8 + codecs.BOM_UTF16)  # alike in any Unicode
    for pattern, what in _OTHER_FORMATS.items():
        if re.match(pattern, start):
            raise FormatError(f"{name} is not Parquet, Arrow or CSV: it is {what}")
