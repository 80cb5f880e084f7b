import asyncio
import contextlib
import os
import threading
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from datasets_for_tests import Calls, fails_at
from support import run_script, same

import batchline as bl
from batchline._device import transfer

cuda = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")
no_cuda = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine with no CUDA device")
WORKERS = [{}, {"num_workers": 2, "backend": "threads"}, {"num_workers": 2, "backend": "processes"}]


@no_cuda
def test_without_an_accelerator_pin_memory_warns_once_and_gives_tensors():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = bl.DataLoader(np.arange(4), 4, pin_memory=True)
        assert same([*loader, *loader], [torch.arange(4)] * 2)
    assert [(w.filename, "no accelerator" in str(w.message)) for w in caught] == [(__file__, True)]


@pytest.mark.parametrize("device", ["cuda:99", "nonsense", "xpu:99"])
def test_a_device_that_is_not_there_is_an_error(device):
    with pytest.raises(ValueError, match="there"):
        bl.DataLoader([1], device=device)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=cuda)])
def test_loading_a_step_ahead_changes_neither_the_state_nor_an_errors_turn(device, workers):
    loader = bl.DataLoader(Calls(8, fails_at({5})), 2, device=device, **workers)
    batches = iter(loader)
    for step in (1, 2):
        assert next(batches).device.type == device and loader.step == step
    with pytest.raises(KeyError):
        next(batches)
    assert len(list(batches)) == 1 and loader.batch(0).device.type == device


@cuda
@pytest.mark.parametrize("workers", WORKERS)
def test_copies_are_ordered_with_a_slow_consumer_on_its_own_stream(workers):
    data = np.arange(64, dtype=np.float32)[:, None].repeat(1 << 19, 1)
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in bl.DataLoader({"x": data, "name": ["a"] * 64}, 2, device="cuda", **workers):
            early = batch["x"].double().mean()
            torch.cuda._sleep(20_000_000)  # the batch is dropped long before this has run
            sums.append((early, batch["x"].double().mean()))
    torch.cuda.synchronize()
    assert [(a.item(), b.item()) for a, b in sums] == [(2 * step + 0.5,) * 2 for step in range(32)]


@cuda
@pytest.mark.parametrize("workers", WORKERS)
def test_pinned_buffers_are_reused_but_not_while_held(workers):
    data = np.arange(200, dtype=np.float32)[:, None].repeat(50_000, 1)
    addresses, kept = set(), None
    for batch in bl.DataLoader(data, 2, pin_memory=True, **workers):
        assert batch.is_pinned()
        addresses.add(batch.data_ptr())
        kept = batch if kept is None else kept
    assert len(addresses) < 12 and same(kept, torch.from_numpy(data[:2]))


@pytest.mark.parametrize("shape", [(), (0, 3), (1001,), (7, 5, 3), (1, 2, 99), (2, 2, 2, 2, 2)])
@pytest.mark.parametrize("cores", [2, 12, 64])
def test_a_copy_in_parts_is_whole(shape, cores, monkeypatch):
    monkeypatch.setattr(transfer, "_WORTH_A_THREAD", 8)
    monkeypatch.setattr(transfer, "cores", lambda: cores)
    source = np.asarray(np.random.default_rng(0).random(shape[::-1])).T
    transfer.copy_in_parts(out := np.zeros(shape), source)
    np.testing.assert_array_equal(out, source)


def test_the_copy_runs_on_the_loaders_gpu_and_leaves_the_callers_current_one(monkeypatch):
    current, pinned_on = threading.local(), []

    @contextlib.contextmanager
    def on_device(index):
        before, current.index = fake.current_device(), index
        yield
        current.index = before

    fake = mock.MagicMock(device=on_device, device_count=lambda: 2)
    fake.current_device = lambda: getattr(current, "index", 0)
    fake.set_device = lambda index: setattr(current, "index", index)
    monkeypatch.setattr(torch, "cuda", fake)
    monkeypatch.setattr(transfer, "_pinned", lambda leaf: pinned_on.append(fake.current_device()) or leaf)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *arguments, **options: self)
    loader = bl.DataLoader(np.arange(4), 2, device="cuda:1")
    assert len([*loader, loader.batch(1)]) == 3
    assert pinned_on == [1, 1, 1] and fake.current_device() == 0


@cuda
def test_a_large_batch_arrives_whole():
    data = torch.rand(5, 3, 1 << 20)
    assert torch.equal(next(iter(bl.DataLoader(data, 5, device="cuda"))).cpu(), data)


@cuda
def test_dtypes_objects_and_async_reach_the_device():
    class Custom:
        def to(self, device):
            return device.type

    sample = (torch.ones(2).bfloat16(), np.ones(2, np.complex64), True, Custom())

    async def main():
        return [batch async for batch in bl.DataLoader([sample], device="cuda:0")]

    [(*tensors, objects)] = asyncio.run(main())
    assert [t.dtype for t in tensors if t.is_cuda] == [torch.bfloat16, torch.complex64, torch.bool]
    assert objects == ["cuda"]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=cuda)])
def test_a_packed_sequence_keeps_its_sizes_on_the_cpu(device):
    [batch] = bl.DataLoader(
        [torch.ones(2), torch.ones(1)], 2, collate_fn=torch.nn.utils.rnn.pack_sequence, device=device
    )
    assert (batch.data.device.type, batch.batch_sizes.device.type) == (device, "cpu")


@cuda
def test_jax_batches_reach_the_gpu():
    code = """
        import jax, numpy as np, batchline as bl
        if jax.default_backend() == "gpu":
            for device in ("cuda:0", jax.devices()[0]):
                batches = list(bl.DataLoader(np.arange(9), 3, output="jax", device=device, num_workers=2))
                assert batches[2].devices() == {jax.devices()[0]} and batches[2].tolist() == [6, 7, 8]
            print("checked")
    """
    if not run_script(code, env={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}).stdout:
        pytest.skip("JAX has no GPU here")
