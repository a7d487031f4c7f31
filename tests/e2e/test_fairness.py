"""No request holds up the rest: who gets a step's rows, and what a beam search costs the coordinator."""

import re

import psutil
import pytest

from serving import Server, wait_until
from test_limits import frozen
from tiny_models import token_prompts
from wire import Wire, post

COMPLETIONS = "/v1/completions"
ROWS = 16
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 5}
LONG = GREEDY | {"prompt": (token_prompts()[-1] * 2)[:480], "max_tokens": 1}
SHORT = GREEDY | {"prompt": token_prompts()[9], "max_tokens": 4}


@pytest.fixture(scope="module")
def narrow(tiny_model):
    flags = ["--max-num-batched-tokens", ROWS, "--max-num-seqs", 8, "--no-enable-prefix-caching"]
    with Server(tiny_model(), "--threads", 1, *flags) as running:
        yield running


def race(server, first, second):
    """Sends the second while the first is being read. Returns the prompts' lengths in the order that they
    ended. Each must get the bits that it gets alone."""
    alone = [server.post(COMPLETIONS, body)["choices"] for body in (first, second)]
    server.wait_until_idle()
    with frozen(server):
        wires = [Wire(server, post(COMPLETIONS, first, {"X-Request-Id": "racer"}))]
        wait_until(lambda: server.scheduler()["running"], "the first to start")
        before = sum(map(server.scheduler().get, ["running", "waiting"]))
        logged = len(server.log)
        wires.append(Wire(server, post(COMPLETIONS, second, {"X-Request-Id": "racer"})))
        wait_until(lambda: sum(map(server.scheduler().get, ["running", "waiting"])) > before, "the second")
    for wire, expected in zip(wires, alone, strict=True):
        with wire:
            assert wire.reply().json()["choices"] == expected

    def ended():
        lengths = re.findall(r"racer.* prompt_tokens=(\d+)", server.log[logged:])
        return len(lengths) == 2 and list(map(int, lengths))

    return wait_until(ended, "both lines of the log")


@pytest.mark.parametrize(
    ("first", "second", "order"),
    [
        (LONG, SHORT | {"priority": -1}, [31, 480]),
        (LONG, LONG | {"prompt": LONG["prompt"][10:], "priority": -1}, [470, 480]),
        (LONG, SHORT, [31, 480]),
        (LONG | {"n": 100}, SHORT, [31, 480]),
        (LONG | {"prompt_logprobs": 1}, SHORT, [31, 480]),
        (LONG, SHORT | {"priority": 1}, [480, 31]),
        (LONG, LONG | {"prompt": LONG["prompt"][10:]}, [480, 470]),
    ],
    ids=["urgent", "urgent and long", "short", "behind choices", "behind scores", "less urgent", "as long"],
)
def test_who_ends_first(narrow, first, second, order):
    assert race(narrow, first, second) == order


def test_a_step_of_beams_sends_the_shards_no_more_for_a_long_history(narrow):
    def bytes_sent(prompt):
        coordinator = psutil.Process(narrow.process.pid)
        before = coordinator.io_counters().write_chars
        body = {"prompt": prompt, "max_tokens": 100, "ignore_eos": True, "use_beam_search": True, "n": 4}
        narrow.post(COMPLETIONS, body)
        return coordinator.io_counters().write_chars - before

    assert 0 < bytes_sent(LONG["prompt"][:400]) < 2 * bytes_sent(LONG["prompt"][:4])
