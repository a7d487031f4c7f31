"""Seeded prompt adapters for the small models. make_prompt_golden.py checks that PEFT saves the like."""

import json
from dataclasses import dataclass

import family_models
import tiny_models
from checkpoints import encode, header, uniform

NEW_TOKENS = 4
PROMPTS = [prompt for prompt in tiny_models.token_prompts() if len(prompt) in (1, 15, 33)]


@dataclass(frozen=True)
class Adapter:
    base: str
    virtual_tokens: int
    peft_type: str = "PROMPT_TUNING"
    dtype: str = "F32"


ADAPTERS = {
    "short": Adapter("grouped", 5),
    "long": Adapter("grouped", 37, "P_TUNING", "BF16"),  # over two KV pages
    "scaled": Adapter("gemma3", 9),
    "learned-positions": Adapter("gpt2", 17, dtype="F16"),
}


def base_recipe(base):
    return tiny_models.RECIPES.get(base) or family_models.MODELS[base]


def write_base(folder, base):
    return (tiny_models if base in tiny_models.RECIPES else family_models).write_model(
        folder, base_recipe(base)
    )


def config(name):
    adapter = ADAPTERS[name]
    base = base_recipe(adapter.base).config
    return {
        "peft_type": adapter.peft_type,
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "num_virtual_tokens": adapter.virtual_tokens,
        "token_dim": base.get("hidden_size") or base["n_embd"],
        "num_transformer_submodules": 1,
    }


def write_adapter(folder, name, rows=None, **changes):
    """`changes` are keys of adapter_config.json."""
    settings, dtype = config(name), ADAPTERS[name].dtype
    if rows is None:
        rows = uniform(name, (settings["num_virtual_tokens"], settings["token_dim"]), -0.6, 0.6)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings | changes))
    weights = header({"prompt_embeddings": rows.shape}, dtype) + encode(rows, dtype)
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return folder
