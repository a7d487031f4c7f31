"""The models and request shapes that the engine benchmark and its PyTorch baseline share."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Workload:
    name: str
    config: dict[str, Any]
    tokens: int = 128  # of each prompt, and of each answer
    sequences: int = 1024  # at once
    requests: int = 2048
    step_rows: int = 8192


LLAMA_8B = Workload("Llama-3.1-8B", llama(4096, 14336, 32, 32, 8, 128256))
LLAMA_70B = Workload("Llama-3.1-70B", llama(8192, 28672, 80, 64, 8, 128256))
TINY = Workload("a tiny model", llama(128, 128, 1, 2, 1, 320), tokens=4, sequences=2, requests=4, step_rows=8)
