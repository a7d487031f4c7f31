"""Prints the throughput of structured output as a share of free text's, and checks every reply.

A round sends a request for each of the tests' 20 schemas, all at once. Then it sends the same prompts with no
schema, for the same numbers of tokens. The first round also compiles the schemas. Options that are not
listed here go to `trireme serve`.
"""

import argparse
import importlib
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from servers import Server, serve, trireme_command

sys.path.append(str(Path(__file__).parents[1] / "tests/e2e"))
realistic_schemas = importlib.import_module("realistic_schemas")


def run_all(server: Server, bodies: list[dict[str, Any]]) -> tuple[float, list[Any]]:
    def run(body: dict[str, Any]) -> Any:
        status, reply = server.request("/v1/chat/completions", body)
        if status != 200:
            raise SystemExit(f"the server answered {status}: {reply.decode(errors='replace')}")
        return json.loads(reply)

    start = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(run, bodies))
    return time.perf_counter() - start, replies


def measure(server: Server, options: argparse.Namespace, seed: int) -> float:
    schemas = list(realistic_schemas.SCHEMAS.items()) * options.copies
    common = [
        {
            "messages": [{"role": "user", "content": f"Make up an example in JSON: {name}"}],
            "temperature": 0.8,
            "seed": seed * len(schemas) + index,
        }
        for index, (name, _) in enumerate(schemas)
    ]
    bodies = [
        body | {"max_tokens": options.max_tokens, "structured_outputs": {"json": schema}}
        for body, (_, schema) in zip(common, schemas, strict=True)
    ]
    structured, replies = run_all(server, bodies)
    counts = [reply["usage"]["completion_tokens"] for reply in replies]
    bodies = [body | {"max_tokens": n, "ignore_eos": True} for body, n in zip(common, counts, strict=True)]
    free, _ = run_all(server, bodies)

    valid = 0
    for reply, (_, schema) in zip(replies, schemas, strict=True):
        if reply["choices"][0]["finish_reason"] == "stop":
            realistic_schemas.validate(reply["choices"][0]["message"]["content"], schema)
            valid += 1
    speeds = f"{sum(counts) / structured:>12.1f}{sum(counts) / free:>12.1f}"
    print(f"{valid:>6}{len(replies) - valid:>6}{speeds}{free / structured:>8.3f}", flush=True)
    return free / structured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--copies", type=int, default=1, help="of each schema in a round")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=10, help="their median counts")
    options, others = parser.parse_known_args()
    with serve(trireme_command(options.model, "--no-enable-prefix-caching", *others)) as server:
        print(f"{'valid':>6}{'cut':>6}{'schema t/s':>12}{'free t/s':>12}{'ratio':>8}")
        ratios = [measure(server, options, seed) for seed in range(options.rounds)]
    print(f"structured output has {statistics.median(ratios):.3f} of free text's throughput")


if __name__ == "__main__":
    main()
