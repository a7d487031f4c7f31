"""Small Llama folders, made on the spot and the same every time.

The random ones have weights large enough that attention is sharp and every detail moves the logits. Between
them they use each weight format and config spelling, and sizes that no tile or shard count divides.
"""

import json
import math
from dataclasses import dataclass

import numpy as np

from checkpoints import uniform, write_weights
from tiny_tokenizer import BOS, END_OF_TURN, EOS, TOKEN_BYTES, write_tokenizer

CONTEXT = 512

LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def llama_config(hidden, heads, mlp, vocabulary, **others):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "num_hidden_layers": 2,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        **others,
    }


@dataclass(frozen=True)
class Recipe:
    config: dict
    dtype: str
    files: int = 1
    newer_layout: bool = False


RECIPES = {
    "grouped": Recipe(
        llama_config(
            144, 9, 200, 267, num_key_value_heads=3, head_dim=64, tie_word_embeddings=True,
            rope_theta=100000.0, rope_scaling=None, torch_dtype="bfloat16",
        ),
        "BF16",
    ),
    "llama3": Recipe(
        llama_config(
            96, 4, 328, 331, num_key_value_heads=2, num_hidden_layers=3,
            rope_theta=500.0, rope_scaling=LLAMA3_SCALING, torch_dtype="float16",
        ),
        "F16",
        files=3,
    ),
    "newer": Recipe(
        llama_config(
            100, 5, 173, 269, rms_norm_eps=0.05, dtype="float32",
            rope_parameters={"rope_type": "default", "rope_theta": 300.0},
        ),
        "F32",
        newer_layout=True,
    ),
    "wide-heads": Recipe(
        llama_config(
            256, 2, 512, 320, num_key_value_heads=1,
            rope_scaling={"type": "linear", "factor": 2.0}, torch_dtype="bfloat16",
        ),
        "BF16",
    ),
}  # fmt: skip


def tensor_shapes(config):
    hidden, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_size = config.get("head_dim", hidden // heads)
    queries, keys = heads * head_size, config.get("num_key_value_heads", heads) * head_size
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def random_tensor(name, shape):
    if name == "model.norm.weight":
        # Both signs, or a tied model would only repeat its last token.
        return uniform(name, shape, -1.7, 1.7)
    if len(shape) == 1:
        return uniform(name, shape, 0.5, 1.5)
    gains = {"embed_tokens": 2.5, "lm_head": 2.5, "q_proj": 1.4, "k_proj": 1.4}
    bound = gains.get(name.split(".")[-2], 1.0) * math.sqrt(3 / shape[1])
    return uniform(name, shape, -bound, bound)


def random_tensors(config):
    return {name: random_tensor(name, shape) for name, shape in tensor_shapes(config).items()}


def write_model(folder, recipe, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(recipe.config))
    write_tokenizer(folder, recipe.newer_layout)
    write_weights(folder, tensors or random_tensors(recipe.config), recipe.dtype, recipe.files)
    return folder


def token_prompts():
    """Twenty prompts, with lengths on both sides of a KV page and of likely tile sizes."""
    lengths = [1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 100, 129, 200, 300]
    return [uniform(f"prompt {length}", (length,), 0, 256).astype(int).tolist() for length in lengths]


# What the reciter says: an emoji in four tokens, a word in four, a lone continuation byte, and two ends.
RECITAL = [
    *"Hi!😀".encode(), TOKEN_BYTES.index(b" the"), *b"STOP\xa9z", END_OF_TURN, *b"qr", EOS,
]  # fmt: skip
ANSWER = "Hi!😀 theSTOP\ufffdz"
ANSWER_TOKENS = RECITAL.index(END_OF_TURN) + 1


def write_reciter(folder, recital=RECITAL):
    """A model whose output is known: each token of `recital` leads to the next, any other to the first.

    Its layers add nothing, so the head sees only the last token's embedding, which is one-hot.
    """
    config = llama_config(
        32, 2, 64, max(*recital, END_OF_TURN) + 1, num_hidden_layers=1, torch_dtype="float32"
    )
    tensors = {name: np.zeros(shape, np.float32) for name, shape in tensor_shapes(config).items()}
    tensors["model.norm.weight"][:] = 1
    places = np.zeros(config["vocab_size"], int)
    places[recital[:-1]] = range(1, len(recital))
    tensors["model.embed_tokens.weight"][range(len(places)), places] = 1
    tensors["lm_head.weight"][recital, range(len(recital))] = 5
    write_model(folder, Recipe(config, "F32"), tensors)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END_OF_TURN]}))
    return folder
