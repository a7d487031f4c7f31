"""Prints how far transformers in bfloat16 is from the golden files, which it wrote in float32.

    python tests/reference/bfloat16_error.py

That is the yardstick for the server's error on a CPU that rounds the inputs of its products to bfloat16. The
errors are those that test_accuracy.py and test_images.py print. Needs torch, transformers and Pillow.
"""

import json

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

import image_models
import real_models
from make_image_golden import GOLDEN, model_inputs


def cases_of(name):
    return map(json.loads, (GOLDEN / f"{name}.jsonl").read_text().splitlines())


@torch.inference_mode()
def logprobs_along(model, case, **extras):
    """The logprobs at each of the case's steps, after the golden tokens."""
    tokens = case["prompt_ids"] + [top[0][0] for top in case["steps"][:-1]]
    logits = model(torch.tensor([tokens]), **extras).logits[0, -len(case["steps"]) :]
    return logits.double().log_softmax(-1)


def text_error(name):
    """Of the token that the model chooses."""
    model = AutoModelForCausalLM.from_pretrained(real_models.MODELS[name], dtype=torch.bfloat16)
    return max(
        abs(row.max().item() - dict(top)[row.argmax().item()])
        for case in cases_of(name)
        for row, top in zip(logprobs_along(model, case), case["steps"], strict=True)
    )


def image_error():
    """Of the five likeliest tokens, for the first picture."""
    model = AutoModelForImageTextToText.from_pretrained(image_models.REAL_MODEL, dtype=torch.bfloat16)
    processor = AutoProcessor.from_pretrained(image_models.REAL_MODEL, backend="pil")
    _, extras = model_inputs(processor, *next(iter(image_models.real_cases())))
    case = next(cases_of("smolvlm-256m"))
    return max(
        abs(row[token].item() - value)
        for row, top in zip(logprobs_along(model, case, **extras), case["steps"], strict=True)
        for token, value in top
    )


if __name__ == "__main__":
    for name in ("smollm2-135m", "smollm2-360m"):
        print(f"{name}: {text_error(name):.2g}")
    print(f"smolvlm-256m: {image_error():.2g}")
