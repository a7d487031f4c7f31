"""A small seeded model of each family, named and laid out as its real checkpoints are.

Between them they use every RoPE type and both spellings of the config. Keys are left out on purpose, so that
a family's defaults count. Windows and caps are small enough to change the result.
"""

import math
from dataclasses import dataclass

import numpy as np

import tiny_models
from checkpoints import uniform
from tiny_models import CONTEXT, Recipe
from tiny_tokenizer import BOS, EOS

NEW_TOKENS = 8
VOCABULARY = 269


@dataclass(frozen=True)
class Model:
    config: dict
    dtype: str = "BF16"
    options: tuple = ()  # that the server needs to compute what the golden file holds
    shortest_prompt: int = 1
    stacked: bool = False  # all of a layer's experts are in two tensors

    def prompts(self):
        lengths = (1, 15, 33, 65, 300)
        return [
            prompt
            for prompt in tiny_models.token_prompts()
            if len(prompt) in lengths and len(prompt) >= self.shortest_prompt
        ]


def shape(architecture, model_type, hidden, heads, kv_heads, mlp, layers=2, **others):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
        **others,
    }


def long_rope(name, frequencies, **others):
    return {
        "short_factor": uniform(f"{name} short", (frequencies,), 1, 2).tolist(),
        "long_factor": uniform(f"{name} long", (frequencies,), 1, 9).tolist(),
        **others,
    }


GEMMA3_TEXT = shape(
    "Gemma3ForCausalLM", "gemma3_text", 72, 4, 2, 136, layers=3, head_dim=20, sliding_window=40,
    layer_types=["full_attention", "sliding_attention", "sliding_attention"], query_pre_attn_scalar=12,
    rope_parameters={
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 700.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
    },
)  # fmt: skip

MODELS = {
    "biased-llama": Model(
        shape(
            "LlamaForCausalLM", "llama", 72, 3, 3, 136, attention_bias=True,
            rope_scaling={"type": "dynamic", "factor": 2.0},
        ),
    ),
    "mistral": Model(
        shape("MistralForCausalLM", "mistral", 80, 4, 2, 136, head_dim=64, sliding_window=21),
    ),
    "qwen2": Model(
        shape(
            "Qwen2ForCausalLM", "qwen2", 120, 6, 2, 200, tie_word_embeddings=True,
            use_sliding_window=True, sliding_window=19, max_window_layers=1, rope_theta=1000.0,
            rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        ),
    ),
    "qwen3": Model(
        shape(
            "Qwen3ForCausalLM", "qwen3", 64, 3, 1, 136, sliding_window=5, max_window_layers=0,
            rope_parameters={
                "rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "truncate": False, "beta_fast": 6,
                "beta_slow": 2, "mscale": 1.5, "mscale_all_dim": 0.5, "original_max_position_embeddings": 64,
            },
        ),
        "F16",
    ),
    "phi3": Model(shape("Phi3ForCausalLM", "phi3", 288, 3, 3, 136, sliding_window=27)),
    # transformers takes the long factors only for a sequence past the original context.
    "phi4-mini": Model(
        shape(
            "Phi3ForCausalLM", "phi3", 192, 3, 1, 136, tie_word_embeddings=True, partial_rotary_factor=0.75,
            original_max_position_embeddings=32, rope_scaling=long_rope("phi4", 24, type="longrope"),
        ),
        options=("--max-model-len", CONTEXT),
        shortest_prompt=33,
    ),
    "phi3-short": Model(
        shape(
            "Phi3ForCausalLM", "phi3", 80, 4, 2, 136, max_position_embeddings=8 * CONTEXT,
            original_max_position_embeddings=CONTEXT,
            rope_parameters=long_rope("phi3", 5, type="su", rope_theta=200.0, partial_rotary_factor=0.5),
        ),
        "F32",
    ),
    "gemma2": Model(
        shape(
            "Gemma2ForCausalLM", "gemma2", 72, 3, 1, 136, head_dim=64, sliding_window=23,
            query_pre_attn_scalar=40, attn_logit_softcapping=3.0, final_logit_softcapping=6.0,
        ),
    ),
    "gemma3": Model(
        shape(
            "Gemma3ForCausalLM", "gemma3_text", 48, 3, 1, 136, layers=3, sliding_window=18,
            sliding_window_pattern=2, rope_local_base_freq=300.0,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
        ),
    ),
    "gemma3-vision": Model(
        {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "text_config": {key: value for key, value in GEMMA3_TEXT.items() if key != "architectures"},
            "vision_config": {
                "model_type": "siglip_vision_model", "hidden_size": 8, "intermediate_size": 8,
                "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28, "patch_size": 14,
            },
            "mm_tokens_per_image": 4,
        },
    ),
    "gpt2": Model(
        {
            "architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_embd": 60, "n_head": 3,
            "n_layer": 2, "n_positions": CONTEXT, "vocab_size": VOCABULARY,
            "scale_attn_by_inverse_layer_idx": True, "bos_token_id": BOS, "eos_token_id": EOS,
        },
        "F32",
    ),
    "mixtral": Model(
        shape("MixtralForCausalLM", "mixtral", 72, 3, 1, 136, num_local_experts=5),
    ),
    "qwen3-moe": Model(
        shape(
            "Qwen3MoeForCausalLM", "qwen3_moe", 64, 4, 2, 999, moe_intermediate_size=72, num_experts=11,
            num_experts_per_tok=3,
        ),
    ),
    "granite-moe": Model(
        shape(
            "GraniteMoeForCausalLM", "granitemoe", 96, 6, 2, 136, num_local_experts=7, num_experts_per_tok=3,
            tie_word_embeddings=True, embedding_multiplier=3.0, attention_multiplier=0.15,
            residual_multiplier=0.6, logits_scaling=1.7,
        ),
        stacked=True,
    ),
    # A dense layer before the experts, and a layer with larger heads and fewer of them for keys and values.
    "mixed-layers": Model(
        shape(
            "Qwen3MoeForCausalLM", "qwen3_moe", 80, 4, 2, 200, layers=3, head_dim=20, mlp_only_layers=[0],
            moe_intermediate_size=72, num_experts=5, num_experts_per_tok=2, norm_topk_prob=True,
            per_layer_config={"1": {"head_dim": 64, "num_key_value_heads": 1}},
        ),
        stacked=True,
    ),
}  # fmt: skip


def gpt2_shapes(config):
    hidden = config["n_embd"]
    modules = {
        "ln_1": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "ln_2": (hidden,),
        "mlp.c_fc": (hidden, 4 * hidden),
        "mlp.c_proj": (4 * hidden, hidden),
    }
    layers = {
        f"h.{index}.{name}": sizes for index in range(config["n_layer"]) for name, sizes in modules.items()
    }
    shapes = {"wte.weight": (config["vocab_size"], hidden), "wpe.weight": (config["n_positions"], hidden)}
    for name, sizes in (layers | {"ln_f": (hidden,)}).items():
        shapes |= {f"{name}.weight": sizes, f"{name}.bias": sizes[-1:]}
    return {f"transformer.{name}": sizes for name, sizes in shapes.items()}


def attention_shapes(config):
    family, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim", {"qwen3": 128, "gemma3_text": 256}.get(family, hidden // heads))
    queries, keys = heads * head_size, config["num_key_value_heads"] * head_size
    inputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    if family == "phi3":
        inputs = {"qkv_proj": queries + 2 * keys}
    shapes = {f"{name}.weight": (rows, hidden) for name, rows in inputs.items()}
    shapes["o_proj.weight"] = (hidden, queries)
    if family == "qwen2" or config.get("attention_bias"):
        shapes |= {f"{name}.bias": (rows,) for name, rows in inputs.items()}
    if config.get("attention_bias"):
        shapes["o_proj.bias"] = (hidden,)
    if family in ("qwen3", "qwen3_moe", "gemma3_text"):
        shapes |= {"q_norm.weight": (head_size,), "k_norm.weight": (head_size,)}
    return {f"self_attn.{name}": sizes for name, sizes in shapes.items()}


def mlp_shapes(config, dense):
    family, hidden = config["model_type"], config["hidden_size"]
    experts = 0 if dense else config.get("num_experts", config.get("num_local_experts"))
    width = config.get("moe_intermediate_size" if experts else None, config["intermediate_size"])
    block = "block_sparse_moe" if family in ("mixtral", "granitemoe") else "mlp"
    gate, up, down = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    shapes = {gate: (width, hidden), up: (width, hidden), down: (hidden, width)}
    if family == "phi3":
        shapes = {"gate_up_proj": (2 * width, hidden), down: (hidden, width)}
    if experts:
        shapes = {f"experts.{i}.{name}": sizes for i in range(experts) for name, sizes in shapes.items()}
        shapes["router.layer" if family == "granitemoe" else "gate"] = (experts, hidden)
    return {f"{block}.{name}.weight": sizes for name, sizes in shapes.items()}


def layer_config(config, index):
    return config | config.get("per_layer_config", {}).get(str(index), {})


def tensor_shapes(config):
    if config["model_type"] == "gpt2":
        return gpt2_shapes(config)
    if "text_config" in config:
        text = {
            f"language_model.{name}": sizes for name, sizes in tensor_shapes(config["text_config"]).items()
        }
        return text | {
            "vision_tower.vision_model.post_layernorm.weight": (8,),
            "multi_modal_projector.mm_soft_emb_norm.weight": (8,),
        }
    hidden, is_gemma = config["hidden_size"], config["model_type"].startswith("gemma")
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if is_gemma else [])]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        own = layer_config(config, index)
        layer = {f"{name}_layernorm.weight": (hidden,) for name in norms}
        layer |= attention_shapes(own) | mlp_shapes(own, index in config.get("mlp_only_layers", []))
        shapes |= {f"model.layers.{index}.{name}": sizes for name, sizes in layer.items()}
    if not config.get("tie_word_embeddings", is_gemma):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def random_tensor(name, sizes, family):
    if name.endswith(".bias"):
        return uniform(name, sizes, -0.5, 0.5)
    if len(sizes) == 1:
        # The last norm has both signs, or a tied model would only repeat its last token.
        low, high = (-1.7, 1.7) if name.endswith((".norm.weight", "ln_f.weight")) else (0.5, 1.5)
        return uniform(name, sizes, low, high) - family.startswith("gemma")
    module = name.split(".")[-2]
    gain = 2.5 if module in ("embed_tokens", "wte", "wpe", "lm_head") else 1.3
    bound = gain * math.sqrt(3 / sizes[0 if module.startswith("c_") else 1])
    return uniform(name, sizes, -bound, bound)


def random_tensors(config):
    return {
        name: random_tensor(name, sizes, config["model_type"])
        for name, sizes in tensor_shapes(config).items()
    }


def stack_experts(tensors, family):
    """Gives each layer one tensor of [experts, 2 * width, hidden] and one of [experts, hidden, width]."""
    stacked = {name: values for name, values in tensors.items() if ".experts." not in name}
    names = ("experts.gate_up_proj", "experts.down_proj")
    if family == "granitemoe":
        names = ("input_linear.weight", "output_linear.weight")
    for block in sorted({name.split(".experts.")[0] for name in tensors if ".experts." in name}):
        count = sum(name.startswith(f"{block}.experts.") for name in tensors) // 3
        gate, up, down = (
            np.stack([tensors[f"{block}.experts.{expert}.{part}_proj.weight"] for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        stacked |= {f"{block}.{names[0]}": np.concatenate([gate, up], axis=1), f"{block}.{names[1]}": down}
    return stacked


def write_model(folder, model, tensors=None):
    tensors = tensors or random_tensors(model.config)
    if model.stacked:
        tensors = stack_experts(tensors, model.config["model_type"])
    return tiny_models.write_model(folder, Recipe(model.config, model.dtype), tensors)
