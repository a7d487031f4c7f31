"""Writes what transformers makes of the pictures in qwen_image_models.py, in float32.

    python tests/reference/make_qwen_image_golden.py

The image processor is the one that resizes with Pillow. Needs torch and transformers.
"""

import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast, Qwen2VLImageProcessorPil

import image_models
import qwen_image_models
from make_golden import generate
from make_image_golden import load, write
from qwen_image_models import IMAGE_TOKEN, PROCESSOR


def checksum(processor, picture, settings):
    """Of the resized picture, which is put together again from its patches."""
    inputs = processor([picture], **settings, do_rescale=False, do_normalize=False)
    _, height, width = inputs["image_grid_thw"][0]
    side = PROCESSOR["patch_size"]
    patches = np.uint8(inputs["pixel_values"]).reshape(height // 2, width // 2, 2, 2, 3, 2, side, side)
    return zlib.crc32(patches[:, :, :, :, :, 0].transpose(0, 2, 5, 1, 3, 6, 4).tobytes())


def answer(model, processor, tokenizer, turns, settings):
    """Qwen3VLProcessor needs torchvision for its videos, so the image tokens are repeated here."""
    pictures = [item for turn in turns for item in turn if not isinstance(item, str)]
    messages = image_models.chat(*turns)
    for message in messages:
        message["content"] = [part if "text" in part else {"type": "image"} for part in message["content"]]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = dict(processor(pictures, return_tensors="pt", **settings)) if pictures else {}
    counts = iter((inputs["image_grid_thw"].prod(-1) // 4).tolist() if pictures else [])
    prompt = []
    for token in tokenizer.encode(text, add_special_tokens=False):
        prompt += [token] * (next(counts) if token == IMAGE_TOKEN else 1)
    if pictures:
        inputs["mm_token_type_ids"] = (torch.tensor([prompt]) == IMAGE_TOKEN).int()
    model.model.rope_deltas = None
    return {"prompt_ids": prompt, "steps": generate(model, prompt, 8, **inputs)}


def main():
    torch.set_num_threads(1)
    for name in qwen_image_models.NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = qwen_image_models.write_model(Path(scratch), name, "saved")
            processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
            tokenizer, model = PreTrainedTokenizerFast.from_pretrained(folder), load(folder)
            cases = qwen_image_models.cases()
            write(f"{name}-images", [answer(model, processor, tokenizer, *case) for case in cases])
    pictures = [image_models.noise(*size) for size in qwen_image_models.SIZES]
    write(
        "qwen-tiles",
        [
            [checksum(processor, each, settings) for settings in qwen_image_models.SETTINGS]
            for each in pictures
        ],
    )


if __name__ == "__main__":
    main()
