from collections.abc import Sequence

class Mapping:
    """A shared, writable mapping of part of a file, which ends with this object and holds no descriptor."""

    def __init__(self, fd: int, offset: int, size: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    def populate(self, start: int, stop: int, /) -> None:
        """Fault in these bytes now, where the system can."""

    def free_pages(self) -> None:
        """Give the memory behind it back, where the system can."""

def memory_file() -> int:
    """The descriptor of a new file that has no name. On Linux it lies in memory."""

def pidfd_open(pid: int, /) -> int:
    """A descriptor that becomes readable when the process ends."""

def free_pages(fd: int, offset: int, size: int, /) -> None:
    """Give part of a file's memory back, where the system can."""

def exit_with(pid: int, /) -> None:
    """End this process when that one ends."""

def keep_freed_memory() -> None:
    """Have malloc keep freed pages for the next batch."""

def bind_memory(nodes: Sequence[int], interleave: bool, /) -> None:
    """Take this thread's new pages from these NUMA nodes."""
