"""The short form of soak.py. Under the sanitizers it also finds leaks and races."""

from soak import VISITS, Soak, start_server

TIMEOUT = 3


def test_mixed_traffic(tmp_path):
    with start_server(tmp_path, TIMEOUT) as server:
        report = Soak(server, TIMEOUT).run(seconds=3, count=8, pause=0)
    print(report)
    assert len(report["visits"]) == len(VISITS) and report["right answers"]
