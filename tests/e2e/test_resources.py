"""A shard holds only its share of the weights, and an idle server sleeps."""

import json
import math
import re
import time
from pathlib import Path

import pytest

import tiny_models
from checkpoints import encode, header, uniform
from serving import Command, Server, mpirun
from tiny_tokenizer import write_tokenizer

pytestmark = pytest.mark.resources


@pytest.fixture
def large_weights(tmp_path):
    """A model.safetensors of over 2 GB, in a whole model folder. Its values repeat, to be quick to write."""
    config = tiny_models.llama_config(2048, 32, 5632, 32000, num_key_value_heads=4, num_hidden_layers=22)
    (tmp_path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    write_tokenizer(tmp_path)
    shapes = tiny_models.tensor_shapes(config)
    size = 2 * sum(map(math.prod, shapes.values()))
    block = encode(uniform("block", (1_000_003,), -0.05, 0.05), "BF16")
    path = tmp_path / "model.safetensors"
    with path.open("wb") as file:
        file.write(header(shapes, "BF16"))
        for written in range(0, size, len(block)):
            file.write(block[: size - written])
    yield path
    path.unlink()


def peak_memory(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1])


def test_no_shard_ever_holds_much_more_than_its_quarter(large_weights):
    size = large_weights.stat().st_size
    assert size > 2**31
    # A small pool, so that pages which were never touched cannot hide anything.
    with Server(large_weights.parent, "-tp", 4, "--kv-cache-memory-bytes", 2**22) as server:
        (choice,) = server.complete(list(range(40)), max_tokens=2)
        assert len(choice["token_ids"]) == 2
        shards = server.shards()
        assert sum(shard["weight_bytes"] for shard in shards) > 0.99 * size
        for shard in shards:
            peak = peak_memory(shard["pid"])
            print(f"shard {shard['rank']}: peak {peak / 2**20:.0f} MiB, {peak / size:.1%} of the weights")
            assert peak <= 0.35 * size + shard["kv_bytes"]
        assert peak_memory(server.process.pid) < 0.05 * size


def cpu_seconds(processes):
    """From each process's CPU clock, as clock_getcpuclockid numbers it. /proc counts only in hundredths."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


@pytest.mark.parametrize("launcher", [(), mpirun(3)], ids=["serve", "mpirun"])
def test_an_idle_server_uses_under_one_percent_of_a_core(tiny_model, launcher):
    seconds = 1.5
    with Server(tiny_model(), "-tp", 3, "--threads", 2, launcher=launcher) as server:
        answer = server.complete("Hello")
        processes = server.processes()
        time.sleep(0.5)  # threads spin for a moment after a step, in case another follows
        before = cpu_seconds(processes)
        time.sleep(seconds)
        used = cpu_seconds(processes) - before
        print(f"{len(processes)} idle processes used {used:.4f} s of CPU in {seconds} s")
        assert used < 0.01 * seconds
        assert server.complete("Hello") == answer


def test_when_one_rank_runs_out_of_memory_all_end_with_its_reason(edited_model):
    model = edited_model(hidden_size=2048, intermediate_size=16384, num_hidden_layers=4)  # 400 MB a shard
    limit_rank_1 = 'if [ "$OMPI_COMM_WORLD_RANK" = 1 ]; then ulimit -d 250000; fi; exec "$@"'
    launcher = [*mpirun(2), "sh", "-c", limit_rank_1, "sh"]
    options = ["--load-format", "dummy", "--port", 0, "--device", "cpu", "--threads", 1]
    message = Command("serve", model, *options, launcher=launcher).refusal()
    assert "shard 1" in message and "memory" in message
