"""The tokenizer against Hugging Face's `tokenizers` library, through tests/unit/run_tokenizer.c."""

import base64
import gzip
import json
import os
import random
import struct
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
from tokenizers import Tokenizer

import tokenizer_cases as cases
from tokenizer_cases import part, seeded_texts

BUILD = Path(os.environ.get("TRIREME_BUILD", Path(__file__).parents[2] / "build"))
BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
EMPTY_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


def launch(folder, requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
    command = [BUILD / "tests/unit/run_tokenizer", folder]
    return subprocess.run(command, input=lines, capture_output=True, timeout=120, check=False)


def ask(folder, requests):
    """The line about the tokenizer, then a reply for each request."""
    result = launch(folder, requests)
    assert result.returncode == 0, result.stderr.decode()
    return [json.loads(line) for line in result.stdout.splitlines()]


def save(folder, contents):
    (folder / "tokenizer.json").write_text(json.dumps(contents))
    return folder


def reference(folder):
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.no_padding()
    library.no_truncation()
    return library


def assert_same_as_library(folder, count):
    library = reference(folder)
    size = max(library.get_vocab().values()) + 1
    markers = sorted(token.content for token in library.get_added_tokens_decoder().values())
    texts = seeded_texts(count, seed=3, markers=markers)
    expected = [library.encode(text, add_special_tokens=i % 2 == 0).ids for i, text in enumerate(texts)]
    about, *replies = ask(folder, [{"encode": text, "special": i % 2 == 0} for i, text in enumerate(texts)])
    assert about["size"] == size
    for text, ids, reply in zip(texts, expected, replies, strict=True):
        assert reply.get("ids") == ids, ascii(text)

    # A model can emit anything: runs that start inside a character, stray bytes, ids past the vocabulary.
    generator = random.Random(4)
    runs = expected + [ids[generator.randrange(4) : -1] for ids in expected[:500]]
    runs += [generator.choices(range(limit), k=8) for limit in [300, size + 20] for _ in range(250)]
    _, *replies = ask(folder, [{"decode": ids, "skip": i % 3 == 0} for i, ids in enumerate(runs)])
    # The library's own skipping misses a special token that its normalizer respells.
    special = {token for token, added in library.get_added_tokens_decoder().items() if added.special}
    for i, (ids, reply) in enumerate(zip(runs, replies, strict=True)):
        kept = [token for token in ids if i % 3 != 0 or token not in special]
        assert "".join(reply["pieces"]) == library.decode(kept, skip_special_tokens=False), ids


def assert_same_pieces(folder, sections, texts):
    """Compares what a normalizer or a pre-tokenizer makes of each text."""
    library = Tokenizer.from_str(json.dumps({"model": EMPTY_MODEL} | sections))
    _, *replies = ask(save(folder, {"model": EMPTY_MODEL}), [{"split": text} | sections for text in texts])
    for text, reply in zip(texts, replies, strict=True):
        if library.normalizer is not None:
            expected = [library.normalizer.normalize_str(text)]
        else:
            expected = [piece for piece, _ in library.pre_tokenizer.pre_tokenize_str(text)]
        assert reply == {"pieces": [piece for piece in expected if piece]}, ascii(text)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "count"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 10_000),
        ("openai-community/gpt2", 500),
        ("FacebookAI/roberta-base", 500),
        ("FacebookAI/xlm-roberta-base", 1000),
        ("google-t5/t5-small", 1000),
        ("google-bert/bert-base-uncased", 1000),
    ],
)
def test_real_tokenizer(thorough, model, count):
    path = huggingface_hub.try_to_load_from_cache(model, "tokenizer.json")
    try:
        path = path if isinstance(path, str) else huggingface_hub.hf_hub_download(model, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"NOT CHECKED: cannot fetch the tokenizer of {model} from the hub: {error}")
    assert_same_as_library(Path(path).parent, count if thorough else min(count, 2000))


@pytest.mark.parametrize("kind", cases.KINDS)
def test_seeded_tokenizer(kind, tmp_path):
    assert_same_as_library(save(tmp_path, cases.tokenizer_file(kind)), 600)


@pytest.mark.parametrize(
    "normalizer",
    [
        part("NFKD"),
        cases.bert_normalizer(lowercase=True),
        part("Prepend", prepend="1"),
        cases.replace("e", ""),
    ],
    ids=lambda normalizer: normalizer["type"],
)
def test_only_the_first_character_gets_the_first_space(normalizer, tmp_path):
    steps = cases.pretokenizers(part("BertPreTokenizer"), cases.metaspace("first", splits=False))
    contents = cases.tokenizer_file("mistral") | {"normalizer": normalizer, "pre_tokenizer": steps}
    assert_same_as_library(save(tmp_path, contents), 400)


def precompiled(rules):
    """A double-array trie that gives each node a block of 256 units."""
    units, texts, blocks = {0: 256 << 10}, b"", {b"": 256}
    for old, new in sorted((old.encode(), new.encode()) for old, new in rules.items()):
        for length in range(1, len(old) + 1):
            place = blocks[old[: length - 1]] ^ old[length - 1]
            block = blocks.setdefault(old[:length], 256 * (len(blocks) + 1))
            units.setdefault(place, (place ^ block) << 10 | old[length - 1])
        units[place] |= 1 << 8
        units[block] = 1 << 31 | len(texts)
        texts += new + b"\0"
    count = 256 * (len(blocks) + 1)
    data = struct.pack(f"<{count + 1}I", 4 * count, *(units.get(i, 0) for i in range(count))) + texts
    return part("Precompiled", precompiled_charsmap=base64.b64encode(data).decode())


CHARSMAP = precompiled({"ﬁ": "fi", "\t": " ", "\r": "", "e\u0301": "é", "a": "A", "\u3000": " ", "👍": "+1"})


@pytest.mark.parametrize(
    "normalizer",
    [
        *map(part, ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "ByteLevel"]),
        part("Strip", strip_left=True, strip_right=False),
        part("Strip", strip_left=False, strip_right=True),
        cases.bert_normalizer(lowercase=False),
        cases.bert_normalizer(lowercase=False, strip_accents=True),
        cases.bert_normalizer(lowercase=True, strip_accents=False),
        cases.replace("\0", "<nul>"),
        cases.replace(r"\s+$|\d", "", "Regex"),
        CHARSMAP,
    ],
    ids=lambda normalizer: normalizer["type"],
)
def test_normalizer(normalizer, tmp_path):
    assert_same_pieces(tmp_path, {"normalizer": normalizer}, seeded_texts(400, seed=5))


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        *(
            cases.split(regex, behavior, invert)
            for regex in [r"\s|\d+", r"\p{L}*"]
            for behavior in BEHAVIORS
            for invert in [False, True]
        ),
        *(part("Punctuation", behavior=behavior) for behavior in BEHAVIORS),
        *map(part, ["Whitespace", "WhitespaceSplit", "BertPreTokenizer"]),
        part("CharDelimiterSplit", delimiter="é"),
        part("FixedLength", length=3),
    ],
    ids=lambda pre_tokenizer: pre_tokenizer["type"],
)
def test_pre_tokenizer(pre_tokenizer, tmp_path):
    assert_same_pieces(tmp_path, {"pre_tokenizer": pre_tokenizer}, seeded_texts(200, seed=6))


@pytest.mark.parametrize(
    "regex",
    [
        r"\w+|\W",
        r"[\w]+|[\W\d]",
        r".\b|\B..",
        r"\h+|[^\S\n]+",
        r"\d{2}+|a{,3}\.|o{2}?v|-{2,}?",
        r"^.|.$|(?m:\n.)",
        r"\p{Han}+|\p{Hiragana}+|\p{^Latin}|\P{Greek}{2}",
        r"[[:upper:]][[:lower:]]+|[[:^alnum:]]",
        r"[a-z&&[^aeiou]]+|[^\s[\p{L}.]]+|[]x-]",
        r"t(?i)he|qu|stra",
        r"(?i:strasse|fi|ff)",
        r"(.)\1+|\u00e9|\x{1F600}|\x00",
        r"(?x) (?<letter> [a-z] ) \k<letter> | \X \101",
        r"[[:punct:]]+|[^[:^punct:]]|[:punct:]{2}",
        r"\p{Word}+|[\P{Word}]\p{^Word}",
    ],
)
def test_regex_means_what_it_does_in_oniguruma(regex, tmp_path):
    assert_same_pieces(tmp_path, {"pre_tokenizer": cases.split(regex)}, seeded_texts(200, seed=7))


@pytest.mark.parametrize("name", ["LLAMA3", "QWEN", "QWEN3_5", "TEKKEN", "O200K"])
def test_split_pattern_of_a_family(name, tmp_path):
    assert_same_pieces(
        tmp_path, {"pre_tokenizer": cases.split(getattr(cases, name))}, seeded_texts(1000, seed=8)
    )


def test_split_patterns_of_real_models(tmp_path):
    if "TRIREME_TEST_DATA" not in os.environ:
        pytest.skip("NOT CHECKED: set TRIREME_TEST_DATA to a folder that holds split-regex/")
    data = Path(os.environ["TRIREME_TEST_DATA"]) / "split-regex"
    suite = json.loads((data / "splitRegexPatterns.json").read_bytes())
    oracle = json.loads(gzip.decompress((data / "splitRegexOracle.json.gz").read_bytes()))["tokens"]
    patterns = {entry["id"]: entry["pattern"] for entry in suite["patterns"]}
    requests, expected = [], []
    for entry in suite["patterns"] + suite["additionalCases"]:
        case = suite["defaults"] | entry
        step = cases.split(patterns[case.get("patternId") or case["id"]], case["behavior"], case["invert"])
        requests += [{"split": text, "pre_tokenizer": step} for text in case["inputs"]]
        expected += oracle[case.get("name") or case["id"]]
    _, *replies = ask(save(tmp_path, {"model": EMPTY_MODEL}), requests)
    for request, pieces, reply in zip(requests, expected, replies, strict=True):
        assert reply == {"pieces": pieces}, request


@pytest.mark.parametrize("kind", ["smollm2", "llama2", "unigram", "bert"])
def test_tokens_continue_a_prompt(kind, tmp_path):
    """Streamed pieces, and the raw bytes of the same tokens, are what those tokens add to a text."""
    library = reference(save(tmp_path, cases.tokenizer_file(kind)))
    prompt = library.encode("the", add_special_tokens=False).ids
    for text in [" the quick dog", "é 😀 日本語\n<s>a\0"]:
        ids = library.encode(text, add_special_tokens=False).ids
        added = library.decode(prompt + ids, False).removeprefix(library.decode(prompt))
        _, decoded, described = ask(tmp_path, [{"decode": ids, "continues": True}, {"describe": ids}])
        special, data, names = zip(*described["tokens"], strict=True)
        assert "".join(decoded["pieces"]) == added
        assert bytes.fromhex("".join(data)).decode() == added
        assert list(names) == [library.id_to_token(token) for token in ids]
        assert list(special) == [name in ["<s>", "<unk>"] for name in names]


@pytest.mark.parametrize("kind", ["gpt2", "tekken", "qwen", "llama2", "unigram", "bert"])
def test_one_word_of_a_megabyte(kind, tmp_path):
    """Quadratic time would never meet the deadline that every run of the driver has."""
    library = reference(save(tmp_path, cases.tokenizer_file(kind)))
    units = ["the", " ", "A", "\u0301\u0323"]
    short = [unit * 2000 for unit in units]
    long = [unit * (2**20 // len(unit.encode())) for unit in units]
    _, *replies = ask(tmp_path, [{"encode": text, "special": True} for text in short + long])
    assert [reply["ids"] for reply in replies[: len(short)]] == [library.encode(text).ids for text in short]
    assert ["ids" in reply for reply in replies[len(short) :]] == [True] * len(long)


def places(value):
    """Containers and keys in a JSON value, leaving out most of the long lists."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    for key in keys[: 12 if len(keys) < 30 else 2]:
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("kind", ["llama3", "llama2", "unigram_with_bytes", "bert"])
def test_damaged_file_is_refused_or_works(kind, tmp_path):
    generator = random.Random(8)
    contents = json.loads(json.dumps(cases.tokenizer_file(kind) | {"added_tokens": cases.ADDED_TOKENS[:2]}))
    requests = [{"encode": " a fox é😀\0<s> 12", "special": True}, {"decode": list(range(0, 1500, 7))}]
    refused = 0
    for container, key in generator.sample(list(places(contents)), 40):
        original = container[key]
        container[key] = generator.choice([None, -1, 1e99, 2**31, "", "(", "\0", [], [[]], {}, True])
        result = launch(save(tmp_path, contents), requests)
        message = result.stderr.decode(errors="replace")
        if result.returncode != 0:
            refused += 1
            assert result.returncode == 1 and message.startswith(str(tmp_path)), message
            assert "Sanitizer" not in message
        container[key] = original
    assert refused > 5
