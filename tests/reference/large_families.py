"""A small seeded model of each large family: the keys of its published config, with the sizes cut down.

Windows, chunks and periods are cut too, so that they act within the prompts. Each model can be written in two
layouts. The saved one is what transformers' save_pretrained writes, which make_large_golden.py records in
golden/large-layouts.jsonl. The published one is that of the real checkpoints.
"""

import functools
import json
import math
import re
from pathlib import Path

import numpy as np

import tiny_models
from checkpoints import uniform
from family_models import shape
from tiny_models import CONTEXT, Recipe

LAYOUTS = Path(__file__).parent / "golden/large-layouts.jsonl"
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"


def wrapped(architecture, model_type, text, **others):
    text = {key: value for key, value in text.items() if key != "architectures"}
    return {"architectures": [architecture], "model_type": model_type, "text_config": text, **others}


def with_qwen_tower(architecture, model_type, text, deepstack=()):
    tower = {
        "model_type": model_type, "depth": 3, "hidden_size": 48, "intermediate_size": 56, "num_heads": 3,
        "hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "num_position_embeddings": 16, "patch_size": 4,
        "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": text["hidden_size"],
        "deepstack_visual_indexes": list(deepstack),
    }  # fmt: skip
    tokens = {
        "image_token_id": 265,
        "video_token_id": 266,
        "vision_start_token_id": 267,
        "vision_end_token_id": 268,
    }
    return wrapped(architecture, model_type, text, vision_config=tower, tie_word_embeddings=False, **tokens)


def delta_net(key_heads, value_heads, key_size, value_size):
    return {
        "linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_size, "linear_value_head_dim": value_size, "linear_conv_kernel_dim": 4,
        "full_attention_interval": 4, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    }  # fmt: skip


QWEN3_5 = {
    "attn_output_gate": True, "head_dim": 64, "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "mamba_ssm_dtype": "float32", "mlp_only_layers": [], "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "mrope_interleaved": True, "mrope_section": [3, 3, 2], "rope_type": "default", "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
    },
}  # fmt: skip
QWEN3_VL = {
    "head_dim": 24, "rope_theta": 5000000, "rms_norm_eps": 1e-6, "attention_bias": False,
    "rope_scaling": {"mrope_interleaved": True, "mrope_section": [4, 4, 4], "rope_type": "default"},
}  # fmt: skip
GEMMA4 = {
    "attention_k_eq_v": True, "final_logit_softcapping": 30.0, "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0, "layer_types": [SLIDING, SLIDING, FULL], "num_kv_shared_layers": 0,
    "rms_norm_eps": 1e-6, "sliding_window": 24, "tie_word_embeddings": True, "use_double_wide_mlp": False,
    "use_bidirectional_attention": "vision", "num_global_key_value_heads": 1, "pad_token_id": 0,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
    },
}  # fmt: skip
MINISTRAL3 = shape(
    "Ministral3ForCausalLM", "ministral3", 72, 6, 2, 136, head_dim=16, sliding_window=None,
    rope_parameters={
        "beta_fast": 4.0, "beta_slow": 1.0, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.0,
        "original_max_position_embeddings": CONTEXT // 16, "llama_4_scaling_beta": 0.1, "rope_theta": 1e6,
        "rope_type": "yarn", "type": "yarn",
    },
)  # fmt: skip
SIGMOID = {"norm_topk_prob": True, "n_group": 1, "topk_group": 1}
LATENT = {
    "attention_bias": False, "first_k_dense_replace": 1, "moe_intermediate_size": 72, "moe_layer_freq": 1,
    "n_shared_experts": 1, "norm_topk_prob": True, "num_experts_per_tok": 3, "scoring_func": "sigmoid",
    "topk_method": "noaux_tc", "tie_word_embeddings": False,
}  # fmt: skip


def latent_sizes(query_rank, rank, unrotated, rotated, value_size):
    return {
        "q_lora_rank": query_rank, "kv_lora_rank": rank, "qk_nope_head_dim": unrotated,
        "qk_rope_head_dim": rotated, "v_head_dim": value_size,
    }  # fmt: skip


def latent_yarn(factor, beta_fast):
    return {
        "beta_fast": beta_fast, "beta_slow": 1, "factor": factor, "mscale": 1.0, "mscale_all_dim": 1.0,
        "original_max_position_embeddings": CONTEXT // factor, "type": "yarn",
    }  # fmt: skip


CONFIGS = {
    # Its states have the real size, and on three shards one has no recurrent head.
    "qwen3.5": with_qwen_tower(
        "Qwen3_5ForConditionalGeneration", "qwen3_5",
        shape("", "qwen3_5_text", 48, 3, 1, 136, layers=4, **delta_net(2, 4, 128, 128), **QWEN3_5),
    ),
    "qwen3.5-moe": with_qwen_tower(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe",
        shape(
            "", "qwen3_5_moe_text", 56, 4, 2, 0, layers=4, **delta_net(3, 9, 16, 16), **QWEN3_5,
            num_experts=6, num_experts_per_tok=2, moe_intermediate_size=72,
            shared_expert_intermediate_size=136,
        ),
    ),
    # It has so many narrow experts that shards take whole ones by themselves.
    "qwen3-next": shape(
        "Qwen3NextForCausalLM", "qwen3_next", 56, 4, 2, 136, layers=4, **delta_net(3, 6, 24, 40), head_dim=32,
        decoder_sparse_step=1, mlp_only_layers=[], moe_intermediate_size=16, norm_topk_prob=True,
        num_experts=25, num_experts_per_tok=4, shared_expert_intermediate_size=72, partial_rotary_factor=0.25,
        rope_scaling=None, rope_theta=10000000, use_sliding_window=False,
    ),
    "nemotron-h": shape(
        "NemotronHForCausalLM", "nemotron_h", 56, 4, 2, 72, layers=6, hybrid_override_pattern="MEM*-E",
        head_dim=16, conv_kernel=4, chunk_size=128, expand=2, layer_norm_epsilon=1e-5, mamba_head_dim=24,
        mamba_num_heads=6, n_groups=3, ssm_state_size=32, mamba_hidden_act="silu", mlp_hidden_act="relu2",
        moe_intermediate_size=72, moe_latent_size=32, moe_shared_expert_intermediate_size=136, **SIGMOID,
        n_routed_experts=7, n_shared_experts=1, num_experts_per_tok=3, routed_scaling_factor=5.0,
        num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E", rope_theta=10000, sliding_window=None,
        partial_rotary_factor=1.0, time_step_limit=[0.0, math.inf], use_bias=False, use_conv_bias=True,
    ),
    # GLM-4.5 has one group of experts, and DeepSeek-V3 several. This has the groups.
    "glm4-moe": shape(
        "Glm4MoeForCausalLM", "glm4_moe", 64, 6, 2, 136, layers=3, attention_bias=True, head_dim=24,
        partial_rotary_factor=0.5, moe_intermediate_size=72, norm_topk_prob=True, n_group=4, topk_group=2,
        n_routed_experts=12, n_shared_experts=1, routed_scaling_factor=2.5, num_experts_per_tok=3,
        first_k_dense_replace=1, rope_scaling=None, rope_theta=1000000, num_nextn_predict_layers=1,
        use_qk_norm=True,
    ),
    "minimax-m2": shape(
        "MiniMaxM2ForCausalLM", "minimax_m2", 64, 4, 2, 72, attn_type_list=[1, 1], head_dim=32, rotary_dim=16,
        num_local_experts=6, num_experts_per_tok=2, num_mtp_modules=3, qk_norm_type="per_layer",
        rope_theta=5000000, scoring_func="sigmoid", shared_intermediate_size=0, use_qk_norm=True,
        use_routing_bias=True,
    ),
    # As in the real model, an expert's down projection is square.
    "gpt-oss": shape(
        "GptOssForCausalLM", "gpt_oss", 96, 4, 2, 96, attention_bias=True, head_dim=64, hidden_act="silu",
        layer_types=[SLIDING, FULL], num_local_experts=5, num_experts_per_tok=2, experts_per_token=2,
        rope_theta=150000, sliding_window=20, swiglu_limit=7.0,
        rope_scaling={
            "beta_fast": 32.0, "beta_slow": 1.0, "factor": 2.0, "rope_type": "yarn", "truncate": False,
            "original_max_position_embeddings": CONTEXT // 2,
        },
    ),
    "mimo-v2-flash": shape(
        "MiMoV2FlashForCausalLM", "mimo_v2_flash", 48, 4, 1, 136, layers=3, head_dim=192, v_head_dim=128,
        rope_theta=5000000, swa_rope_theta=10000, partial_rotary_factor=0.334, sliding_window=20,
        sliding_window_size=20, attention_chunk_size=20, swa_num_attention_heads=4, swa_num_key_value_heads=2,
        swa_head_dim=192, swa_v_head_dim=128, hybrid_layer_pattern=[0, 1, 1], moe_layer_freq=[0, 1, 1],
        moe_intermediate_size=72, n_routed_experts=5, n_shared_experts=None, num_experts_per_tok=2, **SIGMOID,
        scoring_func="sigmoid", topk_method="noaux_tc", routed_scaling_factor=None, layernorm_epsilon=1e-5,
        attention_value_scale=0.707, add_swa_attention_sink_bias=True, add_full_attention_sink_bias=False,
    ),
    "gemma4": wrapped(
        "Gemma4ForConditionalGeneration", "gemma4",
        shape("", "gemma4_text", 48, 3, 3, 136, layers=3, head_dim=64, global_head_dim=512, **GEMMA4),
        audio_config=None, tie_word_embeddings=True,
    ),
    "gemma4-moe": wrapped(
        "Gemma4ForConditionalGeneration", "gemma4",
        shape(
            "", "gemma4_text", 56, 4, 2, 136, layers=3, head_dim=16, global_head_dim=32, **GEMMA4,
            enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=72,
        ),
        audio_config=None, tie_word_embeddings=True,
    ),
    # Scout's RoPE, with Maverick's dense layers between the mixtures.
    "llama4": wrapped(
        "Llama4ForConditionalGeneration", "llama4",
        shape(
            "", "llama4_text", 56, 4, 2, 72, layers=4, head_dim=64, attention_chunk_size=24, floor_scale=12,
            interleave_moe_layer_step=2, intermediate_size_mlp=136, no_rope_layers=[], num_local_experts=4,
            num_experts_per_tok=1, rope_theta=500000.0, use_qk_norm=True,
            rope_scaling={
                "factor": 16.0, "high_freq_factor": 1.0, "low_freq_factor": 1.0, "rope_type": "llama3",
                "original_max_position_embeddings": 64,
            },
        ),
        vision_config={
            "hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1,
            "image_size": 28, "vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8,
        },
    ),
    "olmo3": shape(
        "Olmo3ForCausalLM", "olmo3", 80, 5, 1, 136, layers=4, layer_types=[SLIDING, SLIDING, SLIDING, FULL],
        rms_norm_eps=1e-6, rope_theta=500000, sliding_window=22,
        rope_scaling={
            "attention_factor": 1.2079441541679836, "beta_fast": 32, "beta_slow": 1, "factor": 8.0,
            "original_max_position_embeddings": CONTEXT // 8, "rope_type": "yarn",
        },
    ),
    "ministral3": MINISTRAL3,
    "mistral3": wrapped(
        "Mistral3ForConditionalGeneration", "mistral3", MINISTRAL3,
        vision_config={
            "model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
            "num_attention_heads": 1, "head_dim": 8, "image_size": 28, "patch_size": 14,
        },
    ),
    "qwen3-vl": with_qwen_tower(
        "Qwen3VLForConditionalGeneration", "qwen3_vl",
        shape("", "qwen3_vl_text", 64, 4, 2, 136, layers=4, **QWEN3_VL),
        deepstack=(0, 1),
    ),
    "qwen3-vl-moe": with_qwen_tower(
        "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe",
        shape(
            "", "qwen3_vl_moe_text", 64, 4, 2, 136, layers=4, **QWEN3_VL, decoder_sparse_step=1,
            mlp_only_layers=[], moe_intermediate_size=72, norm_topk_prob=True, num_experts=5,
            num_experts_per_tok=2,
        ),
        deepstack=(0, 1),
    ),
    # Its heads and its cache have the real sizes.
    "deepseek-v3": shape(
        "DeepseekV3ForCausalLM", "deepseek_v3", 64, 3, 3, 136, **LATENT, n_group=4, topk_group=2,
        **latent_sizes(96, 512, 128, 64, 128), n_routed_experts=12, routed_scaling_factor=2.5,
        num_nextn_predict_layers=1, rope_theta=10000, rope_scaling=latent_yarn(8, 32),
    ),
    # As in Moonlight, its queries come straight from the stream.
    "deepseek-v3-plain-queries": shape(
        "DeepseekV3ForCausalLM", "deepseek_v3", 56, 4, 4, 136, **LATENT, n_group=1, topk_group=1,
        **latent_sizes(None, 22, 12, 6, 10), n_routed_experts=5, rope_interleave=False, rope_theta=50000.0,
    ),
    "kimi-k2.5": wrapped(
        "KimiK25ForConditionalGeneration", "kimi_k25",
        shape(
            "", "kimi_k2", 56, 5, 5, 136, layers=3, **LATENT, n_group=1, topk_group=1, rms_norm_eps=1e-5,
            **latent_sizes(40, 32, 16, 8, 24), n_routed_experts=6, routed_scaling_factor=2.827,
            num_nextn_predict_layers=0, rope_theta=50000.0, rope_scaling=latent_yarn(16, 1.0),
        ),
        tie_word_embeddings=False, projection_hidden_size=8,
        vision_config={
            "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
            "pos_emb_height": 2, "pos_emb_width": 2, "patch_size": 2,
        },
    ),
    # With fewer heads, an indexer would score many tokens exactly 0, and transformers breaks ties anyhow.
    "deepseek-v3.2": shape(
        "DeepseekV32ForCausalLM", "deepseek_v32", 64, 4, 4, 136, **LATENT, n_group=4, topk_group=2,
        **latent_sizes(48, 40, 16, 8, 24), n_routed_experts=12, routed_scaling_factor=2.5, ep_size=1,
        num_nextn_predict_layers=1, rope_theta=10000, rope_scaling=latent_yarn(8, 32),
        index_n_heads=24, index_head_dim=24, index_topk=21,
    ),
    # On two stages, the second starts with a layer that takes the first one's selection.
    "glm-5": shape(
        "GlmMoeDsaForCausalLM", "glm_moe_dsa", 56, 5, 5, 136, layers=4, **LATENT, n_group=1, topk_group=1,
        **latent_sizes(40, 32, 24, 8, 32), head_dim=24, n_routed_experts=6, routed_scaling_factor=2.5,
        rms_norm_eps=1e-5, rope_interleave=True, rope_parameters={"rope_theta": 8e6, "rope_type": "default"},
        index_n_heads=32, index_head_dim=16, index_topk=56, index_topk_freq=3, index_skip_topk_offset=1,
        index_topk_pattern=None, indexer_rope_interleave=True, num_nextn_predict_layers=1,
        indexer_types=["full", "shared", "shared", "full"], mlp_layer_types=["dense", *["sparse"] * 3],
    ),
    # On three shards, one has no group of heads.
    "deepseek-v4": {
        key: value for key, value in shape(
            "DeepseekV4ForCausalLM", "deepseek_v4", 64, 6, 1, 0, layers=4, head_dim=40, qk_rope_head_dim=8,
            q_lora_rank=48, o_groups=2, o_lora_rank=32, sliding_window=20, compress_ratios=[0, 4, 128, 4, 0],
            compress_rate_hca=32, index_n_heads=24, index_head_dim=16, index_topk=7, hc_mult=4, hc_eps=1e-6,
            hc_sinkhorn_iters=20, moe_intermediate_size=96, n_routed_experts=7, n_shared_experts=1,
            num_experts_per_tok=3, num_hash_layers=2, norm_topk_prob=True, routed_scaling_factor=1.5,
            scoring_func="sqrtsoftplus", topk_method="noaux_tc", swiglu_limit=1.5, rms_norm_eps=1e-6,
            num_nextn_predict_layers=1, rope_theta=10000, compress_rope_theta=160000,
            tie_word_embeddings=False, rope_scaling={
                "beta_fast": 32, "beta_slow": 1, "factor": 16, "type": "yarn",
                "original_max_position_embeddings": CONTEXT // 16,
            },
        ).items() if key != "intermediate_size"
    },
}  # fmt: skip
SPARSE = ("deepseek-v3.2", "glm-5", "deepseek-v4")
HYBRIDS = ("qwen3.5", "qwen3.5-moe", "qwen3-next", "nemotron-h")

# A tensor of the layers that predict further tokens, which the published checkpoints have and nothing reads.
DRAFTING = {
    "qwen3.5": "mtp.layers.0.input_layernorm.weight",
    "qwen3.5-moe": "mtp.layers.0.input_layernorm.weight",
    "qwen3-next": "mtp.layers.0.input_layernorm.weight",
    "nemotron-h": "mtp.layers.0.norm.weight",
    "glm4-moe": "model.layers.3.input_layernorm.weight",
    "deepseek-v3": "model.layers.2.input_layernorm.weight",
    "deepseek-v3.2": "model.layers.2.input_layernorm.weight",
    "glm-5": "model.layers.4.input_layernorm.weight",
    "deepseek-v4": "mtp.0.attn_norm.weight",
    "minimax-m2": "model.layers.4.input_layernorm.weight",
    "mimo-v2-flash": "model.mtp.layers.0.input_layernorm.weight",
}

# The ranges of the tensors that are no matrix of a product, by the end of the name.
RANGES = {
    "A_log": (-4, 1),
    "dt_bias": (-2, 1),
    "mixer.D": (-1, 1),
    "conv1d.weight": (-0.9, 0.9),
    "sinks": (-1, 4),
    "sink_bias": (-1, 4),
    "attn_sink": (-1, 4),
    ".ape": (-1, 1),
    "_base": (-1, 1),
    "e_score_correction_bias": (-0.3, 0.3),
    "layer_scalar": (0.5, 1.4),
    "router.scale": (5, 15),
    "bias": (-0.5, 0.5),
}


@functools.cache
def saved_layouts():
    return {line["name"]: line for line in map(json.loads, LAYOUTS.read_text().splitlines())}


def random_vector(model, name, sizes):
    is_last = re.search(r"(model\.norm|norm_f)\.weight", name)
    # The last norm has both signs, or a tied model would only repeat its last token.
    values = uniform(name, sizes, -1.7, 1.7) if is_last else uniform(name, sizes, 0.5, 1.5)
    if model.startswith("gemma4") and re.search("[qk]_norm", name):
        values *= 1.3 * sizes[0] ** -0.25  # its scores have no scale of their own
    return values - (model in HYBRIDS[:3] and not re.search("linear_attn|visual", name))


def random_tensor(model, name, sizes):
    if name.endswith("tid2eid"):  # some tokens list an expert twice
        return uniform(name, sizes, 0, CONFIGS[model]["n_routed_experts"] - 0.1).astype(np.int64)
    for ending, bounds in RANGES.items():
        if name.endswith(ending):
            return uniform(name, sizes, *bounds)
    if len(sizes) == 1:
        return random_vector(model, name, sizes)
    is_transposed = len(sizes) == 3 and model in ("gpt-oss", "llama4")
    inputs = sizes[1] if len(sizes) == 2 or is_transposed else math.prod(sizes[2 if len(sizes) == 3 else 1 :])
    gain = 2.5 if re.search(r"embed_tokens|embeddings|lm_head|^head\.w", name) else 1.3
    if model == "gpt-oss" and "experts" in name:
        gain = 5 if "gate_up" in name else 0.1  # so that the clamps act
    if model == "nemotron-h" and "down_proj" in name:
        gain = 0.25  # its activation squares
    bound = gain * math.sqrt(3 / inputs)
    return uniform(name, sizes, -bound, bound)


def saved_tensors(model):
    """In the recorded layout, "*" stands for each expert's number, and the first size is then their count."""
    shapes = {}
    for name, sizes in saved_layouts()[model]["tensors"].items():
        shapes |= (
            {name.replace("*", str(i)): sizes[1:] for i in range(sizes[0])} if "*" in name else {name: sizes}
        )
    return {name: random_tensor(model, name, sizes) for name, sizes in shapes.items()}


def stack_experts(tensors):
    stacked = {name: values for name, values in tensors.items() if not re.search(r"experts\.\d", name)}
    for first in [name for name in tensors if name.endswith("experts.0.up_proj.weight")]:
        block = first.removesuffix(".0.up_proj.weight")
        count = sum(name.startswith(f"{block}.") for name in tensors) // 3
        gate, up, down = (
            np.stack([tensors[f"{block}.{expert}.{part}_proj.weight"] for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        stacked |= {f"{block}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{block}.down_proj": down}
    return stacked


def published_v4_name(name):
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    return name.replace(".attn.norm.", ".attn.kv_norm.")


def published_tensors(model):
    tensors = saved_tensors(model)
    if model == "qwen3.5-moe":
        tensors = stack_experts(tensors)
    if model == "qwen3-vl-moe":
        tensors = {
            name: values.transpose(0, 2, 1) if ".experts." in name else values
            for name, values in tensors.items()
        }
    if model == "kimi-k2.5":
        tensors = {name.replace("model.blocks.", "model.layers."): values for name, values in tensors.items()}
    if model == "deepseek-v4":
        tensors = {published_v4_name(name): values for name, values in tensors.items()}
    if model in DRAFTING:
        tensors[DRAFTING[model]] = np.ones(8, np.float32)
    return tensors


def write_model(folder, model, layout="published", tensors=None):
    if layout == "saved":
        config, tensors = saved_layouts()[model]["config"], tensors or saved_tensors(model)
    else:
        config, tensors = CONFIGS[model], tensors or published_tensors(model)
    return tiny_models.write_model(folder, Recipe(config, "BF16"), tensors)
