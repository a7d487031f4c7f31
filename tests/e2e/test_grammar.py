"""Grammars against `jsonschema`, `re` and `decimal`, through tests/unit/run_grammar.c.

That program also checks, at every step, that the mask is not empty and agrees with the matcher.
"""

import contextlib
import datetime
import ipaddress
import itertools
import json
import operator
import os
import random
import re
import subprocess
import uuid
import warnings
from decimal import Decimal
from pathlib import Path

import pydantic
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from realistic_schemas import SCHEMAS, TYPES, validate
from serving import DEADLINE_SECONDS, TRIREME
from tiny_tokenizer import write_tokenizer

CORPUS = [
    *(json.dumps(schema, indent=indent) for schema in SCHEMAS.values() for indent in (None, 2)),
    *['日本語の本 España é\\u00e9 😀😁😂 <b>\\n\\"', "-" * 70, '"}],"a":["12.5e3'] * 30,
]


def ask(folder, questions, program="run_grammar"):
    lines = "".join(json.dumps(question) + "\n" for question in questions).encode()
    command = [TRIREME.parent / "tests/unit" / program, folder]
    result = subprocess.run(command, input=lines, capture_output=True, timeout=DEADLINE_SECONDS, check=False)
    assert result.returncode == 0, (questions[result.stdout.count(b"\n") :][:1], result.stderr.decode())
    return [json.loads(line) for line in result.stdout.splitlines()]


def public_data(name):
    if not os.environ.get("TRIREME_TEST_DATA"):
        reason = f"{name} is NOT tested: set TRIREME_TEST_DATA to a folder with {name}/"
        warnings.warn(reason, stacklevel=1)
        pytest.skip(reason)
    return Path(os.environ["TRIREME_TEST_DATA"], name)


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def ended(reply):
    return [text for text in reply["samples"] if text is not None]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    write_tokenizer(folder)
    return folder


def train(folder, kind, corpus=CORPUS):
    """Its tokens span JSON's punctuation. The byte-level ones also begin and end inside characters."""
    tokenizer = Tokenizer(models.BPE())
    alphabet = [chr(code) for code in range(32, 127)]
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, special_tokens=["</s>", "<pad>"], show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    contents = json.loads(tokenizer.to_str())
    if kind == "byte-fallback":
        vocabulary = contents["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        contents["model"]["byte_fallback"] = True
    (folder / "tokenizer.json").write_text(json.dumps(contents))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return folder


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback", "no-fallback"])
def test_masks_are_exact_and_lead_to_valid_text(tmp_path, kind):
    schemas = [*SCHEMAS.values(), {"type": "string", "minLength": 35, "maxLength": 40}, {}]
    questions = [{"schema": schema, "samples": 1, "audit": True, "steps": 150} for schema in schemas]
    patterns = [r"[日本é😀]{3,5}x", r"\p{Lu}\P{L}.{2,40}", "(é|e)+\n"]
    questions += [
        {"regex": pattern, "samples": 5, "audit": True} for pattern in patterns[kind != "byte-level" :]
    ]
    replies = ask(train(tmp_path, kind), questions)
    texts = [(text, schema) for schema, reply in zip(schemas, replies, strict=False) for text in ended(reply)]
    assert len(texts) > 12
    for text, schema in texts:
        validate(text, schema)
    assert all(re.fullmatch(patterns[-1], text) for text in replies[-1]["samples"])


def test_samples_fit_their_pydantic_models(small):
    replies = ask(small, [{"schema": schema, "samples": 30, "steps": 2000} for schema in SCHEMAS.values()])
    for name, reply in zip(SCHEMAS, replies, strict=True):
        assert len(ended(reply)) > 20, name
        for text in ended(reply):
            validate(text, SCHEMAS[name])
            if name != "host":  # its schema does not say that the URL's scheme is HTTP
                pydantic.TypeAdapter(TYPES[name]).validate_json(text)


def test_no_invalid_instance_of_the_suite_is_accepted(small):
    files = sorted(public_data("json-schema-suite").glob("*.json"))
    groups = [group for file in files for group in json.loads(file.read_text())]
    spellings = [compact, json.dumps, lambda value: json.dumps(value, indent=2)]
    questions = [
        {
            "schema": group["schema"],
            "texts": [spell(case["data"]) for case in group["tests"] for spell in spellings],
            "samples": 10,
        }
        for group in groups
    ]
    schemas, verdicts = 0, []
    for group, reply in zip(groups, ask(small, questions), strict=True):
        if "error" in reply:
            print("refused:", group["description"], "-", reply["error"])
            continue
        schemas += 1
        for index, case in enumerate(group["tests"]):
            accepted = any(reply["accepted"][3 * index : 3 * index + 3])
            assert case["valid"] or not accepted, (group["description"], case["description"])
            verdicts.append((case["valid"], accepted))
        for text in ended(reply) if "\\p{" not in compact(group["schema"]) else []:  # which `re` lacks
            validate(text, group["schema"])
    taken, missed = verdicts.count((True, True)), verdicts.count((True, False))
    print(f"{schemas} of {len(groups)} schemas; {taken} of their {taken + missed} valid instances")
    print(f"none of their {verdicts.count((False, False))} invalid instances")
    assert schemas > 0.7 * len(groups)
    assert taken > 0.8 * (taken + missed)


@pytest.mark.parametrize(
    "keywords",
    [
        {"propertyNames": {"enum": ["b", "a", "é", 1]}},
        {"propertyNames": {"anyOf": [{"const": "b"}, {"enum": ["a", "b", "é"]}]}, "minProperties": 2},
        {"propertyNames": {"pattern": "^[abé]$"}},
        {"propertyNames": {"enum": ["b", "a", "é", "long"], "maxLength": 1}, "required": ["a"]},
        {"patternProperties": {"^(a|b|é)$": {"const": 1}}, "additionalProperties": False},
    ],
    ids=str,
)
def test_a_name_from_a_closed_set_is_written_once(small, keywords):
    schema = {"type": "object", "additionalProperties": {"const": 1}} | keywords
    texts = ['{"a":1,"é":1}', '{"a":1,"a":1}', '{"a":1,"é":1,"a":1}', '{"a":1,"\\u0061":1}', '{"a":1,"c":1}']
    (reply,) = ask(small, [{"schema": schema, "texts": texts, "samples": 60}])
    assert reply["accepted"] == [True, False, False, False, False]
    seen = set()
    for text in ended(reply):
        names = [name for name, _ in json.loads(text, object_pairs_hook=list)]
        assert len(names) == len(validate(text, schema))
        seen.update(names)
    assert seen == {"a", "b", "é"}


def names_differ(text):
    def check(pairs):
        assert len(dict(pairs)) == len(pairs), text

    json.loads(text, object_pairs_hook=check)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"additionalProperties": True},
        {"patternProperties": {"": {}}},
        {"propertyNames": {"maxLength": 5}},
    ],
    ids=str,
)
def test_an_open_ended_name_is_written_once(small, keywords):
    accepted = [
        '{"a":1,"ab":1,"":1,"b":"a"}',
        '{"a":{"a":[{"a":1},{"a":1},"a","a"],"b":1},"b":1}',
        r'{"a":"\",\"a\":","\\n":1,"\n":1}',
        r'{"😀":1,"\ud83d\ude01":1}',
    ]
    refused = [
        '{"a":1,"a":1}',
        '{"":1, "b":{"c":"}"},\n "":1}',
        '{"a":[{"b":1,"b":1}]}',
        r'{"é":1,"\u00E9":1}',
        r'{"\n":1,"\u000a":1}',
        r'{"\ud83d\ude00":1,"😀":1}',
        r'{"\"":"\\","\"":1}',
    ]
    (reply,) = ask(small, [{"schema": {"type": "object"} | keywords, "texts": accepted + refused}])
    assert reply["accepted"] == [True] * len(accepted) + [False] * len(refused)


def test_names_count_in_a_tool_call_but_not_in_the_text_around_it(small):
    def call(arguments):
        return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'

    once, twice = '{"a":1}', '{"a":1,"a":1}'
    texts = [f'<think>{twice}"</think>\n\né{twice}{{"{call(once)}\n{call(once)}', f'{{"{call(twice)}']
    question = {"tools": [{"name": "f"}], "calls": "hermes", "reasoning": "qwen3", "texts": texts}
    assert ask(small, [question])[0]["accepted"] == [True, False]


@pytest.mark.parametrize("pattern", [None, "^[ab]*$", "^(a|ab|é|😀|b[ab]{11})$"])
def test_tokens_that_span_names_repeat_none_and_meet_no_dead_end(tmp_path, pattern):
    """The vocabulary has tokens such as `"a":1,"a":1,"`."""
    rng = random.Random(3)
    members = [f'"{name}":1' for name in ("a", "a", "b", "ab", "", "é", "\\u00e9", "😀")]
    corpus = ["{" + ",".join(rng.choices(members, k=4)) + "}" for _ in range(300)]
    schema = {"type": "object", "additionalProperties": {"const": 1}, "minProperties": 6}
    schema |= {"propertyNames": {"pattern": pattern}} if pattern else {}
    question = {"schema": schema, "samples": 20, "steps": 400, "audit": True}
    (reply,) = ask(train(tmp_path, "byte-level", corpus), [question])
    assert len(ended(reply)) > 10
    for text in ended(reply):
        names_differ(text)
        validate(text, schema)


def test_an_object_can_use_up_a_large_set_of_names(small):
    schema = {
        "type": "object",
        "propertyNames": {"pattern": "^[a-k][0-9]{2}$"},
        "additionalProperties": {"const": 1},
    }
    names = [f"{letter}{number:02}" for letter in "abcdefghijk" for number in range(100)]
    full = compact(dict.fromkeys(names, 1))
    texts = [full, full[:-1] + ',"a00":1}', full.replace('"k99"', '"k98"')]
    assert ask(small, [{"schema": schema, "texts": texts}])[0]["accepted"] == [True, False, False]


def test_only_the_names_of_unfinished_objects_are_held(small):
    part = {"a" * 100_000: 1}
    texts = [compact([part] * 3), compact({"a" * 300_000: 1})]
    in_turn, at_once = ask(small, [{"schema": {}, "texts": [text]} for text in texts])
    assert in_turn["accepted"] == [True] and "property names" in at_once["error"]


def random_schema(rng, depth):
    """Keywords in any mixture, sensible or not."""
    if depth == 0 or rng.random() < 0.1:
        return rng.choice([True, False, {"type": "integer"}, {"type": "string"}, {"$ref": "#"}, {"const": 1}])

    def part():
        return random_schema(rng, depth - 1)

    def some(items):
        return rng.sample(items, rng.randint(1, 3))

    names = ["a", "ab", "b", "é"]
    makers = {
        "type": lambda: some(["null", "boolean", "integer", "number", "string", "array", "object"]),
        "enum": lambda: some([None, True, 0, 1, 1.0, 2.5, -3, "", "a", "bb", "é\n", [1], {"a": 1}]),
        "pattern": lambda: rng.choice(
            ["^a", "b$", "^(ab)*$", r"^\W\D$", r"\S\s", "^[^a]{2,3}$", "^(?!a).+$"]
        ),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "properties": lambda: {name: part() for name in some(names)},
        "patternProperties": lambda: {name: part() for name in some(["^a", "b$", r"^\w$"])},
        "required": lambda: some(names),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {name: some(names) for name in some(names)},
        "dependentSchemas": lambda: {name: part() for name in some(names)},
    }
    for key in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        makers[key] = lambda: rng.choice([-10, -0.5, 0, 1, 2.5, 100])
    for side, noun in itertools.product(("min", "max"), ("Length", "Items", "Properties")):
        makers[side + noun] = lambda: rng.randint(0, 3)
    for key in ("items", "additionalProperties", "propertyNames", "not", "if", "then", "else"):
        makers[key] = part
    for key in ("prefixItems", "anyOf", "allOf", "oneOf"):
        makers[key] = lambda: [part() for _ in range(rng.randint(1, 2))]
    keys = rng.sample(sorted(makers), rng.randint(1, 6))
    return {key: makers[key]() for key in [*keys, *["then"] * ("if" in keys)]}


def test_samples_of_random_schemas_are_valid(small, thorough):
    rng = random.Random(1)
    schemas = [
        {"type": rng.choice(["object", "array", "string", "number"])}
        for _ in range(20_000 if thorough else 500)
    ]
    schemas = [schema | {"allOf": [random_schema(rng, 3)]} for schema in schemas]
    replies = ask(small, [{"schema": schema, "samples": 6, "steps": 200} for schema in schemas])
    checked = 0
    for schema, reply in zip(schemas, replies, strict=True):
        for text in ended(reply) if "error" not in reply else []:
            # A schema that applies itself to the same value has no meaning, and jsonschema loops on it.
            with contextlib.suppress(RecursionError):
                validate(text, schema)
                checked += 1
            names_differ(text)
    assert checked > 1000


def random_pattern(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "é", ".", "[ab]", "[^a]", r"\d", r"[\s\S]", r"\x61", "^", r"\Z", ""])
    first, second = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    repeat = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?", "{0}"])
    return rng.choice([first + second, f"(?:{first}|{second})", f"({first}){repeat}{second}"])


def test_random_patterns_match_what_python_matches(small):
    rng = random.Random(2)
    texts = ["".join(letters) for length in range(4) for letters in itertools.product("abé1", repeat=length)]
    patterns = [random_pattern(rng, 3) for _ in range(150)] + ["^(?=.*a)(?!.*1).{2,}", "a{,2}", "[a-]{x}|b"]
    whole = ask(small, [{"regex": pattern, "texts": texts} for pattern in patterns])
    quoted = [compact(text) for text in texts]
    within = ask(small, [{"schema": {"pattern": pattern}, "texts": quoted} for pattern in patterns])
    for pattern, full, search in zip(patterns, whole, within, strict=True):
        expected = [bool(re.fullmatch(pattern, text)) for text in texts]
        assert full.get("accepted", [False] * len(texts)) == expected, pattern
        assert search["accepted"] == [bool(re.search(pattern, text)) for text in texts], pattern


def test_number_bounds_are_exact(small):
    numerals = [
        "0",
        "0.0",
        "0.001",
        "0.0011",
        "0.5",
        "0.49",
        "1",
        "1.00",
        "9",
        "9.99",
        "10",
        "10.01",
        "100",
        "19",
    ]
    numerals += [f"-{text}" for text in numerals[2:]] + [str(2**63 - 1), str(2**63), "0.3", "0.07"]
    tests = {
        "minimum": operator.ge,
        "maximum": operator.le,
        "exclusiveMinimum": operator.gt,
        "exclusiveMaximum": operator.lt,
    }
    cases = list(itertools.product(tests, [0, 0.001, -0.5, 1.0, 9.99, -10, 10, 1e-20, 2**63 - 1]))
    cases += [("multipleOf", factor) for factor in (1, 3, 0.01, 0.25, 10)]
    tests["multipleOf"] = lambda value, factor: value % factor == 0
    malformed = ["01", "-", "1.", ".5", "+1", "1.2.3", "--1", "1-"]
    replies = ask(small, [{"schema": {key: bound}, "texts": numerals + malformed} for key, bound in cases])
    for (key, bound), reply in zip(cases, replies, strict=True):
        expected = [tests[key](Decimal(text), Decimal(str(bound))) for text in numerals]
        assert reply["accepted"] == expected + [False] * len(malformed), (key, bound)


@pytest.mark.parametrize(
    ("question", "accepted", "refused"),
    [
        (
            {"schema": {"type": "string", "maxLength": 2}},
            ['""', '"😀é"', r'"\uD83D\ude00\n"', r'"\u0000\""'],
            ['"abc"', r'"\ud83d"', r'"\ude00"', '"\n"', r'"\x"', '"</s>"'],
        ),
        (
            {"schema": {"type": "object"}},
            ['{"a": [1, {"b":null}]}', '{\n  "a": -1.5E+3\n}', "{\n" + " " * 40 + '"":{}}'],
            ["[]", "{} ", '{"a":1,}', '{\n\n"a":1}', "{\n" + " " * 41 + '"":{}}', '{"a":NaN}', '{"a":"<s>"}'],
        ),
        (
            {"schema": {"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "integer"}}},
            ['{"a":null,"ab":1}', '{"":1}'],
            ['{"a":1}', r'{"\u0061":1}', '{"a":null,"a":1}'],
        ),
        ({"schema": {"format": "date"}}, ['"2024-02-29"', '"2000-02-29"'], ['"1900-02-29"', '"2024-04-31"']),
        (
            {"schema": {"format": "email"}},
            ['"a.b+c@mail.example.org"'],
            ['"a..b@c.org"', '"a@b"', '"@b.org"'],
        ),
        ({"schema": {"format": "hostname"}}, ['"a-b.example"', '"localhost"'], ['"-a"', '"a..b"', '""']),
        ({"schema": {"items": [{"const": 1}], "additionalItems": False}}, ["[1]", "[]"], ["[2]", "[1,1]"]),
        ({"schema": {"pattern": r"^\p{Lu}\W$"}}, ['"É!"'], ['"é!"', '"Aé"']),
        (
            {"schema": {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}},
            ['"-1.50"', "1.5"],
            ['"."', '"-"', '"a"'],
        ),
        ({"choice": ["yes", "yes!", "", "a\0b", "né"]}, ["yes", "yes!", "", "a\0b", "né"], ["ye", "no", "a"]),
    ],
)
def test_texts(small, question, accepted, refused):
    (reply,) = ask(small, [question | {"texts": accepted + refused}])
    assert reply["accepted"] == [True] * len(accepted) + [False] * len(refused)


def test_formats_give_what_pydantic_reads(small):
    readers = {
        "date": datetime.date,
        "time": datetime.time,
        "date-time": pydantic.AwareDatetime,
        "duration": datetime.timedelta,
        "ipv4": ipaddress.IPv4Address,
        "ipv6": ipaddress.IPv6Address,
        "ipvanyaddress": pydantic.IPvAnyAddress,
        "uri": pydantic.AnyUrl,
        "uuid": uuid.UUID,
        "uuid4": pydantic.UUID4,
    }
    replies = ask(small, [{"schema": {"type": "string", "format": name}, "samples": 50} for name in readers])
    for reader, reply in zip(readers.values(), replies, strict=True):
        assert len(ended(reply)) > 25
        pydantic.TypeAdapter(list[reader]).validate_json(f"[{','.join(ended(reply))}]")


def test_alternatives_that_nest_do_not_multiply(small):
    branches = [{"type": "array", "items": {"$ref": "#"}, "maxItems": most} for most in (1, 2, 3)]
    (reply,) = ask(
        small, [{"schema": {"anyOf": branches}, "texts": ["[" * 300 + "]" * 300, "[[],[],[],[]]"]}]
    )
    assert reply["accepted"] == [True, False]


def test_a_text_outlasts_the_cache_of_states(small):
    schema = {"type": "array", "items": {"type": "array", "items": {"type": "string", "maxLength": 12000}}}
    texts = [compact([["a" * length], []]) for length in (12000, 12001)]
    assert ask(small, [{"schema": schema, "texts": texts}])[0]["accepted"] == [True, False]


def test_a_mask_that_would_stall_the_server_fails(tmp_path):
    patterns = [f"{letter}.{{{gap}}}x" for letter in "aeinorst" for gap in range(4)] * 30
    schema = {"anyOf": [{"type": "string", "pattern": pattern} for pattern in patterns]}
    (reply,) = ask(train(tmp_path, "byte-level"), [{"schema": schema, "samples": 1}])
    assert "alternatives fit the same text" in reply["error"]


def test_what_cannot_be_enforced_is_refused_by_name(small):
    any_of = {"anyOf": [{"minimum": bound} for bound in range(12)]}
    schemas = {
        "at #/properties/a: uniqueItems is supported only": {
            "properties": {"a": {"uniqueItems": True, "items": {"type": "object"}}}
        },
        "uniqueItems leaves too few": {"uniqueItems": True, "minItems": 3, "items": {"enum": [1, 2, 2.0]}},
        "the keyword items is not supported inside not": {"type": "array", "not": {"items": {"const": 1}}},
        "at #/anyOf/1: the keyword contains": {"anyOf": [{}, {"contains": {}}]},
        "at #/if: the keyword unevaluatedItems": {"if": {"unevaluatedItems": False}, "then": {}},
        "the keyword format is not supported inside": {"oneOf": [{"format": "date"}, {"format": "time"}]},
        "minProperties is 2, and a pattern allows too few": {
            "minProperties": 2,
            "propertyNames": {"pattern": "^a{300}$"},
        },
        "multipleOf is 0.": {"multipleOf": 0.12345},
        "only a pointer into the same schema": {"$ref": "other.json"},
        "has nothing there": {"$ref": "#/$defs/missing"},
        "$ref leads in a circle": {"anyOf": [{"$ref": "#"}]},
        "type must be": {"type": "str"},
        "maxLength must be a whole number": {"maxLength": -1},
        "pattern: a ( is not closed": {"pattern": "(a"},
        "a schema must be an object": {"items": 3},
        "nothing that the model can write": {"type": "array", "items": {"$ref": "#"}, "minItems": 1},
        "nothing that the model": {"type": "string", "pattern": "^(aa)*$", "minLength": 3, "maxLength": 3},
        "1728 alternatives": {"allOf": [any_of] * 3 + [{}]},
        "too intricate": {"type": "array", "minItems": 10**9},
        "the limit is 1048576": {"description": "x" * 2**20},
    }
    patterns = {
        "back reference": r"(a)\1",
        "word boundary": r"\bword",
        "lookbehind": "(?<=a)b",
        "lookahead": "a(?=b)",
        "flags": "(?i)a",
        "nothing to repeat": "a**",
        "runs backwards": "[z-a]",
        "a [ is not closed": "[a-",
        "nested more than 64": "(" * 3000 + ")" * 3000,
        "over the limit": "a{99999999999999999999}",
        "too large": "((a{1000}){1000}){1000}",
        "too large or too intricate": "[ab]*a[ab]{40}",
    }
    questions = [{"schema": schema} for schema in schemas.values()]
    questions += [{"regex": pattern} for pattern in patterns.values()] + [{"choice": []}]
    for expected, reply in zip(
        [*schemas, *patterns, "one or more strings"], ask(small, questions), strict=True
    ):
        assert expected in reply.get("error", "accepted")
