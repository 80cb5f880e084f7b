"""What the loader knows of a stream without reading it."""

from typing import Any

from batchline._context.ranks import Ranks
from batchline._loader.options import Batching, Placement
from batchline._loader.state import brief
from batchline._loader.stream_lane import Share, sources, stateful_source
from batchline._sources.dataset import is_torch_stream
from batchline._stream.sources import is_iterable
from batchline._stream.stream import as_node


class StreamSpec:
    def __init__(self, dataset: Any, batching: Batching, ranks: Placement) -> None:
        name = type(dataset).__name__
        if not is_iterable(dataset):
            hint = "; if it is a generator function, call it" if callable(dataset) else ""
            raise TypeError(f"a dataset must have __len__ and __getitem__, or be iterable, and {name} is neither{hint}")
        if batching.shuffle:
            raise ValueError(
                f"shuffle=True needs indices, and {name} is a stream: use batchline.Stream(data).shuffle(buffer)"
            )
        if batching.sampler is not None:
            raise ValueError(f"a sampler needs indices, and {name} is a stream")
        self.dataset, self.node = dataset, as_node(dataset)
        if self.node.by_node and batching.presplit is False:
            raise ValueError("presplit=False cannot go with split_by_node(), which splits by rank itself")
        self._batching, self.ranks = batching, ranks
        self.stateful = stateful_source(self.node)
        # Copies of an iterator would share its file or socket, so it is read once, whatever its stages say.
        self.has_iterator = any(source.is_iterator for source in sources(self.node)) and not self.stateful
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

    def length(self, share: Share) -> int:
        if (length := self.node.length(share.run(self.node))) is None:
            raise TypeError("the loader has no length, because its stream has none; with_epoch(n) gives a Stream one")
        return length

    def order(self, share: Share, workers: int) -> dict[str, Any]:
        """What a state needs to be the same. It is part of the stored format."""
        order: dict[str, Any] = {"stream": brief(self.node.fingerprint())}
        if share.own and share.world_size > 1:
            order["presplit"] = share.world_size
            if self.stateful:
                order["rank"] = share.rank
        if self.splits_by_worker:
            order["workers"] = workers
            if workers:
                partition = share.partition
                order["deal"] = [partition.batch_size, partition.world_size, partition.drop_last, partition.even_steps]
        return order
