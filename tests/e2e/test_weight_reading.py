"""How shards read their weights, seen through a preloaded library that takes the place of pread."""

import os
import subprocess

import pytest

import golden
from lora_models import write_base
from serving import Server
from test_lora import FLOAT32, SMALL
from test_saved_folders import refusal

SHIM = r"""
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static atomic_int arrivals;

/* Headers, vectors and group indexes are left alone. */
static int reads_matrix(int file, size_t bytes, off_t offset)
{
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return bytes >= 4096 && offset > 8 && readlink(link, path, sizeof path - 1) > 0 &&
           strstr(path, ".safetensors");
}

/* The first read of a matrix does not end until a second has begun. Only a failing test waits for long. */
static void wait_for_company(void)
{
    if (arrivals++ > 0)
        return;
    for (int waited = 0; arrivals < 2 && waited < 10000; waited++)
        usleep(1000);
    fprintf(stderr, arrivals < 2 ? "shim: a read was alone\n" : "shim: two reads were in flight\n");
}

ssize_t pread(int file, void *out, size_t bytes, off_t offset)
{
    const char *act = reads_matrix(file, bytes, offset) ? getenv("SHIM_ACT") : "";
    if (strcmp(act, "wait") == 0)
        wait_for_company();
    if (strcmp(act, "write") == 0)
        futimens(file, NULL);
    ssize_t count = syscall(SYS_pread64, file, out, bytes, offset);
    if (strcmp(act, "damage") == 0 && strcmp(getenv("OMPI_COMM_WORLD_RANK"), "1") == 0)
        *(char *)out ^= 1;
    return count;
}

ssize_t pread64(int file, void *out, size_t bytes, off_t offset) __attribute__((alias("pread")));
"""


@pytest.fixture(scope="module")
def preload(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=SHIM.encode(), check=True)
    sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    return {"LD_PRELOAD": library, "ASAN_OPTIONS": sanitizer}


@pytest.mark.parametrize(("name", "answers"), [("grouped", "grouped"), ("gptq", "quantized-gptq")])
def test_several_tensors_are_read_at_once(preload, tmp_path, name, answers):
    with Server(
        write_base(tmp_path, name), *FLOAT32, *SMALL, "-tp", 1, env=preload | {"SHIM_ACT": "wait"}
    ) as server:
        assert "shim: two reads were in flight" in server.log
        golden.assert_matches_in_float32(server, answers, longest_prompt=17)


def test_a_file_that_is_written_while_it_loads_stops_the_start(preload, tmp_path):
    weights = write_base(tmp_path, "grouped") / "model.safetensors"
    os.utime(weights, (0, 0))
    assert f"{weights} changed while it was being loaded" in refusal(
        tmp_path, env=preload | {"SHIM_ACT": "write"}
    )


@pytest.mark.parametrize(("layout", "named"), [("-tp", "shard 1 has"), ("-pp", "the last stage has")])
def test_shards_that_read_the_same_weights_differently_stop_the_start(preload, tiny_model, layout, named):
    """Two shards share a KV head, and two stages the tied embedding, even on different hosts."""
    message = refusal(tiny_model(), layout, 2, env=preload | {"SHIM_ACT": "damage"})
    assert f"{named} another checkpoint" in message
