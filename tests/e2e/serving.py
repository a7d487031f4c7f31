"""Runs the trireme command for a test, and sees to it that nothing it started stays behind.

    with Server(model, "-tp", 2, env={"NAME": "value"}) as server:
        server.client.completions.create(model=server.name, prompt="Hello")

Leaving the block stops the server, and fails on a bad exit status, a sanitizer report or a leftover process.
Under pytest the test goes on while the server ends, and `Endings` reports such a failure a moment later. Call
`server.stop()` where the next line needs the server to be gone; reading `server.log` waits too.
"""

import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import subprocess
import tempfile
import time
import uuid
from concurrent import futures
from functools import cached_property, partial
from pathlib import Path

import openai
import psutil

ROOT = Path(__file__).resolve().parents[2]
TRIREME = Path(os.environ.get("TRIREME_BUILD", ROOT / "build")).resolve() / "trireme"
SANITIZED = TRIREME.exists() and b"__asan_init" in TRIREME.read_bytes()

# Only a failing test waits this long.
DEADLINE_SECONDS = 120

SECRET = uuid.uuid4().hex

# A user's mpirun would take seconds to start and end its ranks.
QUICK_MPIRUN = {"OMPI_MCA_odls_base_sigkill_timeout": "0", "OMPI_MCA_pml": "ob1"}
# A key in the developer's shell would lock every server.
_NO_KEYS = {"TRIREME_API_KEY": None, "VLLM_API_KEY": None, "TRIREME_ADMIN_API_KEY": None}
# Nor should a test's spans or log follow that shell's settings.
_NO_TELEMETRY = {name: None for name in os.environ if name.startswith(("OTEL_", "TRIREME_LOG_FORMAT"))}
_MARK = "TRIREME_TEST_RUN"
_SANITIZER_REPORT = re.compile(r"Sanitizer|runtime error:|internal error")
_SHARD_LINE = re.compile(
    r"shard (?P<rank>\d+) on .*: (?P<device>\S+) \((?P<kernels>.*)\), (?P<threads>\d+) threads?, "
    r"(?P<layers>\d+ of \d+ layers)?"
)


def wait_until(condition, what, seconds=DEADLINE_SECONDS):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.01)
    return value


def parse_named_events(text):
    assert text.endswith("\n\n"), text
    events = []
    for event in text.split("\n\n")[:-1]:
        name, data = re.fullmatch(r"event: (.*)\ndata: (.*)", event).groups()
        events.append(json.loads(data))
        assert events[-1]["type"] == name
    return events


def mpirun(ranks):
    """A `launcher` for the form in which the user starts mpirun."""
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(ranks)]


class Endings:
    """Stops servers in the background. A stop takes as long as a start, and nearly all of it is waiting."""

    def __init__(self):
        self._threads = futures.ThreadPoolExecutor(8)
        self._stops = {}

    def begin(self, server):
        stop = self._threads.submit(server.stop)
        self._stops[stop] = os.environ.get("PYTEST_CURRENT_TEST")
        return stop

    def check(self, wait):
        """Raises the failure of a stop that has ended, or with `wait` of any stop."""
        for stop in [stop for stop in list(self._stops) if wait or stop.done()]:
            test = self._stops.pop(stop)
            if failure := stop.exception():
                raise AssertionError(f"a server of {test} ended badly") from failure


class Command:
    """One run of trireme in a session of its own. A variable set to None in `env` is removed."""

    def __init__(self, *arguments, env=None, launcher=(), cwd=None, program=TRIREME):
        self._mark = uuid.uuid4().hex
        self._scratch = tempfile.TemporaryDirectory(prefix="trireme-")
        self._log = Path(self._scratch.name) / "log"
        self._output = Path(self._scratch.name) / "output"
        variables = QUICK_MPIRUN | os.environ | _NO_KEYS | _NO_TELEMETRY | (env or {}) | {_MARK: self._mark}
        with self._log.open("wb") as log, self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [*launcher, program, *map(str, arguments)],
                env={name: str(value) for name, value in variables.items() if value is not None},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.log)
        self.kill()

    @property
    def log(self):
        return self._read_log()

    def _read_log(self):
        return self._log.read_text(errors="replace")

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def processes(self):
        """Every living process of this run. Orphans count too: they still carry its mark."""
        found, mark = [], f"{_MARK}={self._mark}".encode()
        for pid in psutil.pids():
            # psutil would parse every variable of every process, which takes ten times as long.
            with (
                contextlib.suppress(OSError, psutil.Error),
                open(f"/proc/{pid}/environ", "rb", 0) as variables,
            ):
                if mark in variables.read():
                    found.append(psutil.Process(pid))
        return found

    def children(self):
        return psutil.Process(self.process.pid).children()

    def wait(self):
        """Waits until every process has ended, and returns the exit status of the first."""
        try:
            status = self.process.wait(DEADLINE_SECONDS)
            wait_until(lambda: not self.processes(), "the last process to end", 20)
        except (AssertionError, subprocess.TimeoutExpired):
            left = [process.cmdline() for process in self.processes()]
            self.kill()
            raise AssertionError(f"still running: {left}\n{self._read_log()}") from None
        except BaseException:
            self.kill()
            raise
        log = self._read_log()
        assert not _SANITIZER_REPORT.search(log), log
        return status

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def result(self):
        """Standard output of a run that must succeed."""
        assert self.wait() == 0, self.log
        return self.output.strip()

    def refusal(self, status=1):
        """The message of a run that must end with this status and one error line."""
        assert self.wait() == status, self.log
        errors = re.findall(r" ERROR (.*)", self.log)
        assert len(errors) == 1, self.log
        return errors[0]


class Server(Command):
    """`trireme serve` on a free port, ready for requests. It runs on the CPU unless told otherwise.

    `key` and `tls`, an SSLContext, are for the requests that the methods here send.
    """

    subcommand = "serve"
    endings = None  # an Endings, which conftest.py sets
    _ending = None

    def __init__(self, model, *options, host="127.0.0.1", key=None, tls=None, **settings):
        device = [] if "--device" in options else ["--device", "cpu"]
        super().__init__(self.subcommand, model, "--host", host, "--port", 0, *device, *options, **settings)
        self.host, self.key, self.tls = host, key, tls
        try:
            self.port = int(wait_until(self._listening, "the server to listen")[1])
            if self.subcommand == "serve":
                self._assert_shards_follow(options)
        except BaseException:
            self.kill()
            raise
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"

    def _listening(self):
        assert self.process.poll() is None, f"the server ended while starting:\n{self.log}"
        return re.search(rf'(?:INFO |")listening on https?://{re.escape(self.host)}:(\d+)\D', self.log)

    def _assert_shards_follow(self, options):
        """An answer is the same on any layout, so only the shards' log lines show that a flag counted."""
        flags = dict(itertools.pairwise(map(str, options)))
        shards = [match.groupdict() for match in _SHARD_LINE.finditer(self.log)]
        stages = int(flags.get("-pp", 1))
        if flags.get("-tp", "auto") != "auto" and "--hostfile" not in flags:
            assert len({shard["rank"] for shard in shards}) == int(flags["-tp"]) * stages, self.log
        for shard in shards:
            assert shard["layers"] or stages == 1, self.log
            if shard["device"] == "cpu":
                assert shard["threads"] == flags.get("--threads", shard["threads"]), self.log
                assert shard["kernels"].startswith(flags.get("--cpu-kernels", "")), self.log

    def __exit__(self, failure, *_):
        if failure:
            print(self.log)
            self.kill()
        elif self.process.returncode is None:  # otherwise the test has ended it, and waited
            if self.endings and self._is_self_contained():
                self._ending = self.endings.begin(self)
            else:
                self.stop()

    def _is_self_contained(self):
        """Otherwise its test has hosts or groups of shards to take down next."""
        return self.process.args[1] == "serve" and "--hostfile" not in self.process.args

    @property
    def log(self):
        if self._ending:
            self._ending.result()
        return self._read_log()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        status = self.wait()
        assert status == 0 or self.process.args[0] == "mpirun", f"exit status {status}\n{self._read_log()}"

    @cached_property
    def client(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=DEADLINE_SECONDS
        )

    @cached_property
    def name(self):
        return self.get("/v1/models")["data"][0]["id"]

    def send(self, method, path, body=None):
        """Returns the connection with the reply unread. `body` is bytes as they are, or a value for JSON."""
        connect = (
            partial(http.client.HTTPSConnection, context=self.tls) if self.tls else http.client.HTTPConnection
        )
        connection = connect(self.host, self.port, timeout=DEADLINE_SECONDS)
        key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, {"Content-Type": "application/json"} | key)
        return connection

    def request(self, method, path, body=None):
        """Returns the status and the text of the reply, which must be valid UTF-8."""
        with contextlib.closing(self.send(method, path, body)) as connection:
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def _json(self, method, path, body=None):
        status, text = self.request(method, path, body)
        assert status == 200, text
        return json.loads(text)

    def get(self, path):
        return self._json("GET", path)

    def post(self, path, body):
        return self._json("POST", path, body)

    def events(self, path, body):
        """The events of a stream, parsed but for "[DONE]"."""
        status, text = self.request("POST", path, body)
        assert status == 200 and text.endswith("\n\n"), text
        data = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
        return [item if item == "[DONE]" else json.loads(item) for item in data]

    def named_events(self, path, body):
        """The events of a stream in which each has an `event:` line with its type."""
        status, text = self.request("POST", path, body | {"stream": True})
        assert status == 200, text
        return parse_named_events(text)

    def complete(self, prompt, **fields):
        """Choices of a greedy completion with token ids and logprobs, unless `fields` say otherwise."""
        body = {
            "prompt": prompt,
            "max_tokens": 16,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 5,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        return self.post("/v1/completions", {"model": self.name} | body | fields)["choices"]

    def shards(self):
        return self.get("/cluster")["replicas"][0]["shards"]

    def weight_bytes(self):
        return sum(shard["weight_bytes"] for shard in self.shards())

    def scheduler(self):
        return self.get("/cluster")["scheduler"]

    def metric(self, name):
        """The sum of the samples that /metrics has under this name."""
        samples = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.request("GET", "/metrics")[1], re.M)
        assert samples, f"there is no metric {name}"
        return sum(map(float, samples))

    def cached_tokens(self):
        """How many prompt tokens have come from the prefix cache."""
        return self.metric("vllm:prefix_cache_hits_total")

    def wait_until_idle(self):
        """Waits until no request runs or waits and every KV page is free."""
        busy = ("running", "waiting", "kv_pages_used")
        wait_until(lambda: not any(map(self.scheduler().get, busy)), "the scheduler to empty")


class Coordinator(Server):
    """`trireme coordinator`, with no shards yet."""

    subcommand = "coordinator"

    def __init__(self, model, *options, listen="127.0.0.1:0"):
        super().__init__(model, "--link-listen", listen, *options, env={"TRIREME_LINK_TOKEN": SECRET})
        self.link = re.search(r"--coordinator (\S+)", self.log)[1]

    def group(self, ranks, model=None, env=None, launcher=None, **settings):
        """Starts shards that join it, with `launcher` if there is one."""
        arguments = ["shard", *([model] if model else []), "--coordinator", self.link]
        env = {"TRIREME_LINK_TOKEN": SECRET} | (env or {})
        return Command(*arguments, env=env, launcher=launcher or mpirun(ranks), **settings)

    def wait_for_replicas(self, count):
        def ready():
            replicas = self.get("/cluster")["replicas"]
            return [replica["state"] for replica in replicas] == ["ready"] * count and replicas

        return wait_until(ready, f"{count} replicas")
