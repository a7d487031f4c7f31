"""Tiny models, tokenizers and adapters, each with one file or key that is easy to misread.

make_folder_golden.py records what transformers and PEFT make of each.
"""

import json
import struct

import numpy as np

import family_models
import tiny_models
from checkpoints import encode, header, uniform
from tiny_models import RECIPES, Recipe, random_tensors
from tiny_tokenizer import BOS, EOS, SPECIALS

NEW_TOKENS = 4
PROMPTS = [prompt for prompt in tiny_models.token_prompts() if len(prompt) in (3, 47)]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def add_tensors(path, tensors, dtype):
    """Appends to a safetensors file, in a type of their own."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    entries, body = json.loads(data[8:start]), data[start:]
    for name, values in tensors.items():
        stored = encode(values, dtype)
        offsets = [len(body), len(body) + len(stored)]
        entries[name] = {"dtype": dtype, "shape": list(values.shape), "data_offsets": offsets}
        body += stored
    text = json.dumps(entries).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def tiny(folder, name="grouped", **changes):
    return tiny_models.write_model(folder, Recipe(RECIPES[name].config | changes, RECIPES[name].dtype))


def with_head(dtype, change):
    """The tied model, saved with a head that `change` makes of its embedding."""

    def write(folder):
        stored = encode(random_tensors(RECIPES["grouped"].config)[EMBEDDING], "BF16")
        values = (np.frombuffer(stored, "<u2").astype("<u4") << 16).view("<f4").reshape(267, -1)
        add_tensors(tiny(folder) / "model.safetensors", {HEAD: change(values)}, dtype)
        return folder

    return write


def one_row_changed(values):
    values[200] = 4 * np.abs(values[200])
    return values


def with_spare_tensors(folder):
    names = {
        "model.layers.0.self_attn.rotary_emb.cos_cached": (1, 1, 8, 64),
        "model.layers.1.self_attn.k_proj.k_scale": (),
        "model.layers.1.self_attn.kv_scale": (1,),
        "model.position_ids": (1, 8),
        "v_head.summary.weight": (1, 144),
        "score.weight": (2, 144),
        "mtp.layers.0.mlp.up_proj.weight": (200, 144),
        "model.layers.2.eh_proj.weight": (144, 288),
    }
    tensors = {name: uniform(name, shape, -1, 1) for name, shape in names.items()}
    tensors["model.layers.0.mlp.up_proj.bias"] = np.zeros(200)
    add_tensors(tiny(folder) / "model.safetensors", tensors, "F32")
    return folder


def with_rope(scaling, **changes):
    return lambda folder: tiny(folder, rope_scaling=scaling, original_max_position_embeddings=32, **changes)


def gemma3_with_yarn(folder):
    family_models.write_model(folder, family_models.MODELS["gemma3"])
    yarn = {"rope_type": "yarn", "factor": 4.0}
    edit_json(folder / "config.json", rope_scaling=yarn, original_max_position_embeddings=32)
    return folder


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 32, "long_factor": [1.5] * 32}

MODELS = {
    "head-with-one-other-row": with_head("BF16", one_row_changed),
    "head-in-float32": with_head("F32", lambda values: values[::-1] * 1.001),
    "head-copied-to-float32": with_head("F32", lambda values: values),
    "spare-tensors": with_spare_tensors,
    "yarn-at-the-top": with_rope({"rope_type": "yarn", "factor": 4.0}),
    "yarn-in-both-places": with_rope(
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    ),
    "llama3-at-the-top": with_rope(tiny_models.LLAMA3_SCALING),
    "longrope-at-the-top": with_rope(LONG_ROPE),
    "yarn-for-each-layer-type": gemma3_with_yarn,
}

# Tokenizers

TEXTS = [
    "the <tool> in <|new|>there<pad> <|endoftext|>",
    "<s>The Other é é 1234 don'T\r\n\n  he</s><image><|turn|>",
    "th\u0331e  he\u0331r 中文 inThe 2024 ",
]


def described(content, special=True, **flags):
    plain = {"normalized": False, "lstrip": False, "rstrip": False, "single_word": False}
    return {"content": content, "special": special} | plain | flags


SAVED_TOKENS = {str(BOS + index): described(text) for index, text in enumerate(SPECIALS)}
NEXT = BOS + len(SPECIALS)
TWO_MORE = {str(NEXT + 1): described("<tool>", False), str(NEXT): described("<|new|>")}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}


def tokenizer(settings, files=None, split=False, model_type="llama"):
    """`split` leaves vocab.json and merges.txt in place of tokenizer.json."""

    def write(folder):
        tiny(folder)
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        for name, contents in (files or {}).items():
            (folder / name).write_text(json.dumps(contents))
        if split:
            model = json.loads((folder / "tokenizer.json").read_text())["model"]
            (folder / "tokenizer.json").unlink()
            (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
            (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *model["merges"], ""]))
        return folder

    return write


def bert_tokenizer(model_type="bert", **settings):
    """Its tokenizer.json keeps the case."""
    markers = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [*markers, "the", "The", "other", "Other", "e", "é", "<", ">", "中"]
    flags = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": False}
    saved = {
        "added_tokens": [{"id": index} | described(text) for index, text in enumerate(markers)],
        "normalizer": {"type": "BertNormalizer"} | flags,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: index for index, word in enumerate(words)},
        },
    }
    return tokenizer(settings, {"tokenizer.json": saved}, model_type=model_type)


def xlm_roberta_tokenizer(model_type="xlm-roberta", **settings):
    markers = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [*markers, "▁", "▁the", "the", "▁in", "in", "▁he", *"ther"]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    saved = {
        "added_tokens": [{"id": index} | described(text) for index, text in enumerate(markers)],
        "normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
        "pre_tokenizer": metaspace,
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]},
        "decoder": metaspace,
        "model": {"type": "Unigram", "unk_id": 3, "vocab": [[piece, -1.0] for piece in pieces]},
    }
    return tokenizer(settings, {"tokenizer.json": saved}, model_type=model_type)


def byte_tokenizer(model_type, pattern=r"\d|\D+", size=0, version=None, **settings):
    """Its merges join a letter to a combining mark, to a capital and to a space, so patterns differ on it.

    `size` fills the vocabulary up. `version` is the transformers_version in config.json.
    """

    def write(folder):
        tokenizer({"bos_token": "<s>", "eos_token": "</s>"} | settings, model_type=model_type)(folder)
        edit_json(folder / "config.json", transformers_version=version)
        edit_json(folder / "tokenizer_config.json", **dict.fromkeys(["unk_token", "pad_token", "mask_token"]))
        saved = json.loads((folder / "tokenizer.json").read_text())
        model = saved["model"]
        model["merges"] = ["e Ì", "n T", "r Ġ", *model["merges"]]
        fillers = [f"unused{index}" for index in range(size)]
        for piece in [*SPECIALS, "eÌ", "nT", "rĠ", *fillers]:
            model["vocab"].setdefault(piece, len(model["vocab"]))
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        steps = [split, saved["pre_tokenizer"] | {"use_regex": False}]
        edit_json(
            folder / "tokenizer.json", model=model, pre_tokenizer={"type": "Sequence", "pretokenizers": steps}
        )
        return folder

    return write


def llama_tokenizer(model_type="llama", name="LlamaTokenizerFast", **settings):
    """Its tokenizer.json has the steps that Llama 2's was saved with."""
    markers = ["<unk>", "<s>", "</s>"]
    merges = ["▁ t", "h e", "▁t he", "▁ ▁", "▁ he", "i n", "▁ in", "▁ <"]
    pieces = [*markers, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thein<"]
    pieces += [merge.replace(" ", "") for merge in merges]
    mark_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    restore_spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    saved = {
        "added_tokens": [{"id": index} | described(text) for index, text in enumerate(markers)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, mark_spaces]},
        "decoder": {
            "type": "Sequence",
            "decoders": [restore_spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {piece: index for index, piece in enumerate(pieces)},
            "merges": merges,
        },
    }
    files = {"tokenizer.json": saved}
    return tokenizer({"tokenizer_class": name} | settings, files, model_type=model_type)


ALL_DESCRIBED = {"added_tokens_decoder": SAVED_TOKENS | TWO_MORE, "bos_token": "<s>", "eos_token": "</s>"}
NO_INFILLING = dict.fromkeys(["prefix_token", "middle_token", "suffix_token", "eot_token", "fill_token"])

# The decoders' model types, each of which has its own say in the choice of a class.
QWEN_BY_FORCE = ["qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"]
MODEL_TYPES = [
    *QWEN_BY_FORCE,
    *("qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_vl", "qwen3_vl_moe"),
    *("mistral", "mixtral", "ministral3", "mistral3", "phi3", "granite", "granitemoe", "smolvlm", "idefics3"),
    *("gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text", "llama4", "llama4_text", "olmo3", "gpt2"),
    *("nemotron_h", "glm4_moe", "minimax_m2", "gpt_oss", "mimo_v2_flash"),
]

TOKENIZERS = {
    "described": tokenizer(GENERIC | ALL_DESCRIBED),
    "described-with-a-gap": tokenizer(GENERIC | {"added_tokens_decoder": {"300": described("<|new|>")}}),
    "described-with-other-flags": tokenizer(
        GENERIC | {"added_tokens_decoder": SAVED_TOKENS | {str(EOS): described("</s>", False, lstrip=True)}}
    ),
    "described-from-the-vocabulary": tokenizer(GENERIC | {"added_tokens_decoder": {"257": described("he")}}),
    "only-named": tokenizer(
        GENERIC
        | {"pad_token": "<pad>", "eos_token": "<|new|>", "image_token": "<image>"}
        | {"additional_special_tokens": ["<tool>"]}
    ),
    "older-lists": tokenizer(
        GENERIC | {"eos_token": "</s>"},
        {
            "added_tokens.json": {"<tool>": NEXT + 1, "<|new|>": NEXT},
            "special_tokens_map.json": {"eos_token": "<|new|>", "pad_token": described("<pad>", rstrip=True)},
        },
    ),
    "older-lists-overruled": tokenizer(
        GENERIC | ALL_DESCRIBED,
        {"added_tokens.json": {"<image>": NEXT + 2}, "special_tokens_map.json": {"pad_token": "<pad>"}},
    ),
    "prefix-space": tokenizer(
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "unk_token": None} | ALL_DESCRIBED,
        model_type="gpt2",
    ),
    "lower-case": bert_tokenizer(tokenizer_class="BertTokenizer", do_lower_case=True),
    "bert-by-default": bert_tokenizer("distilbert", tokenizer_class="DistilBertTokenizerFast"),
    "bert-other-steps": bert_tokenizer(do_lower_case=False, strip_accents=True, tokenize_chinese_chars=False),
    "bert-other-markers": bert_tokenizer(cls_token="<|new|>", sep_token="[MASK]", unk_token="[PAD]"),
    "xlm-roberta": xlm_roberta_tokenizer("bert", tokenizer_class="XLMRobertaTokenizerFast"),
    "xlm-roberta-no-prefix-space": xlm_roberta_tokenizer(add_prefix_space=False),
    "xlm-roberta-null-prefix-space": xlm_roberta_tokenizer(add_prefix_space=None),
    "xlm-roberta-other-markers": xlm_roberta_tokenizer(bos_token="<mask>", eos_token="<|new|>"),
    "llama": llama_tokenizer(),
    "llama-legacy": llama_tokenizer(name="LlamaTokenizer", legacy=True, add_prefix_space=None),
    "llama-not-legacy": llama_tokenizer(legacy=False, add_prefix_space=True, pad_token="<pad>"),
    "llama-no-prefix-space": llama_tokenizer(legacy=True, add_prefix_space=False),
    "llama-under-another-name": llama_tokenizer(name="PreTrainedTokenizerFast", add_prefix_space=False),
    "llama-byte-level": tokenizer({"tokenizer_class": "LlamaTokenizerFast"} | ALL_DESCRIBED),
    **{
        f"llama-for-{model_type}": llama_tokenizer(model_type, legacy=False, add_prefix_space=False)
        for model_type in MODEL_TYPES
        if model_type not in QWEN_BY_FORCE
    },
    "llama-with-own-code": llama_tokenizer(
        "phi3", add_prefix_space=False, auto_map={"AutoTokenizer": ["a.B", None]}
    ),
    "code-llama": llama_tokenizer(name="CodeLlamaTokenizer", legacy=True, **NO_INFILLING),
    "code-llama-no-prefix-space": llama_tokenizer(
        name="CodeLlamaTokenizer", add_prefix_space=False, **NO_INFILLING
    ),
    **{
        f"gpt2-for-{model_type}": byte_tokenizer(
            model_type, tokenizer_class="GPT2Tokenizer", add_prefix_space=True
        )
        for model_type in MODEL_TYPES
    },
    **{
        f"unnamed-for-{model_type}": byte_tokenizer(model_type, add_prefix_space=True)
        for model_type in MODEL_TYPES
        if model_type not in ("gemma2", "gemma3", "gemma3_text")
    },
    **{
        f"qwen2-for-{model_type}": byte_tokenizer(model_type, tokenizer_class="Qwen2TokenizerFast")
        for model_type in ("qwen3_next", "qwen3_5", "qwen3_5_text")
    },
    "roberta-other-markers": byte_tokenizer("roberta", add_prefix_space=True, cls_token="<|turn|>"),
    **{
        f"fixed-regex-for-{model_type}-{size}-{version}": byte_tokenizer(
            model_type, size=size, version=version, fix_mistral_regex=True
        )
        for model_type, size, version in [
            ("mistral3", 100_000, "4.57.1"),
            ("mistral", 100_000, None),
            ("mistral", 100_000, "5.0.0"),
            ("mistral", 0, None),
            ("ministral3", 100_000, None),
        ]
    },
    "gpt2-files": tokenizer({}, split=True, model_type="gpt2"),
    "gpt2-files-with-ends": tokenizer(
        {"tokenizer_class": "GPT2TokenizerFast", "add_bos_token": True, "add_eos_token": True}
        | ALL_DESCRIBED,
        split=True,
        model_type="gpt2",
    ),
    "gpt2-files-for-llama": tokenizer({"tokenizer_class": "GPT2Tokenizer"} | ALL_DESCRIBED, split=True),
    "qwen2-files": tokenizer(
        {"tokenizer_class": "Qwen2Tokenizer"} | ALL_DESCRIBED, split=True, model_type="qwen2"
    ),
    "qwen3-files": tokenizer({}, {"added_tokens.json": {"<tool>": BOS}}, split=True, model_type="qwen3"),
}

# Rules for generation: the file that has them, and a function from the tokens that the model writes after the
# first prompt to its keys

RULE_TOKENS = 12
EAGER_END = {"sequence_bias": [[[EOS], 50.0]]}
RULES = {
    "suppress": (
        "generation_config.json",
        lambda usual: {"suppress_tokens": [*usual[:3], *range(90, 130), 999]},
    ),
    "begin": ("generation_config.json", lambda usual: {"begin_suppress_tokens": usual}),
    "begin-and-minimum": (
        "generation_config.json",
        lambda usual: {
            "begin_suppress_tokens": [7],
            "sequence_bias": [[[7], 1.0], [[EOS], 90.0], [[7], 50.0]],
            "min_new_tokens": 4,
        },
    ),
    "bad-words": (
        "generation_config.json",
        lambda usual: {"bad_words_ids": [[usual[0]], [EOS]], "min_length": 8} | EAGER_END,
    ),
    "in-config": ("config.json", lambda usual: {"suppress_tokens": usual[:2], "no_repeat_ngram_size": 0}),
    "penalty-in-config": ("config.json", lambda usual: {"repetition_penalty": 0.2}),
}

# Sampling defaults: the keys to add to config.json, and whether a generation_config.json is beside it

SAMPLING_KEYS = ["temperature", "top_k", "top_p", "max_new_tokens"]
DEFAULTS = {
    "defaults-in-config": ({"do_sample": True, "temperature": 0.4, "top_k": 9, "max_new_tokens": 9}, False),
    "defaults-in-text-config": (
        {"do_sample": True, "top_p": None, "max_new_tokens": 7}
        | {"text_config": {"temperature": 3.0, "top_p": 0.6, "max_new_tokens": 2}},
        False,
    ),
    "defaults-beside-the-file": ({"do_sample": True, "temperature": 0.4, "max_new_tokens": 9}, True),
}


def with_defaults(folder, keys, has_file):
    """Only a model with a vision tower has a text_config."""
    family_models.write_model(
        folder, family_models.MODELS["gemma3-vision" if "text_config" in keys else "gemma3"]
    )
    (folder / "generation_config.json").unlink(missing_ok=True)
    if has_file:
        edit_json(folder / "generation_config.json", do_sample=True, top_k=5)
    saved = json.loads((folder / "config.json").read_text())
    if "text_config" in keys:
        keys = keys | {"text_config": saved["text_config"] | keys["text_config"]}
    edit_json(folder / "config.json", **keys)
    return folder


def with_rules(folder, file, keys):
    (tiny(folder) / "generation_config.json").unlink(missing_ok=True)
    edit_json(folder / file, **{"eos_token_id": EOS} | keys)
    return folder


# Adapters: the base, the vocabulary size that it was resized to, and the options of peft.LoraConfig

ADDED_TOKENS = ["<|new|>", "<tool>"]
ADAPTER_TEXT = "the <tool> in <|new|>"
ADAPTERS = {
    "resized-tied": ("grouped", 269, {"target_modules": ["q_proj", "down_proj"]}),
    "resized-saved": (
        "grouped",
        269,
        {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ),
    "resized-adapted": ("grouped", 320, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "resized-smaller": ("llama3", 269, {"target_modules": ["embed_tokens", "v_proj"]}),
}


def adapter_tensor(adapter, name, shape):
    """A tied model's two saved matrices are one tensor, unless they are in modules_to_save."""
    base, _, options = ADAPTERS[adapter]
    is_whole = "lora_" not in name
    tied = RECIPES[base].config["tie_word_embeddings"] and "modules_to_save" not in options
    seed = adapter if is_whole and tied else f"{adapter} {name}"
    if len(shape) == 1:
        return uniform(seed, shape, 0.8, 2.5)
    bound = (2.5 if is_whole else 0.4) * (3 / shape[1]) ** 0.5
    return uniform(seed, shape, -bound, bound)


def write_adapter(folder, name, saved):
    """`saved` is what PEFT wrote: its config, and the shapes of its tensors. The base goes beside it."""
    base = tiny(folder / "base", ADAPTERS[name][0])
    adapter = folder / "adapter"
    adapter.mkdir()
    edit_json(adapter / "adapter_config.json", **saved["config"] | {"base_model_name_or_path": str(base)})
    data = b"".join(encode(adapter_tensor(name, *entry), "F32") for entry in saved["shapes"].items())
    (adapter / "adapter_model.safetensors").write_bytes(header(saved["shapes"], "F32") + data)
    tokens = json.loads((base / "tokenizer.json").read_text())
    tokens["added_tokens"] += [{"id": NEXT + i} | described(text) for i, text in enumerate(ADDED_TOKENS)]
    edit_json(adapter / "tokenizer.json", **tokens)
    edit_json(
        adapter / "tokenizer_config.json",
        **json.loads((base / "tokenizer_config.json").read_text()) | GENERIC,
    )
    return adapter
