"""A server on one host keeps to it: no socket beyond loopback, no files left, and the cores it was given."""

import contextlib
import ipaddress
import json
import os
import shutil
import signal
import subprocess
import warnings
from pathlib import Path

import psutil
import pytest

import golden
from hosts import Hosts
from serving import ROOT, SANITIZED, TRIREME, Command, Server, mpirun, wait_until


@pytest.fixture(params=["Open MPI", "Open MPI 5"])
def mpi(request):
    """Variables that choose an Open MPI, and leave its settings to the server. Both have one ABI."""
    env = {"OMPI_MCA_pml": None, "OMPI_MCA_btl": None, "PATH": os.environ["PATH"]}
    if request.param == "Open MPI":
        return env
    prefix = os.environ.get("TRIREME_TEST_OPEN_MPI_5")
    if not prefix:
        pytest.skip("TRIREME_TEST_OPEN_MPI_5 names no installation")
    return env | {"PATH": f"{prefix}/bin:{env['PATH']}", "LD_LIBRARY_PATH": f"{prefix}/lib"}


def open_sockets(processes):
    return [
        (process.name(), connection.laddr)
        for process in processes
        for connection in process.net_connections("inet")
        if not ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback
    ]


def shards_of(server):
    replicas = server.get("/cluster")["replicas"]
    return [psutil.Process(shard["pid"]) for replica in replicas for shard in replica["shards"]]


@pytest.mark.parametrize(
    "env", [{}, {"OMPI_MCA_btl": "^openib", "LD_PRELOAD": None if SANITIZED else "libm.so.6"}]
)
def test_nothing_listens_beyond_loopback(tiny_model, mpi, env):
    with Server(tiny_model(), "-tp", 2, "-dp", 2, env=mpi | env) as server:
        shards = shards_of(server)
        assert not open_sockets([psutil.Process(server.process.pid), *server.children(), *shards])
        assert {shard.environ().get("LD_PRELOAD") for shard in shards} == {env.get("LD_PRELOAD")}


def test_under_the_user_s_mpirun_no_rank_listens_beyond_loopback(tiny_model, mpi):
    with Server(tiny_model(), launcher=mpirun(2), env=mpi) as server:
        assert not open_sockets(shards_of(server))


def in_namespace(script):
    """A `launcher` that first runs `script` with mounts of its own."""
    launcher = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if (
        not shutil.which("unshare")
        or subprocess.run([*launcher, "mount", "-t", "tmpfs", "x", "/tmp"]).returncode
    ):
        warnings.warn("what needs a mount namespace is NOT TESTED", stacklevel=1)
        pytest.skip("mount namespaces are not allowed here")
    return [*launcher, "sh", "-ec", f'{script}; exec "$@"', "sh"]


class Scratch:
    """A /dev/shm and a temporary folder that one server has to itself."""

    def __init__(self, folder):
        self.folders = folder / "shm", folder / "tmp"
        for each in self.folders:
            each.mkdir()
        self.launcher = in_namespace(f"mount --bind {self.folders[0]} /dev/shm")
        self.env = {"TMPDIR": self.folders[1]}

    def files(self):
        return [name for folder in self.folders for name in os.listdir(folder)]


@pytest.mark.parametrize(("form", "ranks"), [("serve", 1), ("serve", 4), ("mpirun", 4)])
def test_killing_everything_at_once_leaves_no_files(tiny_model, mpi, tmp_path, form, ranks):
    scratch = Scratch(tmp_path)
    launcher = [*scratch.launcher, *(mpirun(ranks) if form == "mpirun" else [])]
    # With stages and without shared sums, ranks first meet through MPI after the files are gone.
    layout = ["-tp", 2, "-pp", 2, "--disable-custom-all-reduce"] if ranks > 1 else []
    with Server(
        tiny_model(), "--dtype", "float32", *layout, launcher=launcher, env=mpi | scratch.env
    ) as server:
        golden.assert_matches_in_float32(server, "grouped")
        for sent in signal.SIGSTOP, signal.SIGKILL:
            for process in server.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(sent)
        server.wait()
    assert not scratch.files()


@pytest.mark.parametrize("victims", ["coordinator", "mpirun", "both"])
def test_a_kill_while_mpi_starts_leaves_no_files(tiny_model, mpi, tmp_path, victims):
    """One rank never starts, so the other waits in MPI_Init with its files made."""
    scratch = Scratch(tmp_path)
    wrapper = tmp_path / "mpirun"
    wrapper.write_text(
        f'#!/bin/sh\nexec {shutil.which("mpirun", path=mpi["PATH"])} "$@" : -np 1 sleep 1000\n'
    )
    wrapper.chmod(0o755)
    env = mpi | scratch.env | {"PATH": f"{tmp_path}:{mpi['PATH']}"}
    with Command(
        "serve", tiny_model(), "--port", 0, "--device", "cpu", launcher=scratch.launcher, env=env
    ) as command:
        wait_until(lambda: any(scratch.folders[0].rglob("*_segment.*")), "the rank's shared memory")
        (launcher,) = command.children()
        sleepers = [child for child in launcher.children() if child.name() == "sleep"]
        chosen = {"coordinator": [command.process], "mpirun": [launcher], "both": [launcher, command.process]}
        for process in [*chosen[victims], *sleepers]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        command.wait()
    assert not scratch.files()


def test_an_orderly_end_has_no_complaint_about_the_missing_files(tiny_model, mpi, tmp_path):
    with Server(tiny_model(), "-tp", 2, env=mpi | {"TMPDIR": tmp_path}) as server:
        server.complete("Hello")
        server.stop()
    assert all(" INFO " in line or line.startswith(" ") for line in server.log.splitlines() if line), (
        server.log
    )
    assert not os.listdir(tmp_path)


needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@needs_two_cores
@pytest.mark.parametrize(
    "options", [[], ["--bind-to", "core"], ["--map-by", "core"], ["--map-by", "slot:PE=1"]]
)
def test_only_a_binding_that_nobody_asked_for_is_undone(tiny_model, mpi, options):
    launcher = ["mpirun", "--allow-run-as-root", *options, "-np", "1"]
    with Server(tiny_model(), launcher=launcher, env=mpi) as server:
        (shard,) = shards_of(server)
        assert (set(shard.cpu_affinity()) == os.sched_getaffinity(0)) == (not options)


@needs_two_cores
@pytest.mark.parametrize("mpi", ["Open MPI 5"], indirect=True)
@pytest.mark.parametrize(
    ("options", "beside_mpirun"),
    [
        ([], True),
        (["--map-by", "core"], True),
        (["--prtemca", "rmaps_default_mapping_policy", "core"], False),
    ],
)
def test_a_binding_is_kept_on_another_host(tiny_model, mpi, tmp_path, options, beside_mpirun):
    with Hosts(tmp_path, 1).made() as hosts:
        names = ["localhost"] * beside_mpirun + hosts.addresses
        launcher = [
            "mpirun",
            "--allow-run-as-root",
            *options,
            "-np",
            str(len(names)),
            "--host",
            ",".join(names),
        ]
        env = mpi | hosts.env | {"OMPI_MCA_btl_tcp_if_include": f"{hosts.network}.0/24"}
        front = "127.0.0.1" if beside_mpirun else hosts.addresses[0]
        with Server(tiny_model(), "-tp", len(names), host=front, launcher=launcher, env=env) as server:
            assert server.shards()[-1]["host"] == hosts.names[0]
            for shard in shards_of(server):
                assert (set(shard.cpu_affinity()) == os.sched_getaffinity(0)) == (not options)


@needs_two_cores
@pytest.mark.parametrize(
    ("controllers", "mounted_group"),
    [("cpu", "/"), ("cpu,cpuacct", "/"), ("cpuacct,cpu", "/pod a"), ("", "/pod a")],
)
def test_a_quota_is_found_wherever_its_controller_is_mounted(tmp_path, controllers, mounted_group):
    """The quota of one core is on the group above the process's own. No controllers means cgroup v2."""
    mount = tmp_path / "control groups"
    limited = mount / Path("/pod a/job").relative_to(mounted_group)
    (limited / "task").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(
        f"4:cpuset:/other\n3:cpuacct:/\n{1 if controllers else 0}:{controllers}:/pod a/job/task\n"
    )
    root, point = (str(path).replace(" ", r"\040") for path in (mounted_group, mount))
    kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw"
    (tmp_path / "mountinfo").write_text(f"37 36 0:33 {root} {point} rw,relatime shared:9 - {kind}\n")
    launcher = in_namespace(
        ";".join(f"mount --bind {tmp_path}/{name} /proc/$$/{name}" for name in ("cgroup", "mountinfo"))
    )

    def flops():
        model = ROOT / "docs/configs/llama-3.1-70b"
        plan = Command("plan", model, "--device", "cpu", "--device-memory", "1T", "--json", launcher=launcher)
        return json.loads(plan.result())["devices"][0]["flops"]

    free = flops()
    quota = (
        {"cpu.cfs_quota_us": "50000", "cpu.cfs_period_us": "50000"}
        if controllers
        else {"cpu.max": "50000 50000"}
    )
    for name, text in quota.items():
        (limited / name).write_text(f"{text}\n")
    assert flops() == pytest.approx(free / len(os.sched_getaffinity(0)))


def test_mpi_s_libraries_get_the_c_library_s_regular_expressions():
    """Oniguruma has a regcomp too, and the first library that has a name supplies it to all."""
    loaded = [line.split()[0] for line in subprocess.check_output(["ldd", TRIREME], text=True).splitlines()]
    assert loaded.index("libc.so.6") < loaded.index("libonig.so.5")
