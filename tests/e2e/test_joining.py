"""A coordinator by itself, and groups of shards that join and leave it."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import struct

import pytest

from serving import SANITIZED, SECRET, TRIREME, Command, Coordinator, mpirun, wait_until
from traffic import traffic, wait_for_steps

BODY = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def coordinator(tiny_model):
    """One that has a replica already, and so has settled its terms."""
    with Coordinator(tiny_model()) as running, running.group(1) as group:
        running.wait_for_replicas(1)
        yield running
        assert running.post("/v1/completions", BODY)["choices"]
        running.stop()
        assert group.wait() == 0


def test_requests_wait_for_a_group_and_move_between_groups(streaming_model):
    with Coordinator(streaming_model, "--deterministic") as server:
        assert server.request("GET", "/health")[0] == 503 and server.get("/cluster")["replicas"] == []
        with (
            contextlib.closing(server.send("POST", "/v1/completions", BODY)) as held,
            server.group(2) as first,
        ):
            assert json.load(held.getresponse())["usage"]["completion_tokens"] == 8
            with traffic(server), server.group(1, model=streaming_model) as second:
                server.wait_for_replicas(2)
                assert not any(SECRET in word for process in second.processes() for word in process.cmdline())
                first.process.terminate()
                first.wait()
                assert len(server.wait_for_replicas(1)[0]["shards"]) == 1
                os.kill(wait_for_steps(server)["replicas"][0]["shards"][0]["pid"], signal.SIGKILL)
                assert second.wait() != 0
                wait_until(lambda: server.request("GET", "/health")[0] == 503, "/health to fail")
                third = server.group(3)
        with third:
            server.stop()
            assert third.wait() == 0


def test_a_coordinator_that_no_group_joins_gives_up(tiny_model):
    with Coordinator(tiny_model(), "--group-timeout", 2 if SANITIZED else 0.7) as server:
        status, text = server.request("POST", "/v1/completions", BODY)
        assert status == 503 and "--group-timeout" in text
        assert "--group-timeout" in server.refusal()


def test_shards_wait_for_their_coordinator_and_end_with_it(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {"TRIREME_LINK_TOKEN": SECRET}
    assert (
        address
        in Command(
            "shard", "--coordinator", address, "--connect-timeout", 0.3, env=env, launcher=mpirun(1)
        ).refusal()
    )
    with Command("shard", "--coordinator", address, env=env, launcher=mpirun(2)) as group:
        wait_until(lambda: "cannot reach" in group.log, "the shards to try")
        with Coordinator(tiny_model(), listen=address) as server:
            server.wait_for_replicas(1)
            server.process.kill()
            server.wait()
        assert "link" in group.refusal()


def test_tcp_needs_the_secret(tiny_model):
    unset = {"TRIREME_LINK_TOKEN": None}
    for arguments in (["coordinator", tiny_model(), "--link-listen"], ["shard", "--coordinator"]):
        assert "TRIREME_LINK_TOKEN" in Command(*arguments, "127.0.0.1:0", env=unset).refusal()


def test_a_wrong_secret_is_refused(coordinator):
    assert "TRIREME_LINK_TOKEN" in coordinator.group(1, env={"TRIREME_LINK_TOKEN": "guess"}).refusal()
    assert len(coordinator.get("/cluster")["replicas"]) == 1


@pytest.mark.parametrize(
    "sent", [b"GET / HTTP/1.1\r\n" * 100, struct.pack("<II", 2**30, 2) + bytes(500)], ids=["http", "huge"]
)
def test_what_is_no_shard_is_sent_away(coordinator, sent):
    host, port = coordinator.link.split(":")
    with (
        socket.create_connection((host, int(port)), timeout=60) as connection,
        contextlib.suppress(ConnectionError),
    ):
        connection.sendall(sent)
        while connection.recv(4096):
            pass
    assert len(coordinator.get("/cluster")["replicas"]) == 1


def test_another_build_is_refused(coordinator, tmp_path):
    build = re.search(r"build (\w+)", Command("--version").result())[1].encode()
    other = tmp_path / "trireme"
    other.write_bytes(TRIREME.read_bytes().replace(build, b"0" * len(build)))
    other.chmod(0o755)
    message = coordinator.group(1, program=other).refusal()
    assert "0" * len(build) in message and build.decode() in message


@pytest.fixture
def other_weights(edited_model, tiny_model):
    model = edited_model()
    shutil.copy(tiny_model() / "config.json", model)
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    return model


def test_another_checkpoint_is_refused(coordinator, other_weights, tiny_model):
    assert "another checkpoint" in coordinator.group(1, model=other_weights).refusal()

    first = [*mpirun(1), TRIREME, "shard", tiny_model(), "--coordinator", coordinator.link, ":", "-np", "1"]
    assert re.search(
        "shard 1 on .* another checkpoint",
        coordinator.group(0, model=other_weights, launcher=first).refusal(),
    )

    (other_weights / "config.json").write_text("{}")
    assert "config.json" in coordinator.group(1, model=other_weights).refusal()


def test_a_group_that_does_not_fit_the_layout_is_refused(tiny_model):
    with Coordinator(tiny_model(), "-pp", 2) as server:
        assert "2 stages" in server.group(1).refusal()


def test_the_start_has_a_deadline_that_names_the_late_shard(tiny_model, tmp_path):
    with (
        Coordinator(tiny_model(), "--group-timeout", 3 if SANITIZED else 2) as server,
        socket.create_server(("127.0.0.1", 0)) as mute,
    ):
        # Shard 1 asks a hub that never answers.
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{mute.getsockname()[1]}",
            "HF_HUB_CACHE": tmp_path,
            "no_proxy": "*",
        }
        env |= {"HF_HUB_OFFLINE": None, "HF_HOME": tmp_path, "HF_TOKEN": None, "HF_HUB_ETAG_TIMEOUT": 1000}
        first = [*mpirun(1), TRIREME, "shard", "--coordinator", server.link, ":", "-np", "1"]
        with server.group(0, model="owner/model", launcher=first, env=env) as group:
            assert group.wait() != 0
        assert f"shard 1 on {socket.gethostname()} is still opening the checkpoint" in server.log
        assert "--group-timeout" in server.refusal()
