"""What the user says outright about a CSV file."""

import numbers
import re
from collections.abc import Iterable, Mapping, Set

from batchline._errors import choice


class CsvOptions:
    """`None` leaves a matter to the file."""

    def __init__(
        self, encoding: str | None, delimiter: str | None, decimal: str | None, header: object, quotechar: str | None
    ) -> None:
        self.encoding, self.delimiter, self.header, self.quotechar = encoding, delimiter, header, quotechar
        self.decimal = choice("decimal", decimal, None, ".", ",")
        self.given = [f"{name}=" for name, value in vars(self).items() if value is not None]
        self.quote = '"' if quotechar is None else quotechar
        try:
            "".encode("utf-8" if encoding is None else encoding)
        except (LookupError, TypeError):
            raise ValueError(f"encoding must name a text encoding, such as 'cp1252', not {encoding!r}") from None
        for name, value in ("delimiter", delimiter), ("quotechar", quotechar or None):
            if value is not None and not (isinstance(value, str) and re.fullmatch(r"[\x01-\t\x0e-~]", value)):
                raise ValueError(f"{name} must be one ASCII character that does not end a line, not {value!r}")
        if delimiter == self.quote:
            raise ValueError(f"delimiter and quotechar cannot both be {delimiter!r}")
        self.header_line = int(header) if isinstance(header, numbers.Integral) and int(header) > 0 else None
        self.names: list[str] = []
        if isinstance(header, Iterable) and not isinstance(header, str | bytes | Set | Mapping):
            self.names = list(map(str, header))
        if not (header is None or header is False or self.header_line or self.names):
            raise ValueError(f"header must be False, the names or a line's number, counting from 1, not {header!r}")
