"""Writers of MDS and TFRecord, which also write what the real ones refuse to."""

import json
import struct

import numpy as np

_SIZES = {"int": 8, "uint8": 1, "ndarray:int16:2": 4}


def mds_settings(columns):
    encodings = list(columns.values())
    sizes = list(map(_SIZES.get, encodings))
    return {
        "format": "mds",
        "version": 2,
        "column_names": [*columns],
        "column_encodings": encodings,
        "column_sizes": sizes,
    }


def mds_shard(columns, rows):
    """`columns` has each name's encoding, and a row has each column's bytes."""
    varying = [at for at, encoding in enumerate(columns.values()) if encoding not in _SIZES]
    samples = [b"".join([*(struct.pack("<I", len(row[at])) for at in varying), *row]) for row in rows]
    settings = json.dumps(mds_settings(columns)).encode()
    offsets = np.cumsum([8 + 4 * len(rows) + len(settings), *map(len, samples)]).astype("<u4")
    return b"".join([struct.pack("<I", len(rows)), offsets.tobytes(), settings, *samples])


def write_mds(folder, columns, *shards):
    entries = []
    for number, rows in enumerate(shards):
        size = (folder / (name := f"shard.{number:05}.mds")).write_bytes(mds_shard(columns, rows))
        own = {"samples": len(rows), "raw_data": {"basename": name, "bytes": size}, "zip_data": None}
        entries.append(mds_settings(columns) | own)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))


def _crc_step(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = list(map(_crc_step, range(256)))


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRC_TABLE[(crc ^ byte) & 255]
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(content):
    length = struct.pack("<Q", len(content))
    return length + masked_crc(length) + content + masked_crc(content)


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def example(features):
    """From a dict of lists of bytes, floats or integers."""

    def feature(values):
        if values and isinstance(values[0], bytes):
            return field(1, b"".join(field(1, value) for value in values))
        if values and isinstance(values[0], float):
            return field(2, field(1, np.array(values, "<f4").tobytes()))
        return field(3, field(1, b"".join(varint(value % 2**64) for value in values)))

    entries = (field(1, name.encode()) + field(2, feature(values)) for name, values in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))
