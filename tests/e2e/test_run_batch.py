"""`trireme run-batch`: order, errors in their place, files as people save them, and resuming."""

import json
import os
import signal

import pytest

from api_specs import validate
from serving import Command, wait_until

HELLO = [{"role": "user", "content": "Héllo"}]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 4}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# The first takes longest, so the others finish before it.
REQUESTS = [
    {
        "custom_id": "long",
        "method": "POST",
        "url": CHAT,
        "body": GREEDY | {"messages": HELLO, "max_tokens": 60},
    },
    {"custom_id": "é\n", "method": "POST", "url": COMPLETIONS, "body": GREEDY | {"prompt": "a\0b"}},
    GREEDY | {"messages": HELLO},
    GREEDY | {"id": 7, "prompt": "Hello", "temperature": 1, "seed": 2**63 - 1},
]
BAD_LINES = {
    '{"prompt": "cut': "not closed",
    "[1]": "object",
    '{"text": "a"}': "messages",
    '{"prompt": "a", "stream": true}': "stream",
    '{"prompt": "a", "top_p": 2}': "top_p",
    '{"url": "/cluster", "body": {}}': "url",
    '{"method": "GET", "body": {"prompt": "a"}}': "method",
}
LINES = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]
LINES[2:2] = BAD_LINES


def start(model, source, target, *options):
    return Command("run-batch", model, "-i", source, "-o", target, "--device", "cpu", "-tp", 2, *options)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def essence(result):
    body = (result["response"] or {}).get("body", {})
    return result["id"], result["custom_id"], result["error"], body.get("choices")


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    """The input and the output of a whole run."""
    folder = tmp_path_factory.mktemp("batch")
    (folder / "in.jsonl").write_text("\n".join(LINES) + "\n", "utf-8")
    run = start(tiny_model(), folder / "in.jsonl", folder / "out.jsonl")
    assert run.wait() == 0, run.log
    assert "line 3: " in run.log and f"{len(BAD_LINES)} of them are errors" in run.log
    return folder / "in.jsonl", folder / "out.jsonl"


def test_replies_are_the_server_s_in_order_with_errors_in_place(finished, server):
    results = read(finished[1])
    bad, results[2 : 2 + len(BAD_LINES)] = results[2 : 2 + len(BAD_LINES)], []
    for result, named in zip(bad, BAD_LINES.values(), strict=True):
        assert named in result["error"]["message"]
    assert [result["custom_id"] for result in results] == ["long", "é\n", f"request-{len(LINES) - 1}", 7]
    for result, request in zip(results, REQUESTS, strict=True):
        body = request.get("body", request)
        assert (result["error"], result["response"]["status_code"]) == (None, 200)
        assert (
            result["response"]["body"]["choices"]
            == server.post(CHAT if "messages" in body else COMPLETIONS, body)["choices"]
        )


def test_a_reply_fits_openai_s_schema(finished):
    validate("openai.json", "CreateChatCompletionResponse", read(finished[1])[0]["response"]["body"])


def test_a_cut_output_is_completed_from_a_file_saved_on_windows(tiny_model, finished, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(("\ufeff" + "\r\n \r\n".join(LINES)).encode())
    first, second, *_ = finished[1].read_bytes().splitlines(keepends=True)
    target.write_bytes(first + second[:50])
    assert start(tiny_model(), source, target).wait() == 0
    assert target.read_bytes().startswith(first)
    assert list(map(essence, read(target))) == list(map(essence, read(finished[1])))


def test_a_finished_batch_stays_as_it_is(tiny_model, finished):
    before = finished[1].read_bytes()
    assert start(tiny_model(), *finished).wait() == 0
    assert finished[1].read_bytes() == before


def test_interrupted_runs_lose_and_repeat_nothing(tiny_model, tmp_path):
    """The input is a pipe at first, so the run cannot end before its signal."""
    lines = [json.dumps(GREEDY | {"custom_id": index, "prompt": [index]}) + "\n" for index in range(60)]
    pipe, source, target = tmp_path / "pipe", tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    os.mkfifo(pipe)
    source.write_text("".join(lines))
    kept = b""
    for count, number in [(20, signal.SIGINT), (40, signal.SIGKILL)]:
        run = start(tiny_model(), pipe, target, "--max-num-seqs", 1)
        with open(os.open(pipe, os.O_RDWR), "w") as writer:  # opened so, it waits for no reader
            writer.writelines(lines[:count])
            writer.flush()
            wait_until(
                lambda n=count: target.exists() and target.read_bytes().count(b"\n") > n - 18, "replies"
            )
            assert "another run" in start(tiny_model(), source, target).refusal()
            run.process.send_signal(number)
        assert run.wait() == (1 if number == signal.SIGINT else -number), run.log
        assert target.read_bytes().startswith(kept)
        kept = target.read_bytes()
    assert start(tiny_model(), source, target).wait() == 0
    assert target.read_bytes().startswith(kept)
    assert [(result["custom_id"], result["error"]) for result in read(target)] == [
        (i, None) for i in range(60)
    ]


def test_another_batch_s_output_is_kept_unless_told(tiny_model, finished, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"prompt": ""}\n')
    for text in (b"notes", finished[1].read_bytes()):
        target.write_bytes(text)
        assert "--overwrite" in start(tiny_model(), source, target).refusal()
        assert target.read_bytes() == text
    assert "--overwrite" in start(tiny_model("newer"), finished[0], target).refusal()
    assert "none of the 1 requests" in start(tiny_model(), source, target, "--overwrite").refusal()
    assert [result["response"]["status_code"] for result in read(target)] == [400]


def test_files_that_cannot_be_used(tiny_model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    assert "cannot open" in start(tiny_model(), source, target).refusal()
    for data, named in [
        (b"\n\n", "no requests"),
        (LINES[0].encode("utf-16"), "UTF-16"),
        (b"[\n{}\n]", "list"),
        (b"{}\r{}", "CR"),
    ]:
        source.write_bytes(data)
        assert named in start(tiny_model(), source, target).refusal()
    source.write_text(LINES[0], "utf-8")
    assert "both" in start(tiny_model(), source, source).refusal()
    assert "cannot write" in start(tiny_model(), source, tmp_path / "no" / "out").refusal()
    assert "-o OUTPUT" in Command("run-batch", tiny_model(), "-i", source).refusal(2)
