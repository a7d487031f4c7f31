"""The stages of gpu-check that run the server. None gives a figure for answers that it has not checked."""

import contextlib
import itertools
import json
import math
import random
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle_runner import BUNDLE, Client, Failure, Skip, serve
from figures import Result
from random_adapters import RANK, write_adapter
from random_picture import random_picture
from workloads import Workload

# Of a logprob against the CPU's float32, as in tests/e2e/test_cuda.py.
TOLERANCES = {"float32": 1e-3, "float16": 0.025, "bfloat16": 0.2}
PROMPT_LENGTHS = (1, 16, 17, 150)
STEPS = 4
ADAPTERS = 32
REPEATED_TOKEN = 97
EMBEDDING_DISTANCE = 0.014  # between unit vectors whose cosine is 0.9999
# How far below a judge's best logprob any one greedy token may lie; an expert may have been chosen otherwise
# there. With random weights a wrong token lies 3 to 4 below. `Workload.tolerance` bounds the average.
LARGEST_GAP = 2.0
JUDGED = 4  # of the requests under load


def random_prompts(lengths: list[int], seed: int) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(range(256), k=length) for length in lengths]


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


def against_cpu(name: str, device: str, dtype: str, layout: str, deadline: float) -> Result:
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
    return Result(f"largest logprob error {error:.2g}")


@contextlib.contextmanager
def serve_random_weights(workload: Workload, *more: object, deadline: float) -> Iterator[Client]:
    """Without speculation, unless `more` turns it on: it would guess random weights' loops."""
    options = ["--device", "cuda", "--load-format", "dummy", "--no-speculative-decoding", *more]
    options += ["--tokenizer", BUNDLE / "models/grouped"]
    options += ["--max-num-seqs", workload.sequences, "--max-num-batched-tokens", workload.step_rows]
    options += workload.options
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(workload.config))
        with serve(Path(folder), *options, deadline=deadline) as server:
            yield server


def require_right(
    judge: Client, workload: Workload, prompt: list[int], answer: list[int], **fields: object
) -> None:
    """The judge reads a greedy answer as part of a prompt, and must find each token about the likeliest."""
    (choice,) = judge.complete([prompt + answer], 1, prompt_logprobs=1, **fields)
    gaps = [
        max(each["logprob"] for each in listed.values()) - listed[str(token)]["logprob"]
        for token, listed in zip(answer, choice["prompt_logprobs"][len(prompt) :], strict=True)
    ]
    if not (statistics.fmean(gaps) <= workload.tolerance and max(gaps) <= LARGEST_GAP):
        raise Failure(
            f"an answer is wrong: its tokens lie {statistics.fmean(gaps):.2g} below the likeliest on "
            f"average, and one {max(gaps):.2g}; the limits are {workload.tolerance} and {LARGEST_GAP}"
        )


def speeds(server: Client, workload: Workload) -> dict[str, str]:
    """The server's own prefill judges the timed answers, which came from other kernels and from graphs."""
    tokens = workload.tokens

    def seconds(requests: int, answer: int, seed: int) -> float:
        prompts = random_prompts([tokens] * requests, seed)
        parts = [prompts[first : first + 32] for first in range(0, requests, 32)]
        with ThreadPoolExecutor(len(parts)) as pool:
            started = time.perf_counter()
            replies = list(pool.map(lambda part: server.complete(part, answer), parts))
            taken = time.perf_counter() - started
        choices = list(itertools.chain.from_iterable(replies))
        for index in range(requests - 1, -1, -math.ceil(requests / JUDGED)):
            require_right(server, workload, prompts[index], choices[index]["token_ids"])
        return taken

    whole, first_token = (min(seconds(1, count, count + i) for i in range(3)) for count in (tokens, 1))
    rate = workload.requests * tokens / seconds(workload.requests, tokens, -1)
    return {
        "ms per token at batch 1": f"{(whole - first_token) / (tokens - 1) * 1e3:.2f}",
        "output tokens/s under load": f"{rate:,.0f}",
    }


def require_right_shapes(workload: Workload, shards: int, deadline: float) -> None:
    """The CPU, which makes the same random weights, judges the first two layers of the model."""
    layers = min(workload.config["num_hidden_layers"], 2)
    shallow = replace(workload, config=workload.config | {"num_hidden_layers": layers}, sequences=JUDGED)
    prompts = random_prompts([workload.tokens] * JUDGED, 2)
    with serve_random_weights(shallow, "-tp", shards, deadline=deadline) as server:
        choices = server.complete(prompts, min(workload.tokens, 16))
    with serve_random_weights(shallow, "--device", "cpu", deadline=deadline) as judge:
        for prompt, choice in zip(prompts, choices, strict=True):
            require_right(judge, workload, prompt, choice["token_ids"])


def engine(workload: Workload, shards: int, deadline: float) -> Result:
    """The real server with random weights, driven over HTTP."""
    try:
        with serve_random_weights(workload, "-tp", shards, deadline=deadline) as server:
            figures = speeds(server, workload)
    except Failure as failure:
        if too_large := re.search(r"ERROR (.*(would fit with -tp|visible GPUs are too few).*)", str(failure)):
            raise Skip(too_large[1]) from None
        raise
    require_right_shapes(workload, shards, deadline)
    return Result(figures=figures)


def many_adapters(workload: Workload, deadline: float) -> Result:
    """A stream for each adapter, against as many of the base model. All slots hold copies of one adapter."""
    names = [f"adapter-{number}" for number in range(min(ADAPTERS, workload.sequences))]
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_adapter(Path(scratch, "adapter"), workload.config, 0)
        options = ["-tp", 1, "--no-enable-prefix-caching", "--max-loras", len(names), "--max-lora-rank", RANK]
        options += ["--lora-modules", *(f"{name}={folder}" for name in names)]
        with serve_random_weights(workload, *options, deadline=deadline) as server:
            prompts = random_prompts([workload.tokens] * len(names), 0)

            def answer(prompt: list[int], model: str) -> Any:
                return server.complete([prompt], workload.tokens, model=model, logprobs=0)[0]

            def measure(models: list[str]) -> tuple[float, list[Any]]:
                with ThreadPoolExecutor(len(models)) as pool:
                    started = time.perf_counter()
                    answers = list(pool.map(answer, prompts, models))
                    rate = len(models) * workload.tokens / (time.perf_counter() - started)
                for index in (0, -1):
                    require_right(
                        server, workload, prompts[index], answers[index]["token_ids"], model=models[index]
                    )
                return rate, answers

            # The first round loads the adapters.
            rounds = [[measure(models) for models in (names, ["model"] * len(names))] for _ in range(2)]
    (adapted, changed), (base, plain) = rounds[-1]
    if any(one["logprobs"] == other["logprobs"] for one, other in zip(changed, plain, strict=True)):
        raise Failure("an adapter has changed nothing")
    figures = {f"output tokens/s with {len(names)} adapters": f"{adapted:,.0f}"}
    return Result(figures=figures | {"share of the base model's": f"{adapted / base:.2f}"})


def step_at_depth(workload: Workload, depth: int, deadline: float) -> tuple[float, list[float]]:
    """The seconds of a step of one stream that verifies `depth` tokens, and the logprobs of some such steps.

    A bias makes the reply one token over and over, so that every guess of the lookup is right.
    """
    config = json.dumps({"num_speculative_tokens": depth})
    options = ("--speculative-decoding", "--speculative-config", config) if depth else ()
    prompt = random_prompts([workload.tokens], 0)[0] + [REPEATED_TOKEN] * 40
    bias = {str(REPEATED_TOKEN): 100}
    with serve_random_weights(workload, "-tp", 1, *options, deadline=deadline) as server:

        def run(steps: int) -> tuple[float, int]:
            before, started = server.steps(), time.perf_counter()
            server.complete([prompt], steps * (depth + 1), logit_bias=bias)
            return time.perf_counter() - started, server.steps() - before

        (choice,) = server.complete([prompt], 16, logit_bias=bias, logprobs=0)
        run(1)  # so that the prefix cache serves all timed requests alike
        short, long = (min(run(steps) for _ in range(3)) for steps in (8, 8 + workload.tokens))
    if abs(long[1] - short[1] - workload.tokens) > 1:
        raise Failure(f"{workload.tokens} steps of depth {depth} took {long[1] - short[1]} steps")
    return (long[0] - short[0]) / (long[1] - short[1]), choice["logprobs"]["token_logprobs"]


def verification(workload: Workload, depths: list[int], deadline: float) -> Result:
    """Steps with drafted tokens beside plain ones, with the round trip that they wait for."""
    plain, wanted = step_at_depth(workload, 0, deadline)
    figures = {"ms for a plain step": f"{plain * 1e3:.2f}"}
    for depth in depths:
        seconds, logprobs = step_at_depth(workload, depth, deadline)
        error = max(abs(one - other) for one, other in zip(logprobs, wanted, strict=True))
        if not error <= TOLERANCES["bfloat16"]:
            raise Failure(f"at depth {depth} a logprob is {error:.3g} from that of a plain step")
        figures[f"a step of depth {depth}, in plain steps"] = f"{seconds / plain:.2f}"
    return Result(figures=figures)


def embeddings(workload: Workload, deadline: float) -> Result:
    """Inputs of every length up to `workload.tokens`. The CPU makes the same random weights."""
    prompts = random_prompts([1 + i * 37 % workload.tokens for i in range(workload.requests)], 0)
    with serve_random_weights(workload, "--device", "cpu", deadline=deadline) as reference:
        special_tokens = reference.post("/tokenize", {"model": "model", "prompt": ""})["tokens"]
        prompts = [special_tokens + prompt[len(special_tokens) :] for prompt in prompts]
        wanted = reference.embed(prompts[:2] + prompts[-2:])
    parts = [prompts[first : first + 256] for first in range(0, len(prompts), 256)]
    with serve_random_weights(workload, "-tp", 1, deadline=deadline) as server, ThreadPoolExecutor(8) as pool:
        server.embed(parts[0])
        started = time.perf_counter()
        replies = list(pool.map(server.embed, parts))
        seconds = time.perf_counter() - started
    distance = max(map(math.dist, replies[0][:2] + replies[-1][-2:], wanted))
    if not distance <= EMBEDDING_DISTANCE:
        raise Failure(f"an embedding is {distance:.3g} from the CPU's; the limit is {EMBEDDING_DISTANCE}")
    return Result(
        f"at most {distance:.2g} from the CPU's", {"embeddings/s": f"{len(prompts) / seconds:,.0f}"}
    )


def images(workload: Workload, deadline: float) -> Result:
    """Pictures of five tiles. The CPU makes the same random weights."""
    tile = workload.config["vision_config"]["image_size"]
    first, *pictures = (random_picture(tile, tile, seed) for seed in range(1 + workload.requests))
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = json.loads((BUNDLE / "models/grouped/tokenizer.json").read_text())
        added = tokenizer["added_tokens"]
        added.append(added[0] | {"id": workload.config["image_token_id"], "content": "<image>"})
        Path(scratch, "tokenizer.json").write_text(json.dumps(tokenizer))
        text = ("--tokenizer", scratch, "--chat-template", "{{ messages[0].content }}")
        with serve_random_weights(workload, *text, "--device", "cpu", deadline=deadline) as reference:
            wanted = reference.look(pictures[-1], 2 * tile)
        with (
            serve_random_weights(workload, *text, "-tp", 1, deadline=deadline) as server,
            ThreadPoolExecutor(8) as pool,
        ):
            server.look(first, tile)
            started = time.perf_counter()
            replies = list(pool.map(server.look, pictures, itertools.repeat(2 * tile)))
            seconds = time.perf_counter() - started
    error = max(abs(one - other) for one, other in zip(replies[-1], wanted, strict=True))
    if not error <= TOLERANCES["float16"]:
        raise Failure(f"a logprob is off by {error:.3g}; the limit is {TOLERANCES['float16']}")
    return Result(f"largest logprob error {error:.2g}", {"pictures/s": f"{len(pictures) / seconds:,.1f}"})


def same_bits(workload: Workload, shards: int, deadline: float) -> Result:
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
        return Result(f"the same bits with -tp {shards}", speeds(server, workload))
