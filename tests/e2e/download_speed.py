"""Times `trireme pull` on one connection and on the default number, from a mock hub that throttles each."""

import argparse
import contextlib
import json
import random
import tempfile
import time

from mock_hub import REPOSITORY, MockHub, hub_environment
from serving import Command


def seconds_to_pull(hub, connections):
    with tempfile.TemporaryDirectory() as home:
        began = time.monotonic()
        env = hub_environment(hub, home) | {"TRIREME_DOWNLOAD_CONNECTIONS": connections}
        Command("pull", REPOSITORY, env=env).result()
        return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=64, help="the model's size")
    parser.add_argument("--rate", type=int, default=8, help="MB/s of each connection")
    options = parser.parse_args()
    for count in (1, 8):
        size = options.megabytes * 10**6 // count
        weights = {f"{number}.safetensors": random.Random(number).randbytes(size) for number in range(count)}
        index = json.dumps({"weight_map": {name: name for name in weights}}).encode()
        with contextlib.closing(MockHub()) as hub:
            hub.publish({"config.json": b"{}", "model.safetensors.index.json": index} | weights)
            hub.bytes_per_second = options.rate * 10**6
            one, several = seconds_to_pull(hub, 1), seconds_to_pull(hub, None)
        print(
            f"{count} files: {one:.2f} s on one connection, {several:.2f} s by default: {one / several:.1f}x"
        )


if __name__ == "__main__":
    main()
