"""The public stream."""

import math
import os
import sys
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeAlias

from batchline._collate.fieldwise import Spec
from batchline._context.running import running
from batchline._errors import choice, integer
from batchline._formats.codecs import Decoder, parse_fields
from batchline._io.urls import Options, Urls, expand
from batchline._stream import order, splits
from batchline._stream.calls import ComposeStage, MapStage
from batchline._stream.context import StreamScope, context_here
from batchline._stream.event_loop import EventLoopRunner
from batchline._stream.iterator import StreamIterator, whole_pass
from batchline._stream.node import Node
from batchline._stream.samples import Batched, FieldStage, Unbatched, as_tuple, renamed
from batchline._stream.sources import IterableNode, as_iterable, is_iterable
from batchline._stream.tars import ReadTars, ShardUrls
from batchline._types import Sample

if TYPE_CHECKING:
    from batchline._stream.async_iterator import AsyncAdapter

ItemSource: TypeAlias = Iterable[Sample] | AsyncIterable[Sample]
OnError: TypeAlias = Literal["raise", "skip"]

# Under `async for`, where nobody can tell, this many items cross between the threads at a time.
_AHEAD = 64


class Stream:
    """Data with no index, read through a chain of stages. Each stage returns a new stream.

    Each loop over a stream is the next epoch, and `for` and `async for` give the same items. A stage with
    `on_error="skip"` logs an item that fails and leaves it out.

    `shuffle` and `mix` take the loader's seed unless you give one. Outside a loader they draw one when the stage is
    made, or use 0 if a later `split_by_node()` needs the ranks to agree. Each epoch gets another order, and after a
    stage that splits by rank or worker, so does each rank or worker.

    Args:
        iterable: An iterable, or a generator function, which is called for each epoch. Either may be async. An
            iterator can be read only once. An indexed dataset is read in order, and a set is sorted. Put a DataFrame
            in a `Table` first.
    """

    __slots__ = ("_node", "_passes")

    def __init__(self, iterable: ItemSource | Callable[[], ItemSource]) -> None:
        self._node = as_node(iterable)
        self._passes = 0

    @staticmethod
    def shards(urls: Urls, *, storage_options: Options = None) -> "Stream":
        """A stream of the URLs of tar shards, for `read_tars`. The arguments are as for `Shards`.

        A URL may also be `"pipe:command"`. A command runs only if it is written in this call, never from a shard list
        or another stage, and one that fails raises `OSError`. Braces and `::` in it are expanded, also within quotes,
        so put an `awk` program in a script. It is ended with the loop or, if its worker is killed, at its next write.
        """
        return _of(ShardUrls(expand(urls, storage_options), storage_options))

    @staticmethod
    def mix(
        streams: Iterable[ItemSource],
        weights: Iterable[float],
        *,
        seed: int | None = None,
    ) -> "Stream":
        """Draw each item from one of the streams, in proportion to the weights of those that have items left.

        It ends when all have ended. If one of them is split by node or worker, all are.
        """
        if isinstance(streams, Stream):
            raise TypeError("mix() takes a list of streams, not one stream")
        parts, shares = [as_node(stream) for stream in streams], [float(weight) for weight in weights]
        if len(parts) != len(shares):
            raise ValueError(f"mix() needs a weight for each of its {len(parts)} streams, not {len(shares)}")
        if not (all(share >= 0 for share in shares) and 0 < sum(shares) < math.inf):
            raise ValueError(f"weights must be finite, not negative and not all zero, not {shares!r:.200}")
        used = [part for part, share in zip(parts, shares, strict=True) if share]
        return _of(order.Mix(used, [share for share in shares if share], _seed(seed)))

    def split_by_node(self) -> "Stream":
        """Keep every n-th item, for n ranks, starting at this rank's number."""
        if self._node.by_node:
            raise ValueError("the stream is already split by node, and splitting it again would lose most of it")
        return _of(splits.SplitByNode(self._node))

    def split_by_worker(self) -> "Stream":
        """Keep every n-th item, for n workers, starting at this worker's number. A loader runs it in every worker."""
        if self._node.by_worker:
            raise ValueError("the stream is already split by worker, and splitting it again would lose most of it")
        return _of(splits.SplitByWorker(self._node))

    def single_node_only(self) -> "Stream":
        """Raise an error if there are several ranks, which would otherwise all get the same items."""
        return _of(splits.SingleNodeOnly(self._node))

    def shuffle(self, buffer: int, seed: int | None = None, vary: bool = True) -> "Stream":
        """Shuffle through a buffer of this many items: anew each epoch, or with `vary=False` always alike."""
        return _of(order.Shuffle(self._node, _count("buffer", buffer, 1), _seed(seed), _flag("vary", vary)))

    def check_empty(self, message: str | None = None) -> "Stream":
        """Raise `EmptyError` when an epoch has no items. In a loader, one worker with items is enough for its rank."""
        return _of(order.CheckEmpty(self._node, message))

    def map(self, fn: Callable[[Sample], Sample], *, concurrency: int = 1, on_error: OnError = "raise") -> "Stream":
        """Apply a function or coroutine function, in order, with up to `concurrency` calls under way at once."""
        return _of(MapStage(self._node, fn, False, integer("concurrency", concurrency, 1), _on_error(on_error)))

    def select(self, fn: Callable[[Sample], Sample], *, on_error: OnError = "raise") -> "Stream":
        """Keep the items for which a function or coroutine function gives a true value."""
        return _of(MapStage(self._node, fn, True, 1, _on_error(on_error)))

    def read_tars(self, *, on_error: OnError = "raise") -> "Stream":
        """Turn each shard's URL into its samples: dicts of `__key__`, `__url__` and each field's bytes."""
        return _of(ReadTars(self._node, _on_error(on_error)))

    def decode(self, images: str | None = None, *, allow_pickle: bool = False, on_error: OnError = "raise") -> "Stream":
        """Decode each field by its extension, as `Shards` does; images only under a spec such as "rgb8" or "pil"."""
        return _of(FieldStage(self._node, "decode", Decoder(images, allow_pickle), _on_error(on_error)))

    def to_tuple(self, *fields: str, on_error: OnError = "raise") -> "Stream":
        """Turn each dict into a tuple of these fields. "jpg;png" is the first that is present."""
        choices = parse_fields(fields[0] if len(fields) == 1 else fields)
        return _of(FieldStage(self._node, "to_tuple", partial(as_tuple, choices), _on_error(on_error)))

    def rename(self, /, *, on_error: OnError = "raise", **new_from_old: str) -> "Stream":
        """Rename fields, as in `image="jpg;png"`, and keep the others."""
        choices = dict(zip(new_from_old, parse_fields(new_from_old.values()), strict=True))
        old = frozenset(name for names in choices.values() for name in names)
        return _of(FieldStage(self._node, "rename", partial(renamed, choices, old), _on_error(on_error)))

    def batched(self, n: int, collate_fn: Spec = None, drop_last: bool = False) -> "Stream":
        """Collate `n` items at a time. `collate_fn` is as for a loader."""
        return _of(Batched(self._node, _count("n", n, 1), collate_fn, _flag("drop_last", drop_last)))

    def unbatched(self) -> "Stream":
        """Take batches apart into samples.

        Tuples, dicts and dataclasses hold fields. A list holds samples, unless `batched` made it from lists within
        the samples.
        """
        return _of(Unbatched(self._node))

    def slice(self, *bounds: int | None) -> "Stream":
        """Take `(stop)` or `(start, stop[, step])`, as `itertools.islice` does."""
        if not 1 <= len(bounds) <= 3:
            raise TypeError(f"slice() takes (stop) or (start, stop[, step]), not {len(bounds)} arguments")
        given = slice(*bounds)
        start = 0 if given.start is None else _count("start", given.start)
        stop = None if given.stop is None else _count("stop", given.stop)
        step = 1 if given.step is None else _count("step", given.step, 1)
        return _of(order.Slice(self._node, slice(start, stop, step)))

    def repeat(self, n: int | None = None) -> "Stream":
        """Go through the stream `n` times in each epoch, or for ever. Earlier stages shuffle anew each time."""
        return _of(order.Repeat(self._node, None if n is None else _count("n", n)))

    def with_epoch(self, n: int) -> "Stream":
        """Give exactly `n` items for each rank and epoch, starting over if the stream has fewer.

        Each epoch starts at the stream's beginning.
        """
        return _of(order.WithEpoch(self._node, _count("n", n)))

    def compose(self, fn: Callable[[Iterator[Sample]], Iterable[Sample]]) -> "Stream":
        """Add a stage of your own: a function from iterator to iterator."""
        return _of(ComposeStage(self._node, fn))

    def __iter__(self) -> StreamIterator:
        if isinstance(scope := running.scope, StreamScope):
            return StreamIterator(self._node.iterate(replace(scope.context, nested=True)))
        return StreamIterator(whole_pass(self._node, context_here(self._next_epoch(), EventLoopRunner())))

    def __aiter__(self) -> "AsyncAdapter":
        from batchline._stream.async_iterator import AsyncAdapter, AsyncReader

        runner = EventLoopRunner()
        if isinstance(scope := running.scope, StreamScope):
            context = replace(scope.context, runner=runner)
        else:
            context = context_here(self._next_epoch(), runner)
        unseen = not self._node.user_code and not any(isinstance(node, Batched) for node in self._node.nodes())
        return AsyncAdapter(AsyncReader(whole_pass(self._node, context), runner, _AHEAD if unseen else 1))

    def _next_epoch(self) -> int:
        self._passes += 1
        return self._passes - 1

    def __repr__(self) -> str:
        return f"<Stream {self._node.fingerprint()}>"


def as_node(data: object) -> Node:
    if isinstance(data, Stream) and type(data).__iter__ is Stream.__iter__:
        return data._node
    if isinstance(data, str | bytes | os.PathLike):
        raise TypeError("text or a path is not a stream of items: use Stream.shards for tar files, or open the file")
    if hasattr(type(data), "columns") and hasattr(type(data), "shape"):
        raise TypeError(f"a {type(data).__name__} would give its columns; for its rows, use Stream(batchline.Table(…))")
    if not is_iterable(data := as_iterable(data)) and not (
        hasattr(type(data), "__getitem__") and hasattr(type(data), "__len__")
    ):
        hint = "; call it, or for several passes make it a generator function" if callable(data) else ""
        raise TypeError(f"a stream needs an iterable, not {data!r:.200}{hint}")
    return IterableNode(data)


def _of(node: Node) -> Stream:
    stream = object.__new__(Stream)
    stream._node, stream._passes = node, 0
    return stream


def _count(name: str, value: object, least: int = 0) -> int:
    return integer(name, value, least, sys.maxsize)


def _seed(seed: object) -> int | None:
    return None if seed is None else integer("seed", seed, 0, 2**64 - 1)


def _flag(name: str, value: object) -> bool:
    return bool(choice(name, value, True, False))


def _on_error(value: str) -> str:
    return choice("on_error", value, "raise", "skip")
