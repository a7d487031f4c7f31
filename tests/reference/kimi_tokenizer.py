"""Writes tokenizer files of Kimi's kind: a tiktoken.model, and the tokenizer_config.json beside it."""

import base64
import json

BYTES = [bytes([byte]) for byte in range(256)]
SPECIAL_IDS = 256
# Each name's place among the special ids, and whether it is marked special.
NAMES = {
    "[BOS]": (0, True),
    "[EOS]": (1, True),
    "<|im_end|>": (2, True),
    "<|im_user|>": (3, False),
    "<|im_assistant|>": (4, True),
    "<|im_middle|>": (17, True),
    "<think>": (22, False),
    "<é>": (30, False),
    "[UNK]": (254, True),
    "[PAD]": (255, True),
}
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_{{ message.role }}|>{{ message.role }}<|im_middle|>{{ message.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)


def lines(tokens):
    return [b"%s %d" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]


def write(folder, tokens=BYTES, **changes):
    """`tokens` are in the order of their ranks. `changes` are keys of the config; None removes one."""
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tiktoken.model").write_bytes(b"\n".join(lines(tokens)) + b"\n")
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            str(len(tokens) + place): {"content": name, "special": special}
            for name, (place, special) in NAMES.items()
        },
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>"],
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "unk_token": "[UNK]",
        "pad_token": "[PAD]",
        "chat_template": CHAT_TEMPLATE,
    } | changes
    kept = {key: value for key, value in config.items() if value is not None}
    (folder / "tokenizer_config.json").write_text(json.dumps(kept))
    return folder
