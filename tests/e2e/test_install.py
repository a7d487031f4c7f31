"""`cmake --install` and the packages."""

import gzip
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from serving import TRIREME, Server

BUILD = TRIREME.parent


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after the installation, as an unpacked tarball is."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_the_installed_program_serves(prefix, tiny_model):
    program = prefix / "bin" / "trireme"
    with Server(tiny_model("grouped"), "-tp", 2, "--threads", 1, program=program, cwd=prefix) as server:
        reply = server.post("/v1/completions", {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True})
        assert reply["usage"]["completion_tokens"] == 3
        for shard in server.get("/cluster")["replicas"][0]["shards"]:
            assert Path(f"/proc/{shard['pid']}/exe").resolve() == prefix / "lib" / "trireme" / "trireme"
    plugin = "libtrireme_cuda.so"
    assert (prefix / "lib" / "trireme" / plugin).exists() == (BUILD / plugin).exists()


def test_the_manual_page_has_every_flag_of_every_command(prefix):
    page = gzip.decompress((prefix / "share/man/man1/trireme.1.gz").read_bytes()).decode().replace("\\-", "-")
    sections = {section.split()[0]: section for section in page.split("\n.SS trireme ")[1:]}
    assert list(sections) == re.findall(r"^  ([a-z-]+)", run(TRIREME, "--help"), re.MULTILINE)
    for command, section in sections.items():
        flags = re.findall(r"^  (?:\S+, )?(--[\w-]+)", run(TRIREME, command, "--help"), re.MULTILINE)
        assert flags and set(flags) <= set(re.findall(r"--[\w-]+", section))


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["se"], ["serve"]),
        (["serve", "--tensor-"], ["--tensor-parallel-size", "--tensor-split"]),
        (["serve", "--no-enable-pre"], ["--no-enable-prefix-caching"]),
        (["serve", "--device", "c"], ["cpu", "cuda"]),
        (["serve", "--device", "="], ["auto", "cpu", "cuda"]),
        (["serve", "--load_format", "=", "d"], ["dummy"]),
        (["serve", "-q", "int"], ["int8", "int4"]),
        (["pull", "--po"], []),
        (["serve", "--hostfile", ""], []),
    ],
)
def test_completion(prefix, words, offered):
    script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _trireme "$1"; echo "${COMPREPLY[@]}"'
    completion = prefix / "share/bash-completion/completions/trireme"
    assert run("bash", "-c", script, completion, prefix / "bin/trireme", *words).split() == offered


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="this is not Debian or Ubuntu")
def test_the_deb_needs_mpi_and_nothing_of_nvidia(tmp_path):
    run("cpack", "-G", "DEB", "-D", "CPACK_DEBIAN_COMPRESSION_TYPE=none", "-B", tmp_path, cwd=BUILD)
    (package,) = tmp_path.glob("trireme_*.deb")
    needs = run("dpkg-deb", "--field", package, "Depends")
    assert "openmpi-bin" in needs and "libevent" in needs
    assert not re.search("cuda|cublas|nccl|nvidia", needs)
    assert "./usr/bin/trireme -> ../lib/trireme/trireme" in run("dpkg-deb", "--contents", package)
