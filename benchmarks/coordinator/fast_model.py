"""Writes a model with a large vocabulary and very short steps, to be served with `--load-format dummy`.

The model is one narrow layer. Its vocabulary is SmolLM2's, filled up to the size of Qwen's with GPT-2's and
XLM-RoBERTa's tokens. Against it, the cost of making and applying token masks is as visible as it can be.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers.pre_tokenizers import ByteLevel

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 151936,
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def read(model: str, name: str) -> Any:
    return json.loads(Path(hf_hub_download(model, name)).read_text())


def other_tokens() -> Iterator[str]:
    """In the byte-level spelling of SmolLM2's tokenizer."""
    yield from read("openai-community/gpt2", "tokenizer.json")["model"]["vocab"]
    speller = ByteLevel(add_prefix_space=False, use_regex=False)
    for piece, _ in read("FacebookAI/xlm-roberta-base", "tokenizer.json")["model"]["vocab"]:
        yield speller.pre_tokenize_str(piece.replace("▁", " "))[0][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    tokenizer = read(BASE, "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    for token in other_tokens():
        if len(vocabulary) < SHAPE["vocab_size"]:
            vocabulary.setdefault(token, len(vocabulary))

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(read(BASE, "config.json") | SHAPE))
    for name in ("tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(hf_hub_download(BASE, name), folder / name)


if __name__ == "__main__":
    main()
