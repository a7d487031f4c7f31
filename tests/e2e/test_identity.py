"""Weights are known by all of their content: alike on every layout, and never mistaken for others."""

import json
import math
import os
import re
import shutil
import signal
import struct

import pytest

import golden
import image_models
import pooling_models
import tiny_models
from lora_models import PROMPTS, write_adapter, write_base
from serving import TRIREME, Coordinator, Server, mpirun, wait_until
from test_lora import SMALL, Adapted

EMBEDDING = "model.embed_tokens.weight"


def tensor_spans(path):
    """For each tensor of a safetensors file, where its bytes begin and end, and its shape."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    return {
        name: (*(start + offset for offset in entry["data_offsets"]), entry["shape"])
        for name, entry in entries.items()
    }


def flip_bit(path, name):
    """Changes the last bit of one value, a third of the way through a tensor, and leaves the file's
    modification time as it was. Flipping it again restores the file."""
    begin, end, shape = tensor_spans(path)[name]
    count = math.prod(shape)
    place = begin + count // 3 * ((end - begin) // count)
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def identity(folder, options=""):
    with Server(folder, *SMALL, *options.split()) as server:
        return server.get("/cluster")["model"]["weights"]


def write_any(folder, name):
    return image_models.write_model(folder) if name == "tower" else write_base(folder, name)


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        # Four shards share three KV heads, and the two stages cut a tied embedding at different rows.
        ("grouped", ["-tp 4 -q int4", "-tp 2 -pp 2 --tensor-split 1,3,3,1 --dtype float32"]),
        ("gpt2", ["-tp 2 --tensor-split 1,3"]),
        ("gemma2", ["-tp 2 -pp 2"]),
        ("awq", ["-tp 5"]),
        ("gptq-experts", ["-tp 3"]),
        ("w4a16-act-order", ["-tp 7"]),
        ("fp8-tensor", ["-tp 3"]),
        ("fp8-block", ["-tp 3"]),
        ("tower", ["-tp 2 -pp 2"]),
        ("xlm-roberta-dense", ["-tp 2 -pp 2"]),
        ("bert-pairs", ["-tp 3"]),
    ],
)
def test_the_identity_is_alike_on_every_layout(tmp_path, name, layouts):
    folder = write_any(tmp_path, name)
    alone = identity(folder, "-tp 1")
    assert re.fullmatch("[0-9a-f]{16}", alone) and int(alone, 16)
    assert [identity(folder, layout) for layout in layouts] == [alone] * len(layouts)


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("grouped", ["1.self_attn.v_proj", "0.mlp.down_proj", "model.norm"]),
        ("gptq-experts", ["2.w2.qweight", "k_proj.scales", "o_proj.qzeros"]),
        ("tower", ["vision_model.*fc1.weight", "connector"]),
        ("xlm-roberta-dense", ["residual.weight"]),
        ("roberta", ["classifier.dense.weight"]),
    ],
)
def test_one_bit_anywhere_changes_the_identity(tmp_path, name, patterns):
    folder = write_any(tmp_path, name)
    tensors = [
        (path, tensor) for path in sorted(folder.rglob("*.safetensors")) for tensor in tensor_spans(path)
    ]
    seen = [identity(folder, "-tp 2")]
    for pattern in patterns:
        flip_bit(*next(each for each in tensors if re.search(pattern, each[1])))
        seen.append(identity(folder, "-tp 2"))
    assert len(set(seen)) == len(seen)


def test_how_tensors_are_spread_over_files_does_not_count(tmp_path):
    recipe = tiny_models.RECIPES["llama3"]
    one_file = tiny_models.Recipe(recipe.config, recipe.dtype)
    write = tiny_models.write_model
    assert identity(write(tmp_path / "three", recipe)) == identity(write(tmp_path / "one", one_file))


def test_shards_do_not_restart_on_weights_that_differ_in_one_bit(edited_model):
    folder = edited_model()
    with Server(folder, "-tp", 2, "--max-restarts", 1) as server:
        flip_bit(folder / "model.safetensors", EMBEDDING)
        os.kill(server.shards()[0]["pid"], signal.SIGKILL)
        wait_for_end_or_restart(server)
        assert "another checkpoint" in server.refusal()


def wait_for_end_or_restart(server):
    wait_until(lambda: "another checkpoint" in server.log or "is ready again" in server.log, "a verdict")
    assert "another checkpoint" in server.log


def test_a_group_with_one_other_bit_does_not_join(tiny_model, tmp_path):
    other = shutil.copytree(tiny_model(), tmp_path / "other")
    with Coordinator(tiny_model()) as server, server.group(1) as first:
        server.wait_for_replicas(1)

        def refusal(group):
            with group:
                wait_until(lambda: " ERROR " in group.log or ready_replicas(server) > 1, "a verdict")
                assert ready_replicas(server) == 1
                return group.refusal()

        flip_bit(other / "model.safetensors", EMBEDDING)
        assert "another checkpoint" in refusal(server.group(2, model=other))
        # The second shard of this group has the other file, though the bit is not in its slice.
        one_shard = [
            *mpirun(1),
            TRIREME,
            "shard",
            tiny_model(),
            "--coordinator",
            server.link,
            ":",
            "-np",
            "1",
        ]
        assert re.search("shard 1 .* another checkpoint", refusal(server.group(0, other, launcher=one_shard)))
        server.stop()
        assert first.wait() == 0


def ready_replicas(server):
    return sum(replica["state"] == "ready" for replica in server.get("/cluster")["replicas"])


def test_one_bit_changes_an_adapter_s_identity(tiny_model, tmp_path):
    for name in "first", "copy", "other":
        write_adapter(tmp_path / name, "plain")
    path = tmp_path / "other/adapter_model.safetensors"
    flip_bit(path, next(iter(tensor_spans(path))))
    modules = [f"{name}={tmp_path / name}" for name in ("first", "copy", "other")]
    with Server(tiny_model(), *SMALL, "--lora-modules", *modules) as server:
        cards = {card["id"]: card.get("weights") for card in server.get("/v1/models")["data"]}
    assert cards["first"] == cards["copy"] != cards["other"]


def test_dora_reads_only_the_base_that_is_served(edited_model, tmp_path):
    folder = edited_model()
    weights = folder / "model.safetensors"
    for number in range(3):
        write_adapter(tmp_path / f"adapters/dora-{number}", "dora")
    write_adapter(tmp_path / "adapters/plain", "plain")
    options = ["--lora-dir", tmp_path / "adapters", "--max-lora-rank", 16, "--dtype", "float32", "-tp", 2]
    with Server(folder, *SMALL, *options) as server:
        flip_bit(weights, "model.layers.1.mlp.down_proj.weight")
        status, text = server.request("POST", "/v1/completions", {"model": "dora-0", "prompt": PROMPTS[0]})
        assert status == 400 and f"{weights} has changed since the server started" in text
        golden.assert_matches_in_float32(Adapted(server, "plain"), "lora-plain")

        flip_bit(weights, "model.layers.1.mlp.down_proj.weight")
        golden.assert_matches_in_float32(Adapted(server, "dora-1"), "lora-dora")

        # A file that takes its name does no harm, since the shards keep the old one open.
        flip_bit(shutil.copy(weights, folder / "new"), EMBEDDING)
        (folder / "new").replace(weights)
        golden.assert_matches_in_float32(Adapted(server, "dora-2"), "lora-dora")


def test_an_adapter_s_classifier_trusts_no_changed_base(tmp_path):
    folder = write_base(tmp_path / "base", "bert-pairs")
    for name in "first", "second":
        write_adapter(tmp_path / "adapters" / name, "bert")
    body = {"text_1": pooling_models.TEXTS[0], "text_2": pooling_models.TEXTS[1]}
    with Server(folder, "--lora-dir", tmp_path / "adapters", "--threads", 1) as server:
        (folder / "model.safetensors").touch()
        server.post("/score", body | {"model": "first"})
        flip_bit(folder / "model.safetensors", "classifier.bias")
        status, text = server.request("POST", "/score", body | {"model": "second"})
        assert status == 400 and "has changed since the server started" in text
