"""A server without a key answers programs and its own page, and no other web page."""

import contextlib
import http.client
import json
import re
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tiny_models
from browser import CHROMIUM, Browser
from serving import Command, Server, wait_until
from tiny_tokenizer import EOS
from wire import ERROR_SHAPES, ask, head, post

GREEDY = {"prompt": "Hello", "max_tokens": 4, "temperature": 0}


def generate(server, headers):
    host = {"Host": f"127.0.0.1:{server.port}", "Content-Type": "text/plain"}
    return ask(server, post("/v1/completions", GREEDY, host | headers))


def look(server, host):
    return ask(server, head("GET", "/cluster", {"Host": host}))


def test_a_foreign_origin_is_refused(server):
    own = f"http://127.0.0.1:{server.port}"
    steps = server.scheduler()["steps"]
    for origin in [
        "https://evil.example",
        "null",
        "",
        "http://127.0.0.1:1",
        "http://127.0.0.1",
        own + ".evil.example",
    ]:
        assert "--allowed-origins" in generate(server, {"Origin": origin}).refusal(403), origin
    # Only the scheme differs, which the browser knows.
    assert generate(server, {"Origin": own, "Sec-Fetch-Site": "cross-site"}).status == 403
    for path in [*ERROR_SHAPES, "/v1/load_lora_adapter"]:
        unsent = head("POST", path, {"Origin": "https://evil.example", "Content-Length": "1000000"})
        assert "evil.example" in ask(server, unsent).refusal(
            403, path if path in ERROR_SHAPES else "/v1/completions"
        )
    assert server.scheduler()["steps"] == steps


def test_programs_and_the_server_s_own_origin_are_served(server):
    for headers in [
        {},
        {"Origin": f"http://127.0.0.1:{server.port}"},
        {"Origin": "http://localhost:9000", "Host": "localhost:9000"},  # through a tunnel
        {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"},  # through proxies
        {"Origin": "http://llm.example:81", "X-Forwarded-Host": "llm.example:81"},
    ]:
        assert generate(server, headers).status == 200, headers


def test_a_foreign_host_is_refused(server):
    for host in [
        "evil.example",
        "EVIL.example.:80",
        "localhost.evil.example",
        "127.0.0.1.evil.example",
        "a.xlocalhost",
    ]:
        assert "--allowed-hosts" in look(server, host).refusal(403), host
    for name in ["evil.example", "dotless"]:  # a page that has pointed its own name at loopback
        rebound = {"Host": name, "Origin": f"http://{name}", "X-Trireme-Page": "1", "X-Forwarded-Host": name}
        assert "--allowed-hosts" in generate(server, rebound).refusal(403)
    for host in [
        "LocalHost.:1",
        "a.localhost",
        "[::1]:8000",
        "192.0.2.1",
        "host.docker.internal:80",
        "upstream",
    ]:
        assert look(server, host).status == 200, host
    assert ask(server, b"GET /cluster HTTP/1.0\r\n\r\n").status == 200
    assert ask(server, head("GET", "/health", {"Host": "balancer.example"})).status == 200


def test_the_flags_allow_more(tiny_model):
    flags = [
        "--allowed-origins",
        "https://app.example",
        "--allowed-hosts",
        "llm.example:443",
        "*.corp.example",
    ]
    with Server(tiny_model(), *flags, "--threads", 1) as server:
        reply = generate(server, {"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"})
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, "https://app.example")
        assert generate(server, {"Origin": "http://app.example"}).status == 403
        assert generate(server, {"Origin": "https://llm.example", "Host": "llm.example"}).status == 200
        hosts = ["app.example", "llm.example", "a.corp.example", "corp.example", "xllm.example"]
        assert [look(server, host).status for host in hosts] == [200, 200, 200, 403, 403]
    for value in ["https://llm.example", "llm.*", "", "[7]"]:
        assert (
            "--allowed-hosts"
            in Command("serve", tiny_model(), "--port", 0, "--allowed-hosts", value).refusal()
        )


@pytest.mark.parametrize(
    ("flags", "origin_status"),
    [(["--host", "0.0.0.0"], 403), (["--api-key", "key"], 200), (["--allowed-origins", "*"], 200)],
)
def test_servers_that_take_any_host(tiny_model, flags, origin_status):
    host = flags[1] if flags[0] == "--host" else "127.0.0.1"
    with Server(tiny_model(), *flags, "--threads", 1, host=host) as server:
        server.host = "127.0.0.1"
        named = {"Host": "llm.example", "Authorization": "Bearer key"}
        assert generate(server, named).status == 200
        assert generate(server, named | {"Origin": "http://llm.example"}).status == 200
        assert generate(server, named | {"Origin": "https://evil.example"}).status == origin_status


@contextlib.contextmanager
def other_site(server):
    """Another port, with a blank page. Under /llm it is a proxy that rewrites Host, as nginx does.

    It drops Sec-Fetch-Site, which a browser would not send to a plain HTTP site beyond loopback.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = 200, [("Content-Type", "text/html")], b"<p>another site</p>"
            if self.path.startswith("/llm/"):
                kept = {k: v for k, v in self.headers.items() if k.lower() not in ("host", "sec-fetch-site")}
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                with contextlib.closing(http.client.HTTPConnection(server.host, server.port)) as upstream:
                    upstream.request(self.command, self.path, sent, kept)
                    reply = upstream.getresponse()
                    status, headers, body = reply.status, reply.getheaders(), reply.read()
            self.send_response_only(status)
            for name, value in headers:
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{site.server_port}"
        finally:
            site.shutdown()


def test_in_a_browser_only_the_server_s_own_page_generates(tmp_path):
    if not CHROMIUM:
        warnings.warn("the Origin rule is NOT TESTED in a browser: there is no Chromium", stacklevel=1)
        pytest.skip("install chromium-headless-shell")
    model = tiny_models.write_reciter(tmp_path, [*b"Hi", EOS])
    with (
        Server(model, "--root-path", "/llm", "--threads", 1) as server,
        other_site(server) as site,
        Browser() as browser,
    ):
        browser.open(site)
        browser.wait_for("p", "another site")
        url, body = json.dumps(f"{server.url}/v1/completions"), json.dumps(json.dumps(GREEDY))
        attempts = [
            f"fetch({url}, {{method: 'POST', body: {body}, mode: 'no-cors'}})",
            f"fetch({url}, {{method: 'POST', body: {body}, mode: 'no-cors', referrerPolicy: 'no-referrer'}})",
            f"fetch({url}, {{method: 'POST', body: {body}}})",
            f"fetch({url}, {{method: 'POST', body: {body}, headers: {{'X-Trireme-Page': '1'}}}})",
            f"navigator.sendBeacon({url}, {body})",
        ]
        browser.evaluate(";".join(attempts))

        def answers():
            return re.findall(r"/v1/completions\D*(\d+)", server.log)

        wait_until(lambda: len(answers()) == len(attempts), "the server to answer each attempt")
        assert set(answers()) == {"403"} and server.scheduler()["steps"] == 0

        for page in [f"{server.url}/ui", f"{site}/llm/ui"]:
            browser.open("about:blank")
            browser.open(page)
            browser.wait_for("#model", server.name)
            browser.focus("#prompt")
            browser.type("Hello")
            browser.press("Enter")
            browser.wait_for(".reply .text", "Hi")
