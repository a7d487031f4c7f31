"""The small Qwen3-MoE in numpy, rounded to bfloat16 wherever the CUDA back end stores an activation.

Rounding can hand a token to another expert, which moves a logprob by half a unit, so no tolerance against
float32 tells a fault from that. This model makes the same choices.
"""

import numpy as np

import family_models
from checkpoints import encode

CONFIG = family_models.MODELS["qwen3-moe"].config
HEAD_SIZE = CONFIG["hidden_size"] // CONFIG["num_attention_heads"]
WEIGHTS = {
    name: (np.frombuffer(encode(values, "BF16"), "<u2").astype("<u4") << 16).view("<f4").reshape(values.shape)
    for name, values in family_models.random_tensors(CONFIG).items()
}


def to_bfloat16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(np.float64)


def norm(values, name):
    return values / np.sqrt((values**2).mean(-1, keepdims=True) + 1e-6) * WEIGHTS[f"{name}.weight"]


def linear(values, name):
    return values @ WEIGHTS[f"{name}.weight"].T


def softmax(values):
    powers = np.exp(values - values.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def rotate(heads):
    angles = np.outer(range(len(heads)), 10000 ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))[:, None]
    first, second = np.split(heads, 2, -1)
    turned = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def attend(rows, name, store):
    queries, keys, values = (
        store(linear(rows, f"{name}.{part}_proj")).reshape(len(rows), -1, HEAD_SIZE) for part in "qkv"
    )
    queries = store(rotate(store(norm(queries, f"{name}.q_norm"))))
    keys = store(rotate(store(norm(keys, f"{name}.k_norm"))))
    keys, values = (each.repeat(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    scores = np.einsum("qhi,khi->hqk", queries, keys) / np.sqrt(HEAD_SIZE)
    mixed = np.einsum("hqk,khi->qhi", softmax(np.where(np.tri(len(rows)), scores, -np.inf)), values)
    return linear(store(mixed.reshape(len(rows), -1)), f"{name}.o_proj")


def mix(rows, name, store):
    shares = softmax(linear(rows, f"{name}.gate"))
    shares *= shares >= np.sort(shares)[:, [-CONFIG["num_experts_per_tok"]]]
    total = 0
    for index, share in enumerate(shares.T):
        gate, up = (linear(rows, f"{name}.experts.{index}.{part}_proj") for part in ("gate", "up"))
        gated = store(gate / (1 + np.exp(-gate)) * up)
        total += share[:, None] * store(linear(gated, f"{name}.experts.{index}.down_proj"))
    return total


def logprobs(prompt, answer, rounds=True):
    """A row for each token of the answer."""
    store = to_bfloat16 if rounds else np.asarray
    residual = WEIGHTS["model.embed_tokens.weight"][prompt + answer[:-1]].astype(np.float64)
    for layer in (f"model.layers.{index}" for index in range(CONFIG["num_hidden_layers"])):
        residual += attend(store(norm(residual, f"{layer}.input_layernorm")), f"{layer}.self_attn", store)
        residual += mix(store(norm(residual, f"{layer}.post_attention_layernorm")), f"{layer}.mlp", store)
    return np.log(softmax(linear(store(norm(residual[len(prompt) - 1 :], "model.norm")), "lm_head")))
