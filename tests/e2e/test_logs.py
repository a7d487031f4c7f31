"""The line for each request, and the statistics."""

import contextlib
import fcntl
import http.client
import json
import os
import re
import signal
import subprocess
from datetime import UTC, datetime

import pytest

from serving import DEADLINE_SECONDS, TRIREME, Command, Server, mpirun, wait_until
from test_every_dialect import HELLO, ROUTES
from tiny_models import CONTEXT

HOSTILE = 'a\n2030-01-01 00:00:00 ERROR "x" \x1b[2J\x9b31m\u2028\u202e\x7f\\'
KEY = "open-sesame"


def ask(server, path, body=None, **headers):
    """Returns the reply's X-Request-Id and its text."""
    with contextlib.closing(http.client.HTTPConnection(server.host, server.port)) as connection:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        reply = connection.getresponse()
        return reply.headers["X-Request-Id"], reply.read().decode()


def entries(server):
    """The pairs of each request's line."""
    pair = r' (\w+)=("(?:[^"\\]|\\.)*"|\S+)(?:\.\.\.)?'
    lines = re.findall(r"^\S+ \S+ INFO request( .*)", server.log, re.M)
    assert all(re.fullmatch(f"({pair})+", line) for line in lines)
    return [
        {name: json.loads(text) if text[0] == '"' else text for name, text in re.findall(pair, line)}
        for line in lines
    ]


def entry(server, request_id):
    [found] = wait_until(lambda: [one for one in entries(server) if one["id"] == request_id], "its line")
    return found


def pass_some_intervals(server):
    for _ in range(200):
        ask(server, "/health")


@pytest.fixture(scope="module")
def talkative(tiny_model):
    with Server(tiny_model(), "--api-key", KEY, "--max-log-len", 60, "--log-stats-interval", 0.01) as running:
        yield running


@pytest.mark.parametrize("path", ROUTES)
def test_one_line_in_every_dialect(server, path):
    request_id, text = ask(server, path, ROUTES[path][0]({"max_tokens": 3, "ignore_eos": True}))
    expected = {"method": "POST", "path": path, "status": "200", "model": "tiny", "generated_tokens": "3"}
    line = entry(server, request_id)
    assert line.items() >= expected.items() and line["finish"] == "length"
    assert request_id in text or path == "/generate"  # whose body has no id
    assert "Hello" not in str(line)


def test_a_clients_id_is_kept(server):
    body = {"messages": HELLO, "max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}}
    request_id, text = ask(server, "/v1/chat/completions", body, X_Request_Id="trace-7")
    chunks = [json.loads(data) for data in re.findall(r"data: ({.*)", text)]
    assert (request_id, {chunk["id"] for chunk in chunks}) == ("trace-7", {"chatcmpl-trace-7"})
    assert int(entry(server, request_id)["prompt_tokens"]) == chunks[-1]["usage"]["prompt_tokens"]

    request_id, text = ask(server, "/infer/", {"infer_requests": [body | {"stream": False}] * 2})
    assert [reply["id"] for reply in json.loads(text)] == [f"chatcmpl-{request_id}-{i}" for i in (0, 1)]
    request_id, _ = ask(
        server, "/v2/models/tiny/generate", {"id": HOSTILE, "text_input": "a", "max_tokens": 1}
    )
    assert entry(server, request_id)["body_id"] == HOSTILE


@pytest.mark.parametrize(
    ("given", "kept"), [(b'a" status=500 \\\xff%s', "a%22%20status=500%20%5C%FF%s"), ("x" * 999, "x" * 128)]
)
def test_any_id_is_one_word(server, given, kept):
    request_id, text = ask(server, "/v1/completions", {"prompt": "a", "max_tokens": 1}, X_Request_Id=given)
    assert (request_id, json.loads(text)["id"], entry(server, kept)["status"]) == (
        kept,
        f"cmpl-{kept}",
        "200",
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "reason"),
    [
        ("/nowhere", None, "404", "no route"),
        ("/v1/completions", None, "405", "only POST"),
        ("/generate", {"inputs": 7}, "422", "inputs"),
        ("/v1/completions", {"model": HOSTILE, "prompt": "a"}, "404", HOSTILE),
        ("/infer/", {"infer_requests": [{}]}, "200", "messages"),
    ],
)
def test_a_refusal_is_logged_with_its_reason(server, path, body, status, reason):
    line = entry(server, ask(server, path, body)[0])
    assert line["status"] == status and reason in line["error"]


@pytest.mark.parametrize(("stream", "status"), [(False, "499"), (True, "200")])
def test_an_abandoned_request_is_logged(server, stream, status):
    entry(server, ask(server, "/version")[0])  # so that all earlier lines have been written
    count = len(entries(server))
    body = {"prompt": "a", "n": 2048, "max_tokens": CONTEXT - 9, "ignore_eos": True, "stream": stream}
    with contextlib.closing(server.send("POST", "/v1/completions", body)) as connection:
        wait_until(lambda: server.scheduler()["running"], "it to start")
        assert not stream or connection.getresponse().status == 200
    [line] = wait_until(lambda: entries(server)[count:], "its line")
    assert (line["status"], line["abandoned"]) == (status, "true") and "abort" in line["finish"]
    server.wait_until_idle()


def test_probes_are_not_logged(server):
    probes = {ask(server, path)[0] for path in ("/health", "/", "/metrics", "/cluster", "/v2/health/ready")}
    entry(server, ask(server, "/version")[0])
    assert not probes & {line["id"] for line in entries(server)}


def test_prompts_on_request_and_keys_never(talkative):
    def logged(prompt, key=KEY):
        body = {"prompt": prompt, "max_tokens": 1, "add_special_tokens": False}
        return entry(
            talkative, ask(talkative, f"/v1/completions?key={key}", body, Authorization=f"Bearer {key}")[0]
        )

    assert logged(HOSTILE)["prompt"] == HOSTILE
    assert logged("é" * 61)["prompt"] == "é" * 60
    assert logged("a", KEY + "!")["status"] == "401"
    assert KEY not in talkative.log
    assert all(line.isprintable() and not line.startswith("2030") for line in talkative.log.split("\n"))


def test_statistics_come_only_with_work(talkative):
    def summaries():
        return re.findall(
            r"statistics: \S+ prompt and (\S+) generated tokens/s; .* (\d+) ended", talkative.log
        )

    before = sum("finish" in line for line in entries(talkative))
    ask(talkative, "/v1/completions", {"prompt": "a", "n": 3, "max_tokens": 9}, Authorization=f"Bearer {KEY}")
    wait_until(lambda: sum(int(ended) for _, ended in summaries()) == before + 3, "a summary")
    assert any(float(rate) > 0 for rate, _ in summaries())
    count = len(summaries())
    pass_some_intervals(talkative)
    assert len(summaries()) == count


def test_both_can_be_turned_off(tiny_model):
    flags = ["--disable-log-requests", "--disable-log-stats", "--log-stats-interval", 0.01]
    with Server(tiny_model(), *flags, "--max-log-len", 9) as server:
        server.complete("a", max_tokens=1)
        pass_some_intervals(server)
    assert "request id" not in server.log and "statistics" not in server.log


def test_a_commands_own_server_is_quiet(tiny_model, tmp_path):
    flags = ["--num-prompts", 2, "--input-len", 4, "--output-len", 60, "--log-stats-interval", 0.01]
    bench = Command("bench", tiny_model(), "--device", "cpu", *flags, cwd=tmp_path)
    assert "Total generated tokens" in bench.result()
    assert "request id" not in bench.log and "statistics" not in bench.log


def test_a_log_that_nobody_reads_stops_nothing(tiny_model):
    command = [TRIREME, "serve", tiny_model(), "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, os.sysconf("SC_PAGESIZE"))
            port = next(
                found[1] for line in process.stderr if (found := re.search(r"listening on .*:(\d+)", line))
            )
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE_SECONDS)

            def add_lines(count):
                """Each has over 1 KiB, since a control character takes six bytes in it."""
                for _ in range(count):
                    connection.request("POST", "/v1/completions", json.dumps({"model": "\1" * 200}))
                    assert b"does not exist" in connection.getresponse().read()

            add_lines(1024)
            for line in process.stderr:
                if "WARNING lines were lost" in line:
                    break
                connection.request("GET", "/version")  # the warning comes with the next line that fits
                connection.getresponse().read()
            assert int(line.split()[-1]) > 0
            add_lines(128)
            process.send_signal(signal.SIGTERM)
            assert process.wait(DEADLINE_SECONDS) == 0
        finally:
            process.kill()


def objects(run):
    """`splitlines` also breaks at Unicode's line separators, which a line must not have."""
    return [json.loads(line) for line in run.log[: run.log.rfind("\n") + 1].splitlines()]


@pytest.mark.parametrize("launcher", [(), mpirun(2)], ids=["alone", "mpirun"])
def test_json_lines_from_the_coordinator_and_the_shards(tiny_model, launcher):
    # With no GPU to see, a shard logs that it takes the CPU.
    options = ["--log-format", "json", "--device", "auto", "-tp", 2, "--max-log-len", len(HOSTILE) + 2]
    started = datetime.now(UTC).replace(microsecond=0)
    with Server(tiny_model(), *options, launcher=launcher, env={"CUDA_VISIBLE_DEVICES": ""}) as own:

        def logged(body):
            request_id = ask(own, "/v1/completions", body)[0]
            return wait_until(lambda: [one for one in objects(own) if one.get("id") == request_id], "it")[0]

        line = logged(
            {"prompt": [HOSTILE, "abc"], "max_tokens": 2, "ignore_eos": True, "add_special_tokens": False}
        )
        expected = {"level": "INFO", "message": "request", "path": "/v1/completions", "status": 200}
        expected |= {"generated_tokens": 4, "finish": "length", "prompts": [HOSTILE, "ab"]}
        assert line.items() >= expected.items() and line["prompt_shortened"] is True
        assert 0 <= line["first_token"] <= line["seconds"]
        assert started <= datetime.fromisoformat(line["time"]) <= datetime.now(UTC)
        refusal = logged({"model": HOSTILE, "prompt": "a"})
        assert refusal["status"] == 404 and HOSTILE in refusal["error"]
        [from_shard] = [one for one in objects(own) if one["message"].startswith("using the CPU")]
        assert from_shard["pid"] == own.shards()[0]["pid"] != line["pid"]
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", own.log)


def test_errors_at_start_are_json_too():
    wrong = b"--\xff" + HOSTILE.encode()
    for run in (
        Command("serve", "--log-format", "json", os.fsdecode(wrong)),
        Command("shard", os.fsdecode(wrong), env={"TRIREME_LOG_FORMAT": "json"}),
    ):
        assert run.wait() == 2
        [line] = objects(run)
        assert line["level"] == "ERROR" and "--\ufffd" + HOSTILE in line["message"]
    assert "text or json" in Command("serve", env={"TRIREME_LOG_FORMAT": "xml"}).refusal(2)
