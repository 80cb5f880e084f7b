"""What the loader knows of a stream without reading it."""

from collections.abc import Sequence

from batchline._context.ranks import Ranks
from batchline._errors import StateError
from batchline._loader.options import Batching, Placement
from batchline._loader.producer import EpochLength
from batchline._loader.state import SavedState, brief, check_order
from batchline._loader.stream.reader import Share, sources, stateful_source
from batchline._sources.dataset import is_torch_stream
from batchline._stream.sources import as_iterable, is_iterable
from batchline._stream.stream import as_node
from batchline._types import StateDict


class StreamSpec:
    """With `seeded`, the user's code in the stream is given global generators of its own."""

    def __init__(self, dataset: object, batching: Batching, ranks: Placement, seeded: bool) -> None:
        name = type(dataset).__name__
        if not is_iterable(as_iterable(dataset)):
            hint = "; if it returns one, call it" if callable(dataset) else ""
            raise TypeError(f"a dataset must have __len__ and __getitem__, or be iterable, and {name} is neither{hint}")
        if batching.shuffle:
            raise ValueError(
                f"shuffle=True needs indices, and {name} is a stream: use batchline.Stream(data).shuffle(buffer)"
            )
        if batching.sampler is not None:
            raise ValueError(f"a sampler needs indices, and {name} is a stream")
        self._name, self.node, self.seeded = name, as_node(dataset), seeded
        if self.node.by_node and batching.presplit is False:
            raise ValueError("presplit=False cannot go with split_by_node(), which splits by rank itself")
        self._batching, self.ranks = batching, ranks
        self.stateful = stateful_source(self.node)
        # Copies of an iterator would share its file or socket, so it is read once, whatever its stages say.
        self.has_iterator = any(source.is_iterator for source in sources(self.node)) and self.stateful is None
        one_shot = any(source.one_shot for source in sources(self.node))
        self.splits_by_worker = is_torch_stream(dataset) or (self.node.by_worker and not one_shot)

    def share(self) -> Share:
        ranks, presplit = self.ranks(), self._batching.presplit
        own = bool(self.node.by_node or presplit)
        if ranks.world_size > 1 and not own and presplit is None:
            for source in sources(self.node):
                if is_torch_stream(source.data):
                    raise ValueError(
                        f"on several ranks the loader must be told whether {type(source.data).__name__} already gives "
                        "each rank its own share: pass presplit=True if it does, or presplit=False to have the loader "
                        "split it"
                    )
        return Share(self._batching.partition(Ranks() if own else ranks), ranks.rank, ranks.world_size, own)

    def length(self, shares: Sequence[Share]) -> EpochLength:
        """Of a rank's shares together. Each may end in a short step of its own."""
        counts = [count for share in shares if (count := self.node.length(share.context(self.node))) is not None]
        if len(counts) < len(shares):
            raise TypeError("the loader has no length, because its stream has none; with_epoch(n) gives a Stream one")
        partition = shares[0].partition
        return EpochLength(sum(map(partition.steps, counts)), sum(counts), sum(counts) / partition.world_size)

    def check(self, state: SavedState, workers: int) -> None:
        check_order(state.order, self.order(workers))
        if state.extra is not None and self.stateful is None:
            raise StateError(f"the state does not fit: {self._name} has no state of its own")

    def order(self, workers: int) -> StateDict:
        """What a state needs to be the same. It is part of the stored format."""
        share = self.share()
        order: StateDict = {"stream": brief(self.node.fingerprint())}
        if share.own and share.world_size > 1:
            order["presplit"] = share.world_size
            if self.stateful is not None:
                order["rank"] = share.rank
        if self.splits_by_worker:
            order["workers"] = workers
            if workers:
                partition = share.partition
                order["deal"] = [partition.batch_size, partition.world_size, partition.drop_last, partition.even_steps]
        return order
