"""The models and request shapes that the engine benchmark and its PyTorch baseline share."""

from dataclasses import dataclass, replace
from typing import Any


def llama(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }


def qwen3_moe(dense: dict[str, Any], experts: int, per_token: int) -> dict[str, Any]:
    """Each expert is as wide as the MLP of `dense`."""
    return dense | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "moe_intermediate_size": dense["intermediate_size"],
        "num_experts": experts,
        "num_experts_per_tok": per_token,
        "norm_topk_prob": True,
    }


def bert(hidden: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": 320,
        "torch_dtype": "float16",
    }


def idefics3(text: dict[str, Any], hidden: int, layers: int, tile: int) -> dict[str, Any]:
    tower = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_attention_heads": hidden // 64}
    return {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "text_config": text,
        "vision_config": tower | {"num_hidden_layers": layers, "image_size": tile, "patch_size": 16},
        "scale_factor": 4,
        "image_token_id": 267,  # the first that the tiny models' tokenizer leaves free
        "torch_dtype": "float16",
    }


@dataclass(frozen=True)
class Workload:
    name: str
    config: dict[str, Any]
    tokens: int = 128  # of each prompt, and of each answer
    sequences: int = 1024  # at once
    requests: int = 2048
    step_rows: int = 8192
    options: tuple[str, ...] = ()  # of the server
    tolerance: float = 0.2  # of a logprob: how far two right ways to compute it may differ


LLAMA_8B = Workload("Llama-3.1-8B", llama(4096, 14336, 32, 32, 8, 128256))
LLAMA_70B = Workload("Llama-3.1-70B", llama(8192, 28672, 80, 64, 8, 128256))
QWEN3_MOE = Workload(
    "Qwen3-30B-A3B", qwen3_moe(llama(2048, 768, 48, 32, 4, 151936), 128, 8), sequences=256, requests=512
)
# Only a step of more than 8 rows takes the FP8 product.
TINY = Workload(
    "a tiny model", llama(128, 128, 1, 2, 1, 320), tokens=4, sequences=4, requests=8, step_rows=16
)
TINY_MOE = replace(TINY, name="a tiny mixture of experts", config=qwen3_moe(TINY.config, 4, 2))
BERT_BASE = Workload("BERT-base", bert(768, 12, 12), requests=8192)
TINY_BERT = replace(TINY, name="a tiny encoder", config=bert(64, 1, 2) | {"max_position_embeddings": 16})
SMOLVLM = Workload(
    "SmolVLM-256M", idefics3(llama(576, 1536, 30, 9, 3, 49280), 768, 12, 512), sequences=64, requests=64
)
TINY_VISION = replace(TINY, name="a tiny tower", config=idefics3(TINY.config, 64, 1, 64), requests=2)


def in_fp8(workload: Workload) -> list[Workload]:
    """A GPU also rounds the inputs of large products to FP8, which a CPU and a small batch do not."""
    weights = ("--quantization", "fp8")
    workload = replace(workload, tolerance=0.5)
    return [
        replace(workload, name=f"{workload.name} in FP8", options=weights),
        replace(
            workload, name=f"{workload.name} and its KV in FP8", options=(*weights, "--kv-cache-dtype", "fp8")
        ),
    ]


def in_int4(workload: Workload) -> Workload:
    """A CPU, which judges the answers, also rounds the inputs of its products to 8 bits."""
    return replace(
        workload, name=f"{workload.name} in int4", options=("--quantization", "int4"), tolerance=0.5
    )
