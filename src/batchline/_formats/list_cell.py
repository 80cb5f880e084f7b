"""A table cell that is a list."""

from batchline._types import Sample


class ListCell(list[Sample]):
    """A row's list of strings or records. Its items are not fields, so a batch has one list for each row."""
