"""A small seeded checkpoint in each quantized format.

Nothing here packs or unpacks: codes, zeros and scales are random bits in each format's shapes. What they
stand for is left to the format's own library, in make_quantized_golden.py.
"""

import json
import math
import struct
from dataclasses import dataclass

import numpy as np

import family_models
from checkpoints import encode, uniform
from family_models import shape
from tiny_tokenizer import write_tokenizer

INTEGERS = {"I8": "<i1", "F8_E4M3": "<u1", "I32": "<u4", "I64": "<i8"}


@dataclass(frozen=True)
class Model:
    config: dict
    quantization: dict
    dtype: str = "BF16"  # of scales, and of what is not quantized
    left_alone: tuple = ("lm_head",)

    def quantizes(self, module):
        return not module.endswith(("norm", "embed_tokens", ".gate", *self.left_alone))


def compressed(layout, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": {"dynamic": False, **weights}, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "sparsity_config": {},
    }


def gptq(group_size, **others):
    return {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": False, **others}


# Three shards cut through its groups of 128, both in the heads and in the MLP.
LLAMA = shape("LlamaForCausalLM", "llama", 128, 4, 2, 384, head_dim=64)
# No slice of it is a whole number of packed words.
ODD_LLAMA = shape("LlamaForCausalLM", "llama", 100, 5, 5, 173)
BY_CHANNEL = {"num_bits": 8, "strategy": "channel"}
BY_TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}

MODELS = {
    "gptq": Model(LLAMA, gptq(128, desc_act=False), "F16"),
    "gptq-act-order": Model(
        shape("Qwen2ForCausalLM", "qwen2", 192, 4, 2, 320, vocab_size=288),
        gptq(64, desc_act=True, lm_head=True), "F16", left_alone=(),
    ),
    "gptq-experts": Model(
        shape("MixtralForCausalLM", "mixtral", 96, 3, 1, 192, layers=1, num_local_experts=3),
        gptq(32, desc_act=True), "F16",
    ),
    "awq": Model(
        shape("Phi3ForCausalLM", "phi3", 192, 16, 4, 320),
        {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}, "F16",
    ),
    "fp8-tensor": Model(
        ODD_LLAMA, {"quant_method": "fp8", "activation_scheme": "static"},
        left_alone=("lm_head", "1.self_attn.k_proj"),
    ),
    "fp8-block": Model(
        shape(
            "Qwen3MoeForCausalLM", "qwen3_moe", 192, 4, 2, 999, head_dim=48, moe_intermediate_size=192,
            num_experts=3, num_experts_per_tok=2, layers=1,
        ),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [96, 96]},
    ),
    "fp8-channel": Model(
        LLAMA,
        compressed("float-quantized", BY_TOKEN | {"type": "float"}, type="float", **BY_CHANNEL),
    ),
    "w8a8": Model(ODD_LLAMA, compressed("int-quantized", BY_TOKEN, type="int", **BY_CHANNEL)),
    "w4a16": Model(
        LLAMA, compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=128)
    ),
    "w4a16-act-order": Model(
        shape("LlamaForCausalLM", "llama", 96, 8, 1, 160, head_dim=12),
        compressed(
            "pack-quantized", type="int", num_bits=4, strategy="group", group_size=32, symmetric=False,
            actorder="group",
        ),
        "F32",
    ),
}  # fmt: skip


def random_bytes(name, sizes, digits=16):
    """Each half of a byte is below `digits`."""
    halves = uniform(name, (*sizes, 2), 0, digits).astype(np.uint8)
    return halves[..., 0] | halves[..., 1] << 4


def random_words(name, *sizes, digits=16):
    return "I32", random_bytes(name, (*sizes, 4), digits).view("<u4")[..., 0]


def random_fp8(name, sizes):
    codes = random_bytes(name, sizes)
    return "F8_E4M3", np.where(codes & 0x7F == 0x7F, 0, codes)


def random_scales(name, sizes, dtype, spread, inputs):
    """For codes of this standard deviation."""
    return dtype, uniform(name, sizes, 0.6, 1.8) / np.float32(spread * math.sqrt(inputs))


def group_index(module, inputs, size, shuffled):
    """Projections of the same input share an order, as they do when it comes from their activations."""
    block, _, leaf = module.rpartition(".")
    source = leaf if leaf in ("o_proj", "down_proj", "w2") else "input"
    order = np.argsort(uniform(f"{block} {source}", (inputs,), 0, 1), kind="stable")
    return "I32", (order if shuffled else np.arange(inputs)) // size


def module_tensors(model, module, outputs, inputs):
    """By their names within the module: the safetensors dtype and the values."""
    method = model.quantization
    weights = method.get("config_groups", {}).get("group_0", {}).get("weights", method)
    size = weights.get("group_size", inputs)
    groups = inputs // size

    def scales(*sizes, spread, dtype=model.dtype):
        return random_scales(f"{module} scales", sizes, dtype, spread, inputs)

    if method["quant_method"] == "gptq":
        return {
            "qweight": random_words(module, inputs // 8, outputs),
            # A stored 15 wraps to 0. AutoGPTQ's class for act-order omits that, and never writes one.
            "qzeros": random_words(f"{module} zeros", groups, outputs // 8, digits=16 - method["desc_act"]),
            "scales": scales(groups, outputs, spread=6.5),
            "g_idx": group_index(module, inputs, size, method["desc_act"]),
            "bias": ("F16", np.zeros(outputs, np.float32)),
        }
    if method["quant_method"] == "awq":
        return {
            "qweight": random_words(module, inputs, outputs // 8),
            "qzeros": random_words(f"{module} zeros", groups, outputs // 8),
            "scales": scales(groups, outputs, spread=6.5),
        }
    if block := method.get("weight_block_size"):
        return {
            "weight": random_fp8(module, (outputs, inputs)),
            "weight_scale_inv": scales(outputs // block[0], inputs // block[1], spread=100, dtype="F32"),
        }
    if method["quant_method"] == "fp8":
        return {
            "weight": random_fp8(module, (outputs, inputs)),
            "weight_scale": scales(spread=100, dtype="F32"),
            "input_scale": ("F32", np.array(0.05, np.float32)),
        }
    if weights["type"] == "float":
        return {
            "weight": random_fp8(module, (outputs, inputs)),
            "weight_scale": scales(outputs, 1, spread=100),
        }
    if weights["num_bits"] == 8:
        codes = random_bytes(module, (outputs, inputs)).view(np.int8)
        return {"weight": ("I8", codes), "weight_scale": scales(outputs, 1, spread=74)}
    tensors = {
        "weight_packed": random_words(module, outputs, inputs // 8),
        "weight_scale": scales(outputs, groups, spread=5.5),
        "weight_shape": ("I64", np.array([outputs, inputs])),
    }
    if weights.get("actorder"):
        tensors["weight_zero_point"] = random_words(f"{module} zeros", math.ceil(outputs / 8), groups)
        tensors["weight_g_idx"] = group_index(module, inputs, size, shuffled=True)
    return tensors


def random_tensors(model):
    tensors = {}
    for name, values in family_models.random_tensors(model.config).items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and model.quantizes(module):
            parts = module_tensors(model, module, *values.shape)
            tensors = {f"{module}.{part}": tensor for part, tensor in parts.items()} | tensors
        else:
            tensors[name] = (model.dtype, values)
    return tensors


def write_model(folder, model, tensors=None):
    header, data = {}, b""
    for name, (dtype, values) in (tensors or random_tensors(model)).items():
        stored = values.astype(INTEGERS[dtype]).tobytes() if dtype in INTEGERS else encode(values, dtype)
        offsets = [len(data), len(data) + len(stored)]
        header[name] = {"dtype": dtype, "shape": list(values.shape), "data_offsets": offsets}
        data += stored
    text = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(
        json.dumps(model.config | {"quantization_config": model.quantization})
    )
    write_tokenizer(folder, False)
    return folder
