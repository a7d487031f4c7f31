"""What each route answers to a good request."""

import socket
import time

import openai
import psutil
import pytest
from tokenizers import Tokenizer

import tiny_models
from serving import Command, Server
from tiny_tokenizer import BOS

HELLO = [{"role": "user", "content": "Hello there"}]
HELLO_RENDERED = "<s><|turn|>user\nHello there<|end|><|turn|>assistant\n"


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))


def chat_tokens(server, messages, **fields):
    return server.post("/tokenize", {"messages": messages} | fields)["tokens"]


def test_health_and_version(server):
    assert server.request("GET", "/health")[0] == 200
    assert server.get("/version")["version"] in Command("--version").result().split()


def test_the_model_goes_by_its_served_name(server):
    (model,) = server.client.models.list()
    assert (model.id, model.object, model.max_model_len) == ("tiny", "model", tiny_models.CONTEXT)
    with pytest.raises(openai.NotFoundError, match="other"):
        server.client.completions.create(model="other", prompt="Hello")


def test_cluster_describes_real_processes(server):
    (replica,) = server.get("/cluster")["replicas"]
    assert replica["restarts"] == 0 and replica["state"]
    assert [shard["rank"] for shard in replica["shards"]] == [0, 1]
    for shard in replica["shards"]:
        assert psutil.Process(shard["pid"]) in server.processes()
        assert shard["host"] == socket.gethostname() and shard["device"].startswith("cpu")
        assert shard["weight_bytes"] > 0 and shard["kv_bytes"] > 0
        assert 1 <= shard["threads"] <= max(1, len(psutil.Process().cpu_affinity()) // 2)


def test_the_envelopes_of_replies(server):
    fields = {"model": "tiny", "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    chat = server.client.chat.completions.create(messages=HELLO, **fields)
    first, second = (server.client.completions.create(prompt="abc", **fields) for _ in range(2))
    assert (chat.object, first.object) == ("chat.completion", "text_completion")
    assert chat.model == first.model == "tiny"
    assert len({chat.id, first.id, second.id}) == 3
    assert abs(chat.created - time.time()) < 3600
    assert chat.choices[0].message.role == "assistant" and chat.choices[0].logprobs is None
    assert (first.usage.prompt_tokens, first.usage.completion_tokens, first.usage.total_tokens) == (4, 3, 7)


@pytest.mark.parametrize("text", ["Hello in the café 😀\n", "a\0b", "<|end|> is special", ""])
def test_tokenize_and_detokenize(server, tokenizer, text):
    reply = server.post("/tokenize", {"model": "tiny", "prompt": text})
    assert reply["tokens"] == tokenizer.encode(text).ids
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), tiny_models.CONTEXT)
    bare = server.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    assert [BOS, *bare] == reply["tokens"]
    assert server.post("/detokenize", {"tokens": bare})["prompt"] == text


def test_text_token_ids_and_lists_of_them_are_the_same_prompts(server, tokenizer):
    texts = ["The oars", "a\0b", "é"]
    token_lists = [tokenizer.encode(text).ids for text in texts]
    separate = [server.complete(text)[0] | {"index": index} for index, text in enumerate(texts)]
    assert server.complete(texts) == server.complete(token_lists) == separate
    assert server.complete(token_lists[0]) == separate[:1]
    assert [choice["text"] for choice in separate] == [
        tokenizer.decode(choice["token_ids"]) for choice in separate
    ]


def test_a_chat_is_its_rendered_template_with_one_bos(server, tokenizer):
    prompt = tokenizer.encode(HELLO_RENDERED, add_special_tokens=False).ids
    assert chat_tokens(server, HELLO) == prompt and prompt.count(BOS) == 1
    closed = chat_tokens(server, HELLO, add_generation_prompt=False)
    assert tokenizer.decode(closed, skip_special_tokens=False) == "<s><|turn|>user\nHello there<|end|>"

    chat = server.client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        temperature=0,
        max_completion_tokens=16,
        logprobs=True,
        extra_body={"ignore_eos": True},
    )
    (completion,) = server.complete(prompt)
    assert chat.choices[0].message.content == completion["text"]
    assert [entry.logprob for entry in chat.choices[0].logprobs.content] == completion["logprobs"][
        "token_logprobs"
    ]


def test_content_in_parts_and_turns_with_only_tool_calls(server, tokenizer):
    call = {"id": "call_1", "type": "function", "function": {"name": "row", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hello there"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "done"},
    ]
    rendered = f"{HELLO_RENDERED}[row]<|end|><|turn|>tool\ndone<|end|><|turn|>assistant\n"
    expected = tokenizer.encode(rendered, add_special_tokens=False).ids
    assert chat_tokens(server, messages) == expected
    reply = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=1)
    assert reply.usage.prompt_tokens == len(expected)


def test_merges_as_pairs_and_a_template_in_its_own_file(server, tiny_model):
    with Server(tiny_model("newer")) as newer:
        assert chat_tokens(newer, HELLO) == chat_tokens(server, HELLO)


def test_a_tokenizer_and_a_template_from_elsewhere(edited_model, tiny_model):
    model = edited_model()
    (model / "tokenizer.json").unlink()
    template = "{{ messages[0].content[:2] }}!"
    with Server(model, "--tokenizer", tiny_model("newer"), "--chat-template", template) as borrowing:
        assert chat_tokens(borrowing, HELLO) == list(b"He!")


def test_null_is_the_same_as_absent(server):
    common = [
        "stream",
        "stream_options",
        "n",
        "top_p",
        "top_k",
        "stop",
        "logprobs",
        "ignore_eos",
        "user",
        "logit_bias",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "response_format",
        "return_token_ids",
        "model",
        "temperature",
    ]
    routes = {
        "/v1/completions": ({"prompt": "Hello"}, ["echo", "suffix", "best_of"]),
        "/v1/chat/completions": ({"messages": HELLO}, ["top_logprobs", "tools", "tool_choice"]),
    }
    for path, (required, optional) in routes.items():
        body = required | {"seed": 1, "max_tokens": 8}
        assert (
            server.post(path, dict.fromkeys(common + optional) | body)["choices"]
            == server.post(path, body)["choices"]
        )


def test_neutral_values_of_unsupported_fields_are_accepted(server):
    neutral = {"presence_penalty": 0, "frequency_penalty": 0.0, "repetition_penalty": 1, "logit_bias": {}}
    assert server.complete("Hello", echo=False, **neutral) == server.complete("Hello")


def test_dummy_weights_need_only_a_config_and_a_tokenizer(edited_model):
    model = edited_model()
    (model / "model.safetensors").unlink()
    with Server(model, "--load-format", "dummy", "-tp", 2) as dummy:
        (choice,) = dummy.complete("Hello")
        assert len(choice["token_ids"]) == 16
        assert all(-100 < logprob < 0 for logprob in choice["logprobs"]["token_logprobs"])
