"""Keys, TLS, browsers' origins and the root path."""

import contextlib
import json
import os
import re
import select
import socket
import ssl
import struct
import subprocess
import uuid
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import openai
import psutil
import pytest
import tritonclient.http as triton

from serving import DEADLINE_SECONDS, ROOT, Command, Server, wait_until
from wire import ERROR_SHAPES, Wire, ask, head, post

KEY, SECOND_KEY, UNUSED_KEY = (f"sk-{uuid.uuid4().hex}" for _ in range(3))
ORIGIN = "https://app.example:8443"
GREEDY = {"prompt": "Hello", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
OPEN = {"GET /", "GET /health", "GET /ping", "POST /ping", "GET /v2/health/live", "GET /v2/health/ready"}
OPEN |= {"GET /ui", "GET /ui/"}


def bearer(key=KEY):
    return {"Authorization": f"Bearer {key}"}


def make_certificate(folder, *more):
    files = SimpleNamespace(certificate=folder / "certificate.pem", key=folder / "key.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -days 2"
    command += " -addext subjectAltName=IP:127.0.0.1"
    arguments = [*command.split(), "-out", files.certificate, "-keyout", files.key, *(more or ["-nodes"])]
    subprocess.run(arguments, check=True, capture_output=True)
    return files


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def guarded(tiny_model, files):
    with Server(
        tiny_model(),
        *["--served-model-name", "tiny", "--api-key", KEY, SECOND_KEY, "--root-path", "/llm/"],
        *["--ssl-certfile", files.certificate, "--ssl-keyfile", files.key, "--threads", 1],
        *["--allowed-origins", json.dumps([ORIGIN, "http://localhost:3000"])],
        env={"TRIREME_API_KEY": UNUSED_KEY, "VLLM_API_KEY": UNUSED_KEY},
        key=KEY,
        tls=ssl.create_default_context(cafile=files.certificate),
    ) as running:
        yield running
        assert "sk-" not in running.log


def test_every_route_but_the_health_checks_needs_the_key(guarded):
    table = (ROOT / "coordinator/api/routes.c").read_text()
    routes = re.findall(r'\{(GET|POST), "(.*?)"', table)
    assert len(routes) > 25
    others = [
        ("GET", "/nothing"),
        ("DELETE", "/health"),
        ("OPTIONS", "/v1/models"),
        ("GET", "/health/../info"),
    ]
    with Wire(guarded) as wire:
        for method, path in routes + others:
            for prefix in ["", "/llm"]:
                wire.send(head(method, prefix + path.replace("*", "tiny")))
                assert wire.reply().status == (200 if f"{method} {path}" in OPEN else 401), path


@pytest.mark.parametrize("path", ERROR_SHAPES)
def test_a_stranger_is_refused_before_the_body(guarded, path):
    reply = ask(guarded, head("POST", path, {"Content-Length": "1000000"}))
    assert "API key" in reply.refusal(401, path) and reply.headers["WWW-Authenticate"] == "Bearer"


def test_an_open_route_takes_no_large_body_from_a_stranger(guarded):
    assert ask(guarded, post("/ping", b" " * 1_000_000)).status == 401


def test_public_metrics_open_that_route_alone(tiny_model):
    options = ("--api-key", KEY, "--public-metrics", "--allowed-hosts", "llm.example", "--threads", 1)
    with Server(tiny_model(), *options) as server:
        assert ask(server, head("GET", "/metrics")).status == 200
        for method, path in [("POST", "/metrics"), ("GET", "/cluster"), ("GET", "/metrics/../cluster")]:
            assert ask(server, head(method, path)).status == 401
        assert ask(server, b"GET /metrics HTTP/1.1\r\nHost: other.example\r\n\r\n").status == 403


def test_only_a_whole_key_is_right(guarded):
    def reply(value):
        return ask(guarded, head("GET", f"/v1/models?key={KEY}", {"authorization": value}))

    assert reply(f"Bearer {KEY}").status == reply(f"bearer  {SECOND_KEY}").status == 200
    wrong = ["", KEY[:-1], KEY + "0", KEY.upper(), UNUSED_KEY, "*" * len(KEY)]
    for value in [KEY, f"Basic {KEY}", *(f"Bearer {key}" for key in wrong)]:
        assert "sk-" not in reply(value).refusal(401)


def test_no_process_shows_a_key(guarded):
    processes = guarded.processes()
    assert len(processes) >= 3
    for process in processes:
        assert not any(key in str(process.cmdline()) for key in (KEY, SECOND_KEY))
        assert process.pid == guarded.process.pid or "sk-" not in str(process.environ().values())


def test_real_clients_over_tls(guarded, server, files, monkeypatch):
    text = server.post("/v1/completions", GREEDY | {"ignore_eos": False})["choices"][0]["text"]
    monkeypatch.setenv("SSL_CERT_FILE", str(files.certificate))
    url = f"{guarded.url}/llm"
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)
    stream = client.completions.create(model="tiny", prompt="Hello", max_tokens=4, temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == text
    with pytest.raises(openai.AuthenticationError, match="key is wrong"):
        client.with_options(api_key="wrong").models.list()

    huggingface_hub.close_session()  # it has read the certificates already
    hugging = huggingface_hub.InferenceClient(url, token=KEY)
    assert hugging.text_generation("Hello", max_new_tokens=4, return_full_text=False) == text
    with pytest.raises(huggingface_hub.errors.TextGenerationError, match="key is wrong"):
        huggingface_hub.InferenceClient(url, token="wrong").text_generation("Hello")
    huggingface_hub.close_session()

    address = url.removeprefix("https://")
    with triton.InferenceServerClient(
        address, ssl=True, ssl_options={"ca_certs": files.certificate}
    ) as kserve:
        assert (
            kserve.is_server_ready() and kserve.get_model_metadata("tiny", headers=bearer())["name"] == "tiny"
        )
        with pytest.raises(triton.InferenceServerException, match="API key"):
            kserve.get_model_metadata("tiny")


def test_large_messages_through_tls_to_a_narrow_reader(guarded):
    text = "".join(f"{i} " for i in range(100_000))
    tokens = guarded.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    stream = GREEDY | {"n": 8, "max_tokens": 60, "logprobs": 20, "stream": True}
    with Wire(guarded, post("/detokenize", {"tokens": tokens}, bearer()), narrow=True) as wire:
        assert wire.reply().json()["prompt"] == text
        wire.send(post("/v1/completions", stream, bearer()))
        wire.reader.peek(1)
        guarded.wait_until_idle()
        assert len(wire.reply().events()) == 8 * 60 + 1


def client_hello(context):
    sent = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="localhost").do_handshake()
    return sent.read()


def test_a_request_does_not_wait_behind_a_crowd_of_handshakes(guarded):
    """All arrive while the server is stopped. The kernel stamps each answer, so the order is the server's."""
    so_timestampns = 35

    def answered_at(connection):
        with socket.socket(fileno=os.dup(connection.fileno())) as plain:
            assert select.select([plain], [], [], DEADLINE_SECONDS)[0]
            ((_, _, stamp),) = plain.recvmsg(1, 64, socket.MSG_PEEK)[1]
        return struct.unpack("qq", stamp)

    hello, process = client_hello(guarded.tls), psutil.Process(guarded.process.pid)
    with contextlib.ExitStack() as stack:
        address = (guarded.host, guarded.port)
        crowd = [stack.enter_context(socket.create_connection(address)) for _ in range(300)]
        kept = stack.enter_context(Wire(guarded, head("GET", "/health")))
        assert kept.reply("GET").status == 200
        for connection in *crowd, kept.socket:
            connection.setsockopt(socket.SOL_SOCKET, so_timestampns, 1)
        process.suspend()
        try:
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the server to stop")
            for connection in crowd:
                connection.sendall(hello)
            kept.send(head("GET", "/health"))
            for connection in crowd[::2]:
                connection.close()
        finally:
            process.resume()
        stamps = [answered_at(connection) for connection in crowd[1::2]]
        # The last handshake to arrive does not wait for the crowd either.
        assert max(answered_at(kept.socket), stamps[-1]) < stamps[len(stamps) // 2]
        assert kept.reply("GET").status == 200


def test_handshakes_run_off_the_event_loop(guarded):
    def nanoseconds():
        tasks = list(Path(f"/proc/{guarded.process.pid}/task").iterdir())
        names = [(task / "comm").read_text().strip() for task in tasks]
        spent = [int((task / "schedstat").read_text().split()[0]) for task in tasks]
        return sum(time for name, time in zip(names, spent, strict=True) if name == "handshaker")

    before = nanoseconds()
    with Wire(guarded, head("GET", "/health")) as first:
        assert first.reply("GET").status == 200
        session = first.socket.session
    assert nanoseconds() > before
    plain = socket.create_connection((guarded.host, guarded.port), DEADLINE_SECONDS)
    with guarded.tls.wrap_socket(plain, server_hostname=guarded.host, session=session) as second:
        assert second.session_reused


def test_stalled_handshakes_end_and_free_all(tiny_model, files):
    """Some time out or are left in a queue or on a thread, and the last ones are there at the stop."""
    options = ["--ssl-certfile", files.certificate, "--ssl-keyfile", files.key, "--receive-timeout", 0.5]
    tls = ssl.create_default_context(cafile=files.certificate)
    hello = client_hello(tls)
    with Server(tiny_model(), *options, tls=tls) as own, contextlib.ExitStack() as stack:

        def greet(data):
            connection = stack.enter_context(socket.create_connection((own.host, own.port), DEADLINE_SECONDS))
            connection.sendall(data)
            return connection

        def sockets():
            return psutil.Process(own.process.pid).num_fds()

        usual = sockets()
        for connection in [greet(data) for data in (b"", hello[:20], hello, b"\x16\x03\x01\x00\x01x") * 150]:
            with contextlib.suppress(ConnectionResetError):
                while connection.recv(65536):
                    pass
        wait_until(lambda: sockets() <= usual, "the server to close them all")
        for _ in range(200):
            greet(hello)
        own.stop()


def test_plain_http_is_told_to_use_tls(guarded):
    plain = SimpleNamespace(host=guarded.host, port=guarded.port, tls=None)
    assert "https://" in ask(plain, head("GET", "/health")).refusal(400)


def test_a_preflight_needs_no_key(guarded):
    def preflight(origin):
        asked = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,x-a",
        }
        return ask(guarded, head("OPTIONS", "/v1/completions", {"Origin": origin} | asked))

    reply = preflight(ORIGIN)
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (204, ORIGIN)
    assert reply.headers["Access-Control-Allow-Headers"] == "authorization,x-a"
    assert "POST" in reply.headers["Access-Control-Allow-Methods"]
    reply = preflight(ORIGIN + ".evil.example")
    assert "--allowed-origins" in reply.refusal(403) and not reply.headers["Access-Control-Allow-Origin"]


def test_only_an_allowed_page_may_read_replies(guarded, server):
    for body, key in [(GREEDY, KEY), (GREEDY | {"stream": True}, KEY), ({}, KEY), (GREEDY, "wrong")]:
        for origin, allowed in [(ORIGIN, ORIGIN), ("https://app.example", None)]:
            headers = ask(guarded, post("/v1/completions", body, bearer(key) | {"Origin": origin})).headers
            assert (headers["Access-Control-Allow-Origin"], headers["Vary"]) == (allowed, "Origin")
    assert not ask(server, head("GET", "/health", {"Origin": ORIGIN})).headers["Access-Control-Allow-Origin"]


def test_the_root_path_ends_at_a_slash(guarded):
    paths = ["/llm", "/llm/v2/models/tiny", "/llmv2", "/llm/llm/v2"]
    assert [guarded.request("GET", path)[0] for path in paths] == [200, 200, 404, 404]


def test_keys_from_the_environment(tiny_model, tmp_path):
    """A server moved from vLLM is not left open, and the benchmark finds the key where the server did."""
    env = {"TRIREME_API_KEY": "", "VLLM_API_KEY": KEY, "OPENAI_API_KEY": None}
    with Server(tiny_model(), "--allowed-origins", "*", "--threads", 1, env=env) as own:
        reply = ask(own, head("GET", "/v1/models", {"Origin": ORIGIN}))
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (401, "*")
        flags = ["--base-url", own.url, "--num-prompts", 1, "--input-len", 4, "--output-len", 2]
        assert Command("bench", *flags, env=env).wait() == 0
        assert "key" in Command("bench", *flags, env=env | {"TRIREME_API_KEY": SECOND_KEY}).refusal()


def test_commands_that_start_their_own_server_bring_the_key(tiny_model, tmp_path):
    env = {"TRIREME_API_KEY": KEY, "OPENAI_API_KEY": UNUSED_KEY}
    common = [tiny_model(), "--device", "cpu", "--threads", 1]
    (tmp_path / "in").write_text(json.dumps(GREEDY))
    batch = Command("run-batch", *common, "-i", "in", "-o", "out", env=env, cwd=tmp_path)
    flags = ["--num-prompts", 1, "--input-len", 4, "--output-len", 2, "--save-result"]
    bench = Command("bench", *common, *flags, "--result-filename", "result", env=env, cwd=tmp_path)
    assert (batch.wait(), bench.wait()) == (0, 0), batch.log + bench.log
    result = (tmp_path / "result").read_text()
    assert json.loads(result)["completed"] == 1 and "sk-" not in result + batch.log + bench.log


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "key", False), ("localhost", None, False)]
)
def test_an_open_server_beyond_loopback_warns(tmp_path, host, key, warns):
    """There is no model, so it ends before it serves anyone."""
    command = Command("serve", tmp_path, "--host", host, "--port", 0, env={"TRIREME_API_KEY": key})
    assert "config.json" in command.refusal()
    assert bool(re.search("WARN.*--api-key", command.log)) == warns


def test_bad_settings_are_named(files, tmp_path):
    locked = make_certificate(tmp_path, "-passout", "pass:sesame")
    (tmp_path / "other").mkdir()
    other = make_certificate(tmp_path / "other")
    for flags, status, named in [
        (["--api-key", ""], 2, "empty"),
        (["--api-key", KEY + "\n"], 2, "line break"),
        (["--ssl-keyfile", files.key], 1, "--ssl-certfile"),
        (["--ssl-certfile", tmp_path / "none"], 1, "No such file"),
        (["--ssl-certfile", files.certificate], 1, "--ssl-keyfile"),
        (["--ssl-certfile", files.certificate, "--ssl-keyfile", other.key], 1, "mismatch"),
        (["--ssl-certfile", locked.certificate, "--ssl-keyfile", locked.key], 1, "password"),
        (["--allowed-origins", "https://app.example/"], 1, "no path"),
        (["--allowed-origins", '["*", 7]'], 1, "--allowed-origins"),
        (["--root-path", "llm"], 1, "start with /"),
        (["--max-buffered-bytes", "1M"], 1, "--max-body-bytes"),
    ]:
        message = Command("serve", tmp_path, "--port", 0, *flags).refusal(status)
        assert named in message and "sk-" not in message


@pytest.mark.parametrize(
    ("env", "config"),
    [
        ({"TRIREME_API_KEY": ""}, ""),
        ({"VLLM_API_KEY": ""}, ""),
        *(({}, f"api-key:{value}\r\n") for value in ["", " ~", " null", " []", ' ""', "\n  -", " [null]"]),
    ],
)
def test_an_empty_key_is_refused_unless_another_source_gives_one(tmp_path, env, config):
    """There is no model, so a start that is not refused for its key ends with status 1."""
    (tmp_path / "flags.yaml").write_text(config)
    serve = ["serve", tmp_path, "--port", 0, "--config", tmp_path / "flags.yaml"]
    message = Command(*serve, env=env).refusal(2)
    assert "empty" in message and next(iter(env), "api-key") in message
    assert "config.json" in Command(*serve, "--api-key", KEY, env=env).refusal()
    other = "VLLM_API_KEY" if "TRIREME_API_KEY" in env else "TRIREME_API_KEY"
    assert "config.json" in Command(*serve, env=env | {other: KEY}).refusal()


def test_an_empty_key_stops_every_command_that_serves_and_no_client(server, tmp_path):
    env = {"TRIREME_API_KEY": ""}
    for command in [
        ["coordinator", "--link-listen", "@test"],
        ["run-batch", "-i", "a", "-o", "b"],
        ["bench"],
    ]:
        assert "empty" in Command(command[0], tmp_path, *command[1:], env=env, cwd=tmp_path).refusal(2)
    flags = ["--base-url", server.url, "--num-prompts", 1, "--input-len", 4, "--output-len", 2]
    assert Command("bench", *flags, env=env).wait() == 0
