"""A small seeded checkpoint in each quantized format.

Nothing here packs or unpacks: codes, zeros and scales are random bits in each format's shapes. What they
stand for is left to the format's own library, in make_quantized_golden.py.
"""

import json
import math
import re
import struct
from dataclasses import dataclass

import numpy as np

import family_models
from checkpoints import encode, uniform
from family_models import shape
from tiny_tokenizer import write_tokenizer

INTEGERS = {"I8": "<i1", "U8": "<u1", "F8_E4M3": "<u1", "F8_E8M0": "<u1", "I32": "<u4", "I64": "<i8"}
INPUT_SCALE = ("F32", np.array(0.05, np.float32))


@dataclass(frozen=True)
class Model:
    config: dict
    quantization: dict
    dtype: str = "BF16"  # of scales, and of what is not quantized
    left_alone: tuple = ("lm_head",)
    own_file: bool = False  # the quantization config is in hf_quant_config.json

    def quantizes(self, module):
        return not module.endswith(("norm", "embed_tokens", ".gate", *self.left_alone))


def compressed(layout, inputs=None, targets=("Linear",), **weights):
    group = {"targets": list(targets), "weights": {"dynamic": False, **weights}, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "sparsity_config": {},
    }


def compressed_mix(*configs):
    groups = {
        f"group_{index}": config["config_groups"]["group_0"] | {"format": config["format"]}
        for index, config in enumerate(configs)
    }
    return configs[0] | {"format": "mixed-precision", "config_groups": groups}


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **others}


def bitsandbytes(nested):
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": nested,
    }


def gptq(group_size, **others):
    return {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": False, **others}


# Three shards cut through its groups of 128, both in the heads and in the MLP.
LLAMA = shape("LlamaForCausalLM", "llama", 128, 4, 2, 384, head_dim=64)
# No slice of it is a whole number of packed words.
ODD_LLAMA = shape("LlamaForCausalLM", "llama", 100, 5, 5, 173)
BY_CHANNEL = {"num_bits": 8, "strategy": "channel"}
BY_TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
MIXTURE = shape(
    "Qwen3MoeForCausalLM", "qwen3_moe", 128, 4, 2, 999, head_dim=32, moe_intermediate_size=192, num_experts=3,
    num_experts_per_tok=2, layers=1,
)  # fmt: skip
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
MIXED_LAYERS = {
    "model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    "model.layers.0.self_attn.o_proj": {"quant_algo": "MXFP8"},
    **{f"model.layers.0.self_attn.{part}_proj": {"quant_algo": "FP8"} for part in "qkv"},
    "lm_head": {"quant_algo": "NVFP4", "group_size": 16},
}
NF4_VALUES = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023,
    1.0,
], np.float32)  # fmt: skip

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
    "gptq-8-bits": Model(LLAMA, gptq(128, bits=8, desc_act=False), "F16"),
    # As Devstral 2 has it.
    "fp8-static": Model(
        LLAMA, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    # As DeepSeek V4 has it: E8M0 scales for blocks, and experts in MXFP4.
    "fp8-e8m0": Model(
        MIXTURE | {"expert_dtype": "fp4"},
        {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [64, 64]},
    ),
    # Its widths are odd numbers of groups, and three shards cut through groups in the heads.
    "modelopt-nvfp4": Model(
        shape("Qwen2ForCausalLM", "qwen2", 112, 6, 6, 176, head_dim=24),
        modelopt("NVFP4", group_size=16, exclude_modules=["lm_head", "model.layers.1.self_attn*"]),
        left_alone=("lm_head", *(f"1.self_attn.{part}_proj" for part in "qkvo")), own_file=True,
    ),
    "modelopt-mixed": Model(
        MIXTURE, modelopt("MIXED_PRECISION", quantized_layers=MIXED_LAYERS), left_alone=(),
    ),
    "compressed-fp4": Model(
        MIXTURE,
        compressed_mix(
            compressed("mxfp4-pack-quantized", targets=["re:.*experts"], num_bits=4, **MX),
            compressed("mxfp8-quantized", targets=["re:.*o_proj$"], num_bits=8, **MX),
            compressed("nvfp4-pack-quantized", NVFP4 | {"dynamic": "local"}, **NVFP4),
        ),
    ),
    "nf4": Model(LLAMA, bitsandbytes(nested=False)),
    # Its blocks of 64 run on from one row into the next.
    "nf4-nested": Model(shape("LlamaForCausalLM", "llama", 96, 4, 2, 416), bitsandbytes(nested=True)),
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


def random_exponents(name, sizes, dtype, spread, inputs):
    """E8M0, for codes of this standard deviation."""
    middle = 127 - round(math.log2(spread * math.sqrt(inputs)))
    return dtype, uniform(f"{name} scales", sizes, middle - 1, middle + 2).astype(np.uint8)


def mx_tensors(module, outputs, inputs, bits):
    """The codes and their scales."""
    sizes = (outputs, inputs * bits // 8)
    codes = ("U8", random_bytes(module, sizes)) if bits == 4 else random_fp8(module, sizes)
    return codes, random_exponents(module, (outputs, inputs // 32), "U8", 3 if bits == 4 else 100, inputs)


def nvfp4_tensors(module, outputs, inputs):
    """The codes, scales from 64 to 448, and the factor that they need."""
    scales = uniform(f"{module} scales", (outputs, inputs // 16), 104, 127).astype(np.uint8)
    factor = random_scales(f"{module} factor", (), "F32", 3 * 240, inputs)[1]
    return ("U8", random_bytes(module, (outputs, inputs // 2))), ("F8_E4M3", scales), np.asarray(factor)


def modelopt_algorithm(method, module):
    named = (entry for name, entry in method.get("quantized_layers", {}).items() if module.startswith(name))
    return next(named, method)["quant_algo"]


def modelopt_tensors(method, module, outputs, inputs):
    algorithm = modelopt_algorithm(method, module)
    if algorithm == "MXFP8":
        return dict(zip(("weight", "weight_scale"), mx_tensors(module, outputs, inputs, 8), strict=True))
    if algorithm.endswith("NVFP4"):
        codes, scales, factor = nvfp4_tensors(module, outputs, inputs)
        return {
            "weight": codes,
            "weight_scale": scales,
            "weight_scale_2": ("F32", factor),
            "input_scale": INPUT_SCALE,
        }
    scale = random_scales(f"{module} scales", (), "F32", 100, inputs)
    return {
        "weight": random_fp8(module, (outputs, inputs)),
        "weight_scale": scale,
        "input_scale": INPUT_SCALE,
    }


def compressed_group(method, module):
    """The first whose expression matches, or else the last."""
    groups = list(method["config_groups"].values())
    return next(
        (each for each in groups[:-1] if re.match(each["targets"][0].removeprefix("re:"), module)), groups[-1]
    )


def compressed_float_tensors(weights, module, outputs, inputs):
    if weights["group_size"] == 32:
        codes, scales = mx_tensors(module, outputs, inputs, weights["num_bits"])
        return {"weight_packed" if weights["num_bits"] == 4 else "weight": codes, "weight_scale": scales}
    codes, scales, factor = nvfp4_tensors(module, outputs, inputs)
    return {
        "weight_packed": codes,
        "weight_scale": scales,
        "weight_global_scale": ("F32", 1 / factor.reshape(1)),
        "input_global_scale": ("F32", np.ones(1, np.float32)),
    }


def nf4_tensors(method, module, outputs, inputs):
    blocks = outputs * inputs // 64
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [outputs, inputs]}
    tensors = {
        "weight": ("U8", random_bytes(module, (outputs * inputs // 2, 1))),
        "weight.absmax": random_scales(f"{module} scales", (blocks,), "F32", 0.53, inputs),
        "weight.quant_map": ("F32", NF4_VALUES),
    }
    if method["bnb_4bit_use_double_quant"]:
        state |= {
            "nested_blocksize": 256,
            "nested_dtype": "float32",
            "nested_offset": 2.2 / math.sqrt(inputs),
        }
        tensors |= {
            "weight.absmax": ("U8", random_bytes(f"{module} scales", (blocks,))),
            "weight.nested_absmax": random_scales(
                f"{module} nested", (math.ceil(blocks / 256),), "F32", 2, inputs
            ),
            "weight.nested_quant_map": ("F32", uniform(f"{module} map", (256,), -1, 1)),
        }
    text = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return tensors | {"weight.quant_state.bitsandbytes__nf4": ("U8", text)}


def e8m0_tensors(method, module, outputs, inputs):
    if ".experts." in module:
        (_, codes), (_, scales) = mx_tensors(module, outputs, inputs, 4)
        return {"weight": ("I8", codes.view(np.int8)), "scale": ("F8_E8M0", scales)}
    rows, columns = method["weight_block_size"]
    blocks = (math.ceil(outputs / rows), math.ceil(inputs / columns))
    scales = random_exponents(module, blocks, "F8_E8M0", 100, inputs)
    return {"weight": random_fp8(module, (outputs, inputs)), "scale": scales}


def module_tensors(model, module, outputs, inputs):
    """By their names within the module: the safetensors dtype and the values."""
    method = model.quantization
    weights = compressed_group(method, module)["weights"] if "config_groups" in method else method
    if method["quant_method"] == "modelopt":
        return modelopt_tensors(method, module, outputs, inputs)
    if method["quant_method"] == "bitsandbytes":
        return nf4_tensors(method, module, outputs, inputs)
    if method.get("scale_fmt") == "ue8m0":
        return e8m0_tensors(method, module, outputs, inputs)
    if weights.get("type") == "float" and "group_size" in weights:
        return compressed_float_tensors(weights, module, outputs, inputs)
    size = weights.get("group_size", inputs)
    groups = inputs // size

    def scales(*sizes, spread, dtype=model.dtype):
        return random_scales(f"{module} scales", sizes, dtype, spread, inputs)

    if method["quant_method"] == "gptq":
        packed = 32 // method["bits"]
        return {
            "qweight": random_words(module, inputs // packed, outputs),
            # A stored 15 wraps to 0. AutoGPTQ's class for act-order omits that, and never writes one.
            "qzeros": random_words(
                f"{module} zeros", groups, outputs // packed, digits=16 - method["desc_act"]
            ),
            "scales": scales(groups, outputs, spread=6.5 * 2 ** (method["bits"] - 4)),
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
        by_transformers = "weight_block_size" in method
        return {
            "weight": random_fp8(module, (outputs, inputs)),
            "weight_scale_inv" if by_transformers else "weight_scale": scales(
                spread=100, dtype="BF16" if by_transformers else "F32"
            ),
            "activation_scale" if by_transformers else "input_scale": INPUT_SCALE,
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
    header, data = {}, bytearray()
    for name, (dtype, values) in (tensors or random_tensors(model)).items():
        stored = values.astype(INTEGERS[dtype]).tobytes() if dtype in INTEGERS else encode(values, dtype)
        offsets = [len(data), len(data) + len(stored)]
        header[name] = {"dtype": dtype, "shape": list(values.shape), "data_offsets": offsets}
        data += stored
    text = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = model.config | {"quantization_config": model.quantization}
    if model.own_file:
        keys = {
            key: value for key, value in config.pop("quantization_config").items() if key != "quant_method"
        }
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": keys}))
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, False)
    return folder
