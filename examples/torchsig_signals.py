"""Endless synthetic radio recordings from TorchSig, in batches that repeat and resume.

TorchSig's dataset never ends and has no index. `Generated` seeds it before each recording, which gives it both.
`PadRecords` turns each recording's list of signals into arrays with a mask.

    pip install torchsig
    python examples/torchsig_signals.py
"""

import hashlib
import json

from torchsig.datasets.datasets import TorchSigIterableDataset
from torchsig.transforms.impairments import Impairments
from torchsig.utils.defaults import TorchSigDefaults

import batchline as bl

SAMPLES = 16_384
LABELS = ("class_name", "class_index", "center_freq", "bandwidth", "snr_db", "start_in_samples")


def labelled(recording):
    """A TorchSig `Signal` as (complex IQ samples, a dict for each signal in it)."""
    return recording.data, [{key: signal[key] for key in LABELS} for signal in recording.component_signals]


def make_loader(num_workers):
    metadata = TorchSigDefaults().default_dataset_metadata | {
        "num_iq_samples_dataset": SAMPLES,
        "num_signals_min": 0,
        "num_signals_max": 4,
        "fft_size": 128,
        "fft_stride": 128,
        "signal_duration_in_samples_min": SAMPLES // 8,
        "signal_duration_in_samples_max": SAMPLES // 2,
        "bandwidth_min": 500_000,
        "bandwidth_max": 1_500_000,
    }
    impairments = Impairments(level=2)
    signals = TorchSigIterableDataset(
        metadata=metadata,
        transforms=[impairments.dataset_transforms],
        component_transforms=[impairments.signal_transforms],
    )
    return bl.DataLoader(
        bl.Generated(signals, length=16),
        batch_size=4,
        transform=labelled,
        collate_fn=(None, bl.PadRecords(keys=LABELS)),
        num_workers=num_workers,
        seed=0,
    )


def digest(batch):
    iq, (labels, mask) = batch
    return hashlib.sha256(b"".join(array.tobytes() for array in (iq, mask, *labels.values()))).hexdigest()


def main():
    loader = make_loader(num_workers=0)
    iq, (labels, mask) = loader.batch(0)
    print(f"a batch: {iq.dtype} {iq.shape}, with the signals")
    for names, real in zip(labels["class_name"], mask, strict=True):
        print("   ", ", ".join(names[real]) or "none")

    first, second = [digest(batch) for batch in loader], [digest(batch) for batch in loader]
    assert len({*first, *second}) == 2 * len(loader)
    print("each epoch has new signals")

    for num_workers in (1, 3):
        with make_loader(num_workers) as loader:
            assert [digest(batch) for _ in range(2) for batch in loader] == first + second
        print(f"num_workers={num_workers} gives the same signals as num_workers=0")

    with make_loader(num_workers=1) as loader:
        loader.set_epoch(1)
        batches = iter(loader)
        next(batches), next(batches)
        checkpoint = json.dumps(loader.state_dict())
    with make_loader(num_workers=3) as loader:
        loader.load_state_dict(json.loads(checkpoint))
        assert [digest(batch) for batch in loader] == second[2:]
    print("a saved state resumes with the same signals")


if __name__ == "__main__":
    main()
