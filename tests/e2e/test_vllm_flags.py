"""Every flag of `vllm serve`, and the command lines of vLLM's recipes."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import family_models
import large_families
import tiny_models
from serving import TRIREME, Command, Server
from tiny_tokenizer import write_tokenizer

GOLDEN = Path(tiny_models.__file__).parent / "golden"
FLAGS = [line.split() for line in (GOLDEN / "vllm-flags.txt").read_text().splitlines()[1:]]
RECIPES = [line.split(": ", 1) for line in (GOLDEN / "vllm-recipes.txt").read_text().splitlines()[1:]]
SAMPLE_VALUES = {"switch": [], "value": ["7"], "list": ["7", "8"], "json": ['{"key": 7}']}
VERDICTS = {"without effect": "ignored", "some values only": "restricted", "with the reason": "refused"}


def error_of(*arguments):
    """For arguments that the parser refuses, before any other process starts."""
    run = subprocess.run([TRIREME, *map(str, arguments)], capture_output=True, text=True, timeout=60)
    assert run.returncode == 2, (arguments, run.stderr)
    return run.stderr.split(" ERROR ")[1].strip()


@pytest.fixture(scope="module")
def listed():
    """By spelling: the flag's verdict in --help=all, and the name of its value or None."""
    found, verdict = {}, None
    for line in Command("serve", "--help=all").result().splitlines():
        if line.endswith(":"):
            verdict = next((word for end, word in VERDICTS.items() if line.endswith(f"{end}:")), "honoured")
        if row := re.match(r"  (?:(-\S+), )?(--\S+)(?: (\S+))?", line):
            found |= dict.fromkeys(row.group(1, 2), (verdict, row[3]))
    return found


def uses(listed, verdict):
    """Each of vLLM's flags with this verdict: its name, and a list of arguments for each spelling."""
    return {
        names[0]: [[name, *SAMPLE_VALUES[kind]] for name in names]
        for *names, kind in FLAGS
        if listed[names[0]][0] == verdict
    }


def test_every_flag_is_known_in_every_spelling_and_takes_what_it_takes_in_vllm(listed):
    assert len(FLAGS) > 340
    assert [name for *names, _ in FLAGS for name in names if name not in listed] == []
    for *names, kind in FLAGS:
        verdict, value = listed[names[0]]
        assert (value is None) == (kind == "switch"), names
        if verdict != "honoured" and value:
            assert (value == "JSON", value.endswith("...")) == (kind == "json", kind == "list"), names


def test_each_flag_without_effect_is_logged_once_with_its_reason(listed, tiny_model):
    ignored = uses(listed, "ignored")
    arguments = [word for spellings in ignored.values() for spelling in spellings for word in spelling]
    others = ("-O3", "-O=2", "-cc.pass_config.fuse=True", "--no-enable_eplb")
    with Server(tiny_model(), *arguments, *others, "--threads", 1) as server:
        assert server.complete([1, 2], max_tokens=2)
        assert re.findall(r"INFO (--\S+) has no effect: \S+ \S+", server.log) == list(ignored)


def test_each_refused_flag_is_refused_by_name_with_its_reason(listed):
    for name, spellings in uses(listed, "refused").items():
        assert re.match(rf"{name}( true)? is not supported: \S+ \S+", error_of("serve", "m", *spellings[-1]))


@pytest.mark.parametrize(
    "arguments",
    [
        "--ssl-cert-reqs 2",
        "--ssl-ca-certs clients.pem",
        "--ssl-ciphers AES256",
        "--allowed-methods '[\"GET\"]'",
        "--allowed-headers '[\"Accept\"]'",
        "--no-trust-request-mm-kwargs",
        "--max-num-queued-reqs 8",
        "--middleware auth.Check",
        "--tokens-only",
        "--api-server-count 0",
        "--device-ids 2,3",
        "--masked-token-ids 1 2",
        "--watermark-config {}",
        "--attention-config.use_non_causal true",
        "--media-io-kwargs.image.rgba_background_color [0,0,0]",
        "--tokenizer-mode mistral",
        "--lora-target-modules q_proj",
        "--kv-cache-dtype-skip-layers 0",
        "--data-parallel-rank 1",
    ],
)
def test_what_guards_the_server_or_changes_answers_is_never_dropped(arguments):
    arguments = shlex.split(arguments)
    message = error_of("serve", "model", *arguments)
    assert (
        message.startswith(arguments[0].replace("--no-", "--").split(".")[0])
        and " is not supported: " in message
    )


def test_harmless_values_of_those_flags_pass():
    harmless = """--ssl-cert-reqs 0 --allowed-methods '["*"]' --trust-request-mm-kwargs --no-tokens-only
        -asc 4 -ac.flash_attn_version 3 --media-io-kwargs.video.fps 1 -pcp 1"""
    assert error_of("serve", *shlex.split(harmless)).startswith("an argument is missing")


@pytest.mark.parametrize(
    ("typed", "suggested"),
    [
        ("serve --prot", "--port"),
        ("serve --max_model_length", None),
        ("serve --max_modle_len", "--max-model-len"),
        ("serve --tensor-parallel", "--tensor-parallel-size"),
        ("serve --no-enable-prefix-cachng", "--no-enable-prefix-caching"),
        ("serve --enable", None),
        ("serve --mem-fraction-static", None),
        ("serve -x", None),
        ("pull --port", None),
        ("sevre", "serve"),
        ("chat", None),
    ],
)
def test_only_a_near_word_is_suggested(typed, suggested):
    message = error_of(*typed.split())
    assert typed.split()[-1] in message
    assert re.findall(r"the nearest is (\S+),", message) == ([suggested] if suggested else [])


def test_plain_help_has_only_the_flags_that_act(listed):
    text = Command("serve", "--help").result()
    shown = re.findall(r"^  (?:\S+, )?(--\S+)", text, re.MULTILINE)
    assert {listed[name][0] for name in shown} == {"honoured"} and "--help=all" in text


def write_stand_in(folder, name):
    """A family's tiny config, with the heads for eight shards and the context that the recipes ask for."""
    config = large_families.CONFIGS.get(name) or family_models.MODELS[name].config
    config = json.loads(json.dumps(config))
    text = config.get("text_config", config)
    if "kv_lora_rank" not in text:
        text.setdefault("head_dim", 64)
    kv_heads = 8 if text["num_key_value_heads"] == text["num_attention_heads"] else 1
    text |= {"num_attention_heads": 8, "num_key_value_heads": kv_heads, "max_position_embeddings": 2**18}
    if "swa_num_attention_heads" in text:
        text["swa_num_attention_heads"] = 8
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, False)
    return folder


@pytest.mark.parametrize(("family", "line"), RECIPES, ids=[line.split()[2] for _, line in RECIPES])
def test_a_recipe_starts(tmp_path, family, line):
    options = shlex.split(line)[3:]
    here = ("--host", "127.0.0.1", "--port", 0, "--load-format", "dummy", "--kv-cache-memory-bytes", "256M")
    with Server(write_stand_in(tmp_path, family), *options, *here) as server:
        reply = server.post("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True})
        assert reply["usage"]["completion_tokens"] == 2
        shards = re.search(r"(?:-tp|--tensor.parallel.size) (\d+)", line)
        assert len(server.shards()) == (int(shards[1]) if shards else 1)
