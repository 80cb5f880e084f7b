"""The producers for a stream: one that the consumer's process reads, and one that each worker reads a share of."""

from batchline._loader.job import WorkerInit
from batchline._loader.options import Batching, Placement
from batchline._loader.processing import Processing
from batchline._loader.producer import SavingProducer
from batchline._loader.stream.in_consumer import StreamProducer
from batchline._loader.stream.in_workers import ReadingJob, WorkerStreamProducer
from batchline._loader.stream.job import StreamJob
from batchline._loader.stream.spec import StreamSpec
from batchline._sources.dataset import is_torch_stream
from batchline._workers.protocol import WorkerConfig


def stream_producer(
    dataset: object,
    processing: Processing,
    batching: Batching,
    ranks: Placement,
    workers: WorkerConfig,
    init: WorkerInit,
) -> SavingProducer:
    seeded = workers.backend != "threads"
    spec = StreamSpec(dataset, batching, ranks, seeded)
    if processing.on_error == "replace":
        raise ValueError("on_error='replace' needs indices to choose a replacement by, so a stream takes only 'skip'")
    if batching.pad_last and (spec.node.by_node or (spec.splits_by_worker and workers.count)):
        raise ValueError(
            "pad_last=True needs the loader to split the stream, and this one splits itself by rank or worker. "
            "Leave out split_by_node() and split_by_worker(), or wrap an IterableDataset in batchline.Stream"
        )
    if workers.adaptive and spec.splits_by_worker:
        raise ValueError(
            "num_workers='adaptive' would change the batches of a stream that splits itself by worker: "
            "give a count, or 'auto'"
        )
    if not (spec.splits_by_worker and workers.count):
        return StreamProducer(spec, StreamJob(None, processing, seeded, init))
    if is_torch_stream(dataset) and not seeded and workers.count != 1:
        raise ValueError(
            "an IterableDataset cannot run in several threads, where PyTorch's get_worker_info() does not tell them "
            "apart: use processes, or batchline.Stream(dataset), which is read once"
        )
    return WorkerStreamProducer(
        spec, ReadingJob(spec.node, StreamJob(dataset, processing, seeded, init), seeded), workers
    )
