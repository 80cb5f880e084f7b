"""From the bytes of a text file to UTF-8."""

import codecs
import json
import re
import warnings

from batchline._errors import FormatError
from batchline._formats.compression import plain_bytes
from batchline._formats.signatures import refuse_other_formats


def to_utf8(name: str, data: bytes, encoding: str | None) -> bytes:
    """A file's text, decompressed, with no byte-order mark."""
    refuse_other_formats(name, data := plain_bytes(data, name))
    given, encoding = encoding, encoding or json.detect_encoding(data)  # which of UTF-8, UTF-16 and UTF-32 it is
    try:
        if encoding != "utf-8" or not data.isascii():  # which needs no work
            data = data.decode(encoding).encode()
            # Files that were joined have a mark at each seam.
            data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    except UnicodeDecodeError as error:
        line = len(f"{error.object[: error.start].decode(error.encoding, 'replace')}.".encode().splitlines())
        problem = f"{name} is not {encoding}: line {line} has the byte 0x{error.object[error.start]:02x}"
        if given is None and encoding == "utf-8" and _is_western(data):
            word = data[max(0, error.start - 12) : error.start + 12].decode("cp1252")
            warnings.warn(f"{problem}. It is read as Windows-1252; if {word!r} is wrong, give encoding=", stacklevel=2)
            return to_utf8(name, data, "cp1252")
        raise FormatError(
            f"{problem}. Give its encoding, such as encoding='cp1252' for Western text from Windows, or save it as "
            f"UTF-8. If other lines are {encoding}, it is damaged, is cut short or mixes encodings"
        ) from None
    data = data.removesuffix(b"\x1a")  # DOS tools end a file with Ctrl-Z
    if fenced := re.fullmatch(rb"```\w*(\r?\n.*\n)```\s*", data, re.DOTALL):  # pasted from Markdown
        data = fenced[1]
    if (at := data.find(b"\0")) >= 0:
        cause = f"line {len(data[: at + 1].splitlines())} has a NUL byte"
        raise FormatError(f"{name} is not Parquet, Arrow or CSV, is damaged, or needs encoding=: {cause}")
    return data


def _is_western(data: bytes) -> bool:
    """Programs rely on Excel's Western files opening with no option. Their accents stand alone among ASCII letters.

    Libraries that guess a code page also accept UTF-8 that is cut or damaged, and would garble all of it.
    """
    runs = re.findall(rb"[\x80-\xff]+", data)
    alone = 4 * sum(len(run) for run in runs if len(run) > 2) <= sum(map(len, runs))
    mixed = any(len(run) == 2 and run.decode(errors="ignore") for run in runs) or runs[0].decode(errors="ignore")
    return alone and not mixed and not re.search(rb"[\x81\x8d\x8f\x90\x9d]", data)
