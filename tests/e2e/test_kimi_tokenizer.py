"""Kimi's tiktoken.model against the `tiktoken` library, and what Kimi's tokenizer does to a chat's tools."""

import collections
import itertools
import json
import random
import subprocess

import pytest
import tiktoken

import kimi_tokenizer as kimi
from serving import Server
from test_tokenizer import BUILD, ask, launch
from tokenizer_cases import seeded_texts

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"\p{{Han}}+|{WORD % f'{UPPER}*{LOWER}+'}|{WORD % f'{UPPER}+{LOWER}*'}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The punctuation is not of the script Han, but the radical, the iteration mark and the numeral zero are.
CHINESE = "你好 世界 三列桨 战船 的 是 人々 二〇二五年 ⺀ 。 、 ， 「 」 ー の GPU 模型s A股 𠀀 3个".split()  # noqa: SIM905
RUN = 25_000


@pytest.fixture(scope="module")
def texts():
    generator = random.Random(1)
    return [
        text + "".join(generator.choices([*CHINESE, " ", "\n"], k=generator.randrange(8)))
        for text in seeded_texts(1500, seed=5, markers=list(kimi.NAMES))
    ]


@pytest.fixture(scope="module")
def tokens(texts):
    """Common runs of bytes, even those across words, so that a wrong split shows. The ranks are shuffled, so
    a token may rank below its parts, or have no two parts that are tokens."""
    counts = collections.Counter(
        data[start : start + length]
        for data in map(str.encode, texts[:700])
        for length in (2, 3, 4, 6, 9)
        for start in range(len(data) - length + 1)
    )
    chosen = kimi.BYTES + [token for token, _ in counts.most_common(9000)]
    random.Random(2).shuffle(chosen)
    return chosen


def reference(tokens):
    names = {place: name for name, (place, _) in kimi.NAMES.items()}
    ids = range(len(tokens), len(tokens) + kimi.SPECIAL_IDS)
    return tiktoken.Encoding(
        "kimi",
        pat_str=PATTERN,
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={names.get(place, f"<|reserved_token_{i}|>"): i for place, i in enumerate(ids)},
    )


def test_ids_equal_tiktoken(tmp_path, tokens, texts):
    library = reference(tokens)
    texts = texts + [f"a<|reserved_token_{len(tokens) + place}|>b" for place in (0, 5, 253, 256)]
    about, *replies = ask(kimi.write(tmp_path, tokens), [{"encode": text, "special": True} for text in texts])
    assert (about["size"], about["end"]) == (library.n_vocab, len(tokens) + 1)
    for text, reply in zip(texts, replies, strict=True):
        assert reply["ids"] == library.encode(text, allowed_special="all"), ascii(text)


def test_streamed_text_and_token_bytes_equal_tiktoken(tmp_path, tokens, texts):
    library = reference(tokens)
    everything = list(range(library.n_vocab))
    special = {
        len(tokens) + place for name, (place, _) in kimi.NAMES.items() if name not in ("<think>", "<é>")
    }
    generator = random.Random(3)
    runs = [library.encode(text, allowed_special="all") for text in texts[:300]]
    runs += [generator.choices(everything, k=12) for _ in range(300)]
    requests = [{"decode": ids, "skip": i % 2 == 0} for i, ids in enumerate(runs)]
    _, described, *replies = ask(kimi.write(tmp_path, tokens), [{"describe": everything}, *requests])
    assert [token[:2] for token in described["tokens"]] == [
        [i in special, library.decode_single_token_bytes(i).hex()] for i in everything
    ]
    for i, (ids, reply) in enumerate(zip(runs, replies, strict=True)):
        assert "".join(reply["pieces"]) == library.decode([t for t in ids if i % 2 or t not in special]), ids


def test_a_special_token_keeps_its_id_beside_a_rank_with_its_bytes(tmp_path):
    _, reply = ask(kimi.write(tmp_path, [*kimi.BYTES, b"[BOS]"]), [{"encode": "[BOS][EOS]"}])
    assert reply["ids"] == [257, 258]


@pytest.mark.parametrize(
    "chunks",
    [
        ["x " + "1" * RUN, "1" * RUN, "111"],
        ["你" * RUN, "你你"],
        ["x\t" + " " * (RUN - 1), "  x"],
        [" " * (RUN - 2) + "\x1c ", "  x"],
        ["é" * (RUN - 3) + "<|r", "eserved_token_300|>"],
        ["é " + "11 " * 133_332 + " 1", "1 " + "1" * RUN, "11"],
        ["x " + "1" * 500 + "[BOS]" + "1" * RUN, "11"],
    ],
    ids=["digits", "characters", "spaces", "separator", "reserved", "whole text", "after a named token"],
)
def test_long_texts_are_cut(tmp_path, chunks):
    tokens = [*kimi.BYTES, b"11", b"111", b"  ", "你你".encode(), b"\xa0\xe4"]
    library = reference(tokens)
    expected = [i for chunk in chunks for i in library.encode(chunk, allowed_special="all")]
    assert expected != library.encode("".join(chunks), allowed_special="all")
    _, reply = ask(kimi.write(tmp_path, tokens), [{"encode": "".join(chunks)}])
    assert reply["ids"] == expected


def test_a_full_vocabulary_loads_fast_and_long_words_take_no_quadratic_time(tmp_path):
    words = (bytes(word) for length in range(2, 10) for word in itertools.product(b"abcd", repeat=length))
    tokens = kimi.BYTES + list(itertools.islice(words, 163_584 - 256))
    word = "".join(random.Random(4).choices("abcd", k=200_000))
    texts = [word[start : start + 50] + " " for start in range(0, len(word), 50)]
    requests = [{"encode": text} for text in ("".join(texts), word, "A" * len(word), " " * len(word))]
    about, short, *long = ask(kimi.write(tmp_path, tokens), requests)
    assert about["size"] == 163_840 and about["seconds"] < 1
    assert max(reply["seconds"] for reply in long) < 10 * short["seconds"]


GOOD = kimi.lines([*kimi.BYTES, b"he", b"the"])


@pytest.mark.parametrize(
    "contents",
    [
        b"\xef\xbb\xbf" + b"\r\n".join(GOOD) + b"\r\n",
        b"\r".join(GOOD),
        b"\n \n" + b" \n\n".join(line.replace(b" ", b"\t ") for line in reversed(GOOD)),
    ],
    ids=["windows", "carriage returns", "blanks in any order"],
)
def test_a_file_saved_another_way_reads_the_same(tmp_path, contents):
    (kimi.write(tmp_path, [*kimi.BYTES, b"he", b"the"]) / "tiktoken.model").write_bytes(contents)
    assert ask(tmp_path, [{"encode": "they[EOS]"}])[1]["ids"] == [257, ord("y"), 259]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([*GOOD, b"YW$j 258"], 'line 259: the token "YW$j" is not base64'),
        ([*GOOD, b"YWJ 258"], "is not base64"),
        ([*GOOD, b"==== 258"], "is not base64"),
        ([*GOOD, b"YWJj"], "a space and a rank"),
        ([*GOOD, b"YWJj 258 1"], "a space and a rank"),
        ([*GOOD, b"YWJj -1"], 'the rank is "-1"'),
        ([*GOOD, b"YWJj 4294967554"], 'the rank is "4294967554"'),
        ([*GOOD, b"YWJj 7"], "has the rank 7 too"),
        ([*GOOD, b"aGU= 258"], "already has the rank 256"),
        ([*GOOD, b"YWJj 259"], "no token has the rank 258"),
        ([*GOOD[:255], b"YWJj 255"], "no token is the byte 0xFF"),
        ([*GOOD, b"\0"], "is NUL"),
        ([], "no token is the byte 0x00"),
        ([b"version https://git-lfs.github.com/spec/v1"], "git lfs pull"),
        (GOOD[:-1], "has 257 tokens, so special ids run from 257 to 512"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, lines, message):
    (kimi.write(tmp_path, [*kimi.BYTES, b"he", b"the"]) / "tiktoken.model").write_bytes(b"\r\n".join(lines))
    result = launch(tmp_path, [])
    assert result.returncode == 1 and "tiktoken.model" in result.stderr.decode()
    assert message in result.stderr.decode()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer_class": "OtherTokenizer", "auto_map": None}, "class is OtherTokenizer"),
        ({"auto_map": {"AutoTokenizer": ["other.TikTokenTokenizer"]}}, "class is other.TikTokenTokenizer"),
        ({"tokenizer_class": None, "auto_map": None}, "class is not named"),
        ({"added_tokens_decoder": {"255": {"content": "a"}}}, "has the id 255"),
        ({"added_tokens_decoder": {"256": {"content": ""}}}, "give the id 256 one content"),
        ({"added_tokens_decoder": {"256": {"content": "<|reserved_token_257|>"}}}, "two ids are called"),
        ({"eos_token": "</s>"}, 'eos_token is "</s>", which has no id'),
    ],
)
def test_a_bad_config_is_refused(tmp_path, changes, message):
    assert message in launch(kimi.write(tmp_path, **changes), []).stderr.decode()


@pytest.mark.parametrize("model_type", ["kimi_k2", "kimi_k25"])
def test_the_model_type_gives_the_class(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    kimi.write(tmp_path, tokenizer_class=None, auto_map=None, eos_token=None)
    assert ask(tmp_path, [])[0]["end"] == 257


def render_tools(folder, tools, **changes):
    template = "{% if tools_ts_str %}{{ tools_ts_str }}{% else %}{{ tools | tojson }}{% endif %}"
    kimi.write(folder, **({"chat_template": template} | changes))
    variables = json.dumps({"messages": [], "tools": tools}).encode()
    command = [BUILD / "tests/unit/render_template", folder]
    return subprocess.run(command, input=variables, capture_output=True, check=True).stdout.decode()


def tool(name, **members):
    return {"type": "function", "function": {"name": name, **members}}


def test_only_kimi_sorts_the_keys_of_tools(tmp_path):
    tools = [tool("b", parameters={"z": [{"y": 1.0, "x": 2**62}], "A": None}), tool("a")]
    plain = {"chat_template": "{{ tools | tojson }}"}
    assert render_tools(tmp_path, tools, **plain) == json.dumps(tools, sort_keys=True)
    assert render_tools(tmp_path, tools, **plain, tokenizer_class="Other") == json.dumps(tools)


ROUTE = {
    "type": "object",
    "required": ["to", "crew"],
    "additionalProperties": False,
    "$defs": {"Port": {"description": "A harbour", "type": "object", "properties": {"name": {}}}},
    "properties": {
        "to": {"$ref": "#/$defs/Port", "description": "目的地\n\nNot\0home"},
        "sail": {"type": "boolean", "default": True},
        "pace": {"enum": ["slow", None], "type": ["null", "string"], "default": "slow"},
        "crew": {"type": "integer", "minimum": 1, "maximum": 2e2},
        "flags": {"type": "array", "minItems": 1, "items": {"type": "string", "pattern": "^a"}},
        "cargo": {
            "anyOf": [{"type": "array"}, {"type": ["integer", "object"]}],
            "default": {"b": 1, "a": []},
        },
        "log": {"type": "array", "items": {"type": "object", "additionalProperties": {"type": "number"}}},
    },
}
DECLARED = """\
# Tools

## functions
namespace functions {
// A harbour
interface Port {
  name?: any
}
// Plans a voyage
type route = (_: {
  // maximum: 200.0, minimum: 1
  crew: number,
  // 目的地

  // Not\0home
  to: Port,
  // Default: {"a": [], "b": 1}
  cargo?: Array<any> | number | {},
  // minItems: 1
  flags?: Array<
    // pattern: ^a
    string
  >,
  log?: Array<{
    [k: string]: number
  }>,
  // Default: "slow"
  pace?: "slow" | None,
  // Default: True
  sail?: boolean,
  [k: string]: never
}) => any;
interface parameters {
  next?: parameters,
  value: any
}
type chain = (_: parameters) => any;
type rest = (_: {}) => any;
}
"""


def test_tools_are_declared_in_typescript_for_a_template_that_asks(tmp_path):
    tools = [
        tool("route", description="Plans a voyage", parameters=ROUTE),
        {"type": "plugin"},
        tool(
            "chain", parameters={"properties": {"next": {"$ref": "#"}, "value": True}, "required": ["value"]}
        ),
        tool("rest"),
    ]
    assert render_tools(tmp_path, tools) == DECLARED


@pytest.mark.parametrize(
    "schema",
    [{"oneOf": []}, {"$ref": "#/$defs/None"}, {"type": "string", "enum": [1]}, {"type": ["date"]}, 5],
)
def test_tools_with_no_typescript_form_stay_json(tmp_path, schema):
    tools = [tool("rest"), tool("odd", parameters={"properties": {"x": schema}})]
    assert render_tools(tmp_path, tools) == json.dumps(tools, sort_keys=True)


def test_a_server_chats_and_follows_a_grammar(edited_model):
    tokens = [*kimi.BYTES, "你".encode(), b"\xe5\xa5", b"user"]
    folder = edited_model(vocab_size=len(tokens) + kimi.SPECIAL_IDS, eos_token_id=len(tokens) + 2)
    for name in ("chat_template.jinja", "generation_config.json", "special_tokens_map.json"):
        (folder / name).unlink(missing_ok=True)
    messages = [{"role": "user", "content": "你好, world"}]
    prompt = "<|im_user|>user<|im_middle|>你好, world<|im_end|><|im_assistant|>assistant<|im_middle|>"
    with Server(kimi.write(folder, tokens), "--load-format", "dummy") as server:
        ids = server.post("/tokenize", {"messages": messages})["tokens"]
        assert ids == reference(tokens).encode(prompt, allowed_special="all")
        assert server.post("/detokenize", {"tokens": ids})["prompt"] == prompt
        request = {"messages": messages, "max_tokens": 20, "structured_outputs": {"regex": "你好世界"}}
        (choice,) = server.post("/v1/chat/completions", request)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("你好世界", "stop")
