"""What holds on every route that generates."""

import contextlib
import json

import pytest

from serving import wait_until
from tiny_models import CONTEXT, RECIPES

VOCABULARY = RECIPES["grouped"].config["vocab_size"]
HELLO = [{"role": "user", "content": "Hello"}]
TENSOR = {"name": "prompt", "shape": [1], "datatype": "BYTES", "data": ["Hello"]}

# Each route's body around some fields, and the text of its reply.
ROUTES = {
    "/v1/completions": (
        lambda fields: {"prompt": "Hello"} | fields,
        lambda reply: reply["choices"][0]["text"],
    ),
    "/v1/chat/completions": (
        lambda fields: {"messages": HELLO} | fields,
        lambda reply: reply["choices"][0]["message"]["content"],
    ),
    "/infer/": (
        lambda fields: {"infer_requests": [{"messages": HELLO}], "request_config": fields},
        lambda reply: reply[0]["choices"][0]["message"]["content"],
    ),
    "/generate": (
        lambda fields: {"inputs": "Hello", "parameters": fields},
        lambda reply: reply["generated_text"],
    ),
    "/v2/models/tiny/infer": (
        lambda fields: {"inputs": [TENSOR], "parameters": fields},
        lambda reply: reply["outputs"][0]["data"][0],
    ),
    "/v2/models/tiny/generate": (
        lambda fields: {"text_input": "Hello", "parameters": fields},
        lambda reply: reply["text_output"],
    ),
}

OPTIONAL = """
    n best_of top_p top_k min_p stop stop_token_ids include_stop_str_in_output ignore_eos
    skip_special_tokens cache_salt repetition_penalty presence_penalty frequency_penalty logit_bias
    allowed_token_ids min_tokens priority use_beam_search num_beams length_penalty early_stopping
    truncate_prompt_tokens typical_p bad_words stream stream_options echo logprobs top_logprobs
    prompt_logprobs return_details return_token_ids tools tool_choice response_format structured_outputs
    continue_final_message add_generation_prompt add_special_tokens chat_template_kwargs
    max_completion_tokens max_new_tokens do_sample details grammar truncate
"""


@pytest.fixture(params=ROUTES)
def path(request):
    return request.param


def ask(server, path, **fields):
    body_of, text_of = ROUTES[path]
    return text_of(server.post(path, body_of(fields)))


def test_null_is_the_same_as_absent(server, path):
    fields = {"seed": 1, "temperature": 1.5, "max_tokens": 8}
    assert ask(server, path, **dict.fromkeys(OPTIONAL.split()), **fields) == ask(server, path, **fields)


def test_shared_fields_reach_the_engine(server, path):
    assert ask(server, path, allowed_token_ids=[97, 98], logit_bias={"98": 100}, max_tokens=3) == "bbb"


@pytest.mark.parametrize("token", [-1, VOCABULARY, 2**32 + 7])
def test_token_ids_outside_the_vocabulary(server, path, token):
    steps = server.scheduler()["steps"]
    for name, value in [
        ("stop_token_ids", [token]),
        ("allowed_token_ids", [7, token]),
        ("logit_bias", {token: 1}),
    ]:
        status, text = server.request("POST", path, ROUTES[path][0]({name: value}))
        assert status in ([200] if path == "/infer/" else [400, 422])
        assert name in text and "error" in text and json.loads(text)
    assert server.scheduler()["steps"] == steps


def test_a_client_that_leaves_frees_its_pages(server, path):
    """More candidates than can run at once, so that some are still waiting whenever it leaves."""
    fields = {"best_of": 2048, "max_tokens": CONTEXT - 50, "ignore_eos": True, "temperature": 1.5}
    before = server.metric("vllm:generation_tokens_total")
    with contextlib.closing(server.send("POST", path, ROUTES[path][0](fields))):
        wait_until(lambda: server.scheduler()["running"], "it to start")
    wait_until(lambda: not server.scheduler()["running"], "it to stop", 30)
    server.wait_until_idle()
    assert server.metric("vllm:generation_tokens_total") - before < 1024 * fields["max_tokens"]
