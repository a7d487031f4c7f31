"""Writes golden/NAME.jsonl: what transformers generates greedily in float32, one prompt a line.

    python tests/reference/make_golden.py [NAME...]

Needs torch and transformers. Token ids come from the tokenizers library, because transformers rebuilds some
tokenizers and then disagrees with their tokenizer.json.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import family_models
import real_models
import tiny_models

NEW_TOKENS = 16
TOP_TOKENS = 5
TIE = 1e-5  # router logits this close are within the rounding of float32 sums


@torch.inference_mode()
def generate(model, prompt_ids, new_tokens, **with_prompt):
    """For each step, the likeliest tokens and their logprobs. End tokens do not stop it."""
    steps, cache, fresh = [], None, prompt_ids
    for _ in range(new_tokens):
        output = model(torch.tensor([fresh]), cache=cache, use_cache=True, **({} if steps else with_prompt))
        logprobs, tokens = output.logits[0, -1].double().log_softmax(-1).topk(TOP_TOKENS)
        pairs = zip(tokens.tolist(), logprobs.tolist(), strict=True)
        steps.append([[token, round(logprob, 6)] for token, logprob in pairs])
        cache, fresh = output.cache, [tokens[0].item()]
    return steps


def real_prompts(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    templates = AutoTokenizer.from_pretrained(folder)
    for prompt in real_models.PROMPTS:
        if isinstance(prompt, str):
            yield tokenizer.encode(prompt).ids
        elif templates.chat_template:
            text = templates.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
            yield tokenizer.encode(text, add_special_tokens=False).ids


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
    )
    invented = [key for key in report["missing_keys"] if "vision" not in key and "multi_modal" not in key]
    assert not invented, invented
    return model


def assemble(folder, config):
    """transformers' Qwen3-MoE gives all layers one shape of head, so a layer that has another is taken from
    a model whose layers all have that shape, along with that model's RoPE."""

    def with_layers_like(index):
        own = family_models.layer_config(config, index) | {"per_layer_config": None}
        return load(folder, config=AutoConfig.for_model(**own), ignore_mismatched_sizes=True)

    def rotate_by(rotary):
        return lambda _, inputs, named: (
            inputs,
            named | {"position_embeddings": rotary(inputs[0], named["position_ids"])},
        )

    model = with_layers_like(0)
    for index in map(int, config["per_layer_config"]):
        donor = with_layers_like(index).model
        donor.layers[index].register_forward_pre_hook(rotate_by(donor.rotary_emb), with_kwargs=True)
        model.model.layers[index] = donor.layers[index]
    return model


def write_golden(name, folder, prompts, new_tokens=NEW_TOKENS):
    config = json.loads((folder / "config.json").read_text())
    model = assemble(folder, config) if config.get("per_layer_config") else load(folder)
    write_cases(name, model, prompts, new_tokens)


def generate_past_other_tie(model, prompt_ids, new_tokens):
    """The steps if the first tie for the last of a token's experts went the other way; None without a tie.

    A trained mixture makes so many choices that some are ties, and either outcome is right.
    """
    ties = []

    def reverse_first_tie(router, inputs):
        rows = inputs[0].reshape(-1, inputs[0].shape[-1]).clone()
        logits, experts = (rows @ router.weight.T).topk(model.config.num_experts_per_tok + 1)
        for row in (logits[:, -2] - logits[:, -1] < TIE).nonzero().flatten()[: 1 - len(ties)]:
            direction = router.weight[experts[row, -1]] - router.weight[experts[row, -2]]
            rows[row] += 3 * TIE * direction / direction.square().sum()
            ties.append(row)
        return rows.reshape(inputs[0].shape)

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".router"):
                hooks.enter_context(module.register_forward_pre_hook(reverse_first_tie))
        steps = generate(model, prompt_ids, new_tokens)
    return steps if ties else None


def write_cases(name, model, prompts, new_tokens):
    cases = [{"prompt_ids": prompt, "steps": generate(model, prompt, new_tokens)} for prompt in prompts]
    for case in cases if name == "granite-moe-1b" else []:
        if steps := generate_past_other_tie(model, case["prompt_ids"], new_tokens):
            case["steps_past_other_tie"] = steps
    path = Path(__file__).parent / "golden" / f"{name}.jsonl"
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))
    closest = min(top[0][1] - top[1][1] for case in cases for top in case["steps"])
    print(f"{path.name}: the closest greedy choice is won by {closest:.6f}")


def main():
    torch.set_num_threads(1)
    for name in sys.argv[1:] or [*tiny_models.RECIPES, *family_models.MODELS, *real_models.MODELS]:
        if name in real_models.MODELS:
            folder = Path(
                snapshot_download(
                    real_models.MODELS[name],
                    allow_patterns=["*.json", "model*.safetensors"],
                    ignore_patterns=["*/*"],
                )
            )
            write_golden(name, folder, real_prompts(folder))
            continue
        with tempfile.TemporaryDirectory() as scratch:
            if model := family_models.MODELS.get(name):
                folder = family_models.write_model(Path(scratch), model)
                write_golden(name, folder, model.prompts(), family_models.NEW_TOKENS)
            else:
                folder = tiny_models.write_model(Path(scratch), tiny_models.RECIPES[name])
                write_golden(name, folder, tiny_models.token_prompts())


if __name__ == "__main__":
    main()
