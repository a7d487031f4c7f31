"""Seeded texts, and small tokenizers of every kind trained on them, for comparing with `tokenizers`."""

import functools
import json
import random

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

# Blocks in which Unicode has changed nothing since the oldest tables that either side uses.
SCRIPTS = [
    (0x21, 0x7E),
    (0x00, 0xFF),
    (0x100, 0x24F),
    (0x300, 0x36F),
    (0x391, 0x3C9),
    (0x400, 0x45F),
    (0x5D0, 0x5EA),
    (0x621, 0x669),
    (0x901, 0x96F),
    (0xE01, 0xE5B),
    (0x1100, 0x11FF),
    (0x1E00, 0x1EFF),
    (0x2000, 0x206F),
    (0x2150, 0x2189),
    (0x2460, 0x24FF),
    (0x3000, 0x30FF),
    (0x4E00, 0x4E80),
    (0xAC00, 0xAC80),
    (0xFB00, 0xFB06),
    (0xFF01, 0xFF9F),
    (0x1D400, 0x1D433),
    (0x1F600, 0x1F64F),
    (0x20000, 0x20020),
]
SPACES = " " * 8 + "\n\n\t\r\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u2028\u2029\u200b\u202f\u3000\ufeff"
PROSE = (
    "the The THE quick brown fox jumps over lazy dog tokenizer unbelievable internationalization I'm can't "
    "WE'RE he'll it's they've 'ſ do not n't naïve café İstanbul STRASSE straße ΟΔΟΣ Привет мир 你好 世界 "
    "こんにちは 한국어 مرحبا שלום नमस्ते สวัสดี camelCaseName HTTPServer . , ! ? ' ... ▁ ▁▁ ## </w> Ġ <0x41>"
)
CODE = [
    "for (int i = 0; i < n; i++) {\n    sum += a[i];\n}",
    "def f(x):\r\n\treturn x ** 2  # square",
    '{"key": [1, 2.5e-3, null]}',
    "https://example.com/a/b?c=d&e=%20",
    "<div class='x'>//\n/</div>",
]
ODDITIES = [
    "\0",
    "\ufffd",
    "👨‍👩‍👧‍👦",
    "🇯🇵🇫🇷",
    "👍🏽",
    "❤️",
    "e\u0301\u0323",
    "\uac00\u11a7",
    "\U0010ffff",
    "\ue000",
]


def fragment(generator, markers):
    kind = generator.randrange(12)
    if kind < 4:
        return " ".join(generator.choices(PROSE.split(), k=generator.randint(1, 4)))
    if kind < 7:
        first, last = generator.choice(SCRIPTS)
        return "".join(chr(generator.randint(first, last)) for _ in range(generator.randint(1, 6)))
    if kind == 7:
        return "".join(generator.choice(SPACES) * generator.choice([1, 1, 2, 9]) for _ in range(3))
    if kind == 8:
        return str(generator.randrange(10 ** generator.randint(1, 12)))
    if kind == 9:
        return generator.choice(CODE + ODDITIES)
    if kind == 10:
        return generator.choice("a.-=0é!") * generator.randint(2, 30)
    marker = generator.choice(markers or ["<none>"])
    return marker if generator.random() < 0.8 else marker[:-1]


def seeded_texts(count, seed, markers=()):
    """`markers` are added tokens to mix in, whole or cut short."""
    generator = random.Random(seed)
    texts = ["", " ", "\n", "\0", "a"]
    while len(texts) < count:
        parts = [fragment(generator, markers) for _ in range(generator.randint(1, 6))]
        texts.append(generator.choice(["", "", " "]).join(parts))
    return texts


def part(kind, **options):
    return {"type": kind, **options}


def split(regex, behavior="Isolated", invert=False):
    return part("Split", pattern={"Regex": regex}, behavior=behavior, invert=invert)


def replace(old, new, kind="String"):
    return part("Replace", pattern={kind: old}, content=new)


def byte_level(add_prefix_space=False, use_regex=True):
    return part("ByteLevel", add_prefix_space=add_prefix_space, trim_offsets=True, use_regex=use_regex)


def metaspace(scheme, splits):
    return part("Metaspace", replacement="▁", prepend_scheme=scheme, split=splits)


def normalizers(*steps):
    return part("Sequence", normalizers=steps)


def pretokenizers(*steps):
    return part("Sequence", pretokenizers=steps)


def decoders(*steps):
    return part("Sequence", decoders=steps)


def bert_normalizer(lowercase, strip_accents=None):
    options = {"clean_text": True, "handle_chinese_chars": True}
    return part("BertNormalizer", lowercase=lowercase, strip_accents=strip_accents, **options)


def template(*names):
    ids = {"<s>": [1], "</s>": [2, 0]}
    single = [{"SpecialToken" if name in ids else "Sequence": {"id": name, "type_id": 0}} for name in names]
    special = {name: {"id": name, "ids": value, "tokens": [name] * len(value)} for name, value in ids.items()}
    return part("TemplateProcessing", single=single, pair=single, special_tokens=special)


def added(content, *flags):
    names = ["special", "normalized", "single_word", "lstrip", "rstrip"]
    return {"id": 0, "content": content} | {name: name in flags for name in names}


ADDED_TOKENS = [
    added("<unk>", "special"),
    added("<s>", "special"),
    added("</s>", "special", "normalized"),
    added("<|user|>", "special", "rstrip"),
    added("<|user|>x"),
    added("<mask>", "special", "lstrip"),
    added("<both>", "lstrip", "rstrip", "normalized"),
    added("<think>"),
    added("fox", "single_word"),
    added("Café Noir", "normalized", "single_word"),
    added("\n\n"),
    added("é\0é"),
]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


@functools.cache
def trained(kind):
    """The `model` section of a small tokenizer, as JSON."""
    options = {"vocab_size": 1200, "special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(use_regex=False)
        options["initial_alphabet"] = sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        options["limit_alphabet"] = 200
    tokenizer.train_from_iterator(seeded_texts(400, seed=1), trainers.BpeTrainer(**options))
    return json.dumps(json.loads(tokenizer.to_str())["model"])


def bpe(kind, string_merges=False, **options):
    model = json.loads(trained(kind)) | options
    if options.get("byte_fallback"):  # one byte is left out, so that some characters stay unknown
        for token in BYTE_TOKENS[:0xEA] + BYTE_TOKENS[0xEB:]:
            model["vocab"].setdefault(token, len(model["vocab"]))
    if options.get("ignore_merges"):  # leaves tokens that only a whole word can reach
        model["merges"] = model["merges"][:300]
    if string_merges:
        model["merges"] = [" ".join(pair) for pair in model["merges"]]
    return model


def numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def marked_bpe(prefix, suffix):
    model = bpe("characters", unk_token="<unk>", continuing_subword_prefix=prefix, end_of_word_suffix=suffix)
    starts, ends = dict.fromkeys(["", prefix]), dict.fromkeys(["", suffix])
    model["vocab"] = numbered(a + token + z for a in starts for z in ends for token in model["vocab"])
    model["merges"] = [
        [a + left, prefix + right + z] for left, right in model["merges"] for a in starts for z in ends
    ]
    return model


def unigram(byte_fallback):
    generator = random.Random(2)
    pieces = bpe("characters", byte_fallback=byte_fallback)["vocab"]
    vocabulary = [[piece, -generator.uniform(2, 14)] for piece in pieces]
    return part("Unigram", unk_id=0, vocab=vocabulary, byte_fallback=byte_fallback)


def wordpiece():
    tokens = [token.replace("▁", "") or "▁" for token in bpe("characters")["vocab"]]
    vocabulary = numbered(tokens + ["##" + token for token in tokens[::2]])
    options = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 20}
    return part("WordPiece", vocab=vocabulary, unk_token="<unk>", **options)


CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
SYMBOLS_AND_SPACES = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = CONTRACTIONS + r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + SYMBOLS_AND_SPACES
QWEN = CONTRACTIONS + r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}" + SYMBOLS_AND_SPACES
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)|\p{{N}}" + SYMBOLS_AND_SPACES
QWEN3_5 = (
    CONTRACTIONS
    + r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    + SYMBOLS_AND_SPACES.replace(r"\p{L}", r"\p{L}\p{M}")
)
O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*){CONTRACTIONS.removesuffix('|')}?|\p{{N}}{{1,3}}"
    + SYMBOLS_AND_SPACES.replace(r"+[\r\n]*", r"+[\r\n/]*")
)
FALLBACK = {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True}
FALLBACK_DECODER = [replace("▁", " "), part("ByteFallback"), part("Fuse")]
STRIP_ONE_SPACE = part("Strip", content=" ", start=1, stop=0)

# Each is a model, then a normalizer, a pre-tokenizer, a post-processor and a decoder.
KINDS = {
    "gpt2": lambda: (bpe("bytes", string_merges=True), None, byte_level(), byte_level(), byte_level()),
    "smollm2": lambda: (
        bpe("bytes"),
        None,
        pretokenizers(part("Digits", individual_digits=True), byte_level()),
        None,
        byte_level(),
    ),
    "roberta": lambda: (
        bpe("bytes"),
        None,
        byte_level(add_prefix_space=True),
        part("RobertaProcessing", sep=["</s>", 2], cls=["<s>", 1], trim_offsets=True, add_prefix_space=True),
        decoders(byte_level(), replace("e", "3"), part("Strip", content=" ", start=2, stop=0)),
    ),
    "llama3": lambda: (
        bpe("bytes", ignore_merges=True),
        None,
        pretokenizers(split(LLAMA3), byte_level(use_regex=False)),
        part("Sequence", processors=[byte_level(), template("<s>", "A")]),
        byte_level(),
    ),
    "qwen": lambda: (
        bpe("bytes"),
        part("NFC"),
        pretokenizers(split(QWEN), byte_level(use_regex=False)),
        byte_level(),
        byte_level(),
    ),
    "tekken": lambda: (
        bpe("bytes", ignore_merges=True),
        None,
        pretokenizers(split(TEKKEN), byte_level(use_regex=False)),
        template("<s>", "A"),
        byte_level(),
    ),
    "llama2": lambda: (
        bpe("characters", string_merges=True, **FALLBACK),
        normalizers(part("Prepend", prepend="▁"), replace(" ", "▁")),
        None,
        template("<s>", "A"),
        decoders(*FALLBACK_DECODER, STRIP_ONE_SPACE),
    ),
    "mistral": lambda: (
        bpe("characters", **FALLBACK),
        None,
        metaspace("first", splits=False),
        template("<s>", "A"),
        decoders(*FALLBACK_DECODER, STRIP_ONE_SPACE),
    ),
    "gemma": lambda: (
        bpe("characters", **FALLBACK),
        replace(" ", "▁"),
        part("Split", pattern={"String": " "}, behavior="MergedWithPrevious", invert=False),
        template("<s>", "A"),
        decoders(*FALLBACK_DECODER),
    ),
    "unknown_dropped": lambda: (bpe("characters"), None, metaspace("never", splits=True), None, None),
    "word_suffix": lambda: (
        marked_bpe("", "</w>"),
        None,
        part("Whitespace"),
        None,
        part("BPEDecoder", suffix="</w>"),
    ),
    "word_prefix": lambda: (
        marked_bpe("##", ""),
        part("Lowercase"),
        part("WhitespaceSplit"),
        None,
        part("WordPiece", prefix="##", cleanup=False),
    ),
    "unigram": lambda: (
        unigram(byte_fallback=False),
        normalizers(part("Nmt"), part("NFKC"), replace(" {2,}", " ", "Regex")),
        metaspace("always", splits=True),
        template("<s>", "A", "</s>"),
        metaspace("always", splits=True),
    ),
    "unigram_with_bytes": lambda: (
        unigram(byte_fallback=True),
        normalizers(part("Strip", strip_left=True, strip_right=True), replace(" {2,}", " ", "Regex")),
        pretokenizers(part("Digits", individual_digits=False), metaspace("first", splits=True)),
        template("A", "</s>"),
        decoders(part("ByteFallback"), metaspace("first", splits=True), replace(r"\d+", "#", "Regex")),
    ),
    "bert": lambda: (
        wordpiece(),
        bert_normalizer(lowercase=True),
        part("BertPreTokenizer"),
        part("BertProcessing", sep=["</s>", 2], cls=["<s>", 1]),
        part("WordPiece", prefix="##", cleanup=True),
    ),
}


def tokenizer_file(kind):
    """The contents of a tokenizer.json."""
    sections = ["model", "normalizer", "pre_tokenizer", "post_processor", "decoder"]
    return {"version": "1.0", "added_tokens": ADDED_TOKENS} | dict(zip(sections, KINDS[kind](), strict=True))
