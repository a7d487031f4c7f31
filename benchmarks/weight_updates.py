"""Prints how long new weights, sleeping and waking take, beside the server's start.

Each round starts a server, and updates it from its own folder. The files are in the page cache throughout.
Options that are not listed here go to `trireme serve`.
"""

import argparse
import statistics
import time

from servers import Server, serve, trireme_command

PROMPT = [100, 200, 300]


def call(server: Server, path: str, body: object) -> float:
    start = time.perf_counter()
    status, reply = server.request(path, body)
    if status != 200:
        raise SystemExit(f"{path} answered {status}: {reply.decode(errors='replace')}")
    return time.perf_counter() - start


def measure(model: str, flags: list[str]) -> dict[str, float]:
    """Seconds until the next token, except for the sleep."""
    start = time.perf_counter()
    with serve(trireme_command(model, "--enable-admin-routes", *flags)) as server:
        server.complete(PROMPT, 1)
        times = {"start": time.perf_counter() - start}
        times["update"] = call(server, "/update_weights_from_disk", {"model_path": model})
        times["update"] += server.complete(PROMPT, 1)[0]
        times["sleep"] = call(server, "/sleep", {})
        times["wake"] = call(server, "/wake_up", {}) + server.complete(PROMPT, 1)[0]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=7)
    options, others = parser.parse_known_args()
    measure(options.model, others)
    rounds = [measure(options.model, others) for _ in range(options.rounds)]
    for name in rounds[0]:
        shares = [times[name] / times["start"] for times in rounds]
        print(
            f"{name:6} {statistics.median(times[name] for times in rounds):.3f} s, "
            f"{statistics.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f}) of the start"
        )


if __name__ == "__main__":
    main()
