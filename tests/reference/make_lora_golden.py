"""Writes golden/lora.json, which is what PEFT saves for each adapter of lora_models.py less the values, and
golden/lora-NAME.jsonl: what PEFT generates with it in float32, or its raw outputs for another task.

    python tests/reference/make_lora_golden.py [NAME...]

Needs peft (the files were made with 0.22), and what make_quantized_golden.py needs.
"""

import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer

import family_models
import lora_models
import make_golden
import make_quantized_golden
import quantized_models
from lora_models import ADAPTERS, PREFIX

WEIGHTS = "adapter_model.safetensors"
CLASSES = {
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "FEATURE_EXTRACTION": transformers.AutoModel,
}


def load_base(adapter, scratch):
    base = adapter.base
    folder = lora_models.write_base(scratch / "base", base)
    if model := quantized_models.MODELS.get(base):
        tensors = make_quantized_golden.plain_tensors(model, folder)
        folder = family_models.write_model(
            scratch / "plain", family_models.Model(model.config, "F32"), tensors
        )
    head = {"num_labels": adapter.labels, "ignore_mismatched_sizes": True} if adapter.labels else {}
    return CLASSES[adapter.task].from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **head
    )


def what_peft_saves(adapter, scratch):
    config = peft.LoraConfig(task_type=adapter.task, **adapter.options)
    peft.get_peft_model(load_base(adapter, scratch), config).save_pretrained(scratch / "fresh")
    written = json.loads((scratch / "fresh/adapter_config.json").read_text())
    if isinstance(written["target_modules"], list):
        written["target_modules"].sort()
    tensors = sorted(load_file(scratch / "fresh" / WEIGHTS).items())
    return {
        "config": written | {"base_model_name_or_path": None},
        "shapes": {key.removeprefix(PREFIX): list(tensor.shape) for key, tensor in tensors},
    }


@torch.inference_mode()
def write_outputs(name, model, folder):
    """Of the one embedding model, the last token's hidden state."""
    lines = []
    for encoding in Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(lora_models.TEXTS):
        ids = torch.tensor([encoding.ids])
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids))[0][0]
        values = output[-1] if ADAPTERS[name].task == "FEATURE_EXTRACTION" else output.flatten()
        lines.append(json.dumps([round(value, 5) for value in values.tolist()], separators=(",", ":")) + "\n")
    lora_models.SAVED.with_name(f"lora-{name}.jsonl").write_text("".join(lines))


def write_golden(name, saved, scratch):
    folder = lora_models.write_adapter(scratch / "seeded", name, saved)
    model = peft.PeftModel.from_pretrained(load_base(ADAPTERS[name], scratch), folder).eval()
    model.save_pretrained(scratch / "again")
    ours, theirs = load_file(folder / WEIGHTS), load_file(scratch / "again" / WEIGHTS)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key].float(), theirs[key]) for key in ours)
    if ADAPTERS[name].task == "CAUSAL_LM":
        make_golden.write_cases(f"lora-{name}", model, lora_models.PROMPTS, lora_models.NEW_TOKENS)
    else:
        write_outputs(name, model, scratch / "base")


def main():
    torch.set_num_threads(1)
    lines = []
    for name, adapter in ADAPTERS.items():
        if name in (sys.argv[1:] or ADAPTERS):
            with tempfile.TemporaryDirectory() as scratch:
                saved = what_peft_saves(adapter, Path(scratch))
                write_golden(name, saved, Path(scratch))
        else:
            saved = lora_models.saved_by_peft()[name]
        lines.append(f"{json.dumps(name)}:{json.dumps(saved, separators=(',', ':'))}")
    lora_models.SAVED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
