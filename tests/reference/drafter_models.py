"""Small seeded models that draft, each with its target: EAGLE-3 in both layouts, and MTP layers."""

import json
import re
from pathlib import Path

import numpy as np

import large_families
import tiny_models
from checkpoints import uniform, write_weights
from tiny_models import Recipe, llama_config

GOLDEN = Path(__file__).parent / "golden/drafters.jsonl"
PROMPT = uniform("drafted prompt", (37,), 0, 256).astype(int).tolist()
NEW_TOKENS, DEPTH, TOP_TOKENS = 12, 3, 5  # as in run_drafter.c

HIDDEN, VOCABULARY = 132, 331
TARGET = llama_config(HIDDEN, 4, 72, VOCABULARY, num_hidden_layers=8, num_key_value_heads=1, head_dim=16)
LAYER = llama_config(HIDDEN, 6, 200, VOCABULARY, num_hidden_layers=1, num_key_value_heads=2, head_dim=32)
LAYER |= {"rope_theta": 500.0}


def speculators_config(layer, **others):
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
    return {
        "architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3", "default_proposal_method": "greedy", "proposal_methods": [proposal],
            "verifier": {"architectures": ["LlamaForCausalLM"], "name_or_path": None},
        },
        "transformer_layer_config": {key: value for key, value in layer.items() if key != "architectures"},
        **others,
    }  # fmt: skip


EAGLES = {
    "eagle3-original": LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 150},
    "eagle3-speculators": speculators_config(
        LAYER, draft_vocab_size=90, norm_before_residual=True, norm_before_fc=True,
        eagle_aux_hidden_state_layer_ids=[6, 1],
    ),
    "eagle3-qwen3": speculators_config(
        LAYER | {"model_type": "qwen3", "num_hidden_layers": 2}, draft_vocab_size=VOCABULARY,
        norm_before_residual=False, fc_norm=True, norm_output=True,
        eagle_aux_hidden_state_layer_ids=[0, 4, 7],
    ),
}  # fmt: skip
MTPS = ("deepseek-v3", "deepseek-v3.2", "glm4-moe", "glm-5", "qwen3-next", "qwen3.5", "qwen3.5-moe")
MTPS += (V4 := "deepseek-v4",)
# Twice as wide as its family's model, so that two shards each keep a part of every stream.
V4_CONFIG = large_families.CONFIGS[V4] | {"hidden_size": 128}


def taps_of(config):
    return config.get("eagle_aux_hidden_state_layer_ids", [2, 4, 5])


def eagle_tensors(name):
    """Under the names of the speculators library. The original layout has no embedding of its own."""
    config = EAGLES[name]
    layer = config.get("transformer_layer_config", config)
    taps = len(taps_of(config))
    shapes = {key.removeprefix("model."): sizes for key, sizes in tiny_models.tensor_shapes(layer).items()}
    shapes |= {key: (shapes[key][0], 2 * HIDDEN) for key in shapes if re.search(r"\.0\..*[qkv]_proj", key)}
    shapes |= {"layers.0.hidden_norm.weight": (HIDDEN,), "fc.weight": (HIDDEN, taps * HIDDEN)}
    shapes["lm_head.weight"] = (config["draft_vocab_size"], HIDDEN)
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (taps * HIDDEN,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{tap}.weight": (HIDDEN,) for tap in range(taps)}
    if layer["model_type"] == "qwen3":
        shapes |= {f"layers.{i}.self_attn.{part}_norm.weight": (32,) for i in range(2) for part in "qk"}
    if layer is config:
        del shapes["embed_tokens.weight"]
    tensors = {key: tiny_models.random_tensor(f"{name}.{key}", sizes) for key, sizes in shapes.items()}
    if config["draft_vocab_size"] < VOCABULARY:
        tokens = np.sort(np.argsort(uniform(name, (VOCABULARY,), 0, 1))[: config["draft_vocab_size"]])
        tensors["d2t"] = (tokens - np.arange(len(tokens))).astype(np.int64)
    return tensors


def write_eagle(folder, name, tensors=None):
    tensors = tensors or eagle_tensors(name)
    if "transformer_layer_config" not in EAGLES[name]:
        tensors = {key.replace("layers.0.", "midlayer."): values for key, values in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(EAGLES[name]))
    write_weights(folder, tensors, "BF16")
    return folder


def mtp_names(name, tensors):
    """The start of the names in the model's last layer and in its MTP layer, and the MTP's other modules."""
    config = large_families.CONFIGS[name]
    layers = config.get("text_config", config)["num_hidden_layers"]
    last = next(match[0] for key in tensors if (match := re.match(rf".*layers\.{layers - 1}\.", key)))
    if name.startswith("qwen"):
        modules = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        return last, "mtp.layers.0.", [f"mtp.{module}.weight" for module in modules]
    own = f"model.layers.{layers}."
    return (
        last,
        own,
        [f"{own}{module}.weight" for module in ("enorm", "hnorm", "eh_proj", "shared_head.norm")],
    )


def mtp_tensors(name):
    tensors = large_families.published_tensors(name)
    last, own, modules = mtp_names(name, tensors)
    hidden = len(tensors[f"{last}input_layernorm.weight"])
    shapes = {key.replace(last, own): values.shape for key, values in tensors.items() if key.startswith(last)}
    shapes |= dict(zip(modules, [(hidden,), (hidden,), (hidden, 2 * hidden), (hidden,)], strict=True))
    return tensors | {key: large_families.random_tensor(name, key, sizes) for key, sizes in shapes.items()}


def v4_tensors():
    """Its MTP layer is like the last one, but attends to a window alone. It merges the streams by itself."""
    shapes = {key: list(values.shape) for key, values in large_families.published_tensors(V4).items()}
    for key, sizes in shapes.items():
        # The stream is what these write, and what all others read.
        axis = 0 if re.search(r"wo_b|w2", key) else -1
        sizes[axis] *= 2 if sizes[axis] in (64, 4 * 64) else 1
    shapes |= {
        key.replace("layers.3.", "mtp.0."): sizes
        for key, sizes in shapes.items()
        if key.startswith("layers.3.") and not re.search("compressor|indexer", key)
    }
    shapes |= {f"mtp.0.{key}": sizes for key, sizes in shapes.items() if key.startswith("hc_head")}
    shapes |= {f"mtp.0.{module}.weight": [128] for module in ("enorm", "hnorm", "norm")}
    shapes |= {f"mtp.0.{module}.weight": [128, 128] for module in ("e_proj", "h_proj")}
    return {key: large_families.random_tensor(V4, key, sizes) for key, sizes in shapes.items()}


def write_pair(folder, name):
    """Returns the target's folder, and the --speculative-config that gives it its drafter."""
    if name == V4:
        return tiny_models.write_model(folder, Recipe(V4_CONFIG, "BF16"), v4_tensors()), {"method": "mtp"}
    if name in MTPS:
        return large_families.write_model(folder, name, tensors=mtp_tensors(name)), {"method": "mtp"}
    target = tiny_models.write_model(folder / "target", Recipe(TARGET, "BF16"))
    return target, {"model": str(write_eagle(folder / "drafter", name))}
