"""Shards die and hang, and clients notice nothing but a pause. `Server.wait` finds leftovers."""

import contextlib
import ctypes
import json
import os
import random
import shutil
import signal
import time

import psutil
import pytest

import cuda_harness
from serving import SANITIZED, TRIREME, Server, mpirun, wait_until
from traffic import traffic, wait_for_restart, wait_for_steps

ENDLESS = {"prompt": "Hello", "max_tokens": 40_000, "ignore_eos": True}


@pytest.fixture
def roomy_model(edited_model):
    return edited_model(max_position_embeddings=50_000)


def victim(replica, who):
    shards = replica["shards"]
    return psutil.Process(shards[0]["pid"]).ppid() if who == "mpirun" else shards[who]["pid"]


def kill_running_shard(server):
    """Kills a shard of the first replica once it runs something, and returns /cluster as it was."""
    cluster = wait_until(
        lambda: (now := server.get("/cluster"))["scheduler"]["running"] and now, "a request to run"
    )
    os.kill(victim(cluster["replicas"][0], -1), signal.SIGKILL)
    return cluster


@pytest.mark.parametrize("layout", [("-tp", 2), pytest.param(("-pp", 2), marks=pytest.mark.long)], ids=str)
def test_streams_outlive_each_kind_of_fault(streaming_model, layout):
    faults = [(0, signal.SIGKILL), (1, signal.SIGKILL), ("mpirun", signal.SIGKILL), (1, signal.SIGSTOP)]
    with Server(streaming_model, *layout, "--step-timeout", 2 if SANITIZED else 1) as server:
        with traffic(server):
            for who, number in faults:
                before = wait_for_steps(server)
                os.kill(victim(before["replicas"][0], who), number)
                replica = wait_for_restart(server, before)
                assert not any(
                    psutil.pid_exists(shard["pid"]) and psutil.Process(shard["pid"]).status() != "zombie"
                    for shard in before["replicas"][0]["shards"]
                )
        assert "shard 1" in replica["last_failure"] and "silent" in replica["last_failure"]
        assert replica["restarts"] == len(faults) and server.get("/cluster")["replayed_sequences"] > len(
            faults
        )
        server.wait_until_idle()


@pytest.mark.long
def test_seeded_faults_lose_nothing(tiny_model, thorough):
    draw = random.Random(50)
    with Server(tiny_model(), "-tp", 2, "--step-timeout", 1, "--kv-cache-memory-bytes", "1M") as server:
        with traffic(server):
            for index in range(50 if thorough else 12):
                # Some come before any step has completed.
                before = (
                    wait_for_steps(server, draw.randrange(1, 40))
                    if index % 8 != 7
                    else server.get("/cluster")
                )
                who = draw.choice([0, 1, "mpirun"])
                numbers = [signal.SIGKILL] * 6 + [signal.SIGTERM] * 2 + [signal.SIGSTOP] * (who != "mpirun")
                os.kill(victim(before["replicas"][0], who), draw.choice(numbers))
                wait_for_restart(server, before)
        assert server.scheduler()["preemptions"] > 0
        server.wait_until_idle()


def test_streams_move_to_the_other_replica(streaming_model):
    with Server(streaming_model, "-dp", 2) as server, traffic(server):
        before = wait_until(
            lambda: (now := wait_for_steps(server))["replicas"][1]["scheduler"]["running"] > 1 and now,
            "both to run",
        )
        # A stopped mpirun takes a while to be replaced.
        os.kill(victim(before["replicas"][1], "mpirun"), signal.SIGSTOP)
        os.kill(victim(before["replicas"][1], 0), signal.SIGKILL)
        wait_until(lambda: server.get("/cluster")["replicas"][1]["last_failure"], "the loss to be noticed")
        assert server.request("GET", "/health")[0] == 200
        wait_for_restart(server, before, 1)
        wait_until(
            lambda: server.get("/cluster")["replicas"][1]["scheduler"]["steps"], "it to get work again"
        )
        assert server.get("/cluster")["replicas"][0]["restarts"] == 0


@pytest.mark.long
def test_a_step_that_is_slow_but_moving_is_no_hang(edited_model):
    """The prompt doubles until its one step outlasts the timeout, however fast the machine is."""
    timeout, longest = 0.6, 8000
    model = edited_model(num_hidden_layers=150, max_position_embeddings=longest + 1)
    options = ["--load-format", "dummy", "--step-timeout", timeout, "--max-num-batched-tokens", longest]
    with Server(model, *options, "-pp", 2, "--no-enable-prefix-caching") as server:
        length, steps, seconds = 250, 0, 0
        while seconds < 2 * timeout:
            started = time.monotonic()
            server.complete([5] * length, max_tokens=1)
            length, steps, seconds = 2 * length, steps + 1, time.monotonic() - started
        cluster = server.get("/cluster")
        assert cluster["replicas"][0]["restarts"] == 0 and cluster["scheduler"]["steps"] == steps


@contextlib.contextmanager
def first_thread_held(pid):
    """Stops it as a debugger would, while the others run on. The process must end within the block."""
    seize, interrupt = 0x4206, 0x4207
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.ptrace(seize, pid, None, None) != 0:
        pytest.skip(f"a hung step is NOT TESTED: ptrace: {os.strerror(ctypes.get_errno())}")
    assert libc.ptrace(interrupt, pid, None, None) == 0 and os.WIFSTOPPED(os.waitpid(pid, 0)[1])
    yield
    # Its parent learns of its end only after its tracer has.
    wait_until(lambda: (ended := os.waitpid(pid, os.WNOHANG))[0] and not os.WIFSTOPPED(ended[1]), "its end")


def test_a_step_that_hangs_while_the_heartbeats_go_on_is_run_again(tiny_model):
    with Server(tiny_model(), "-tp", 2, "--step-timeout", 1.5 if SANITIZED else 1) as server:
        body = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        expected = server.post("/v1/completions", body)["choices"]
        server.wait_until_idle()
        with first_thread_held(server.shards()[1]["pid"]):
            connection = server.send("POST", "/v1/completions", body)
        with contextlib.closing(connection):
            assert json.load(connection.getresponse())["choices"] == expected
        (replica,) = server.get("/cluster")["replicas"]
        assert replica["restarts"] == 1 and "no shard has got on with a step" in replica["last_failure"]


def test_only_a_request_that_dies_twice_alone_is_failed(edited_model):
    # Reading this prompt takes far longer than the test, so it is what runs whenever the shards die.
    model = edited_model(num_hidden_layers=1 if SANITIZED else 30, max_position_embeddings=200_000)
    with Server(model, "--load-format", "dummy", "--max-num-batched-tokens", 64) as server:
        body = {"prompt": "Hello", "max_tokens": 150, "temperature": 0, "ignore_eos": True}
        expected = server.post("/v1/completions", body)["choices"]
        with contextlib.closing(server.send("POST", "/v1/completions", body | {"max_tokens": 100_000})) as _:
            wait_until(lambda: server.scheduler()["running"] == 1, "the first request to run")
            suspect = server.send("POST", "/v1/completions", {"prompt": [5] * 150_000})
            wait_until(lambda: server.scheduler()["running"] == 2, "both to run")
            bystander = server.send("POST", "/v1/completions", body)
            # The first request is read again after each death too, and must be past that before the next.
            pages = server.scheduler()["kv_pages_used"] + 30
            for _ in range(4):
                assert "has been failed" not in server.log
                wait_for_restart(server, kill_running_shard(server))
                if "has been failed" in server.log:
                    break
                wait_until(lambda: server.scheduler()["kv_pages_used"] > pages, "the long prompt to be read")
            reply = suspect.getresponse()
            assert reply.status == 500 and "twice" in reply.read().decode()
            assert server.get("/cluster")["replicas"][0]["restarts"] == 4
            assert json.load(bystander.getresponse())["choices"] == expected
        suspect.close()
        bystander.close()


def test_when_restarts_fail_clients_get_an_error_and_the_server_exits(roomy_model):
    with Server(roomy_model, "--max-restarts", 2) as server:
        with contextlib.closing(server.send("POST", "/v1/completions", ENDLESS)) as connection:
            (roomy_model / "model.safetensors").unlink()
            kill_running_shard(server)
            wait_until(lambda: server.request("GET", "/health")[0] == 503, "/health to fail")
            reply = connection.getresponse()
            assert reply.status == 503 and "safetensors" in reply.read().decode()
        assert "2 failed restarts" in server.refusal()


def test_a_restart_refuses_weights_that_have_changed(roomy_model):
    with Server(roomy_model, "--max-restarts", 1) as server:
        weights = roomy_model / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
        os.kill(server.shards()[0]["pid"], signal.SIGKILL)
        assert "another checkpoint" in server.refusal()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda_harness.needs_harness)])
def test_shards_restart_in_the_server_s_own_build_after_an_upgrade(tiny_model, tmp_path, device):
    program, plugin = tmp_path / "trireme", tmp_path / "plugin.so"
    shutil.copy(TRIREME, program)
    if device == "cuda":
        shutil.copy(cuda_harness.PLUGIN, plugin)
    options = ["--device", device, "--max-restarts", 1, *cuda_harness.SMALL_STEPS]
    with Server(tiny_model(), *options, program=program, env=cuda_harness.environment(plugin)) as server:
        expected = server.complete("Hello", max_tokens=3)[0]["token_ids"]
        for path in program, plugin:
            path.unlink(missing_ok=True)
            shutil.copy("/bin/false", path)
        before = server.get("/cluster")
        os.kill(victim(before["replicas"][0], 0), signal.SIGKILL)
        wait_for_restart(server, before)
        assert server.complete("Hello", max_tokens=3)[0]["token_ids"] == expected


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_under_the_user_s_mpirun_a_fault_ends_the_job(tiny_model, number):
    with Server(tiny_model(), "--step-timeout", 1, launcher=mpirun(2)) as server:
        os.kill(server.shards()[1]["pid"], number)
        assert server.wait() != 0


def test_sigterm_lets_streams_finish_and_refuses_new_requests(tiny_model):
    body = {"prompt": "Hello", "max_tokens": 400, "temperature": 0, "ignore_eos": True}
    with Server(tiny_model(), "-tp", 2) as server:
        expected = server.post("/v1/completions", body)["choices"]
        shard = server.shards()[1]["pid"]
        os.kill(shard, signal.SIGSTOP)
        with contextlib.closing(server.send("POST", "/v1/completions", body)) as connection:
            wait_until(lambda: server.scheduler()["running"], "the request to run")
            server.process.terminate()
            wait_until(lambda: server.request("GET", "/health")[0] == 503, "/health to fail")
            assert server.request("POST", "/v1/completions", body)[0] == 503
            os.kill(shard, signal.SIGKILL)  # recovery goes on while it drains
            assert json.load(connection.getresponse())["choices"] == expected
        assert server.wait() == 0


def test_draining_has_a_deadline(roomy_model):
    with Server(roomy_model, "--shutdown-timeout", 0.2) as server:
        with contextlib.closing(server.send("POST", "/v1/completions", ENDLESS)) as connection:
            wait_until(lambda: server.scheduler()["running"], "the request to run")
            server.process.terminate()
            assert connection.getresponse().status == 503
        assert server.wait() == 0 and "--shutdown-timeout" in server.log
