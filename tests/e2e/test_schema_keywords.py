"""uniqueItems, negations and conditions against `jsonschema`, and EBNF and Lark grammars against `lark`."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import lark
import pydantic
import pytest
from pydantic import Field

from realistic_schemas import Cat, Dog, Person, validate
from test_grammar import ask, compact, ended, train
from tiny_tokenizer import write_tokenizer


@pytest.fixture
def small(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


# The first group's schemas say all that Pydantic checks. In the second, a format is only an annotation.
EXACT = [
    set[int], set[str], frozenset[float], set[Colour], set[Literal[1, "1", None]], set[uuid.UUID], set[bool],
    set[int | str | None], Annotated[set[int], Field(min_length=2, max_length=4)], dict[str, set[int]],
    list[set[datetime.date]], collections.deque[int], tuple[int, ...], pydantic.UUID1, pydantic.UUID3,
    pydantic.UUID5, pydantic.UUID7, pydantic.PositiveInt, pydantic.SecretStr, pydantic.StrictBool, Any, bytes,
    Annotated[Cat | Dog, Field(discriminator="pet")], Person | None, pathlib.PurePosixPath, dict[Colour, int],
]  # fmt: skip
ANNOTATED = [
    decimal.Decimal, fractions.Fraction, complex, re.Pattern, pydantic.Json, pydantic.Base64Str,
    pydantic.Base64UrlBytes, pydantic.FilePath, pydantic.DirectoryPath, pydantic.ByteSize,
    pydantic.PostgresDsn, pydantic.IPvAnyNetwork, pydantic.IPvAnyInterface, ipaddress.IPv4Network,
    ipaddress.IPv6Interface, dict[int, str], set[Any],
]  # fmt: skip


def test_ordinary_pydantic_types_compile(small):
    adapters = [pydantic.TypeAdapter(each) for each in EXACT + ANNOTATED]
    replies = ask(
        small, [{"schema": adapter.json_schema(), "samples": 12, "steps": 400} for adapter in adapters]
    )
    for each, adapter, reply in zip(EXACT + ANNOTATED, adapters, replies, strict=True):
        assert "error" not in reply and ended(reply), (each, reply)
        for text in ended(reply) if each in EXACT else []:
            validate(text, adapter.json_schema())
            adapter.validate_json(text)


SET = {"type": "array", "uniqueItems": True}
PLACE = {"type": "object", "properties": {"land": {"enum": ["US", "DE"]}, "zip": {"type": "string"}}}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (
            SET,
            [
                [],
                [1, 12, 2],
                [1, 1],
                [12, 1, 12],
                [1, "1", True, "true", None],
                [0.5, 0.5],
                [None, None],
                ["a", "a"],
            ],
        ),
        (
            {"properties": {"a": SET, "b": {"type": "array"}}},
            [{"a": [1], "b": [1, 1]}, {"a": [1, 1], "b": []}],
        ),
        ({"items": SET}, [[[1], [1]], [[1], [2, 2]]]),
        ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}]}, [1, 2, 2.5, 1.5]),
        ({"oneOf": [{"multipleOf": 3}, {"multipleOf": 5}], "type": "integer"}, [3, 5, 15, 7, 0]),
        (
            PLACE | {"oneOf": [{"required": ["land"]}, {"required": ["zip"]}]},
            [{}, {"land": "US"}, {"zip": ""}, {"land": "US", "zip": ""}],
        ),
        ({"not": {"type": "null"}}, [None, 1, "a"]),
        ({"not": {"enum": ["a", 1, True]}}, ["a", "ab", 1, 10, 1.5, True, False, None]),
        ({"type": "string", "not": {"pattern": "^a"}, "minLength": 1}, ["ab", "ba", ""]),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a", 1]),
        (
            PLACE
            | {
                "if": {"properties": {"land": {"const": "US"}}},
                "then": {"required": ["zip"]},
                "else": {"properties": {"zip": {"maxLength": 1}}},
            },
            [{"land": "US"}, {"land": "US", "zip": "12"}, {"land": "DE"}, {"land": "DE", "zip": "12"}, {}],
        ),
        (
            PLACE | {"dependentRequired": {"zip": ["land"]}},
            [{}, {"zip": ""}, {"land": "DE"}, {"land": "DE", "zip": ""}],
        ),
        ({"type": "string", "format": "colour"}, ["anything"]),
    ],
    ids=lambda value: compact(value)[:50],
)
def test_everyday_forms_take_exactly_the_valid_values(small, schema, values):
    def is_valid(text):
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))

    texts = [compact(value) for value in values]
    (reply,) = ask(small, [{"schema": schema, "texts": texts, "samples": 20, "steps": 200}])
    assert reply["accepted"] == list(map(is_valid, texts))
    assert ended(reply) and all(map(is_valid, ended(reply)))


def test_no_spelling_repeats_a_unique_item(small):
    texts = ["[1,1.0]", "[0,-0]", "[10,1e1]", '["é","\\u00e9"]', "[1,\n 1 ]", "[1,\n 2 ]"]
    assert ask(small, [{"schema": SET, "texts": texts}])[0]["accepted"] == [False] * 5 + [True]


@pytest.mark.parametrize(
    "items",
    [
        {"type": "integer", "minimum": 8, "maximum": 12},
        {"enum": ["a", "ab", "", 1, 11, 1.0]},
        {"pattern": "^[ab]{0,2}$", "type": "string"},
    ],
    ids=str,
)
def test_tokens_that_span_items_use_up_a_set_without_a_dead_end(tmp_path, items):
    rng = random.Random(1)
    corpus = [compact(rng.choices([1, 11, 10, 8, "a", "ab", ""], k=4)) for _ in range(300)]
    schema = SET | {"items": items, "minItems": 4}
    question = {"schema": schema, "samples": 25, "steps": 300, "audit": True}
    (reply,) = ask(train(tmp_path, "byte-level", corpus), [question])
    assert len(ended(reply)) > 15
    assert max(len(validate(text, schema)) for text in ended(reply)) >= 5


SUMS = """
?start: sum
?sum: product | sum "+" product -> add
    | sum "-" product  // a comment
product: atom ("*" atom)*
atom: INT | "(" sum ")" | "x"i | NAME ["'"]
NAME: "a".."b" /[ab]/~0..1
%import common.INT
%ignore " "
"""
LARK = [SUMS, 'start: a b a\na: | "a" a\nb: ("b" | "é"+)~2', 'start: (X | "1")? "+"*\nX.2: "(" X2\nX2: "a"~2']


@pytest.mark.parametrize("grammar", LARK, ids=range(len(LARK)))
def test_lark_grammars_take_what_lark_takes(small, grammar):
    parser = lark.Lark(grammar, lexer="dynamic_complete")

    def parses(text):
        try:
            parser.parse(text)
        except lark.LarkError:
            return False
        return True

    texts = ["".join(each) for length in range(4) for each in itertools.product("ab1+(é) X", repeat=length)]
    texts += ["(1 + a')*22 - x", "aabéaa"]
    (reply,) = ask(small, [{"grammar": grammar, "texts": texts, "samples": 10, "steps": 40, "audit": True}])
    assert reply["accepted"] == list(map(parses, texts))
    assert sum(reply["accepted"]) > 3 and all(map(parses, ended(reply)))


def random_ebnf(rng, depth):
    """An expression, and the regular expression that means the same."""
    if depth == 0:
        return rng.choice(
            [
                ('"a"', "a"),
                ('"b\\u00e9"', "bé"),
                ("[^a]", "[^a]"),
                ("[a-b]", "[ab]"),
                ('""', ""),
                (".", "."),
                ("maybe-a", "a?"),
            ]
        )
    (first, first_regex), (second, second_regex) = (
        random_ebnf(rng, depth - 1),
        random_ebnf(rng, rng.randrange(depth)),
    )
    repeat = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "{0}"])
    return rng.choice(
        [
            (f"{first} {second}", f"(?:{first_regex})(?:{second_regex})"),
            (f"({first} |\n {second})", f"(?:{first_regex}|{second_regex})"),
            (f"({first}){repeat} {second}", f"(?:{first_regex}){repeat}(?:{second_regex})"),
        ]
    )


def test_random_ebnf_takes_what_its_regular_expression_takes(small):
    rng = random.Random(4)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("abé", repeat=length)]
    cases = [random_ebnf(rng, 3) for _ in range(150)]
    replies = ask(
        small, [{"grammar": f'# Hm\nroot ::= {body}\nmaybe-a ::= "a" |', "texts": texts} for body, _ in cases]
    )
    for (body, regex), reply in zip(cases, replies, strict=True):
        assert reply["accepted"] == [bool(re.fullmatch(regex, text)) for text in texts], body


def test_bad_grammars_are_refused_by_name(small):
    doubling = "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40 ::= "a"?'
    grammars = {
        "the rule root is not defined": 'other ::= "a"',
        "the rule b is not defined": "start: b",
        "line 2: a is defined twice": 'a ::= "a"\na ::= "b"',
        "line 1: a ( is not closed": 'root ::= ("a"',
        "a string or a [ is not closed": 'root ::= "a',
        "left-recursive by way of another rule": 'root ::= b "a" | "a"\nb ::= "b"? root',
        "nothing that the model can write": 'root ::= "a" root',
        "count of repeats": 'root ::= "a"{3,2}',
        "too large": 'root ::= (("a"{1000}){1000}){1000}',
        "nested more than 64": "root ::= " + "(" * 3000,
        "common.PYTHON cannot be imported": "start: PYTHON\n%import common.PYTHON",
        "flag i": "start: /a/i",
        "is expected before '%declare A'": 'start: "a"\n%declare A',
        "too many of its rules": f"root ::= r0\n{doubling}",
        "too many of the schema's alternatives": f'root ::= "a" r0\n{doubling}',
    }
    replies = ask(small, [{"grammar": grammar, "samples": 1} for grammar in grammars.values()])
    for expected, reply in zip(grammars, replies, strict=True):
        assert expected in reply.get("error", "accepted")
