"""Seeded LoRA adapters for the small models.

PEFT decides each one's adapter_config.json and its tensors' names and shapes; make_lora_golden.py keeps them
in golden/lora.json. The values are seeded, so the folders are made again here without PyTorch.
"""

import functools
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import family_models
import large_families
import pooling_models
import quantized_models
import tiny_models
from checkpoints import encode, header, uniform

SAVED = Path(__file__).parent / "golden/lora.json"
PREFIX = "base_model.model."
NEW_TOKENS = 4
TEXTS = pooling_models.TEXTS[0:3:2]
PROMPTS = [prompt for prompt in tiny_models.token_prompts() if len(prompt) in (1, 17, 33)]

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEAR = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
VOCABULARY = ["embed_tokens", "lm_head"]


@dataclass(frozen=True)
class Adapter:
    base: str
    options: dict = field(default_factory=dict)  # of peft.LoraConfig
    dtype: str = "F32"
    trains_base: bool = False  # the saved copy of an adapted embedding or head is not the base's
    task: str = "CAUSAL_LM"
    labels: int = 0  # of a classifier that is not the base's


def lora(targets, **others):
    return {"target_modules": targets, "r": 5, "lora_alpha": 10, **others}


ADAPTERS = {
    "plain": Adapter("grouped", lora("all-linear", r=16, lora_alpha=16), "BF16"),
    "patterns": Adapter(
        "grouped",
        lora(
            ["q_proj", "v_proj", "up_proj", "down_proj"], use_rslora=True, lora_alpha=4,
            rank_pattern={r"^model\.layers\.0\.self_attn\.v_proj": 1, "1.mlp.(up|down)_proj": 9, "proj": 2},
            alpha_pattern={"q_proj": 7, "1.self_attn.q_proj": 1},
        ),
    ),
    "dora": Adapter("grouped", lora(LINEAR + VOCABULARY, use_dora=True), "BF16"),
    "vocabulary": Adapter("grouped", lora([*VOCABULARY, "layers.1.self_attn.k_proj"])),
    "saved-head": Adapter("grouped", lora(["o_proj"], layers_to_transform=[1], modules_to_save=["lm_head"])),
    "trained-tie": Adapter("grouped", lora(["embed_tokens"]), trains_base=True),
    "saved-both": Adapter("newer", lora("all-linear", modules_to_save=VOCABULARY), "F16"),
    "trained-head": Adapter("newer", lora(["lm_head", "down_proj"], use_dora=True), trains_base=True),
    "phi3": Adapter("phi3-short", lora("all-linear")),
    "phi3-dora": Adapter("phi3-short", lora("all-linear", use_dora=True, rank_pattern={"qkv_proj": 7})),
    "gpt2": Adapter("gpt2", lora(["c_attn"], fan_in_fan_out=True)),
    "gpt2-dora": Adapter(
        "gpt2", lora(["c_attn", "c_proj", "c_fc", "wte"], fan_in_fan_out=True, use_dora=True),
    ),
    "gemma3": Adapter("gemma3-vision", lora(["embed_tokens", "q_proj", "o_proj", "down_proj"])),
    # Its saved projections interleave what the shards keep apart.
    "qwen3-next": Adapter(
        "qwen3-next", lora([*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"], use_dora=True),
    ),
    "gemma4": Adapter("gemma4", lora([*ATTENTION, "down_proj"])),
    "deepseek-v3": Adapter(
        "deepseek-v3", lora(["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"], use_dora=True),
    ),
    "glm-5": Adapter("glm-5", lora(["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"])),
    "mixtral": Adapter("mixtral", lora(ATTENTION)),
    "quantized": Adapter("fp8-channel", lora("all-linear")),
    "quantized-dora": Adapter("fp8-channel", lora("all-linear", use_dora=True)),
    "score": Adapter("mistral-score", lora("all-linear"), task="SEQ_CLS"),
    "reward": Adapter("grouped", lora(ATTENTION), "BF16", task="SEQ_CLS", labels=1),
    "bert": Adapter("bert-pairs", lora(["query", "dense", "word_embeddings"], use_dora=True), task="SEQ_CLS"),
    "roberta": Adapter("roberta", lora(["query", "value"]), task="SEQ_CLS", labels=4),
    "tags": Adapter("distilbert-tokens", lora(["q_lin", "lin2"]), task="TOKEN_CLS"),
    "embedding": Adapter("qwen3-last", lora("all-linear"), task="FEATURE_EXTRACTION"),
}  # fmt: skip


def adapters_of(base):
    """Those that generate."""
    return [name for name, each in ADAPTERS.items() if (each.base, each.task) == (base, "CAUSAL_LM")]


def write_base(folder, base):
    if base in tiny_models.RECIPES:
        return tiny_models.write_model(folder, tiny_models.RECIPES[base])
    if base in large_families.CONFIGS:
        return large_families.write_model(folder, base)
    models = next(each for each in (family_models, quantized_models, pooling_models) if base in each.MODELS)
    return models.write_model(folder, models.MODELS[base])


def base_copy(base, name, shape):
    """What the base checkpoint holds for its embedding or head."""
    if base in tiny_models.RECIPES:
        recipe = tiny_models.RECIPES[base]
        tied = recipe.config["tie_word_embeddings"]
        values = tiny_models.random_tensor("model.embed_tokens.weight" if tied else name, shape)
    else:
        recipe = family_models.MODELS[base]
        name = name.replace("model.language_model.", "language_model.model.")
        values = family_models.random_tensor(name, shape, recipe.config["model_type"])
    return (values.view("<u4") & np.uint32(0xFFFF0000)).view("<f4") if recipe.dtype == "BF16" else values


def random_tensor(adapter_name, name, shape):
    adapter, seed = ADAPTERS[adapter_name], f"{adapter_name} {name}"
    if name.endswith("base_layer.weight") and not adapter.trains_base:
        return base_copy(adapter.base, name.removeprefix(PREFIX).replace("base_layer.", ""), shape)
    if name.endswith("lora_magnitude_vector"):
        return uniform(seed, shape, 0.8, 2.5)
    if len(shape) == 1:
        return uniform(seed, shape, -1, 1)
    gain = 0.2 if name.endswith(("lora_B.weight", "lora_embedding_B")) else 1 if "lora_" in name else 2.5
    bound = gain * math.sqrt(3 / shape[1])
    return uniform(seed, shape, -bound, bound)


@functools.cache
def saved_by_peft():
    return json.loads(SAVED.read_text())


def random_tensors(name, saved=None):
    shapes = (saved or saved_by_peft()[name])["shapes"]
    return {PREFIX + key: random_tensor(name, PREFIX + key, shape) for key, shape in shapes.items()}


def write_adapter(folder, name, saved=None, tensors=None, **changes):
    """`changes` are keys of adapter_config.json."""
    saved = saved or saved_by_peft()[name]
    tensors = random_tensors(name, saved) if tensors is None else tensors
    dtype = ADAPTERS[name].dtype
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(saved["config"] | changes))
    data = b"".join(encode(values, dtype) for values in tensors.values())
    shapes = {key: values.shape for key, values in tensors.items()}
    (folder / "adapter_model.safetensors").write_bytes(header(shapes, dtype) + data)
    return folder
