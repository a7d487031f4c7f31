"""Writes what transformers and PEFT make of the folders in saved_folders.py: golden/folder-NAME.jsonl for
each model and adapter, and golden/folders.json with the tokenizers' ids, the tokens that are generated
under each set of rules, the sampling defaults, and what PEFT saved, less the values.

    python tests/reference/make_folder_golden.py

Needs torch, transformers and peft (the files were made with 2.16, 5.27 and 0.22).
"""

import json
import tempfile
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import make_golden
import saved_folders
from saved_folders import NEW_TOKENS, PROMPTS


def describe_tokenizer(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    ids = [tokenizer(text).input_ids for text in saved_folders.TEXTS]
    texts = [tokenizer.decode(each, skip_special_tokens=True) for each in ids]
    return {"size": len(tokenizer), "end": tokenizer.eos_token_id, "ids": ids, "texts": texts}


def generate(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    settings = {"do_sample": False, "max_new_tokens": saved_folders.RULE_TOKENS}
    return [model.generate(torch.tensor([ids]), **settings)[0, len(ids) :].tolist() for ids in PROMPTS]


def describe_rules(folder, file, make_keys):
    usual = generate(saved_folders.with_rules(folder, file, {}))
    keys = make_keys(usual[0])
    tokens = generate(saved_folders.with_rules(folder, file, keys))
    assert tokens != usual
    return {"keys": keys, "tokens": tokens}


def describe_defaults(folder):
    defaults = AutoModelForCausalLM.from_pretrained(folder).generation_config.to_diff_dict()
    return {key: defaults[key] for key in saved_folders.SAMPLING_KEYS if key in defaults}


def resized(folder, size):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.resize_token_embeddings(size, mean_resizing=False)
    return model


def write_adapter_golden(name, scratch):
    base, size, options = saved_folders.ADAPTERS[name]
    base = saved_folders.tiny(scratch / "first", base)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options)
    peft.get_peft_model(resized(base, size), config).save_pretrained(scratch / "fresh")
    written = json.loads((scratch / "fresh/adapter_config.json").read_text())
    written["target_modules"].sort()
    tensors = sorted(load_file(scratch / "fresh/adapter_model.safetensors").items())
    saved = {
        "config": written | {"base_model_name_or_path": None},
        "shapes": {key: list(tensor.shape) for key, tensor in tensors},
    }
    folder = saved_folders.write_adapter(scratch, name, saved)
    prompt = AutoTokenizer.from_pretrained(folder)(saved_folders.ADAPTER_TEXT).input_ids
    model = peft.PeftModel.from_pretrained(resized(base, size), folder).eval()
    make_golden.write_cases(f"folder-{name}", model, [prompt, *PROMPTS], NEW_TOKENS)
    return saved


def main():
    torch.set_num_threads(1)
    records = {}
    with tempfile.TemporaryDirectory() as scratch:

        def fresh(name):
            (Path(scratch) / name).mkdir()
            return Path(scratch) / name

        for name, write in saved_folders.MODELS.items():
            make_golden.write_golden(f"folder-{name}", write(fresh(name)), PROMPTS, NEW_TOKENS)
        for name, write in saved_folders.TOKENIZERS.items():
            records[name] = describe_tokenizer(write(fresh(name)))
        for name, rules in saved_folders.RULES.items():
            records[name] = describe_rules(fresh(name), *rules)
        for name, case in saved_folders.DEFAULTS.items():
            records[name] = describe_defaults(saved_folders.with_defaults(fresh(name), *case))
        for name in saved_folders.ADAPTERS:
            records[name] = write_adapter_golden(name, fresh(name))
    lines = [
        f"{json.dumps(name)}:{json.dumps(each, separators=(',', ':'))}" for name, each in records.items()
    ]
    (Path(__file__).parent / "golden/folders.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
