"""One budget covers what all requests hold in the coordinator. heavy.py shows it at full size."""

import contextlib
import select

import pytest

import heavy
from heavy import COMPLETIONS, MIB, memory
from serving import Server, wait_until
from test_limits import frozen
from wire import Wire, ask, post

BUDGET = 16 * MIB
SHORT = {"prompt": "Row", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
LOGPROBS = {"prompt": "Row", "n": 32, "ignore_eos": True, "logprobs": 20}
# No end token can be drawn, but the server cannot tell.
ENDLESS = {"ignore_eos": False, "allowed_token_ids": [65, 66]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return heavy.write_model(tmp_path_factory.mktemp("long"))


@pytest.fixture(scope="module")
def small(model):
    with Server(model, "--threads", 1, "--max-body-bytes", "4M", "--max-buffered-bytes", BUDGET) as running:
        yield running


def queued(server):
    return sum(map(server.scheduler().get, ["running", "waiting"]))


def is_answered(wire):
    return bool(select.select([wire.socket], [], [], 0)[0])


def assert_refused_at_once(server, request):
    with frozen(server), Wire(server, request) as wire:
        wait_until(lambda: is_answered(wire) or queued(server), "the request to be read")
        assert not queued(server)
        reply = wire.reply()
    assert "--max-buffered-bytes" in reply.refusal(429) and reply.headers["Retry-After"]


@pytest.mark.resources
def test_choices_share_their_prompt(model):
    with Server(model, "--threads", 1) as own:
        own.post(COMPLETIONS, SHORT)
        idle = memory(own)
        with frozen(own), Wire(own, post(COMPLETIONS, heavy.LONG_PROMPT)):
            wait_until(lambda: queued(own) == 1024, "the choices to be queued")
            assert memory(own, "VmHWM") - idle < 30 * MIB


@pytest.mark.resources
def test_memory_goes_back_to_the_system(model):
    with Server(model, "--threads", 1) as own:
        own.post(COMPLETIONS, SHORT)
        idle = memory(own)
        body = LOGPROBS | {"n": 1, "best_of": 1024, "max_tokens": 150}
        with Wire(own, post(COMPLETIONS, body)) as large, contextlib.ExitStack() as stack:
            # What these connections hold lies among the large request's memory, and outlasts it.
            wait_until(lambda: memory(own) > idle + 20 * MIB or is_answered(large), "the memory to grow")
            for _ in range(200):
                stack.enter_context(Wire(own))
            assert large.reply().status == 200 and memory(own, "VmHWM") > idle + 20 * MIB
            wait_until(lambda: memory(own) < idle + 8 * MIB, "the memory to go back", 20)


@pytest.mark.parametrize(
    "body",
    [
        LOGPROBS | {"max_tokens": 1000},
        LOGPROBS | {"max_tokens": 2000, "min_tokens": 1000, "ignore_eos": False},
        {"prompt": "Row. " * 10_000, "n": 1024, "max_tokens": 1, "echo": True},
        {"prompt": "Row. " * 2000, "n": 1024, "max_tokens": 1, "return_token_ids": True},
        {"prompt": "Row. " * 200, "n": 16, "max_tokens": 1, "prompt_logprobs": 20},
        {"prompt": "Row. " * 200, "n": 256, "max_tokens": 1, "prompt_logprobs": 20, "stream": True},
        {"prompt": "Row", "n": 2048, "stop": ["a" * 4000], "logit_bias": dict.fromkeys(range(267), 1)}
        | {"max_tokens": 100, "ignore_eos": True, "min_tokens": 100},
    ],
    ids=["logprobs", "min_tokens", "echo", "prompt ids", "prompt logprobs", "streamed scores", "lists"],
)
def test_a_request_that_cannot_fit_is_refused_before_it_runs(small, body):
    assert_refused_at_once(small, post(COMPLETIONS, body))


def test_one_budget_covers_all_requests(small):
    request = post(COMPLETIONS, LOGPROBS | {"max_tokens": 90})  # over a third of it
    with frozen(small):
        wires = [Wire(small, request) for _ in range(4)]
        wait_until(lambda: sum(map(is_answered, wires)) + queued(small) // 32 == 4, "all to be read")
        assert sum(map(is_answered, wires)) == 2
        wires.append(Wire(small, post(COMPLETIONS, SHORT)))
        wait_until(lambda: queued(small) == 65, "a small request to get in")
    replies = [wire.reply() for wire in wires]
    assert sorted(reply.status for reply in replies) == [200, 200, 200, 429, 429]
    assert ask(small, request).status == 200
    for wire in wires:
        wire.close()


@pytest.mark.parametrize(
    "body",
    [
        LOGPROBS | ENDLESS | {"max_tokens": 500},
        {"prompt": "Row", "max_tokens": 3000, "use_beam_search": True, "n": 8, "logprobs": 20}
        | {"ignore_eos": True, "stop": "never"},
    ],
    ids=["choices", "beams"],
)
def test_the_request_that_outgrows_the_budget_ends_and_others_go_on(small, body):
    other = SHORT | {"max_tokens": 2000}
    expected = small.post(COMPLETIONS, other)["choices"]
    with Wire(small, post(COMPLETIONS, other)) as bystander:
        assert "held most" in ask(small, post(COMPLETIONS, body)).refusal(429)
        assert bystander.reply().json()["choices"] == expected
    small.wait_until_idle()


def test_a_stream_that_outgrows_the_budget_ends_with_the_reason(model):
    flags = ["--threads", 1, "--max-body-bytes", "1M", "--max-buffered-bytes", "5M"]
    body = {"prompt": "Row", "n": 8, "max_tokens": 3500, "ignore_eos": True, "logprobs": 20, "stream": True}
    with Server(model, *flags, "--max-unsent-bytes", "1G") as own:
        with contextlib.closing(own.send("POST", COMPLETIONS, body)) as connection:
            ending = connection.getresponse().read()[-1000:].decode()
        assert "--max-buffered-bytes" in ending and ending.endswith("data: [DONE]\n\n")
        own.wait_until_idle()


@pytest.mark.resources
def test_huge_bodies_are_read_in_turn(model):
    """Each one's JSON takes 80 MB, and four workers could read at once."""
    with Server(model, "--threads", 1, "--max-body-bytes", "4M", "--max-buffered-bytes", "64M") as own:
        request = post(COMPLETIONS, b'{"prompt":[7' + b",7" * 1_000_000 + b"]}")
        idle = memory(own)
        wires = [Wire(own, request[:-1]) for _ in range(8)]
        for wire in wires:
            wire.send(request[-1:])
        for wire in wires:
            with wire:
                assert "context" in wire.reply().refusal(400)
        assert memory(own, "VmHWM") - idle < 140 * MIB


@pytest.mark.resources
def test_a_cap_on_the_process_lowers_the_usual_budget(model):
    with Server(model, "--threads", 1, launcher=["prlimit", f"--as={heavy.CAP}"]) as own:
        own.post(COMPLETIONS, SHORT)
        assert_refused_at_once(own, post(COMPLETIONS, LOGPROBS | {"n": 1024, "max_tokens": 500}))
