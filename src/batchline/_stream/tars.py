"""A list of shards, and the stage that reads them."""

import os
from contextlib import closing, nullcontext
from functools import partial

from batchline._io.locations import is_pipe, redact, shown
from batchline._io.storage_options import Options, portable
from batchline._stream.context import StreamContext
from batchline._stream.node import Items, Node, Stage
from batchline._stream.skipping import LEAST_IN_A_ROW, StageErrors


class ShardUrls(Node):
    def __init__(self, urls: list[str], storage_options: Options) -> None:
        super().__init__()
        self.urls = urls
        self.storage_options = portable(storage_options)
        self.label = f"shards({len(urls)})"  # not their names, since data may move

    def length(self, context: StreamContext) -> int:
        return len(self.urls)

    def iterate(self, context: StreamContext) -> Items:
        yield from self.urls


class ReadTars(Stage):
    label = "read_tars"

    def __init__(self, before: Node, on_error: str) -> None:
        super().__init__(before)
        self._on_error = on_error

    def length(self, context: StreamContext) -> None:
        return None

    def iterate(self, context: StreamContext) -> Items:
        from batchline._formats.tar.stream import read_samples
        from batchline._io.reading import interrupt, open_stream

        lists = [node for node in self.nodes() if isinstance(node, ShardUrls)]
        listed = {url: node.storage_options for node in lists for url in node.urls}
        usual = lists[0].storage_options if len(lists) == 1 else None
        errors, barren, tries = StageErrors(self._on_error, context), set(), 0  # shards since the last sample
        with self.items(context) as items:
            for number, item in enumerate(items):
                if not isinstance(item, str | os.PathLike):
                    raise TypeError(f"read_tars() takes paths or URLs, as from Stream.shards, not {shown(item)}")
                url = os.fsdecode(item)
                if is_pipe(url) and url not in listed:  # it may have come from data, so no `on_error` applies
                    raise ValueError(f"read_tars() runs only commands that were given to Stream.shards: {redact(url)}")
                where, failure = f"in read_tars(), at {redact(url)}", None
                barren.add(url)
                tries += 1
                try:
                    with (
                        open_stream(url, listed.get(url, usual), allow_pipe=True) as reader,
                        nullcontext() if context.nested else context.runner.interrupting(partial(interrupt, reader)),
                        closing(read_samples(reader, url)) as samples,  # type: ignore[type-var]
                    ):
                        for sample in samples:
                            barren, tries = set(), 0
                            yield sample
                            del sample
                            yield from samples
                except Exception as error:
                    errors.handle(error, None, where, "the rest of a shard")
                    failure = f"{type(error).__name__}: {error}"
                if tries:  # the URLs may also come from an endless iterable of the user's
                    repeated = tries >= LEAST_IN_A_ROW * len(barren)
                    errors.gave_nothing(number, f"{where} ({failure or 'it has no samples'})", None, repeated)
