"""Starts the servers that benchmarks/compare measures, and sends them load."""

import contextlib
import http.client
import json
import os
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILD = Path(os.environ.get("TRIREME_BUILD", Path(__file__).parents[1] / "build"))
TRIREME = str(BUILD / "trireme")
START_SECONDS = 600
NO_CACHE = "--no-enable-prefix-caching"


@dataclass(frozen=True)
class Workload:
    title: str
    streams: int
    inputs: int
    outputs: int

    def speed(self, result: dict[str, Any]) -> float:
        """Tokens per second: of the prompt if there is no more output, else of the output."""
        if self.outputs == 1:
            return float(self.inputs * 1000 / result["median_ttft_ms"])
        return float(1000 / result["median_tpot_ms"] if self.streams == 1 else result["output_throughput"])


@dataclass(frozen=True)
class Server:
    port: int
    tls: ssl.SSLContext | None = None

    def request(self, path: str, body: object = None) -> tuple[int, bytes]:
        connection = (
            http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls)
            if self.tls
            else http.client.HTTPConnection("127.0.0.1", self.port)
        )
        with contextlib.closing(connection):
            data = None if body is None else json.dumps(body)
            connection.request("POST" if data else "GET", path, data)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def is_ready(self) -> bool:
        try:
            return self.request("/health")[0] == 200
        except ConnectionError:
            return False

    def complete(self, prompt: Sequence[int], outputs: int, **fields: object) -> tuple[float, str]:
        """The seconds that a greedy completion takes, and its text."""
        start = time.perf_counter()
        body = {"prompt": prompt, "max_tokens": outputs, "temperature": 0, "ignore_eos": True}
        status, reply = self.request("/v1/completions", body | fields)
        if status != 200:
            raise SystemExit(f"the server answered {status}: {reply.decode(errors='replace')}")
        return time.perf_counter() - start, json.loads(reply)["choices"][0]["text"]

    def measure(self, workload: Workload, seed: int, adapters: Sequence[str] = ()) -> float:
        """Runs `trireme bench`. A seed gives every server the same prompts. They take `adapters` in turn."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "result.json")
            options = {
                "base-url": f"http://127.0.0.1:{self.port}",
                "random-input-len": workload.inputs,
                "random-output-len": workload.outputs,
                "num-prompts": workload.streams,
                "max-concurrency": workload.streams,
                "temperature": 0,
                "seed": seed,
                "result-filename": path,
            }
            flags = [f"--{name}={value}" for name, value in options.items()]
            if adapters:
                flags += ["--lora-assignment=round-robin", "--lora-modules", *adapters]
            command = [TRIREME, "bench", "--ignore-eos", "--save-result", *flags]
            run = subprocess.run(command, capture_output=True, text=True, check=False)
            if run.returncode != 0:
                raise SystemExit(f"trireme bench failed:\n{run.stdout}{run.stderr}")
            result = json.loads(path.read_text())
        if result["total_output_tokens"] != workload.streams * workload.outputs:
            raise SystemExit(f"the server wrote {result['total_output_tokens']} tokens for {workload}")
        return workload.speed(result)


@contextlib.contextmanager
def serve(command: Sequence[str], tls: ssl.SSLContext | None = None) -> Iterator[Server]:
    """Runs a server that takes --port, from when /health answers until the block ends."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = Server(probe.getsockname()[1], tls)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([*command, "--port", str(server.port)], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.005)
            yield server
        finally:
            process.terminate()
            process.wait()


def trireme_command(model: str, *options: str) -> list[str]:
    """Without speculation, unless `options` turn it on: it would guess random prompts' loops."""
    return [TRIREME, "serve", model, "--device", "cpu", "--no-speculative-decoding", *options]


def llama_command(program: str, gguf: str, workload: Workload, threads: int) -> list[str]:
    """Flash attention is slower for one decoding stream, and faster for the rest."""
    one_stream = workload.streams == 1 and workload.outputs > 1
    context = workload.streams * -(-(workload.inputs + workload.outputs + 1) // 256) * 256
    options = {
        "--model": gguf,
        "--threads": threads,
        "--parallel": workload.streams,
        "--ctx-size": context,
        "--flash-attn": "off" if one_stream else "on",
        "--cache-ram": 0,
    }
    return [program, "--no-cache-prompt", *(str(word) for pair in options.items() for word in pair)]


def machine_limits() -> dict[str, float]:
    output = subprocess.check_output([BUILD / "benchmarks/kernel_bench", "limits"])
    limits: dict[str, float] = json.loads(output)
    return limits
