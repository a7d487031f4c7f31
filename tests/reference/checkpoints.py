"""Seeded random tensors and safetensors files, with numpy alone.

The values come from integer arithmetic and one rounding, so every numpy version gives the same bits.
"""

import json
import math
import struct
import zlib

import numpy as np

ELEMENT_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I64": 8}


def uniform(name, shape, low, high):
    """Values in [low, high) from the SplitMix64 stream that `name` selects."""
    counters = np.arange(1, math.prod(shape) + 1, dtype=np.uint64) + np.uint64(
        zlib.crc32(name.encode()) << 32
    )
    bits = counters * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    fractions = (bits >> np.uint64(40)).astype(np.float64) / 2**24
    return (low + fractions * (high - low)).astype(np.float32).reshape(shape)


def encode(values, dtype):
    """The bytes of float32 `values` in a safetensors dtype. bfloat16 keeps the upper half of each.

    Integers stay as they are.
    """
    if values.dtype == np.int64:
        return values.astype("<i8").tobytes()
    if dtype == "BF16":
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    return values.astype({"F16": "<f2", "F32": "<f4"}[dtype]).tobytes()


def header(shapes, dtype, integers=()):
    """All that precedes the data of tensors with these names and shapes, stored in this order."""
    entries = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        own = "I64" if name in integers else dtype
        end = offset + math.prod(shape) * ELEMENT_BYTES[own]
        entries[name] = {"dtype": own, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write_weights(folder, tensors, dtype, files=1):
    """One model.safetensors, or several files and their index, with the tensors dealt out in turn."""
    names = [f"model-{number + 1:05}-of-{files:05}.safetensors" for number in range(files)]
    if files == 1:
        names = ["model.safetensors"]
    weight_map = {tensor: names[index % files] for index, tensor in enumerate(tensors)}
    for name in names:
        part = {tensor: values for tensor, values in tensors.items() if weight_map[tensor] == name}
        data = b"".join(encode(values, dtype) for values in part.values())
        shapes = {key: values.shape for key, values in part.items()}
        integers = {key for key, values in part.items() if values.dtype == np.int64}
        (folder / name).write_bytes(header(shapes, dtype, integers) + data)
    if files > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
