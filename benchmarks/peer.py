"""A library to compare with, kept loaded in another Python. Questions and answers are lines of JSON."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def start_peer(python: str, script: str, model: str, needs: str) -> Iterator[Callable[..., Any]]:
    """Runs `script`, which calls `answer_as_peer`, and gives a function that calls its `answer`."""
    with subprocess.Popen(
        [python, script, model], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def ask(*question: object) -> Any:
            assert peer.stdin and peer.stdout
            print(json.dumps(question), file=peer.stdin, flush=True)
            if not (line := peer.stdout.readline()):
                raise SystemExit(f"the peer has ended; --python must name a Python that has {needs}")
            return json.loads(line)

        yield ask


def answer_as_peer(answer: Callable[..., object]) -> None:
    for line in sys.stdin:
        print(json.dumps(answer(*json.loads(line))), flush=True)
