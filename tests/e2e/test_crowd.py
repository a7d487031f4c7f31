"""2,000 streams at once. crowd.py, run by itself, measures how quickly /health answers meanwhile."""

import select

import pytest

import crowd
from serving import wait_until
from soak_cases import essence
from test_limits import frozen, start
from wire import ask


@pytest.mark.skipif(not crowd.allow_many_files(), reason="`ulimit -Hn` is too low")
def test_each_stream_is_served_or_refused_cleanly(tiny_model):
    with start(tiny_model(), {"max-num-seqs": 256, "max-queue-length": 1500}) as own:
        requests = crowd.stream_requests(2)
        known = [essence(ask(own, request)) for request in requests]
        with frozen(own):
            streams = crowd.open_streams(own, requests)
            answered = select.poll()
            for stream in streams:
                answered.register(stream, select.POLLIN)
            wait_until(lambda: len(answered.poll(0)) == 244, "the refusals")
            assert own.get("/health")
            assert "queue" in ask(own, crowd.HUGE_PROMPT).refusal(429)
        assert crowd.count_outcomes(crowd.read_all(streams), known) == {200: 1756, 429: 244}
        own.wait_until_idle()
