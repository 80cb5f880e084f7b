"""When a failed request is made again. Nothing else retries: obstore's and urllib3's own retries are off."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from batchline._errors import integer
from batchline._io.exchange import RequestRefused, Throttled
from batchline._io.storage_options import Options, seconds, section

T = TypeVar("T")

LONGEST_WAIT = 900  # seconds of Retry-After


class Retries:
    """Counts the failures of one read since it last made progress."""

    def __init__(self, options: Options) -> None:
        config = section(options, "retry_config")
        backoff = section(config, "backoff")
        unknown = config.keys() - {"max_retries", "retry_timeout", "backoff"}
        if unknown := unknown | backoff.keys() - {"init_backoff", "max_backoff", "base"}:
            raise ValueError(f"the retry_config in storage_options has no {min(unknown)!r}")
        self._most = integer("max_retries", config.get("max_retries", 10))
        self._patience = seconds("retry_timeout", config.get("retry_timeout", "365d"))
        self._first = seconds("init_backoff", backoff.get("init_backoff", "200ms"))
        self._longest = seconds("max_backoff", backoff.get("max_backoff", "15s"))
        self._base = float(str(backoff.get("base", 3)))
        self.throttled = self.has_failed = False
        self.progress()

    def progress(self) -> None:
        self._failures, self._pause, self._since = 0, self._first, 0.0

    def wait_after(self, error: ConnectionError) -> None:
        """Sleep until the next try, or raise if there is to be none."""
        if isinstance(error, RequestRefused):
            raise error
        self._failures, self._since, self.has_failed = self._failures + 1, self._since or time.monotonic(), True
        self.throttled |= isinstance(error, Throttled)
        asked = error.wait if isinstance(error, Throttled) else 0.0
        # Not the global generator, which is the user's.
        pause = asked + random.SystemRandom().uniform(0.5, 1) * min(self._pause, self._longest)
        if (
            self._failures > self._most
            or asked > LONGEST_WAIT
            or time.monotonic() + pause > self._since + self._patience
        ):
            asks = f", and asks to wait {asked:,.0f} s" if asked else ""
            raise ConnectionError(f"{error}{asks}; gave up after try {self._failures}")
        if asked >= 10:
            logging.getLogger("batchline").warning("%s; waiting %.0f s, as it asks", error, asked)
        self._pause = min(self._pause * self._base, self._longest)
        time.sleep(pause)

    def call(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except ConnectionError as error:
                failure = error
            self.wait_after(failure)
