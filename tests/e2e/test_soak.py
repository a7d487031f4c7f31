"""The short form of soak.py. Under the sanitizers it also finds leaks and races."""

from soak import VISITS, Soak, start_server
from soak_cases import WORKLOADS

TIMEOUT = 3


def test_mixed_traffic(tmp_path_factory, thorough):
    for name in WORKLOADS if thorough else ["text"]:
        workload = WORKLOADS[name](tmp_path_factory.mktemp(name))
        with start_server(workload, TIMEOUT) as server:
            report = Soak(server, workload, TIMEOUT).run(seconds=2, count=8, pause=0)
        print(name, report)
        assert len(report["visits"]) == len(VISITS) and report["right answers"] >= len(workload.cases)
