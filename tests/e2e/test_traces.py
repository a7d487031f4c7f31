"""OpenTelemetry spans, as a collector receives them."""

import contextlib
import re
import socket
import ssl
import time

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from mock_collector import MockCollector, attributes
from serving import Command, Server, wait_until
from test_access import make_certificate
from test_every_dialect import ROUTES
from test_logs import ask, entry
from tiny_models import CONTEXT

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SHORT = {"prompt": "a", "max_tokens": 1}
AT_ONCE = {"OTEL_BSP_SCHEDULE_DELAY": 0}


def complete(server, body=SHORT, **headers):
    """Returns the request's id."""
    return ask(server, "/v1/completions", body, **headers)[0]


@pytest.fixture(scope="module")
def collector():
    with MockCollector() as running:
        yield running


@pytest.fixture(scope="module")
def traced(tiny_model, collector):
    env = AT_ONCE | {
        "OTEL_SERVICE_NAME": "galley",
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=loses, deck = upper%2C%FF ,",
        "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=loses",
        "OTEL_EXPORTER_OTLP_TRACES_HEADERS": "Authorization=Bearer%20sesame==",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    }
    options = ["--served-model-name", "tiny", "--otlp-traces-endpoint", f"{collector.url}?token=sesame"]
    with Server(tiny_model(), *options, env=env) as running:
        yield running
        assert "sesame" not in running.log + running.request("GET", "/cluster")[1]


def test_a_request_has_vllms_span(traced, collector):
    body = {"prompt": "Confidential", "max_tokens": 5, "temperature": 0.7, "top_p": 0.9, "n": 2}
    before = time.time_ns()
    request_id = complete(
        traced, body | {"ignore_eos": True}, traceparent=f"00-{TRACE}-{PARENT}-01", tracestate="a=1, b=2"
    )
    span = collector.span(request_id)
    assert (span.name, span.kind, span.status.code) == ("llm_request", Span.SPAN_KIND_SERVER, 0)
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE, PARENT, "a=1,b=2")
    assert len(span.span_id) == 8 and span.span_id != span.parent_span_id
    assert before <= span.start_time_unix_nano < span.end_time_unix_nano <= time.time_ns()

    found, line = attributes(span), entry(traced, request_id)
    expected = {
        "request.model": "tiny",
        "request.max_tokens": 5,
        "request.temperature": 0.7,
        "request.top_p": 0.9,
        "request.n": 2,
        "usage.prompt_tokens": int(line["prompt_tokens"]),
        "usage.completion_tokens": 10,
    }
    assert {name: found[f"gen_ai.{name}"] for name in expected} == expected
    names = "e2e time_in_queue time_to_first_token"
    names += " time_in_model_prefill time_in_model_decode time_in_model_inference"
    whole, queue, first, prefill, decode, inference = (found[f"gen_ai.latency.{n}"] for n in names.split())
    assert min(queue, prefill, decode) > 0 and queue + prefill < first and first + decode < whole
    assert inference == pytest.approx(prefill + decode)
    assert whole == pytest.approx((span.end_time_unix_nano - span.start_time_unix_nano) / 1e9, abs=1e-6)
    assert line["trace_id"] == TRACE

    path, headers, _ = collector.posts[-1]
    assert (path, headers["Content-Type"]) == ("/v1/traces?token=sesame", "application/x-protobuf")
    assert headers["Authorization"] == "Bearer sesame=="
    assert collector.resource.items() >= {"service.name": "galley", "deck": "upper,\ufffd"}.items()
    assert not any(b"Confidential" in body for *_, body in collector.posts)


@pytest.mark.parametrize("path", ROUTES)
def test_every_dialect_has_one(traced, collector, path):
    request_id, _ = ask(traced, path, ROUTES[path][0]({"max_tokens": 3, "ignore_eos": True}))
    span = collector.span(request_id)
    assert attributes(span)["gen_ai.usage.completion_tokens"] == 3
    assert (span.trace_id.hex(), span.parent_span_id) == (entry(traced, request_id)["trace_id"], b"")


@pytest.mark.parametrize(
    ("parent", "state", "kept"),
    [
        (f"cc-{TRACE}-{PARENT}-03-more", "a=1", "a=1"),
        (f"00-{TRACE}-{PARENT}-01", b"a=1,b=\xff", ""),
        (f"00-{TRACE}-{PARENT}-01", f"a={'x' * 300},b={'y' * 300}", f"a={'x' * 300}"),
        (f"00-{TRACE}-{PARENT}-01-more", "a=1", None),
        (f"ff-{TRACE}-{PARENT}-01", "a=1", None),
        (f"00-{TRACE.upper()}-{PARENT}-01", "a=1", None),
        (f"00-{TRACE}-{'0' * 16}-01", "a=1", None),
        (f"00-{TRACE}", "a=1", None),
    ],
    ids=range(8),
)
def test_a_wrong_parent_starts_a_new_trace(traced, collector, parent, state, kept):
    span = collector.span(complete(traced, traceparent=parent, tracestate=state))
    assert (span.trace_id.hex() == TRACE, span.trace_state) == (kept is not None, kept or "")
    assert len(span.trace_id) == 16


def test_an_unsampled_parent_gets_no_span(traced, collector):
    unsampled = complete(traced, traceparent=f"00-{TRACE}-{PARENT}-00")
    collector.span(complete(traced))
    assert unsampled not in collector.ids() and "trace_id" not in entry(traced, unsampled)


def test_failed_and_abandoned_requests(traced, collector):
    good = {"messages": [{"role": "user", "content": "a"}]}
    body = {"infer_requests": [good, {"messages": "Confidential"}], "request_config": {"max_tokens": 1}}
    span = collector.span(ask(traced, "/infer/", body)[0])
    assert (span.status.code, span.status.message) == (Status.STATUS_CODE_ERROR, "")
    assert attributes(span)["error.type"] == "400"

    body = {"prompt": "a", "n": 512, "max_tokens": CONTEXT - 9, "ignore_eos": True, "stream": True}
    with contextlib.closing(traced.send("POST", "/v1/completions", body)) as connection:
        request_id = connection.getresponse().headers["X-Request-Id"]
    assert "abort" in attributes(collector.span(request_id))["trireme.finish"]
    traced.wait_until_idle()


def test_a_busy_collector_is_asked_again_and_a_refusal_is_logged(traced, collector):
    collector.statuses += [503]
    collector.span(complete(traced))
    assert not collector.statuses and "lost" not in traced.log
    collector.statuses += [400]
    refused = complete(traced)
    wait_until(lambda: re.search("WARNING 1 span was lost .* HTTP 400", traced.log), "the warning")
    collector.span(complete(traced))
    assert refused not in collector.ids()


def test_a_stalled_collector_holds_up_no_request_and_no_stop(tiny_model):
    env = AT_ONCE | {"OTEL_BSP_MAX_QUEUE_SIZE": 4, "OTEL_EXPORTER_OTLP_TIMEOUT": 1e8}
    with MockCollector() as slow, Server(tiny_model(), "--otlp-traces-endpoint", slow.url, env=env) as own:
        slow.answering.clear()
        sent = [complete(own)]
        wait_until(lambda: slow.posts, "the first batch")
        sent += [complete(own) for _ in range(20)]
        assert {entry(own, request_id)["status"] for request_id in sent} == {"200"}
        slow.answering.set()
        slow.span(sent[4])
        assert slow.ids() == sent[:5]
        assert re.search("WARNING 16 spans were lost .* the queue was full", own.log)

        slow.answering.clear()
        complete(own)
        wait_until(lambda: len(slow.posts) == 3, "the last batch")
        own.stop()
        assert re.search("WARNING 1 span was lost .* the server is stopping", own.log)


def test_a_dead_collector_fails_no_request(tiny_model):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with Server(tiny_model(), "--otlp-traces-endpoint", url, env=AT_ONCE) as own:
            assert all(own.complete("a", max_tokens=1) for _ in range(3))
            own.stop()
            assert re.search(f"WARNING 3 spans were lost on the way to {url}/v1/traces: .*connect", own.log)


def test_variables_alone_with_tls_a_share_and_the_last_spans(tiny_model, tmp_path):
    files = make_certificate(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files.certificate)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(files.certificate, files.key)
    with MockCollector(tls) as secure:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{secure.url}/base",
            "OTEL_EXPORTER_OTLP_CERTIFICATE": files.certificate,
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": files.certificate,
            "OTEL_EXPORTER_OTLP_CLIENT_KEY": files.key,
            "OTEL_TRACES_SAMPLER": "traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": 0.25,
            "OTEL_BSP_SCHEDULE_DELAY": 1e8,
        }
        with Server(tiny_model(), env=env) as own:
            low, _ = (
                complete(own, traceparent=f"00-{TRACE[:16]}{half}-{PARENT}-{flags}")
                for half, flags in [("3" + "f" * 15, "00"), ("4" + "0" * 15, "01")]
            )
            assert not secure.posts
            own.stop()
        assert (secure.ids(), secure.posts[0][0]) == ([low], "/base/v1/traces")


# The model is missing, so that these runs end at once, and send nothing.
@pytest.mark.parametrize(
    ("url", "env", "message"),
    [
        ("grpc://127.0.0.1:1", {}, "ERROR --otlp-traces-endpoint is a gRPC URL.*OTLP/HTTP"),
        ("127.0.0.1:1", {}, "ERROR --otlp-traces-endpoint is not an http"),
        ("http://127.0.0.1:4317", {}, "WARNING collectors take gRPC on port 4317.*4318"),
        ("http://127.0.0.1:1", {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}, "ERROR OTEL.*http/protobuf"),
        ("http://127.0.0.1:1", {"OTEL_EXPORTER_OTLP_HEADERS": "a=sesame%0Ab"}, "ERROR item 1 of OTEL"),
        ("http://127.0.0.1:1", {"OTEL_TRACES_SAMPLER": "xray"}, "ERROR OTEL_TRACES_SAMPLER"),
        ("http://127.0.0.1:1", {"OTEL_BSP_MAX_QUEUE_SIZE": "nan"}, "ERROR OTEL_BSP_MAX_QUEUE_SIZE"),
        ("http://127.0.0.1:1", {"OTEL_SDK_DISABLED": "true"}, "no effect: OTEL_SDK_DISABLED"),
        ("http://me:sesame@127.0.0.1:1/mine", {}, "sending spans to http://127.0.0.1:1/mine\n"),
        (None, {"OTEL_EXPORTER_OTLP_ENDPOINT": "grpc://127.0.0.1:1"}, "(?s)WARNING no spans.*config.json"),
    ],
)
def test_settings_are_checked_at_start(tmp_path, url, env, message):
    run = Command("serve", tmp_path, "--port", 0, *(["--otlp-traces-endpoint", url] if url else []), env=env)
    assert run.wait() == 1
    assert re.search(message, run.log) and "sesame" not in run.log, run.log
