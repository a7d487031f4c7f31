"""Writes golden/prompt-NAME.jsonl: what PEFT generates greedily in float32 after each prompt adapter.

    python tests/reference/make_prompt_golden.py

Needs torch, transformers and peft. The first line also has the adapter_config.json that PEFT saves.
"""

import json
import tempfile
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import prompt_models
from make_golden import TOP_TOKENS


def load_base(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def saved_by_peft(name, base, ours, folder):
    """The config of a new adapter of this kind, whose tensors must be named and shaped like ours."""
    config = peft.get_peft_config(prompt_models.config(name) | {"inference_mode": False})
    peft.get_peft_model(load_base(base), config).save_pretrained(folder)
    theirs, mine = (load_file(each / "adapter_model.safetensors") for each in (folder, ours))
    assert {key: value.shape for key, value in theirs.items()} == {
        key: value.shape for key, value in mine.items()
    }
    return json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}


@torch.inference_mode()
def run(model, prompt_ids):
    """The likeliest tokens of each step, and the logprob of each of the prompt's tokens after the first."""
    tokens, steps = list(prompt_ids), []
    for _ in range(prompt_models.NEW_TOKENS):
        ids = torch.tensor([tokens])
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        logprobs = output.logits[0, -len(tokens) :].double().log_softmax(-1)
        values, top = logprobs[-1].topk(TOP_TOKENS)
        steps.append(
            [[token, round(value, 6)] for token, value in zip(top.tolist(), values.tolist(), strict=True)]
        )
        tokens.append(top[0].item())
    scores = [round(logprobs[place, token].item(), 6) for place, token in enumerate(prompt_ids[1:])]
    return {"prompt_ids": prompt_ids, "steps": steps, "prompt_logprobs": scores}


def main():
    torch.set_num_threads(1)
    for name, adapter in prompt_models.ADAPTERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            base = prompt_models.write_base(Path(scratch) / "base", adapter.base)
            folder = prompt_models.write_adapter(Path(scratch) / "adapter", name)
            config = saved_by_peft(name, base, folder, Path(scratch) / "saved")
            prompt_models.write_adapter(folder, name, **config)
            model = peft.PeftModel.from_pretrained(load_base(base), folder).eval()
            cases = [run(model, prompt) for prompt in prompt_models.PROMPTS]
        cases[0]["config"] = config
        path = Path(__file__).parent / "golden" / f"prompt-{name}.jsonl"
        path.write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))
        closest = min(top[0][1] - top[1][1] for case in cases for top in case["steps"])
        print(f"{path.name}: the closest greedy choice is won by {closest:.6f}")


if __name__ == "__main__":
    main()
