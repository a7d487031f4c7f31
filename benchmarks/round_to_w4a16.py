#!/usr/bin/env python3
"""Rounds a bfloat16 model's layers to a W4A16 checkpoint in the layout of compressed-tensors. Needs NumPy.

    round_to_w4a16.py FOLDER NEW_FOLDER

Each weight goes to its nearest code, with no calibration. That is as fast to run as any such checkpoint.
"""

import json
import shutil
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

GROUP = 64  # divides the widths of SmolLM2, where 128 does not
Tensor = tuple[str, NDArray[Any]]  # its type in safetensors, and its values

WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": True}
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
    "ignore": ["lm_head"],
}


def read_bfloat16(path: Path) -> dict[str, NDArray[np.uint16]]:
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    if any(entry["dtype"] != "BF16" for entry in entries.values()):
        raise SystemExit(f"{path} must hold only bfloat16")
    body = np.frombuffer(data, np.uint8, offset=start)
    return {
        name: body[slice(*entry["data_offsets"])].view("<u2").reshape(entry["shape"])
        for name, entry in entries.items()
    }


def widen(halves: NDArray[Any]) -> NDArray[np.float32]:
    return (halves.astype(np.uint32) << np.uint32(16)).view(np.float32)


def round_matrix(halves: NDArray[np.uint16]) -> dict[str, Tensor]:
    groups = widen(halves).reshape(len(halves), -1, GROUP)
    steps = np.maximum(np.abs(groups).max(axis=-1) / 7.5, 1e-20).astype(np.float32)
    scales = (steps.view(np.uint32) >> 16).astype("<u2")
    codes = np.clip(np.rint(groups / widen(scales)[..., None]) + 8, 0, 15).astype(np.uint8)
    pairs = codes.reshape(len(halves), -1, 2)
    return {
        "weight_packed": ("I32", (pairs[..., 0] | pairs[..., 1] << 4).view("<i4")),
        "weight_scale": ("BF16", scales),
        "weight_shape": ("I64", np.array(halves.shape, "<i8")),
    }


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    entries, end = {}, 0
    for name, (dtype, values) in tensors.items():
        entries[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": (end, end + values.nbytes)}
        end += values.nbytes
    header = json.dumps(entries).encode()
    body = b"".join(values.tobytes() for _, values in tensors.values())
    path.write_bytes(struct.pack("<Q", len(header)) + header + body)


def main(source: Path, target: Path) -> None:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": QUANTIZATION}
    (target / "config.json").write_text(json.dumps(config))
    tensors: dict[str, Tensor] = {}
    for name, halves in read_bfloat16(source / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            tensors |= {name.replace("weight", part): each for part, each in round_matrix(halves).items()}
        else:
            tensors[name] = ("BF16", halves)
    write_tensors(target / "model.safetensors", tensors)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
