"""Writes LoRA adapters of random bfloat16 values for every linear layer of a Llama, in PEFT's layout."""

import json
import math
import random
import struct
from pathlib import Path
from typing import Any

RANK = 16
# The upper bytes of bfloat16 values from 0.002 to 0.03, of either sign.
SMALL = bytes((0x3B, 0x3C, 0xBB, 0xBC)[byte % 4] for byte in range(256))


def linear_layers(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Each one's outputs and inputs."""
    hidden, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_size, config.get("num_key_value_heads", heads) * head_size
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }


def write_adapter(folder: Path, config: dict[str, Any], seed: int) -> Path:
    entries, size = {}, 0
    for layer in range(config["num_hidden_layers"]):
        for module, (outputs, inputs) in linear_layers(config).items():
            for matrix, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{matrix}.weight"
                start, size = size, size + 2 * math.prod(shape)
                entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, size)}
    values = bytearray(random.Random(seed).randbytes(size))
    values[1::2] = values[1::2].translate(SMALL)
    header = json.dumps(entries).encode()
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + values)
    options = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(options))
    return folder
