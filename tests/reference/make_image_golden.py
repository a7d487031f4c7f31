"""Writes what transformers makes of the pictures in image_models.py, in float32.

    python tests/reference/make_image_golden.py tiles | tiny | real [CASE...]

`tiles` writes checksums of the processor's tiles. The other two write the prompts and the greedy answers, and
`real` rewrites only the cases that are named by number, if any are. Needs torch and transformers.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    PreTrainedTokenizerFast,
)

import image_models
from make_golden import generate

GOLDEN = Path(__file__).parent / "golden"


def write(name, cases):
    lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in cases]
    (GOLDEN / f"{name}.jsonl").write_text("".join(lines))


def tiny_processor(folder):
    return Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder),
        PreTrainedTokenizerFast.from_pretrained(folder),
        image_models.ROWS_PER_TILE,
        image_models.CHAT_TEMPLATE,
    )


def tile_checksums(processor, picture, settings):
    raw = settings | {"do_rescale": False, "do_normalize": False}
    (tiles,) = processor.image_processor([picture], **raw)["pixel_values"]
    return [zlib.crc32(np.uint8(tile).transpose(1, 2, 0).tobytes()) for tile in tiles]


def model_inputs(processor, turns, settings):
    """The prompt's ids, and the model's other arguments."""
    pictures = [item for turn in turns for item in turn if not isinstance(item, str)]
    messages = image_models.chat(*turns)
    for message in messages:
        message["content"] = [part if "text" in part else {"type": "image"} for part in message["content"]]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(
        text=text, images=pictures or None, add_special_tokens=False, return_tensors="pt", **settings
    )
    return inputs["input_ids"][0].tolist(), {"pixel_values": inputs["pixel_values"]} if pictures else {}


def answer(model, processor, turns, settings, new_tokens):
    prompt, extras = model_inputs(processor, turns, settings)
    return {"prompt_ids": prompt, "steps": generate(model, prompt, new_tokens, **extras)}


def load(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model


def write_real(numbers):
    folder = snapshot_download(
        image_models.REAL_MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]
    )
    model, processor = load(folder), AutoProcessor.from_pretrained(folder, backend="pil")
    path = GOLDEN / "smolvlm-256m.jsonl"
    cases = dict(enumerate(map(json.loads, path.read_text().splitlines()))) if numbers else {}
    for number, (turns, settings) in enumerate(image_models.real_cases()):
        if number in numbers or not numbers:
            case = cases[number] = answer(model, processor, turns, settings, 24)
            tokens = [top[0][0] for top in case["steps"]] + [model.generation_config.eos_token_id]
            del case["steps"][tokens.index(tokens[-1]) + 1 :]
            case["text"] = processor.decode(tokens[: len(case["steps"])], skip_special_tokens=True)
            case["tiles"] = tile_checksums(processor, turns[0][0], {})
            print(number, case["text"], flush=True)
            write(path.stem, cases.values())


def main():
    kind, *numbers = sys.argv[1:]
    if kind == "real":
        write_real([int(number) for number in numbers])
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = image_models.write_model(Path(scratch))
        processor = tiny_processor(folder)
        if kind == "tiny":
            model = load(folder)
            write("idefics3", [answer(model, processor, *case, 8) for case in image_models.tiny_cases()])
            return
        pictures = [image_models.noise(*size) for size in image_models.SIZES]
        write(
            "idefics3-tiles",
            [
                [tile_checksums(processor, each, settings) for settings in image_models.SETTINGS]
                for each in pictures
            ],
        )


if __name__ == "__main__":
    main()
