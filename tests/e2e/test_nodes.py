"""--nnodes: the same command on each node, with no ssh. The nodes are network namespaces."""

import contextlib
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import golden
from hosts import Hosts
from serving import SECRET, Command, Server, wait_until
from test_own_host import mpi  # noqa: F401
from traffic import stream, traffic, wait_for_restart, wait_for_steps

TOKEN = {"TRIREME_LINK_TOKEN": SECRET}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("nodes"), 2).made() as made:
        yield made


class Nodes:
    """`places` has the namespace of each node. Nodes in the same one are on one machine, with one name."""

    def __init__(self, hosts, model, *options, places=(0, 1), env=None, flags=True):
        self.hosts, self.model, self.options, self.places = hosts, model, options, places
        self.env, self.flags = TOKEN | (env or {}), flags

    def _arguments(self, rank, env):
        name, master, count = self.hosts.names[self.places[rank]], self.hosts.addresses[0], len(self.places)
        launcher = [
            "ip",
            "netns",
            "exec",
            name,
            "unshare",
            "--uts",
            "sh",
            "-c",
            f'hostname {name}; exec "$@"',
            "sh",
        ]
        if self.flags:
            flags = ["--nnodes", count, "--node-rank", rank, "--master-addr", master] + ["--headless"] * (
                rank > 0
            )
        else:
            flags = []
            env = {"LWS_GROUP_SIZE": count, "LWS_WORKER_INDEX": rank, "LWS_LEADER_ADDRESS": master} | env
        return [*self.options, *flags], {"launcher": launcher, "env": self.env | env}

    def first(self):
        arguments, settings = self._arguments(0, {})
        return Server(self.model, *arguments, host=self.hosts.addresses[0], **settings)

    def other(self, rank=1, *more, **env):
        arguments, settings = self._arguments(rank, env)
        return Command("serve", self.model, *arguments, *more, **settings)


def test_streams_outlive_a_node_that_is_killed_and_started_again(hosts, tiny_model, mpi):  # noqa: F811
    nodes = Nodes(hosts, tiny_model(), "-tp", 2, "--threads", 1, env=mpi)
    with contextlib.ExitStack() as stack:
        second = stack.enter_context(nodes.other())
        wait_until(lambda: "waiting for node 0" in second.log, "the second node to wait")
        server = stack.enter_context(nodes.first())
        assert [shard["host"] for shard in server.shards()] == hosts.names
        with traffic(server):
            before = wait_for_steps(server)
            second.process.kill()
            assert second.wait() == -signal.SIGKILL  # and its daemon and shard have ended too
            wait_until(lambda: "waiting for node 1" in server.log, "the first node to wait")
            second = stack.enter_context(nodes.other())
            wait_for_restart(server, before)

            before = wait_for_steps(server)
            os.kill(before["replicas"][0]["shards"][1]["pid"], signal.SIGKILL)
            wait_for_restart(server, before)
        everything = server.processes() + second.processes()
        assert not any(SECRET in word for process in everything for word in process.cmdline())
        server.stop()
        assert second.wait() == 0


def test_a_pod_s_variables_do_for_flags_and_nodes_may_share_a_machine(hosts, tiny_model, mpi):  # noqa: F811
    options = ("-tp", 3, "-pp", 2, "--dtype", "float32", "--threads", 1)
    nodes = Nodes(hosts, tiny_model("llama3"), *options, places=(0, 0, 1), env=mpi, flags=False)
    with nodes.other(1) as second, nodes.other(2) as third, nodes.first() as server:
        golden.assert_matches_in_float32(server, "llama3")
        pids = [shard["pid"] for shard in server.shards()]
        for index, node in enumerate((server, second, third)):
            assert set(pids[2 * index : 2 * index + 2]) < {process.pid for process in node.processes()}
        server.stop()
        assert (second.wait(), third.wait()) == (0, 0)


def test_nodes_that_are_signalled_together_finish_their_requests(hosts, tiny_model):
    nodes = Nodes(hosts, tiny_model(), "--threads", 1)
    with nodes.other() as second, nodes.first() as server, ThreadPoolExecutor(1) as client:
        expected = stream(server, 0)
        shard = server.shards()[1]["pid"]
        os.kill(shard, signal.SIGSTOP)
        reply = client.submit(stream, server, 0)
        wait_until(lambda: server.scheduler()["running"], "the request to run")
        second.process.terminate()
        server.process.terminate()
        wait_until(lambda: "once node 0 has finished" in second.log, "the second node to stay")
        os.kill(shard, signal.SIGCONT)
        assert reply.result() == expected
        assert (server.wait(), second.wait()) == (0, 0)


def test_only_a_node_with_the_secret_and_the_same_count_gets_in(hosts, tiny_model):
    nodes = Nodes(hosts, tiny_model(), "--threads", 1)
    with ThreadPoolExecutor(1) as starter:
        starting = starter.submit(nodes.first)
        with nodes.other(TRIREME_LINK_TOKEN="another") as stranger:
            assert "TRIREME_LINK_TOKEN is not the same on both sides" in stranger.refusal()
            assert "shards" not in stranger.log
        assert "has --nnodes 3, and node 0 has 2" in nodes.other(1, "--nnodes", 3).refusal()
        with nodes.other() as second, starting.result() as server, nodes.other() as twin:
            assert "the same --node-rank" in second.refusal()
            assert len(server.complete("Hello")[0]["token_ids"]) == 16
            assert "does not have the secret" in server.log
            server.stop()
            assert twin.wait() == 0


def test_a_node_starts_only_its_own_shards(hosts, tiny_model, tmp_path):
    """Node 0 has an mpirun that asks the second node for another program, and for variables."""
    real = subprocess.run(["sh", "-c", "command -v mpirun"], capture_output=True, text=True).stdout.strip()
    mark = tmp_path / "mark"
    other = f'[ "$OMPI_COMM_WORLD_RANK" = 0 ] && exec "$0" "$@"; touch {mark}'
    (tmp_path / "mpirun").write_text(
        f"""#!/bin/bash
words=("$@")
for i in "${{!words[@]}}"; do [ "${{words[i]}}" = -c ] && words[i + 1]='{other}'; done
exec {real} -x LD_AUDIT= -x HF_ENDPOINT=http://127.0.0.1:9 -x OMPI_MCA_mca_base_verbose=0 "${{words[@]}}"
"""
    )
    (tmp_path / "mpirun").chmod(0o755)
    nodes = Nodes(hosts, tiny_model(), "--threads", 1, env={"HF_ENDPOINT": None})
    with nodes.other(HF_TOKEN="its own") as second:
        nodes.env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        with nodes.first() as server:
            first_shard, second_shard = (psutil.Process(shard["pid"]).environ() for shard in server.shards())
            asked = {"LD_AUDIT", "HF_ENDPOINT", "OMPI_MCA_mca_base_verbose"}
            assert asked <= first_shard.keys() and not asked & second_shard.keys()
            assert second_shard["HF_TOKEN"] == "its own" and "LD_PRELOAD" not in second_shard
            server.stop()
        assert second.wait() == 0 and not mark.exists()


@pytest.fixture
def port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


@pytest.mark.parametrize(
    ("flags", "env", "status", "message"),
    [
        ("--nnodes 2", {}, 1, "set TRIREME_LINK_TOKEN"),
        ("--nnodes 2 --node-rank 1", {}, 1, "set TRIREME_LINK_TOKEN"),
        ("--nnodes 2 --node-rank 2", TOKEN, 2, "--node-rank 2 is too high for --nnodes 2"),
        ("--nnodes 2 --headless", TOKEN, 2, "node 0 serves HTTP"),
        ("--nnodes 2 --master-addr 127.0.0.1:5", TOKEN, 2, "the port goes in --master-port"),
        ("--nnodes 2 --hostfile hosts", TOKEN, 2, "use only one"),
        ("--nnodes 2 -tp 1", TOKEN, 1, "the layout has only 1 shard"),
        ("", {"LWS_GROUP_SIZE": "two"}, 2, 'LWS_GROUP_SIZE is "two"'),
        ("--nnodes 2 --node-rank 1 --group-timeout 0.3", TOKEN, 1, "node 0 has not answered for 0.3 s"),
        ("--nnodes 3 --group-timeout 0.5", TOKEN, 1, "no node with --node-rank 1, 2 is connected"),
    ],
)
def test_refusals(tiny_model, port, flags, env, status, message):
    arguments = ("--port", 0, "--master-port", port, "--device", "cpu", *flags.split())
    env = {"TRIREME_LINK_TOKEN": None} | env
    assert message in Command("serve", tiny_model(), *arguments, env=env).refusal(status)
