"""Large downloads: several connections, outages, disk space, and hosts that share a cache."""

import contextlib
import json
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest

from mock_hub import REPOSITORY, MockHub, hub_environment
from serving import DEADLINE_SECONDS, Command, wait_until

MIB = 2**20
CONNECTIONS = 8
# Twelve pieces. Zeros at a piece's end and a whole piece of them look like holes to a later run.
WEIGHTS = random.Random(0).randbytes(9 * MIB - 99) + bytes(MIB + 99) + random.Random(1).randbytes(MIB + 7)


def model(weights):
    index = {"weight_map": {f"tensor{number}": name for number, name in enumerate([*weights, *weights])}}
    return {"config.json": b"{}", "model.safetensors.index.json": json.dumps(index).encode()} | weights


FILES = model({"a.safetensors": WEIGHTS})


@pytest.fixture
def hub():
    with contextlib.closing(MockHub()) as mock:
        mock.publish(FILES)
        yield mock


@pytest.fixture
def blobs(tmp_path):
    return tmp_path / "hub/models--owner--model/blobs"


@pytest.fixture
def pull(hub, tmp_path, blobs):
    """On another `host`, the model's folder is the same but the locks are not, as on NFS with local locks."""

    def start(host="", **variables):
        if host:
            blobs.mkdir(parents=True, exist_ok=True)
            (tmp_path / host / "hub").mkdir(parents=True)
            (tmp_path / host / "hub" / blobs.parent.name).symlink_to(blobs.parent)
        env = hub_environment(hub, tmp_path / host) | {"HF_HUB_DOWNLOAD_TIMEOUT": DEADLINE_SECONDS}
        return runs.enter_context(Command("pull", REPOSITORY, env=env | variables))

    with contextlib.ExitStack() as runs:
        yield start


def assert_complete(run, files=FILES):
    snapshot = Path(run.result())
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == files
    assert not list(snapshot.parents[1].glob("blobs/*.*"))


def drop(share):
    return lambda handler, data: handler.send_file(data, share=share)


def limit_rate(handler, _):
    handler.reply(429, headers={"Retry-After": 1})


def stall_every_connection(hub, afterwards=b""):
    """Each connection stops halfway through its first piece. The event sends `afterwards`, and ends it."""
    release = threading.Event()

    def stall(handler, data):
        handler.send_file(data, share=0.5)
        release.wait(DEADLINE_SECONDS)
        with contextlib.suppress(ConnectionError):
            handler.wfile.write(afterwards)

    hub.faults = [stall] * CONNECTIONS
    return release


def wait_for_half_pieces(blobs):
    halves = [slice(piece * MIB, piece * MIB + MIB // 2) for piece in range(CONNECTIONS)]

    def have_come():
        with contextlib.suppress(FileNotFoundError):
            written = b"".join(draft.read_bytes() for draft in blobs.glob("*.incomplete"))
            return all(written[half] == WEIGHTS[half] for half in halves)

    wait_until(have_come, "half of a piece on each connection")


def bytes_requested(hub):
    ranges = [each.removeprefix("bytes=").split("-") for each in hub.downloads()]
    return sum(int(last or len(WEIGHTS) - 1) + 1 - int(first) for first, last in ranges)


@pytest.mark.parametrize("connections", [None, 3])
def test_the_connections_are_shared_among_all_files(hub, pull, connections):
    files = model({f"{name}.safetensors": WEIGHTS[name : 3 * MIB] for name in range(6)})
    files["5.safetensors"] = files["4.safetensors"]
    hub.publish(files)
    expected = connections or CONNECTIONS
    release = stall_every_connection(hub)
    run = pull(TRIREME_DOWNLOAD_CONNECTIONS=connections)
    wait_until(lambda: len(hub.downloads()) >= expected and run.log.count("downloading") >= 6, "all to begin")
    time.sleep(0.1)  # for a connection too many
    assert len(hub.downloads()) == expected
    release.set()
    assert_complete(run, files)


def test_a_download_survives_dropped_connections_rate_limits_and_a_kill(hub, pull, blobs):
    release = stall_every_connection(hub)
    killed = pull()
    wait_for_half_pieces(blobs)
    killed.kill()
    release.set()

    hub.requests.clear()
    hub.faults = [drop(0.3), limit_rate, drop(0), drop(0.99)] * 3
    run = pull()
    assert_complete(run)
    assert "resuming a.safetensors at 4.0 MiB" in run.log and not hub.faults
    firsts = [int(each.removeprefix("bytes=").split("-")[0]) for each in hub.downloads()]
    assert all(first % MIB >= MIB // 2 - 2 for first in firsts if first < CONNECTIONS * MIB)


def test_a_file_of_zeros_and_data_is_resumed_at_any_point(hub, pull, blobs):
    def refuse(handler, _):
        wait_until(lambda: any(each.stat().st_size for each in blobs.glob("*.incomplete")), "a first byte")
        handler.reply(403)

    for seed in range(4):
        chance = random.Random(seed)
        hub.faults = [drop(chance.random()) for _ in range(4)] + [refuse] * 99
        assert "403" in pull().refusal()
    hub.faults = []
    run = pull()
    assert_complete(run)
    assert "resuming" in run.log and "damaged" not in run.log


def test_an_outage_is_outlasted(hub, pull, blobs, thorough):
    release = stall_every_connection(hub)
    run = pull()
    wait_for_half_pieces(blobs)
    hub.close()
    release.set()
    if thorough:
        time.sleep(65)
    wait_until(lambda: run.log.count("trying again in 2 s") == CONNECTIONS, "a fourth failure of each")
    hub.reopen()
    assert_complete(run)


def test_a_mirror_that_knows_no_ranges_sends_the_file_on_one_connection(hub, pull):
    hub.faults = [lambda handler, data: handler.reply(200, data)] * 99
    assert_complete(pull())
    assert len(hub.downloads()) <= CONNECTIONS


def test_space_is_checked_for_the_whole_model_first(hub, pull, tmp_path):
    weights = {f"{name}.safetensors": b"%d" % name for name in range(20)}
    hub.publish(model(weights))
    hub.listing_changes = {name: {"size": shutil.disk_usage(tmp_path).total // 19} for name in weights}
    message = pull().refusal()
    assert f"{REPOSITORY} needs" in message and "make room" in message
    assert not hub.downloads()


def test_huggingface_hub_is_not_misled_by_an_unfinished_file(hub, pull, blobs, tmp_path):
    release = stall_every_connection(hub)
    killed = pull()
    wait_for_half_pieces(blobs)
    killed.kill()
    release.set()
    path = huggingface_hub.hf_hub_download(
        REPOSITORY, "a.safetensors", cache_dir=tmp_path / "hub", endpoint=hub.url, token=False
    )
    assert Path(path).read_bytes() == WEIGHTS


def test_hosts_without_common_locks_share_one_download(hub, pull):
    hub.bytes_per_second = 8 * MIB
    for run in [pull(host) for host in "abcd"]:
        run.result()
    assert_complete(run)
    assert bytes_requested(hub) == len(WEIGHTS)


def test_a_silent_host_loses_its_file_and_cannot_spoil_it_afterwards(hub, pull, blobs):
    release = stall_every_connection(hub, afterwards=b"garbage" * 9999)
    silent = pull("a")
    wait_for_half_pieces(blobs)
    other = pull("b")
    wait_until(lambda: "waiting for another process" in other.log, "the other host to find the file")

    silent.process.send_signal(signal.SIGSTOP)
    time.sleep(1)  # after so long, a writer asks whether the file is still its own
    assert len(hub.downloads()) == CONNECTIONS
    (draft,) = blobs.glob("*.incomplete")
    os.utime(draft, (0, time.time() - 35))
    assert_complete(other)
    assert "resuming" in other.log

    release.set()
    silent.process.send_signal(signal.SIGCONT)
    assert_complete(silent)
