"""A model that answers a prompt's last character with a script, and any other prompt with noise."""

import json

import numpy as np

from tiny_models import Recipe, llama_config, tensor_shapes, write_model
from tiny_tokenizer import BOS, EOS, SPECIALS, TOKEN_BYTES, _spell

HIDDEN = 256


def _cut(text, taken):
    """Pieces of five bytes or more that are not tokens yet. They cut through marks and characters."""
    pieces, rest = [], text.encode()
    while rest:
        length = next(n for n in range(5, 99) if rest[:n] not in [*taken, *pieces] or n >= len(rest))
        length = len(rest) if len(rest) - length < 5 else length
        pieces.append(rest[:length])
        rest = rest[length:]
    return pieces


def write_scripted_model(folder, template, scripts, specials=(), context=4096):
    """`scripts` lists texts and `specials` for each cue. No token may have two successors."""
    tokens = [*TOKEN_BYTES, *(name.encode() for name in [*SPECIALS, *specials])]
    successors = {}
    for cue, script in scripts.items():
        chain = [ord(cue)]
        for part in script:
            for piece in [part.encode()] if part in specials else _cut(part, tokens):
                tokens += [] if piece in tokens else [piece]
                chain.append(tokens.index(piece))
        for token, successor in zip(chain, [*chain[1:], EOS], strict=True):
            assert successors.setdefault(token, successor) == successor, tokens[token]

    config = llama_config(
        HIDDEN, 2, 64, len(tokens) + 3, num_hidden_layers=1, max_position_embeddings=context
    )
    tensors = {name: np.zeros(shape, np.float32) for name, shape in tensor_shapes(config).items()}
    tensors["model.norm.weight"][:] = 1
    for place, (token, successor) in enumerate(successors.items()):
        tensors["model.embed_tokens.weight"][token, place] = 1
        tensors["lm_head.weight"][successor, place] = 2
    write_model(folder, Recipe(config, "F32", newer_layout=True), tensors)

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {_spell(token): index for index, token in enumerate(tokens)}
    tokenizer["added_tokens"] += [
        tokenizer["added_tokens"][0] | {"id": BOS + len(SPECIALS) + index, "content": name}
        for index, name in enumerate(specials)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(template)
    return folder
