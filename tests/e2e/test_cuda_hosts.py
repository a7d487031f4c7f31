"""The CUDA back end over two hosts that are network namespaces, each with the harness's GPUs."""

import pytest

import cuda_harness
from cuda_harness import events, serve
from hosts import Hosts
from serving import Command, Server
from test_cuda import assert_matches_cpu
from test_cuda_cluster import FEW_ROWS, PROMPTS

pytestmark = cuda_harness.needs_harness


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts"), 2).made() as made:
        yield made


@pytest.fixture(scope="module")
def cpu(tiny_model):
    with Server(tiny_model("llama3"), "--dtype", "float32") as server:
        yield server


def layout(server):
    (replica,) = server.get("/cluster")["replicas"]
    return replica["tensor_parallel_size"], replica["pipeline_parallel_size"]


@pytest.mark.parametrize(
    ("slots", "flags", "expected"), [((2, 2), (), (2, 2)), ((2, 1), (), (1, 3)), ((1, 1), ("-pp", 1), (2, 1))]
)
def test_stages_follow_the_hosts_unless_a_flag_says_otherwise(hosts, tiny_model, cpu, slots, flags, expected):
    """In the last case a graph sums across hosts, where the harness allows no registered buffers."""
    options = ("--hostfile", hosts.hostfile(*slots), "--dtype", "float32", *FEW_ROWS, *flags)
    with serve(tiny_model("llama3"), *options, env=hosts.env) as server:
        assert layout(server) == expected
        assert ("so the layout is -tp {} -pp {}".format(*expected) in server.log) == (not flags)
        assert_matches_cpu(server, cpu, "float32", PROMPTS[:2])
        assert ("a captured collective" in events(server.log)) == (expected[0] > 1)


def test_hosts_without_gpus_stay_one_stage_and_get_the_library_path(hosts, tiny_model):
    variables = hosts.env | {"LD_LIBRARY_PATH": "/opt/libraries"}
    with serve(
        tiny_model("llama3"), "--hostfile", hosts.hostfile(1, 1), env=variables, on_gpus=False, devices=0
    ) as server:
        assert layout(server) == (2, 1)
        pids = [shard["pid"] for shard in server.shards()]
        paths = [each.environ().get("LD_LIBRARY_PATH", "") for each in server.processes() if each.pid in pids]
        assert ["/opt/libraries" in path.split(":") for path in paths] == [True, True]


def test_too_many_shards_for_one_stage_are_refused_where_there_are_no_gpus(hosts, tiny_model):
    variables = hosts.env | cuda_harness.environment(devices=0)
    command = Command(
        "serve", tiny_model("llama3"), "--port", 0, "--hostfile", hosts.hostfile(3, 3), env=variables
    )
    assert "6 shards are too many" in command.refusal()
