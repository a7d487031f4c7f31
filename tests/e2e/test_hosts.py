"""The three ways to launch, over two hosts that are network namespaces."""

import contextlib
import os
import re
import signal
from collections import Counter

import pytest

import golden
from hosts import Hosts
from mock_hub import REPOSITORY, MockHub
from serving import SECRET, Command, Coordinator, Server, mpirun, wait_until
from test_doctor import timings
from traffic import traffic, wait_for_restart, wait_for_steps


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts"), 2).made() as made:
        yield made


def over(hosts, *slots):
    return [*mpirun(sum(slots)), "--bind-to", "none", "--hostfile", hosts.hostfile(*slots)]


def test_two_stages_of_two_shards_match_one_shard(hosts, tiny_model):
    options = [tiny_model("llama3"), "--dtype", "float32", "--deterministic"]
    with Server(*options) as server:
        expected = server.complete("Hello", temperature=1, seed=1)
    with Server(*options, "-tp", 2, "-pp", 2, "--hostfile", hosts.hostfile(2, 2), env=hosts.env) as server:
        assert [shard["host"] for shard in server.shards()] == [
            name for name in hosts.names for _ in range(2)
        ]
        golden.assert_matches_in_float32(server, "llama3")
        assert server.complete("Hello", temperature=1, seed=1) == expected
        secret = next(
            found for process in server.processes() if (found := process.environ().get("TRIREME_LINK_TOKEN"))
        )
        assert not any(secret in word for process in server.processes() for word in process.cmdline())


def test_doctor_starts_a_rank_in_each_slot_of_a_hostfile(hosts):
    report = Command("doctor", "--hostfile", hosts.hostfile(2, 1), "--device", "cpu", env=hosts.env).result()
    first, second = hosts.names
    assert re.findall(r"^rank (\d) on (\S+):", report, re.M) == [("0", first), ("1", first), ("2", second)]
    assert "MPI" in timings(report) and "Warning" not in report


@pytest.mark.resources
def test_four_shards_serve_what_one_cannot_hold(hosts, edited_model):
    model = edited_model(hidden_size=2048, intermediate_size=16384)  # 400 MB
    options = ["--load-format", "dummy", "--device", "cpu", "--threads", 1, "--max-num-batched-tokens", 64]
    limited = ["sh", "-c", 'ulimit -d 300000; exec "$@"', "sh"]
    assert (
        "memory" in Command("serve", model, "--port", 0, *options, launcher=[*mpirun(1), *limited]).refusal()
    )

    launcher = [*over(hosts, 2, 2), *limited]
    with Server(model, *options, host=hosts.addresses[0], launcher=launcher, env=hosts.env) as server:
        assert {shard["host"] for shard in server.shards()} == set(hosts.names)
        assert sum(shard["weight_bytes"] for shard in server.shards()) > 300_000 * 1024
        assert len(server.complete("Hello", max_tokens=2)[0]["token_ids"]) == 2


def test_streams_outlive_a_cut_link_and_kills_on_other_hosts(hosts, tiny_model):
    options = ["--hostfile", hosts.hostfile(1, 1), "--step-timeout", 1]
    with Server(tiny_model(), *options, env=hosts.env) as server, traffic(server):
        before = wait_for_steps(server)
        with hosts.cut(1):
            reason = wait_until(
                lambda: server.get("/cluster")["replicas"][0]["last_failure"], "the cut to show"
            )
            assert f"shard 1 on {hosts.names[1]}" in reason and "cut off" in reason
        wait_for_restart(server, before)
        for kill_mpirun in (False, True):
            before = wait_for_steps(server)
            (launcher,) = (child for child in server.children() if child.status() != "zombie")
            os.kill(
                launcher.pid if kill_mpirun else before["replicas"][0]["shards"][0]["pid"], signal.SIGKILL
            )
            wait_for_restart(server, before)


def test_a_replica_on_a_host_that_is_cut_off_hands_over_and_ends(hosts, tiny_model):
    with (
        Coordinator(tiny_model(), "--step-timeout", 1, listen=f"{hosts.gateway}:0") as server,
        contextlib.ExitStack() as stack,
    ):
        groups = []
        for slots in ((1, 0), (0, 1)):
            launcher = [*over(hosts, *slots), "-x", "TRIREME_LINK_TOKEN"]
            groups.append(stack.enter_context(server.group(0, launcher=launcher, env=hosts.env)))
            replicas = server.wait_for_replicas(len(groups))
        assert not any(SECRET in word for process in groups[0].processes() for word in process.cmdline())
        lost = replicas[1]["shards"][0]["pid"]
        with traffic(server):
            wait_for_steps(server)
            with hosts.cut(1):
                server.wait_for_replicas(1)
                wait_for_steps(server)
                wait_until(
                    lambda: lost not in [process.pid for process in groups[1].processes()], "the shard to end"
                )
        assert groups[1].wait() != 0
        server.stop()
        assert groups[0].wait() == 0


def test_a_hub_model_downloads_once_for_each_host(hosts, tiny_model, tmp_path):
    with contextlib.closing(MockHub(address=hosts.gateway)) as hub:
        hub.publish({path.name: path.read_bytes() for path in tiny_model().iterdir()})
        unset = dict.fromkeys(name for name in os.environ if name.startswith(("HF_", "HUGGING", "XDG_CACHE")))
        env = unset | hosts.env | {"HOME": tmp_path, "HF_ENDPOINT": hub.url, "no_proxy": "*"}
        with Server(REPOSITORY, "--hostfile", hosts.hostfile(2, 1), "--dtype", "float32", env=env) as server:
            golden.assert_matches_in_float32(server, "grouped")
        pieces = Counter(request.headers.get("Range") for request in hub.requests if request.at_storage)
        assert set(pieces.values()) == {2}
    assert not list(tmp_path.rglob("model.safetensors"))
    assert all(list((hosts.folder / name).rglob("model.safetensors")) for name in hosts.names)
