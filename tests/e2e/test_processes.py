"""Launching and ending: however the server goes, it leaves no process behind. `Server.wait` checks that."""

import os
import signal

import psutil
import pytest

import golden
from serving import Server, mpirun


def launch(model, form):
    return Server(model, "-tp", 2) if form == "serve" else Server(model, launcher=mpirun(2))


def find(server, role):
    """The pid of one of this server's processes."""
    if role in ("first shard", "last shard"):
        return server.shards()[0 if role == "first shard" else -1]["pid"]
    for process in server.processes():
        listens = any(
            connection.status == psutil.CONN_LISTEN and connection.laddr.port == server.port
            for connection in process.net_connections("tcp")
        )
        if (
            listens
            if role == "coordinator"
            else os.path.basename(process.cmdline()[0]) in ("mpirun", "prterun")
        ):
            return process.pid
    raise AssertionError(f"no {role} among {server.processes()}")


def test_under_the_user_s_mpirun_every_rank_is_a_shard(tiny_model):
    with Server(tiny_model(), "--dtype", "float32", launcher=mpirun(3)) as server:
        shards = {shard["pid"] for shard in server.shards()}
        assert len(shards) == 3 and find(server, "coordinator") not in shards
        golden.assert_matches_in_float32(server, "grouped")


@pytest.mark.parametrize("form", ["serve", "mpirun"])
def test_the_coordinator_is_not_bound_to_one_core(tiny_model, form):
    with launch(tiny_model(), form) as server:
        assert set(psutil.Process(find(server, "coordinator")).cpu_affinity()) >= os.sched_getaffinity(0)


@pytest.mark.parametrize("form", ["serve", "mpirun"])
def test_ctrl_c_during_a_stream(edited_model, form):
    with launch(edited_model(max_position_embeddings=50_000), form) as server:
        fields = {"prompt": "Hello", "max_tokens": 40_000, "extra_body": {"ignore_eos": True}}
        with server.client.completions.create(model=server.name, stream=True, **fields) as stream:
            next(stream)
            os.killpg(server.process.pid, signal.SIGINT)  # a terminal signals its whole foreground group
            status = server.wait()
        assert status == 0 or form == "mpirun"


@pytest.mark.parametrize(
    ("form", "role"),
    [
        ("serve", "coordinator"),
        *(("mpirun", role) for role in ("coordinator", "mpirun", "first shard", "last shard")),
    ],
)
def test_without_a_supervisor_killing_one_process_ends_them_all(tiny_model, form, role):
    with launch(tiny_model(), form) as server:
        server.complete("Hello")
        os.kill(find(server, role), signal.SIGKILL)
        status = server.wait()
        assert status != 0 or (form, role) == ("mpirun", "coordinator")


def test_the_port_is_free_again_at_once(tiny_model):
    with Server(tiny_model()) as first:
        first.client.models.list()  # the client keeps its connection open, so the server closes it
        first.stop()
    with Server(tiny_model(), "--port", first.port) as second:
        assert second.port == first.port
        assert f"curl {second.url}" in second.log
