"""The byte-level tokenizer and chat template of the tiny models. Token N, below 256, is the byte N."""

import json

MERGES = [
    (b" ", b"t"),
    (b"h", b"e"),
    (b" t", b"he"),
    (b"i", b"n"),
    (b" ", b"a"),
    (b"e", b"r"),
    (b"\xc3", b"\xa9"),
]
SPECIALS = ["<s>", "</s>", "<|turn|>", "<|end|>"]

TOKEN_BYTES = [bytes([byte]) for byte in range(256)] + [left + right for left, right in MERGES]
BOS, EOS, TURN, END_OF_TURN = range(len(TOKEN_BYTES), len(TOKEN_BYTES) + len(SPECIALS))

# It prints the BOS that the tokenizer also adds, as Llama's do.
CHAT_TEMPLATE = """\
{{ bos_token }}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}
        {{- raise_exception('the system message must come first') }}
    {%- endif %}
    {{- '<|turn|>' + message.role + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '[' + call.function.name + ']' }}
    {%- endfor %}
    {{- '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn|>assistant\\n' }}
{%- endif %}
"""

_HIDDEN = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]


def _spell(token):
    """A token as tokenizer.json writes it: bytes that do not print move to U+0100 and up."""
    return "".join(chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in token)


def write_tokenizer(folder, newer_layout=False):
    """The newer layout has merges as pairs, and the template in a file of its own."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"special": True, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False}
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    pairs = [[_spell(left), _spell(right)] for left, right in MERGES]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": BOS + index, "content": text, **flags} for index, text in enumerate(SPECIALS)
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {_spell(token): index for index, token in enumerate(TOKEN_BYTES)},
            "merges": pairs if newer_layout else [" ".join(pair) for pair in pairs],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
    }
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    if newer_layout:
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    else:
        settings["chat_template"] = CHAT_TEMPLATE
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
