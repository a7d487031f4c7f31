"""The fields that vLLM and ms-swift add to OpenAI's routes, as a client sees them."""

import json

import pytest

from serving import Server
from tiny_models import ANSWER, CONTEXT
from tiny_tokenizer import BOS, CHAT_TEMPLATE

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"


def mean_logprob(choice):
    return sum(choice["logprobs"]["token_logprobs"]) / len(choice["token_ids"])


def test_best_of_keeps_the_likeliest(server):
    fields = {"temperature": 1, "seed": 2, "max_tokens": 6}
    candidates = server.complete(["a", "b"], n=5, **fields)
    expected = [
        choice["token_ids"]
        for first in (0, 5)
        for choice in sorted(candidates[first : first + 5], key=mean_logprob, reverse=True)[:2]
    ]
    best = server.complete(["a", "b"], n=2, best_of=5, logprobs=None, **fields)
    assert [(choice["index"], choice["token_ids"]) for choice in best] == list(enumerate(expected))
    assert {choice["logprobs"] for choice in best} == {None}


def test_truncation_keeps_the_end_of_the_prompt(server):
    assert server.complete("abcdef", truncate_prompt_tokens=3) == server.complete(list(b"def"))
    assert server.complete("ab", truncate_prompt_tokens=3) == server.complete("ab")
    (choice,) = server.complete([1, 2] * CONTEXT, truncate_prompt_tokens=-1, max_tokens=3)
    assert choice["prompt_token_ids"] == ([1, 2] * CONTEXT)[3 - CONTEXT :]


def test_echo_repeats_the_prompt(reciter):
    def text(prompt, **fields):
        return reciter.complete(prompt, echo=True, max_tokens=2, logprobs=None, **fields)[0]["text"]

    assert (text("é\0"), text([BOS, 97]), text("abc", truncate_prompt_tokens=2)) == (
        "é\0Hi",
        "<s>aHi",
        "bcHi",
    )
    chunks = reciter.client.completions.create(
        model=reciter.name, prompt="Go", echo=True, stream=True, temperature=0
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == f"Go{ANSWER}"


def test_a_final_message_is_continued(reciter):
    messages = [*HELLO, {"role": "narrator", "content": "Say: Hi"}]
    body = {"messages": messages, "continue_final_message": True, "temperature": 0, "max_tokens": 1}
    rendered = reciter.post("/detokenize", reciter.post("/tokenize", body))["prompt"]
    assert rendered == "<s><|turn|>user\nHello<|end|><|turn|>narrator\nSay: Hi"
    for echo, content in [(False, "!"), (True, "Say: Hi!")]:
        message = reciter.post(CHAT, body | {"echo": echo})["choices"][0]["message"]
        assert (message["role"], message["content"]) == ("narrator", content)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_can_be_kept(reciter, stream):
    body = {
        "prompt": "Go",
        "temperature": 0,
        "stop": "heS",
        "include_stop_str_in_output": True,
        "stream": stream,
    }
    parts = (
        reciter.events("/v1/completions", body)[:-1] if stream else [reciter.post("/v1/completions", body)]
    )
    assert "".join(part["choices"][0]["text"] for part in parts) == "Hi!😀 theS"


def test_token_ids_and_running_usage_in_a_stream(server):
    body = {"messages": HELLO, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_details": True}
    plain = server.post(CHAT, body)
    assert plain["prompt_token_ids"] == server.post("/tokenize", body)["tokens"]

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, _ = server.events(CHAT, body | {"stream": True, "stream_options": options})
    assert [chunk["usage"]["completion_tokens"] for chunk in [*chunks, last]] == [1, 2, 3, 4, 4]
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [
        plain["prompt_token_ids"],
        None,
        None,
        None,
    ]
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == plain["choices"][0][
        "token_ids"
    ]


def test_special_tokens_can_be_shown(reciter):
    fields = {"max_tokens": 16, "skip_special_tokens": False}
    assert reciter.complete("Go", **fields)[0]["text"] == f"{ANSWER}<|end|>q"


def test_a_prompt_is_scored_the_same_despite_the_prefix_cache(server):
    """Its logprobs are those that the tokens had when they were generated."""
    (generated,) = server.complete("é", max_tokens=40, temperature=1, seed=1, logprobs=1)
    prompt = generated["prompt_token_ids"] + generated["token_ids"]
    first, second = (server.complete(prompt, echo=True, max_tokens=0, logprobs=1) for _ in range(2))
    assert first == second
    assert (first[0]["token_ids"], first[0]["finish_reason"]) == ([], "length")
    logprobs = first[0]["logprobs"]
    assert logprobs["tokens"] == [f"token_id:{token}" for token in prompt]
    for column in ("token_logprobs", "top_logprobs"):
        assert logprobs[column][0] is None and logprobs[column][2:] == generated["logprobs"][column]


def test_echoed_logprobs_have_offsets_into_the_text(reciter):
    body = {"prompt": "é in", "echo": True, "logprobs": 0, "max_tokens": 2, "temperature": 0, "n": 2}
    choices = reciter.post("/v1/completions", body)["choices"]
    for choice in choices:
        assert choice["text"] == "é inHi"
        assert choice["logprobs"]["tokens"] == ["<s>", "é", " ", "in", "H", "i"]
        assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 4, 5]
    parts = [chunk["choices"][0] for chunk in reciter.events("/v1/completions", body | {"stream": True})[:-1]]
    for column, values in choices[1]["logprobs"].items():
        assert [value for part in parts if part["index"] == 1 for value in part["logprobs"][column]] == values


def test_three_dialects_give_the_same_prompt_scores(server):
    chat = server.post(
        CHAT, {"messages": HELLO, "max_tokens": 0, "prompt_logprobs": 2, "return_details": True}
    )
    prompt = chat["prompt_token_ids"]
    (echoed,) = server.complete(prompt, echo=True, max_tokens=0, logprobs=2)
    expected = echoed["logprobs"]["token_logprobs"]
    nothing, *places = chat["prompt_logprobs"]
    assert [
        nothing,
        *(place[str(token)]["logprob"] for place, token in zip(places, prompt[1:], strict=True)),
    ] == expected
    for place in places:
        ranks = [entry["rank"] for entry in sorted(place.values(), key=lambda entry: -entry["logprob"])]
        assert ranks in ([1, 2], [1, 2, None])

    parameters = {"decoder_input_details": True, "max_new_tokens": 1, "add_special_tokens": False}
    prefill = server.post("/generate", {"inputs": echoed["text"], "parameters": parameters})["details"][
        "prefill"
    ]
    assert [(token["id"], token["logprob"]) for token in prefill] == list(zip(prompt, expected, strict=True))


def test_a_bias_forces_a_lone_continuation_byte(reciter):
    """The penalty takes the bias back after one use."""
    fields = {"logit_bias": {"129": 40}, "repetition_penalty": 100, "max_tokens": 4}
    assert reciter.complete("Go", **fields)[0]["text"] == "\ufffdHi!"


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, ANSWER, None),
        ({"stop": ["x", "ST"]}, "Hi!😀 the", "ST"),
        ({"stop_token_ids": [ord("!")]}, "Hi", ord("!")),
        ({"stop_token_ids": [ord("!")], "include_stop_str_in_output": True}, "Hi!", ord("!")),
    ],
)
def test_the_stop_reason(reciter, fields, text, reason):
    (choice,) = reciter.complete("Go", ignore_eos=False, **fields)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", reason)


def test_beams_and_end_tokens_by_each_dialect_s_names(server, reciter):
    beams = server.complete("Hello", num_beams=3, n=2, max_tokens=5)
    assert server.complete("Hello", use_beam_search=True, best_of=3, n=2, max_tokens=5) == beams
    assert server.complete("Hello", use_beam_search=True, n=3, max_tokens=5)[:2] == beams
    parameters = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 5, "ignore_eos": True}
    replies = server.post("/", {"inputs": "Hello", "parameters": parameters})
    assert [reply["generated_text"] for reply in replies] == [f"Hello{beam['text']}" for beam in beams]

    reply = reciter.post("/generate", {"inputs": "Go", "parameters": {"eos_token_id": ord("r")}})
    assert reply["generated_text"].removesuffix("r") == f"{ANSWER}q"


def test_defaults_from_the_model_and_the_flags(server, edited_model):
    model = edited_model()
    defaults = {"do_sample": True, "temperature": 1.5, "min_p": 0.2, "repetition_penalty": 1.8}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    flags = ["--response-role", "model", "--return-tokens-as-token-ids", "--enable-force-include-usage"]
    body = {"messages": HELLO, "seed": 1, "max_tokens": 24, "ignore_eos": True, "logprobs": True}
    (expected,) = server.post(CHAT, body | defaults | {"return_tokens_as_token_ids": True})["choices"]
    expected["message"]["role"] = "model"
    with Server(model, "-tp", 2, *flags) as own:
        assert own.post(CHAT, body)["choices"] == [expected]
        assert own.post("/infer/", {"infer_requests": [body]})[0]["choices"] == [expected]
        *chunks, _ = own.events(CHAT, body | {"stream": True})
        assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [*range(1, 25), 24]
        assert own.complete("a", num_beams=2) == server.complete("a", num_beams=2)


def test_tokenizer_info(server):
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    assert server.get("/tokenizer_info") == settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
