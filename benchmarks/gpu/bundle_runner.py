"""Runs the bundle's programs with the bundle's libraries, each under a deadline."""

import array
import base64
import contextlib
import json
import os
import re
import signal
import site
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parents[1]
BIN = BUNDLE / "bin"


class Failure(Exception):
    """A check that did not pass."""


class Skip(Exception):
    """A check that this machine cannot run."""


def nvidia_library_folders() -> list[Path]:
    """Where NVIDIA's wheels, its toolkit and its container runtime put libraries."""
    packages = [*site.getsitepackages(), site.getusersitepackages()]
    wheels = [folder for root in packages for folder in sorted(Path(root).glob("nvidia/*/lib"))]
    return [*wheels, Path("/usr/local/cuda/lib64"), Path("/usr/local/nvidia/lib64")]


def environment() -> dict[str, str]:
    """Points Open MPI and the loader into the bundle. A key would lock the checks out of their servers."""
    libraries = [BUNDLE / "lib", os.environ.get("LD_LIBRARY_PATH"), *nvidia_library_folders()]
    return {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")} | {
        "PATH": f"{BIN}:{os.environ.get('PATH', os.defpath)}",
        "LD_LIBRARY_PATH": ":".join(str(folder) for folder in libraries if folder),
        "OPAL_PREFIX": str(BUNDLE),
        "OPAL_SYSCONFDIR": str(BUNDLE / "etc"),
        "OMPI_MCA_mca_base_component_path": str(BUNDLE / "lib/openmpi"),
        "PMIX_MCA_mca_base_component_path": str(BUNDLE / "lib/pmix"),
        "PMIX_MCA_gds": "hash",
        "OMPI_MCA_plm": "isolated",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "HWLOC_PLUGINS_PATH": "/nonexistent",
    }


def tail(log: Path) -> str:
    """The end of a log, without CMocka's lines about what went well."""
    return re.sub(r"(?m)^\[[ =]*(RUN|OK|PASSED|SKIPPED)?[ =]*\].*\n", "", log.read_text(errors="replace"))[
        -3000:
    ]


def seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.01)


@contextlib.contextmanager
def started(
    command: Sequence[object], variables: dict[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Gives the process and its log, and ends the process on the way out."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield process, Path(log.name)
        finally:
            for ending in (signal.SIGTERM, signal.SIGKILL):
                if process.poll() is None:
                    os.killpg(process.pid, ending)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(5)


def run(command: Sequence[object], deadline: float, variables: dict[str, str] | None = None) -> str:
    """Returns what the command printed."""
    with started(command, variables or environment()) as (process, log):
        try:
            status = process.wait(seconds_until(deadline))
        except subprocess.TimeoutExpired:
            raise Failure(f"{tail(log)}\nit ran out of time") from None
        if status != 0:
            raise Failure(f"{tail(log)}\nexit status {status}")
        return log.read_text(errors="replace")


def run_python(script: Path, *arguments: object, deadline: float) -> str:
    """Without the bundle's libraries, which are older than those that PyTorch may need."""
    return run([sys.executable, script, *arguments], deadline, dict(os.environ))


class Client:
    def __init__(self, port: int, deadline: float) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self.deadline = deadline
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, path: str, body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with self.opener.open(request, timeout=seconds_until(self.deadline)) as reply:
            return json.load(reply)

    def steps(self) -> int:
        with self.opener.open(self.url + "/cluster", timeout=seconds_until(self.deadline)) as reply:
            return int(json.load(reply)["scheduler"]["steps"])

    def embed(self, prompts: list[list[int]]) -> list["array.array[float]"]:
        """Of unit length."""
        body = {"model": "model", "input": prompts, "encoding_format": "base64", "normalize": True}
        items = self.post("/v1/embeddings", body)["data"]
        return [array.array("f", base64.b64decode(item["embedding"])) for item in items]

    def look(self, png: str, edge: int) -> list[float]:
        """The highest logprobs after a picture in base64, at this resolution."""
        body = {"model": "model", "messages": [{"role": "user", "content": ""}], "images": [png]}
        settings = {"max_tokens": 1, "logprobs": True, "top_logprobs": 5}
        resolution = {"mm_processor_kwargs": {"size": {"longest_edge": edge}}}
        (choice,) = self.post("/v1/chat/completions", body | settings | resolution)["choices"]
        return [each["logprob"] for each in choice["logprobs"]["content"][0]["top_logprobs"]]

    def complete(self, prompts: list[list[int]], tokens: int, **fields: object) -> list[dict[str, Any]]:
        """Greedy choices of exactly `tokens` tokens."""
        body = {"model": "model", "prompt": prompts, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        choices: list[dict[str, Any]] = self.post("/v1/completions", body | fields)["choices"]
        if [len(choice["token_ids"]) for choice in choices] != [tokens] * len(prompts):
            raise Failure(f"asked for {tokens} tokens after each of {len(prompts)} prompts, and got others")
        return choices


@contextlib.contextmanager
def serve(model: Path, *options: object, deadline: float) -> Iterator[Client]:
    command = [BIN / "trireme", "serve", model, "--port", 0, "--served-model-name", "model", *options]
    with started(command, environment()) as (process, log):
        try:
            while not (match := re.search(r"listening on http://127\.0\.0\.1:(\d+)\D", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Failure("the server did not start")
                time.sleep(0.05)
            # The server's answers would be right, but a fault was found and the speed is a plainer variant's.
            if "the start-up check has replaced" in log.read_text():
                raise Failure("the start-up check has replaced a variant")
            yield Client(int(match[1]), deadline)
        except (Failure, OSError) as failure:
            raise Failure(f"{tail(log)}\n{failure}") from None
