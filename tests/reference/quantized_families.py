"""Models of large_families.py, quantized as their published checkpoints are.

As in quantized_models.py, codes and scales are random, and make_quantized_golden.py has a library read them.
"""

import math
import re

import numpy as np

import large_families
import quantized_models
from large_families import CONFIGS
from quantized_models import Model, compressed, modelopt, random_fp8, random_scales

# NVFP4 needs widths that are multiples of 16, and Kimi's groups multiples of 32.
WIDER = {
    "nemotron-h-nvfp4": {56: 64, 72: 80, 136: 144},
    "kimi-k2.5-int4": {56: 64, 72: 96},
    "llama4-nvfp4": {56: 64, 72: 80, 144: 160},
}
NOT_EXPERTS = ["lm_head", "*self_attn*", "*shared_expert*", "*layers.[02].feed_forward*", "*router"]
BLOCK = 32

# Each model's family, its quantization config, and an expression for the names of its quantized matrices.
FAMILIES = {
    "gpt-oss-mxfp4": (
        "gpt-oss",
        {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head",
            ],
        },
        r"experts\.\w+_proj$",
    ),
    # Its last blocks are partial, and the ranges of in_proj_qkv begin within blocks.
    "qwen3.5-moe-fp8": (
        "qwen3.5-moe",
        {
            "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": [
                "lm_head",
                *(
                    f"model.language_model.layers.{layer}.{module}"
                    for layer in range(4)
                    for module in ("linear_attn.in_proj_a", "linear_attn.in_proj_b", "mlp.shared_expert_gate")
                ),
            ],
        },
        r"language_model.*(_proj|in_proj_qkv|in_proj_z)\.weight",
    ),
    "nemotron-h-nvfp4": (
        "nemotron-h",
        modelopt("NVFP4", ignore=["lm_head", "backbone.layers.3*", "*latent_proj"]),
        r"\.(in|out|up|down)_proj\.weight",
    ),
    # Even the matrices that make each head's keys and values are quantized.
    "deepseek-v3-fp8": (
        "deepseek-v3",
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]},
        r"_proj(_with_mqa)?\.weight",
    ),
    "kimi-k2.5-int4": (
        "kimi-k2.5",
        compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=32) | {
            "ignore": [
                "lm_head", "re:.*self_attn.*", "re:.*shared_experts.*",
                r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
            ],
        },
        r"\.experts\.\d",
    ),
    # Its experts are in MXFP4, and its groups of heads begin within a block of wo_a.
    "deepseek-v4-e8m0": (
        "deepseek-v4",
        {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [64, 64]},
        r"(\.w[123]|attn\.wkv|\.w[qo]_[ab])\.weight",
    ),
    # ModelOpt stacks the experts of these two. gpt-oss's down projection is square, so its shape does not
    # show that it is transposed.
    "llama4-nvfp4": ("llama4", modelopt("NVFP4", ignore=NOT_EXPERTS), r"experts\.\w+_proj$"),
    "gpt-oss-modelopt": ("gpt-oss", modelopt("FP8", ignore=NOT_EXPERTS), r"experts\.\w+_proj$"),
}  # fmt: skip


def widened(config, wider):
    """`wider` replaces sizes, also in the text model's own config."""
    config = {
        key: wider.get(value, value) if key.endswith("_size") else value for key, value in config.items()
    }
    return config | (
        {"text_config": widened(config["text_config"], wider)} if "text_config" in config else {}
    )


def model_of(name):
    family, quantization, _ = FAMILIES[name]
    experts = {"expert_dtype": "fp4"} if name.endswith("e8m0") else {}
    return Model(widened(CONFIGS[family], WIDER.get(name, {})) | experts, quantization)


def shapes(name):
    """Of its tensors as floats."""
    wider = WIDER.get(name, {})
    return {
        tensor: tuple(wider.get(size, size) for size in values.shape)
        for tensor, values in large_families.saved_tensors(FAMILIES[name][0]).items()
    }


def is_quantized(name, tensor):
    return re.search(FAMILIES[name][2], tensor)


def mxfp4_experts(tensor, experts, inputs, outputs):
    """The gate and up projections are large enough that gpt-oss's clamps act."""
    (_, codes), (_, scales) = quantized_models.mx_tensors(tensor, experts * outputs, inputs, 4)
    scales = scales.astype(int) + (2 if "gate_up" in tensor else -4)
    return {
        f"{tensor}_blocks": ("U8", codes.reshape(experts, outputs, -1, 16)),
        f"{tensor}_scales": ("U8", scales.reshape(experts, outputs, -1)),
    }


def modelopt_experts(algorithm, tensor, experts, inputs, outputs):
    """ModelOpt makes one matrix of all experts, and saves each one's part of it transposed."""
    parts = quantized_models.modelopt_tensors({"quant_algo": algorithm}, tensor, experts * outputs, inputs)
    if algorithm == "FP8":  # so that gpt-oss's clamps act
        gain = np.float32(4 if "gate_up" in tensor else 1 / 16)
        parts["weight_scale"] = ("F32", np.asarray(parts["weight_scale"][1] * gain))
    return {
        tensor if leaf == "weight" else f"{tensor}_{leaf}": (
            dtype,
            values.reshape(experts, outputs, -1).swapaxes(1, 2).copy() if values.ndim == 2 else values,
        )
        for leaf, (dtype, values) in parts.items()
    }


def quantized_tensors(name, tensor, sizes):
    if name.endswith("mxfp4"):
        return mxfp4_experts(tensor, *sizes)
    if len(sizes) == 3:
        return modelopt_experts(FAMILIES[name][1]["quant_algo"], tensor, *sizes)
    module = tensor.removesuffix(".weight")
    if name.endswith("fp8"):
        blocks = tuple(math.ceil(size / BLOCK) for size in sizes)
        scales = random_scales(f"{module} scales", blocks, "BF16", 100, sizes[1])
        return {tensor: random_fp8(module, sizes), f"{tensor}_scale_inv": scales}
    if name.endswith(("int4", "e8m0")):
        parts = quantized_models.module_tensors(model_of(name), module, *sizes)
        return {f"{module}.{leaf}": part for leaf, part in parts.items()}
    parts = quantized_models.modelopt_tensors(FAMILIES[name][1], module, *sizes)
    if module.endswith("down_proj"):  # the activation before it squares
        parts["weight_scale_2"] = ("F32", np.asarray(parts["weight_scale_2"][1] / 4))
    return {f"{module}.{leaf}": part for leaf, part in parts.items()}


def random_tensors(name):
    tensors = {}
    for tensor, sizes in shapes(name).items():
        if is_quantized(name, tensor):
            tensors |= quantized_tensors(name, tensor, sizes)
        else:
            values = large_families.random_tensor(FAMILIES[name][0], tensor, sizes)
            tensors[tensor] = ("I64" if values.dtype == np.int64 else "BF16", values)
    return tensors


def write_model(folder, name, tensors=None):
    return quantized_models.write_model(folder, model_of(name), tensors or random_tensors(name))
