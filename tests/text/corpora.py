"""Documents for the tests, and the files that other tools make of them."""

import struct
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

GOLDEN = Path(__file__).parents[1] / "golden" / "text"
EOS = 0
PARAGRAPHS = [part for name in sorted(topics) for part in topics[name].split("\n\n")]


def numbered(lengths):
    """Documents in which every token differs from every other, and none is `EOS`."""
    return np.split(np.arange(1, 1 + sum(lengths)), np.cumsum(lengths)[:-1])


def ended(lengths):
    return [np.append(document, EOS) for document in numbered(lengths)]


def listed(documents):
    return [document.tolist() for document in documents]


def pieces(row):
    """A packed row's tokens, cut where its positions restart."""
    return np.split(row["input_ids"], np.flatnonzero(row["position_ids"] == 0)[1:])


def megatron(path, sequences, dtype="i4", bounds=None):
    lengths = np.array(list(map(len, sequences)), "<i4")
    bounds = np.array(range(len(lengths) + 1) if bounds is None else bounds, "<i8")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"u2": 8, "i4": 4, "i8": 5}[dtype], len(lengths), len(bounds))
    path.with_suffix(".idx").write_bytes(head + lengths.tobytes() + starts.tobytes() + bounds.tobytes())
    return bare(path, sequences, dtype)


def bare(path, documents, dtype="u2", head=b""):
    path.write_bytes(head + np.concatenate(documents).astype(dtype).tobytes())
    return path


def llmc(path, documents):
    return bare(path, documents, "u4", struct.pack("<3i", 20240801, 7, sum(map(len, documents))).ljust(1024, b"\0"))


def npy(path, documents):
    np.save(path, np.concatenate(documents))
    return path


def as_bytes(text):
    """A tokenizer."""
    return list(text.encode())


def small_tokenizer(size=300):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"special_tokens": ["<eos>"], "initial_alphabet": bytewise.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator(PARAGRAPHS[:200], tokenizers.trainers.BpeTrainer(vocab_size=size, **options))
    return tokenizer
