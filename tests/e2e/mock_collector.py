"""An OTLP/HTTP collector on loopback. The protocol's own Python package decodes what it gets."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from serving import wait_until


def attributes(message):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in message.attributes}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        collector = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        collector.posts.append((self.path, self.headers, body))
        collector.answering.wait()
        status = collector.statuses.pop(0) if collector.statuses else 200
        if status == 200:
            request = ExportTraceServiceRequest.FromString(body)
            size = request.ByteSize()
            request.DiscardUnknownFields()
            assert request.ByteSize() == size, "the request has fields that the protocol lacks"
            [batch] = request.resource_spans
            collector.resource = attributes(batch.resource)
            collector.spans += [span for scope in batch.scope_spans for span in scope.spans]
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()


class MockCollector(ThreadingHTTPServer):
    """It first answers with each of `statuses`, and stalls while `answering` is cleared."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.posts, self.spans, self.statuses, self.resource = [], [], [], None
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def ids(self):
        return [attributes(span)["gen_ai.request.id"] for span in self.spans]

    def span(self, request_id):
        wait_until(lambda: request_id in self.ids(), "the request's span")
        return self.spans[self.ids().index(request_id)]
