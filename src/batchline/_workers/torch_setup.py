"""What PyTorch expects to find in a worker process."""

import sys

from batchline._collate.tensors import empty_tensor, is_plain_tensor, stack_into
from batchline._context.running import WorkerInfo
from batchline._types import Batch, Sample


def introduce_worker(info: WorkerInfo, dataset: object, seed: int) -> None:
    """Make `torch.utils.data.get_worker_info()` answer in this process, if PyTorch is in use."""
    if "torch" not in sys.modules:
        return
    from torch.utils.data._utils import collate, worker

    worker._worker_info = worker.WorkerInfo(id=info.id, num_workers=info.num_workers, seed=seed, dataset=dataset)
    # Once it sees a worker, default_collate would stack into /dev/shm.
    for kind, function in list(collate.default_collate_fn_map.items()):
        if function is collate.collate_tensor_fn:
            collate.default_collate_fn_map[kind] = _stack


def _stack(batch: list[Sample], *, collate_fn_map: object = None) -> Batch:
    import torch
    from torch.utils.data._utils import collate

    first = batch[0]
    if first.is_nested or first.layout is not torch.strided:
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)  # for its refusal
    out = empty_tensor((len(batch), *first.shape), first.dtype) if is_plain_tensor(first) else None
    return out if out is not None and stack_into(out, batch) else torch.stack(batch, 0, out=out)
