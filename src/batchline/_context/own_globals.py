"""Global generators for one piece of the user's code, hidden from everyone else."""

from batchline._context.seeding import Restore, mark_globals, seed_globals


class OwnGlobals:
    """Within it, the global generators go on from where they were last left in it. With no key it does nothing."""

    def __init__(self, key: int | None) -> None:
        self._key = key
        self._inner: Restore | None = None
        self._outer: Restore | None = None

    def __enter__(self) -> None:
        if self._key is not None:
            self._outer = mark_globals()
            if self._inner is None:
                seed_globals(self._key)
            else:
                self._inner()

    def __exit__(self, *exception: object) -> None:
        if self._outer is not None:
            self._inner = mark_globals()
            self._outer()
