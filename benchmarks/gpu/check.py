"""Checks and times Trireme on this machine's GPUs, from the bundle that scripts/gpu-check makes."""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import json
import math
import os
import random
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_runner import BIN, BUNDLE, Client, Failure, environment, run, run_python, serve
from random_adapters import RANK, write_adapter
from random_picture import random_picture
from workloads import (
    BERT_BASE,
    LLAMA_8B,
    LLAMA_70B,
    QWEN3_MOE,
    SMOLVLM,
    TINY,
    TINY_BERT,
    TINY_MOE,
    TINY_VISION,
    Workload,
    in_fp8,
)

# Ending the two servers of a stage that is cut short may take 20 more, and the promise is eight minutes.
TOTAL_SECONDS = 450
PLUGIN = os.environ.get("TRIREME_CUDA_PLUGIN", BIN / "libtrireme_cuda.so")
MPIRUN = [BIN / "mpirun", "--oversubscribe", "--bind-to", "none"]

# Of a logprob against the CPU's float32, as in tests/e2e/test_cuda.py.
TOLERANCES = {"float32": 1e-3, "float16": 0.025, "bfloat16": 0.2}
PROMPT_LENGTHS = (1, 16, 17, 150)
STEPS = 4
ADAPTERS = 32
EMBEDDING_DISTANCE = 0.014  # between unit vectors whose cosine is 0.9999


class Skip(Exception):
    """A check that this machine cannot run."""


@dataclass
class Stage:
    name: str
    seconds: float  # after which it has failed
    check: Callable[[float], str]  # takes its deadline, and returns what to print


def random_prompts(lengths: list[int], seed: int) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(range(256), k=length) for length in lengths]


def conformance(*command: object) -> Callable[[float], str]:
    return lambda deadline: f"{run(command, deadline).count('[       OK ]')} tests passed"


def sanitized_conformance(tool: str, deadline: float) -> str:
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin")
    if not sanitizer:
        raise Skip("compute-sanitizer is not installed")
    options = ["--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"]
    try:
        return conformance(sanitizer, *options, BIN / "conformance", PLUGIN)(deadline)
    except Failure as failure:
        if "Device not supported" in str(failure):
            raise Skip("compute-sanitizer does not support this device or sandbox") from None
        raise


def largest_error(server: Client, reference: Client) -> float:
    """Between the logprobs of the server's likeliest tokens and the reference's, at every step."""
    prompts = random_prompts(list(PROMPT_LENGTHS), 0)
    errors: list[float] = []
    for prompt, choice in zip(prompts, server.complete(prompts, STEPS, logprobs=3), strict=True):
        prefixes = [prompt + choice["token_ids"][:step] for step in range(STEPS)]
        expected = [
            each["logprobs"]["top_logprobs"][0] for each in reference.complete(prefixes, 1, logprobs=20)
        ]
        for top, wanted in zip(choice["logprobs"]["top_logprobs"], expected, strict=True):
            errors += [abs(logprob - wanted.get(token, float("inf"))) for token, logprob in top.items()]
    return max(errors)


def against_cpu(name: str, device: str, dtype: str, layout: str, deadline: float) -> str:
    model = BUNDLE / "models" / name
    sizes = ("--max-num-seqs", 4, "--max-num-batched-tokens", 128, "--kv-cache-memory-bytes", "8M")
    with (
        serve(model, "--device", "cpu", "--dtype", "float32", *sizes, deadline=deadline) as reference,
        serve(
            model, "--device", device, "--dtype", dtype, *layout.split(), *sizes, deadline=deadline
        ) as server,
    ):
        error = largest_error(server, reference)
    if not error <= TOLERANCES[dtype]:
        raise Failure(f"a logprob is off by {error:.3g}; the limit is {TOLERANCES[dtype]}")
    return f"largest logprob error {error:.2g}"


def nccl(gpus: int, deadline: float) -> str:
    program = BIN / "check_exchange"
    if gpus > 1:
        return run([*MPIRUN, "-np", gpus, program], deadline)
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    ranks = [["-np", 1, "env", f"NCCL_HOSTID=trireme-{rank}", program] for rank in range(2)]
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_WIN_ENABLE": "0"}
    try:
        return run([*MPIRUN, *ranks[0], ":", *ranks[1]], deadline, environment() | loopback)
    except Failure as failure:
        if "is wrong" in str(failure):
            raise
        raise Skip(
            f"two ranks on one GPU did not work here, which NCCL does not promise:\n{failure}"
        ) from None


@contextlib.contextmanager
def serve_random_weights(workload: Workload, *more: object, deadline: float) -> Iterator[Client]:
    options = ["--device", "cuda", "--load-format", "dummy", "--tokenizer", BUNDLE / "models/grouped", *more]
    options += ["--max-num-seqs", workload.sequences, "--max-num-batched-tokens", workload.step_rows]
    options += workload.options
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(workload.config))
        with serve(Path(folder), *options, deadline=deadline) as server:
            yield server


def speeds(server: Client, workload: Workload) -> str:
    tokens = workload.tokens

    def seconds(requests: int, answer: int, seed: int) -> float:
        prompts = random_prompts([tokens] * requests, seed)
        parts = [prompts[first : first + 32] for first in range(0, requests, 32)]
        with ThreadPoolExecutor(len(parts)) as pool:
            started = time.perf_counter()
            list(pool.map(lambda part: server.complete(part, answer), parts))
            return time.perf_counter() - started

    whole, first_token = (min(seconds(1, count, count + i) for i in range(3)) for count in (tokens, 1))
    rate = workload.requests * tokens / seconds(workload.requests, tokens, -1)
    per_token = (whole - first_token) / (tokens - 1)
    return f"{per_token * 1e3:.2f} ms per token at batch 1; {rate:,.0f} output tokens/s under load"


def engine(workload: Workload, shards: int, deadline: float) -> str:
    """The real server with random weights, driven over HTTP."""
    try:
        with serve_random_weights(workload, "-tp", shards, deadline=deadline) as server:
            return speeds(server, workload)
    except Failure as failure:
        if too_large := re.search(r"ERROR (.*(would fit with -tp|visible GPUs are too few).*)", str(failure)):
            raise Skip(too_large[1]) from None
        raise


def many_adapters(workload: Workload, deadline: float) -> str:
    """A stream for each adapter, against as many of the base model. All slots hold copies of one adapter."""
    names = [f"adapter-{number}" for number in range(min(ADAPTERS, workload.sequences))]
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_adapter(Path(scratch, "adapter"), workload.config, 0)
        options = ["-tp", 1, "--no-enable-prefix-caching", "--max-loras", len(names), "--max-lora-rank", RANK]
        options += ["--lora-modules", *(f"{name}={folder}" for name in names)]
        with serve_random_weights(workload, *options, deadline=deadline) as server:
            prompts = random_prompts([workload.tokens] * len(names), 0)

            def answer(prompt: list[int], model: str) -> object:
                return server.complete([prompt], workload.tokens, model=model, logprobs=0)[0]["logprobs"]

            def measure(models: list[str]) -> tuple[float, list[object]]:
                with ThreadPoolExecutor(len(models)) as pool:
                    started = time.perf_counter()
                    answers = list(pool.map(answer, prompts, models))
                    return len(models) * workload.tokens / (time.perf_counter() - started), answers

            # The first round loads the adapters and records the graphs.
            rounds = [[measure(models) for models in (names, ["model"] * len(names))] for _ in range(2)]
    (adapted, changed), (base, plain) = rounds[-1]
    if any(one == other for one, other in zip(changed, plain, strict=True)):
        raise Failure("an adapter has changed nothing")
    return f"{adapted:,.0f} output tokens/s with {len(names)} adapters: {adapted / base:.0%} of the base's"


def embeddings(workload: Workload, deadline: float) -> str:
    """Inputs of every length up to `workload.tokens`. The CPU makes the same random weights."""
    prompts = random_prompts([1 + i * 37 % workload.tokens for i in range(workload.requests)], 0)
    with serve_random_weights(workload, "--device", "cpu", deadline=deadline) as reference:
        wanted = reference.embed(prompts[:4])
    parts = [prompts[first : first + 256] for first in range(0, len(prompts), 256)]
    with serve_random_weights(workload, "-tp", 1, deadline=deadline) as server, ThreadPoolExecutor(8) as pool:
        distance = max(map(math.dist, server.embed(parts[0]), wanted))
        started = time.perf_counter()
        list(pool.map(server.embed, parts))
        seconds = time.perf_counter() - started
    if not distance <= EMBEDDING_DISTANCE:
        raise Failure(f"an embedding is {distance:.3g} from the CPU's; the limit is {EMBEDDING_DISTANCE}")
    return f"{len(prompts) / seconds:,.0f} embeddings/s, at most {distance:.2g} from the CPU's"


def images(workload: Workload, deadline: float) -> str:
    """One tile against the CPU, and then pictures of five tiles."""
    tile = workload.config["vision_config"]["image_size"]
    first, *pictures = (random_picture(tile, tile, seed) for seed in range(1 + workload.requests))
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = json.loads((BUNDLE / "models/grouped/tokenizer.json").read_text())
        added = tokenizer["added_tokens"]
        added.append(added[0] | {"id": workload.config["image_token_id"], "content": "<image>"})
        Path(scratch, "tokenizer.json").write_text(json.dumps(tokenizer))
        text = ("--tokenizer", scratch, "--chat-template", "{{ messages[0].content }}")
        with serve_random_weights(workload, *text, "--device", "cpu", deadline=deadline) as reference:
            wanted = reference.look(first, tile)
        with (
            serve_random_weights(workload, *text, "-tp", 1, deadline=deadline) as server,
            ThreadPoolExecutor(8) as pool,
        ):
            error = max(abs(one - other) for one, other in zip(server.look(first, tile), wanted, strict=True))
            started = time.perf_counter()
            list(pool.map(server.look, pictures, itertools.repeat(2 * tile)))
            seconds = time.perf_counter() - started
    if not error <= TOLERANCES["float16"]:
        raise Failure(f"a logprob is off by {error:.3g}; the limit is {TOLERANCES['float16']}")
    return f"{len(pictures) / seconds:,.1f} pictures/s; largest logprob error {error:.2g}"


def same_bits(workload: Workload, shards: int, deadline: float) -> str:
    """Under --deterministic: prompts alone, in crowds, and with their own answers as part of the prompt."""
    steps = min(workload.tokens, 16)
    prompts = random_prompts([1, workload.tokens + 1, 9 * workload.tokens], 1)
    options = ("-tp", shards, "--deterministic", "--no-enable-prefix-caching")
    with serve_random_weights(workload, *options, deadline=deadline) as server:

        def answers(batch: list[list[int]], tokens: int) -> list[list[tuple[int, Any]]]:
            choices = server.complete(batch, tokens, logprobs=5, temperature=1, top_p=0.9, seed=1)
            return [
                list(zip(each["token_ids"], each["logprobs"]["top_logprobs"], strict=True))
                for each in choices
            ]

        alone = [answers([prompt], steps)[0] for prompt in prompts]
        for others in sorted({0, workload.sequences // 32, workload.sequences // 8}):
            crowd = random_prompts([workload.tokens] * others, others)
            if answers(crowd + prompts, steps)[others:] != alone:
                raise Failure(f"an answer has other bits in a batch of {others + len(prompts)}")
        longer = [
            prompt + [token for token, _ in answer[:-1]]
            for prompt, answer in zip(prompts, alone, strict=True)
        ]
        if answers(longer, 1) != [answer[-1:] for answer in alone]:
            raise Failure("a token has other bits after a prefill than after decoding")
        return f"the same bits with -tp {shards}, at {speeds(server, workload)}"


def baseline(arguments: list[str], deadline: float) -> str:
    if not importlib.util.find_spec("torch"):
        raise Skip("PyTorch is not installed")
    return run_python(Path(__file__).with_name("baseline.py"), *arguments, deadline=deadline)


def stage(name: str, seconds: float, check: Callable[..., str], *arguments: Any) -> Stage:
    return Stage(name, seconds, functools.partial(check, *arguments))


def gpu_stages(gpus: int, tiny: bool) -> list[Stage]:
    """The most telling first, in case the time runs out."""
    small = ["--tiny"] if tiny else []
    workload = TINY if tiny else LLAMA_8B
    layouts = [(workload, shards) for shards in (1, 2, 4, 8) if shards <= min(gpus, 2 if tiny else 8)]
    if gpus >= 8 and not tiny:
        layouts.insert(1, (LLAMA_70B, 8))
    layouts.insert(1, (TINY_MOE if tiny else QWEN3_MOE, min(gpus, 2)))
    layouts[1:1] = [(each, 1) for each in in_fp8(workload)]
    stages = f"-tp {2 if gpus >= 4 else 1} -pp 2"
    ordered = "-tp 3 --deterministic"
    return [
        Stage("conformance on the GPU", 120, conformance(BIN / "conformance", PLUGIN)),
        stage("tiny model in bfloat16, 1 shard", 30, against_cpu, "wide-heads", "cuda", "bfloat16", "-tp 1"),
        stage("tiny model in float16, 2 shards", 45, against_cpu, "grouped", "cuda", "float16", "-tp 2"),
        stage("tiny model in float16, 2 stages", 45, against_cpu, "grouped", "cuda", "float16", stages),
        stage("tiny model, --deterministic", 45, against_cpu, "grouped", "cuda", "float16", ordered),
        stage("NCCL", 45, nccl, gpus),
        stage("doctor", 30, run, [*MPIRUN, "-np", gpus, BIN / "trireme", "doctor", "--device", "cuda"]),
        stage("kernels", 60, run, [BIN / "gpu_kernels", *small]),
        *[stage(f"{each.name}, -tp {shards}", 120, engine, each, shards) for each, shards in layouts],
        stage("adapters", 90, many_adapters, workload),
        stage("embeddings", 45, embeddings, TINY_BERT if tiny else BERT_BASE),
        stage("images", 60, images, TINY_VISION if tiny else SMOLVLM),
        stage("same bits under load", 120, same_bits, workload, min(gpus, 2 if tiny else 4)),
        stage("conformance under memcheck", 300, sanitized_conformance, "memcheck"),
        stage("PyTorch baseline", 90, baseline, small),
        stage("conformance under racecheck", 300, sanitized_conformance, "racecheck"),
    ]


def run_stage(each: Stage, deadline: float) -> tuple[str, str]:
    """A verdict and what to print. Running into `deadline` is no fault of the stage's."""
    own_deadline = time.monotonic() + each.seconds
    try:
        return "passed", each.check(min(own_deadline, deadline))
    except Skip as reason:
        return "SKIPPED", str(reason)
    except Failure as reason:
        if deadline < own_deadline and time.monotonic() >= deadline:
            return "LATER", "the run's time is up"
        return "FAILED", str(reason)


def run_stages(stages: list[Stage], deadline: float) -> list[tuple[str, str]]:
    """Once the time is up, the rest are left for a later run."""
    verdicts = []
    for each in stages:
        verdict = "LATER"
        if (started := time.monotonic()) < deadline:
            print(f"== {each.name}", flush=True)
            verdict, detail = run_stage(each, deadline)
            print(f"{detail.rstrip()}\n{verdict} in {time.monotonic() - started:.0f} s\n", flush=True)
        verdicts.append((verdict, each.name))
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--cpu-only", action="store_true", help="run only the parts that need no GPU")
    parser.add_argument("--tiny", action="store_true", help="benchmark tiny shapes, to try the scripts")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the stages whose names contain TEXT")
    parser.add_argument("--start", default="", metavar="TEXT", help="begin at the first such stage")
    parser.add_argument(
        "--seconds", type=float, default=TOTAL_SECONDS, help="for the whole run (%(default)s)"
    )
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds

    stages = [
        Stage("conformance on the CPU", 120, conformance(BIN / "conformance")),
        stage("tiny model on the CPU, 2 shards", 30, against_cpu, "grouped", "cpu", "float32", "-tp 2"),
    ]
    if not options.cpu_only:
        try:
            gpus = int(run([BIN / "gpu_kernels", "--count"], time.monotonic() + 60))
            stages += gpu_stages(gpus, options.tiny)
        except Failure as failure:
            print(f"There is no usable GPU; --cpu-only runs the rest.\n{failure}")
            return 1
    stages = list(itertools.dropwhile(lambda each: options.start not in each.name, stages))
    verdicts = run_stages([each for each in stages if options.only in each.name], deadline)
    for verdict, name in verdicts:
        print(f"{verdict:8}{name}")
    if later := [name for verdict, name in verdicts if verdict == "LATER"]:
        print(f"To go on, run it again with --start {shlex.quote(later[0])}")
    return int(not verdicts or any(verdict == "FAILED" for verdict, _ in verdicts))


if __name__ == "__main__":
    raise SystemExit(main())
