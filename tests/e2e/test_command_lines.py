"""Command lines and config files that were written for vLLM."""

import contextlib
import json
import re

import pytest

import golden
from mock_hub import REPOSITORY, MockHub, hub_environment
from serving import Command, Server, mpirun, wait_until

SMALL = ("--threads", 1, "--kv-cache-memory-bytes", "4M")

CONFIG = """\
# As people write them for vLLM.
model: {model}
served-model-name: [first, "second"]
port: 1  # the command line wins
tensor_parallel_size: 2
max-model-len: 64
dtype: float32
revision:
enable-prefix-caching: no
no-enable-force-include-usage: true
block-size: 32
speculative-config: {{method: ngram, num_speculative_tokens: 3}}
override-generation-config:
  temperature: 50.
  top_k: 1
chat-template: |-
  {{{{ [flag, count, share, word, quoted, nothing, nested] | tojson }}}}
default-chat-template-kwargs:
  flag: off
  count: 3
  share: .5
  word: two words
  quoted: "3"
  nothing: ~
  nested: {{list: [1, yes], kept: 1}}
"""


def without_effect(server):
    return re.findall(r"INFO --(\S+) has no effect: ", server.log)


def rendered(server, **fields):
    tokens = server.post("/tokenize", {"messages": [{"role": "user", "content": ""}]} | fields)["tokens"]
    return json.loads(server.post("/detokenize", {"tokens": tokens})["prompt"])


def is_greedy_by_default(server):
    case = golden.load("grouped")[3]
    return server.complete(case["prompt_ids"], temperature=None)[0]["token_ids"] == golden.greedy_tokens(case)


HELM_FLAGS = """
--tensor-parallel-size 2 --max-model-len 256 --dtype float32 --max-num-seqs 8 --gpu_memory_utilization 0.85
--no-enable-prefix-caching --enable-prefix-caching --no-enable-chunked-prefill --enable-chunked-prefill
--enable-lora --max_loras 2 --enable-auto-tool-choice --tool-call-parser hermes
"""


def test_every_flag_and_variable_of_the_helm_chart(tiny_model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("[{{ messages | length }}]")
    with contextlib.closing(MockHub()) as hub:
        hub.publish({path.name: path.read_bytes() for path in tiny_model().iterdir()})
        hub.token = "hub-token"
        env = hub_environment(hub, tmp_path / "data") | {"HF_TOKEN": hub.token, "VLLM_API_KEY": "key"}
        options = (*HELM_FLAGS.split(), "--chat-template", template, *SMALL)
        with Server(REPOSITORY, *options, env=env, key="key") as server:
            golden.assert_matches_in_float32(server, "grouped", longest_prompt=17)
            assert rendered(server) == [1] and len(server.shards()) == 2
            assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [
                (REPOSITORY, 256)
            ]
            assert without_effect(server) == [
                "enable-chunked-prefill",
                "enable-lora",
                "enable-auto-tool-choice",
            ]
            server.key = None
            assert (
                server.request("GET", "/v1/models")[0] == 401 and server.request("GET", "/health")[0] == 200
            )
    assert list((tmp_path / "data").rglob("model.safetensors"))


@pytest.mark.parametrize("launcher", [(), mpirun(2)], ids=["restarted", "under mpirun"])
def test_a_config_file(tiny_model, tmp_path, launcher):
    config = tmp_path / "serve.yaml"
    config.write_text(CONFIG.format(model="/no/such/model" if launcher else tiny_model()))
    first = tiny_model() if launcher else "--trust-remote-code"
    options = ("--max-model-len", 128, "--config", config, "--block_size=8", *SMALL)
    dotted = ("--default-chat-template-kwargs.nested.more", "a=b", "--default_chat_template_kwargs.count=4")
    with Server(first, *options, *dotted, launcher=launcher) as server:
        if not launcher:
            config.unlink()
            pid = server.shards()[1]["pid"]
            next(process for process in server.processes() if process.pid == pid).kill()
            wait_until(lambda: server.get("/cluster")["replicas"][0]["restarts"], "a restart")
        assert is_greedy_by_default(server) and len(server.shards()) == 2
        models = server.get("/v1/models")["data"]
        assert [(each["id"], each["max_model_len"]) for each in models] == [("first", 128), ("second", 128)]
        for _ in range(2):
            reply = server.post("/v1/completions", {"prompt": [7] * 40, "max_tokens": 1})
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        nested = {"list": [1, True], "kept": 1, "more": "a=b"}
        assert rendered(server) == [False, 4, 0.5, "two words", "3", None, nested]
        assert rendered(server, chat_template_kwargs={"flag": True})[:2] == [True, 4]
        assert without_effect(server) == [
            "block-size",
            *([] if launcher else [first[2:]]),
        ]


@pytest.mark.parametrize(
    ("text", "line", "named"),
    [
        (b"port: 0\n\nmax-num-sqs: 4\n", 3, "the nearest is --max-num-seqs"),
        (b"# comment\r\nport: http\r\n", 2, '--port is "http"'),
        (b"\xef\xbb\xbfport: 0\nenforce-eager: maybe\n", 2, "true or false"),
        ("port: 0\ndtype: int3\n".encode("utf-16"), 2, "bfloat16"),
        (b"port: 0\nmax-num-seqs:\n  - 1\n", 2, "takes one value"),
        (b"port: 0\n  host: here\n", 2, "not valid YAML"),
        (b"served-model-name:\n\t- a\n", 2, "line 2 has a tab"),
        ("dtype:\u00a0auto\nport: 0\n".encode(), 2, "line 1 has a no-break space"),
        (b"port: 0\nhost: caf\xe9\nport: 0\n", 2, "UTF-8"),
        (b'port: 0\nhost: "a\\0b"\n', 2, "NUL"),
        (b"--port 0\n", 1, "port: 8000"),
        (b"port: 0\n---\nport: 1\n", 2, "second document"),
        (b"port: 0\nconfig: other.yaml\n", 2, "cannot name another"),
        (b"port: 0\nspeculative-config: &loop [*loop]\n", 2, "contain itself"),
        (b"port: 0\nconfig-format: other\n", 2, "--config-format other is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_a_config_file_has_its_line(tmp_path, text, line, named):
    config = tmp_path / "serve.yaml"
    config.write_bytes(text)
    message = Command("serve", "model", "--config", config).refusal(2)
    assert message.startswith(f"{config}:{line}: ") and named in message


def test_under_mpirun_a_missing_config_file_is_reported_once(tmp_path):
    missing = tmp_path / "serve.yaml"
    assert str(missing) in Command("serve", "--config", missing, launcher=mpirun(3)).refusal(2)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--tokenizer-mode", "mistral"], "--tokenizer-mode mistral is not supported"),
        (["--structured-outputs-config.disable_any_whitespace", "true"], "disable_any_whitespace is not"),
        (["--disable-sliding-window"], "--disable-sliding-window true is not supported"),
        (["--rope-scaling", '{"factor": 4}'], "--hf-overrides"),
        (["--hf-token", "hf_secret"], "--hf-token is not supported"),
        (["--max-num-seqs.key", 1], "takes no JSON"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(options, named):
    message = Command("serve", "model", *options).refusal(2)
    assert named in message and "hf_secret" not in message


def test_the_sampling_defaults_can_come_from_elsewhere(edited_model, tiny_model):
    greedy = edited_model()
    (greedy / "generation_config.json").write_text('{"temperature": 50, "top_k": 1}')
    with Server(tiny_model(), "--dtype", "float32", "--generation-config", greedy, *SMALL) as server:
        assert is_greedy_by_default(server)
    with Server(greedy, "--dtype", "float32", "--generation-config", "vllm", *SMALL) as server:
        drawn = [
            server.complete([1, 2], seed=1, temperature=each, top_k=k) for each, k in ((None, None), (1, -1))
        ]
        assert drawn[0] == drawn[1] and not is_greedy_by_default(server)
