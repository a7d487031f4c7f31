"""Hosts on one machine: network namespaces on a bridge, each with a name of its own, and an agent for ssh."""

import contextlib
import os
import subprocess
import warnings

import pytest

# Like ssh, it passes on none of the caller's environment, but the mark by which tests find processes.
AGENT = """#!/bin/sh
host={prefix}-${{1##*.}}
shift
exec ip netns exec "$host" unshare --uts env -i PATH="$PATH" HOME={folder}/"$host" \\
    TRIREME_TEST_RUN="$TRIREME_TEST_RUN" sh -c "hostname $host; $*"
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Hosts:
    """Host 0 is this machine's end of the bridge; `names` and `addresses` list the others."""

    def __init__(self, folder, count):
        self.folder = folder
        self.prefix = f"tri{os.getpid()}"
        self.network = f"10.{200 + os.getpid() // 256 % 32}.{os.getpid() % 256}"
        self.gateway = f"{self.network}.254"
        self.names = [f"{self.prefix}-{i + 1}" for i in range(count)]
        self.addresses = [f"{self.network}.{i + 1}" for i in range(count)]
        agent = folder / "agent"
        agent.write_text(AGENT.format(prefix=self.prefix, folder=folder))
        agent.chmod(0o755)
        subnet = f"{self.network}.0/24"
        self.env = {
            "OMPI_MCA_plm_rsh_agent": agent,
            "OMPI_MCA_plm_rsh_no_tree_spawn": 1,
            "OMPI_MCA_oob_tcp_if_include": subnet,
            "PRTE_MCA_plm_ssh_agent": agent,
            "PRTE_MCA_plm_ssh_no_tree_spawn": 1,
            "PRTE_MCA_prte_if_include": subnet,
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader,tcp",
        }

    @contextlib.contextmanager
    def made(self):
        with contextlib.ExitStack() as undo:
            try:
                ip("netns", "add", self.prefix)
                ip("netns", "delete", self.prefix)
                ip("link", "add", self.prefix, "type", "bridge")
            except (OSError, subprocess.CalledProcessError) as error:
                reason = f"several hosts are NOT TESTED: network namespaces need root and iproute2 ({error})"
                warnings.warn(reason, stacklevel=1)
                pytest.skip(reason)
            undo.callback(ip, "link", "delete", self.prefix)
            ip("address", "add", f"{self.gateway}/24", "dev", self.prefix)
            ip("link", "set", self.prefix, "up")
            for name, address in zip(self.names, self.addresses, strict=True):
                (self.folder / name).mkdir()
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
                ip("link", "add", name, "type", "veth", "peer", "name", "wire", "netns", name)
                undo.callback(ip, "link", "delete", name)
                ip("link", "set", name, "master", self.prefix, "up")
                ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
                ip("-n", name, "link", "set", "wire", "up")
                ip("-n", name, "link", "set", "lo", "up")
            yield self

    def hostfile(self, *slots):
        path = self.folder / "hosts"
        path.write_text(
            "".join(f"{address} slots={n}\n" for address, n in zip(self.addresses, slots, strict=True) if n)
        )
        return path

    @contextlib.contextmanager
    def cut(self, index):
        """Packets vanish, as when a switch fails: neither side is told."""
        ip("link", "set", self.names[index], "nomaster")
        try:
            yield
        finally:
            ip("link", "set", self.names[index], "master", self.prefix)
