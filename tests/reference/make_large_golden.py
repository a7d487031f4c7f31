"""Writes golden/large-layouts.jsonl, and then golden/NAME.jsonl for each model of large_families.py.

    python tests/reference/make_large_golden.py [NAME...]

Needs torch and transformers, which must compute the same from both layouts of a model.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors import safe_open
from transformers.models.deepseek_v3 import modeling_deepseek_v3

import family_models
import large_families
from large_families import CONFIGS, LAYOUTS
from make_golden import generate, write_cases


def class_of(name):
    return getattr(transformers, CONFIGS[name]["architectures"][0].replace("KimiK25", "Kimi_K25"))


def saved_layout(name, folder):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    class_of(name)(transformers.AutoConfig.from_pretrained(folder)).bfloat16().save_pretrained(folder)
    shapes = {}
    with safe_open(folder / "model.safetensors", "pt") as saved:
        for tensor in saved.keys():  # noqa: SIM118 (it is no dict)
            sizes = saved.get_slice(tensor).get_shape()
            pattern, is_expert = re.subn(r"experts\.\d+\.", "experts.*.", tensor)
            shapes[pattern] = [shapes.get(pattern, [0])[0] + 1, *sizes] if is_expert else sizes
    return {"name": name, "config": json.loads((folder / "config.json").read_text()), "tensors": shapes}


def load(name, folder, layout):
    large_families.write_model(folder / layout, name, layout)
    model, report = class_of(name).from_pretrained(
        folder / layout, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model


def round_to_fp8(values):
    """Any power of two that keeps them in range gives the same result."""
    return (values * 32).to(torch.float8_e4m3fn).float() / 32


def write_with_fp8_cache(name, model, prompts):
    """Rounds what latent attention caches: the normed latent vector, and the rotated key."""
    for path, module in model.named_modules():
        if path.endswith("kv_a_layernorm"):
            module.register_forward_hook(lambda _module, _inputs, latent: round_to_fp8(latent))
    rotate = modeling_deepseek_v3.apply_rotary_pos_emb_interleave

    def rotate_and_round(*arguments, **keywords):
        queries, key = rotate(*arguments, **keywords)
        return queries, round_to_fp8(key)

    with mock.patch.object(modeling_deepseek_v3, rotate.__name__, rotate_and_round):
        write_cases(f"{name}-fp8-cache", model, prompts, 3)


def main():
    torch.set_num_threads(1)
    names = sys.argv[1:] or list(CONFIGS)
    layouts = large_families.saved_layouts() if LAYOUTS.exists() else {}
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            layouts[name] = saved_layout(name, Path(scratch))
    LAYOUTS.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in layouts.values()))
    prompts = family_models.Model({}).prompts()
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            published, saved = (load(name, Path(scratch), layout) for layout in ("published", "saved"))
            assert generate(published, prompts[3], 2) == generate(saved, prompts[3], 2), name
            write_cases(name, published, prompts, family_models.NEW_TOKENS)
            if name == "kimi-k2.5":
                write_with_fp8_cache(name, published, prompts[:2])


if __name__ == "__main__":
    main()
