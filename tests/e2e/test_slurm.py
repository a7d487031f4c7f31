"""Jobs under a real slurmctld, on two nodes that are network namespaces. Nothing else can reach its ports."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

import golden
from hosts import Hosts
from serving import SECRET, Server, wait_until
from traffic import traffic, wait_for_restart, wait_for_steps

pytestmark = pytest.mark.skipif(not shutil.which("slurmctld"), reason="install slurm-wlm")

CONFIG = """ClusterName=trireme
SlurmctldHost={names[0]}({addresses[0]})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
TmpFS={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
NodeName={names[0]} NodeAddr={addresses[0]} CPUs=8
NodeName={names[1]} NodeAddr={addresses[1]} CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, hosts):
        self.hosts = hosts
        folder = hosts.folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "OMPI_MCA_btl": "self,vader,tcp"}
        (folder / "slurm.conf").write_text(
            CONFIG.format(folder=folder, names=hosts.names, addresses=hosts.addresses)
        )
        for name in hosts.names:
            (folder / f"spool-{name}").mkdir()
        lines = (f"{address} {name}\n" for address, name in zip(hosts.addresses, hosts.names, strict=True))
        (folder / "names").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def on(self, node):
        """A launcher with mounts of its own. `ip netns exec` would hide the cgroups from slurmd."""
        name, names = self.hosts.names[node], self.hosts.folder / "names"
        script = f'hostname {name}; mount --bind {names} /etc/hosts; exec "$@"'
        return [
            "nsenter",
            f"--net=/run/netns/{name}",
            "unshare",
            "--uts",
            "--mount",
            "sh",
            "-c",
            script,
            "sh",
        ]

    def ask(self, *command):
        env = os.environ | self.env
        return subprocess.run(
            [*self.on(0), *command], env=env, capture_output=True, text=True, timeout=60
        ).stdout

    @contextlib.contextmanager
    def daemon(self, node, *command):
        with subprocess.Popen(
            [*self.on(node), *command], env=os.environ | self.env, stderr=subprocess.DEVNULL
        ) as process:
            try:
                yield
            finally:
                process.terminate()

    def serve(self, launcher, model, *options, env=None):
        settings = {"host": self.hosts.addresses[0], "launcher": [*self.on(0), *launcher]}
        return Server(
            model, "--dtype", "float32", "--threads", 1, *options, env=self.env | (env or {}), **settings
        )

    def cancel(self, server):
        """Nothing of the job may stay behind."""
        self.ask("scancel", "--user", "root")
        server.wait()
        wait_until(lambda: not self.ask("squeue", "--noheader"), "the job to leave the queue")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("slurm"), 2).made() as hosts, contextlib.ExitStack() as stack:
        slurm = Slurm(hosts)
        stack.enter_context(slurm.daemon(0, "slurmctld", "-D", "-i"))
        wait_until(lambda: "UP" in slurm.ask("scontrol", "ping"), "the controller")
        for node, name in enumerate(hosts.names):
            stack.enter_context(slurm.daemon(node, "slurmd", "-D", "-N", name))
        wait_until(lambda: slurm.ask("sinfo", "-h", "-o", "%D %t").split() == ["2", "idle"], "both nodes")
        yield slurm


@pytest.mark.parametrize(
    "launcher",
    [
        "srun --mpi=pmix -N2 --ntasks-per-node=2",
        "salloc -N2 --ntasks-per-node=2 mpirun --allow-run-as-root --bind-to none",
    ],
    ids=["srun", "mpirun"],
)
def test_the_tasks_of_a_job_are_the_shards_of_one_server(slurm, tiny_model, launcher):
    with slurm.serve(launcher.split(), tiny_model("llama3"), "-pp", 2) as server:
        assert [shard["host"] for shard in server.shards()] == sorted(2 * slurm.hosts.names)
        golden.assert_matches_in_float32(server, "llama3")
        slurm.cancel(server)


def test_a_killed_task_ends_the_job(slurm, tiny_model):
    with slurm.serve(
        ["srun", "--mpi=pmix", "-N1", "-n2", "-w", slurm.hosts.names[0]], tiny_model()
    ) as server:
        os.kill(server.shards()[1]["pid"], signal.SIGKILL)
        assert server.wait() != 0
        assert "shard 1" in server.log


@pytest.mark.parametrize("nodes", [1, 2])
def test_one_task_on_each_node_recovers(slurm, tiny_model, nodes):
    launcher = ["srun", "--mpi=pmix", f"-N{nodes}", "--ntasks-per-node=1", "-w", slurm.hosts.names[0]]
    launcher += ["sh", "-c", 'exec "$@" --node-rank $SLURM_NODEID', "sh"]
    options = ("-tp", 2, "--nnodes", nodes, "--master-addr", slurm.hosts.names[0])
    with slurm.serve(launcher, tiny_model(), *options, env={"TRIREME_LINK_TOKEN": SECRET}) as server:
        assert {shard["host"] for shard in server.shards()} == set(slurm.hosts.names[:nodes])
        with traffic(server):
            before = wait_for_steps(server)
            os.kill(before["replicas"][0]["shards"][1]["pid"], signal.SIGKILL)
            wait_for_restart(server, before)
        slurm.cancel(server)
