"""Folders with a file or key that is easy to misread: we agree with transformers, or refuse by name."""

import json
import os
import re
import shutil
import signal

import numpy as np
import pytest

import golden
import lora_models
import quantized_models
import saved_folders
import tiny_models
from saved_folders import MODELS, RULES, TEXTS, TOKENIZERS, add_tensors, edit_json, tiny, with_rules
from serving import ROOT, Command, Server, wait_until
from test_lora import FLOAT32, SMALL, Adapted
from test_tokenizer import ask, launch

RECORDS = json.loads((ROOT / "tests/reference/golden/folders.json").read_text())


def refusal(folder, *options, env=None):
    """Stops a server that starts after all, in place of waiting for it to end."""
    with Command("serve", folder, "--port", 0, "--device", "cpu", *options, env=env) as command:
        wait_until(lambda: " ERROR " in command.log or "listening on" in command.log, "a verdict")
        assert "listening on" not in command.log
        return command.refusal()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_transformers(tmp_path, name):
    layout = ["-tp", 2, "-pp", 2] if name == "head-with-one-other-row" else ["-tp", 1]
    with Server(MODELS[name](tmp_path), *FLOAT32, *SMALL, "--max-model-len", 64, *layout) as server:
        golden.assert_matches_in_float32(server, f"folder-{name}")
        unties = name in ("head-with-one-other-row", "head-in-float32")
        assert server.log.count("lm_head differs from its embedding") == unties
        assert ("and 5 more are not used" in server.log) == (name == "spare-tensors")


@pytest.mark.parametrize(
    "tensor",
    [
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.up_proj.weight.absmax",
        "model.layers.0.mlp.up_proj.bias",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_changes_the_network_is_refused(tmp_path, tensor):
    add_tensors(tiny(tmp_path) / "model.safetensors", {tensor: np.ones(200)}, "F32")
    assert f"tensor {tensor} is unexpected" in refusal(tmp_path)


LINEAR = {"rope_type": "linear", "factor": 2.0}
NEWER_ROPE = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}


@pytest.mark.parametrize(
    ("file", "keys", "named"),
    [
        ("config.json", {"transformers_weights": "better.safetensors"}, "transformers_weights"),
        ("config.json", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ("config.json", NEWER_ROPE | {"rope_scaling": LINEAR}, "rope_parameters has rope_theta 500"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "INT4_AWQ"}}, "quant_algo INT4_AWQ"),
        ("quantization_config.json", {"quant_method": "exl3"}, "quant_method exl3"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(tmp_path, file, keys, named):
    edit_json(tiny(tmp_path) / file, **keys)
    assert named in refusal(tmp_path)
    assert named in Command("plan", tmp_path).refusal()


def test_a_scaling_from_the_command_line_keeps_the_file_s_base(tmp_path):
    tiny(tmp_path, "wide-heads", rope_scaling=None, rope_parameters={"rope_theta": 7.0})
    edit_json(tmp_path / "config.json", rope_theta=None)
    overrides = json.dumps({"rope_scaling": LINEAR})
    with Server(tmp_path, *SMALL, "--hf-overrides", overrides) as server:
        overridden = server.complete(saved_folders.PROMPTS)
    edit_json(tmp_path / "config.json", rope_parameters=LINEAR | {"rope_theta": 7.0})
    with Server(tmp_path, *SMALL) as server:
        assert server.complete(saved_folders.PROMPTS) == overridden


def move_quantization(folder, file):
    """As NVIDIA's Model Optimizer declares FP8: in a file of its own, or lately in config.json."""
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    keys = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    if file == "config.json":
        config["quantization_config"] = keys | {"quant_method": "modelopt"}
    else:
        edit_json(folder / file, producer={"name": "modelopt"}, quantization=keys)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("file", ["hf_quant_config.json", "config.json"])
def test_model_optimizer_s_fp8_is_served_and_planned(tmp_path, file):
    folder = quantized_models.write_model(tmp_path / "tiny", quantized_models.MODELS["fp8-tensor"])
    with Server(move_quantization(folder, file), *FLOAT32, *SMALL, "-tp", 2) as server:
        golden.assert_matches_in_float32(server, "quantized-fp8-tensor")

    large = shutil.copytree(ROOT / "docs/configs/llama-3.1-70b", tmp_path / "large")
    edit_json(large / "config.json", quantization_config={"quant_method": "fp8"})
    plan = ["plan", large, "--devices", "4xh100"]
    expected = Command(*plan).result()
    move_quantization(large, file)
    assert Command(*plan).result() == expected


def test_max_new_tokens_is_the_default_limit(tmp_path):
    edit_json(tiny(tmp_path) / "generation_config.json", max_new_tokens=7)

    def length(server, prompt="Hello", **fields):
        (choice,) = server.complete(prompt, **{"max_tokens": None} | fields)
        assert choice["finish_reason"] == "length"
        return len(choice["token_ids"])

    with Server(tmp_path, *SMALL, "--max-model-len", 40) as server:
        assert length(server) == 7
        assert length(server, max_tokens=9) == length(server, min_tokens=9) == 9
        assert length(server, [1] * 37) == 3
        chat = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
        assert server.post("/v1/chat/completions", chat)["usage"]["completion_tokens"] == 7
        generated = server.post("/generate", {"inputs": "Hello", "parameters": {"details": True}})
        assert generated["details"]["generated_tokens"] == 7
        piped = server.post("/generate", {"base_model": server.name, "prompt": "Hello"})
        assert piped["usage"]["completion_tokens"] == 7
    with Server(tmp_path, *SMALL, "--override-generation-config", '{"max_new_tokens": 3}') as server:
        assert length(server) == 3
    with Server(tmp_path, *SMALL, "--max-model-len", 40, "--generation-config", "vllm") as server:
        assert length(server, [1] * 10) == 30


@pytest.mark.parametrize("name", RULES)
def test_rules_for_generation_match_transformers(tmp_path, name):
    with Server(with_rules(tmp_path, RULES[name][0], RECORDS[name]["keys"]), *FLOAT32, *SMALL) as server:
        choices = server.complete(
            saved_folders.PROMPTS, max_tokens=saved_folders.RULE_TOKENS, ignore_eos=False, n=2
        )
    expected = [tokens for tokens in RECORDS[name]["tokens"] for _ in range(2)]
    assert [choice["token_ids"] for choice in choices] == expected


@pytest.mark.parametrize("name", saved_folders.DEFAULTS)
def test_sampling_defaults_match_transformers(tmp_path, name):
    folder = saved_folders.with_defaults(tmp_path, *saved_folders.DEFAULTS[name])
    stated = {"temperature": 1, "top_k": 0, "top_p": 1} | RECORDS[name]
    stated["max_tokens"] = stated.pop("max_new_tokens", None)
    body = {"prompt": [1, 2, 3], "n": 8, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    with Server(folder, *SMALL, "--max-model-len", 20) as server:
        silent, explicit = (server.post("/v1/completions", body | fields) for fields in ({}, stated))
    assert silent["choices"] == explicit["choices"]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json", "other/generation_config.json"])
def test_an_override_lifts_the_refusal_of_its_key(tmp_path, file):
    (tmp_path / "other").mkdir()
    keys = {"no_repeat_ngram_size": 3, "forced_eos_token_id": 0, "bad_words_ids": [[1, 2]]}
    with_rules(tmp_path, file, keys | {"suppress_tokens": [ord("a")]})

    def flags(**keys):
        source = ["--generation-config", tmp_path / "other"] if "other" in file else []
        return [*source, "--override-generation-config", json.dumps(keys)]

    assert "forced_eos_token_id is not" in refusal(tmp_path, *flags(no_repeat_ngram_size=0))
    assert "config: no_repeat_ngram_size is not" in refusal(tmp_path, *flags(no_repeat_ngram_size=2))
    lifted = flags(no_repeat_ngram_size=0, forced_eos_token_id=None, bad_words_ids=[], suppress_tokens=None)
    with Server(tmp_path, *SMALL, *lifted) as server:
        (choice,) = server.complete("Hello", max_tokens=2, logit_bias={ord("a"): 100, ord("b"): 70})
        assert choice["text"] == "bb"


def test_a_rule_for_generation_does_not_stop_another_task(tmp_path):
    with_rules(tmp_path, "generation_config.json", {"no_repeat_ngram_size": 3})
    with Server(tmp_path, *SMALL, "--task", "embed") as server:
        assert server.post("/v1/embeddings", {"input": "Hello"})["data"]


def test_rules_for_generation_meet_those_of_a_request(tmp_path):
    a, b, c, d = b"abcd"
    keys = {"suppress_tokens": [a], "begin_suppress_tokens": [b], "stop_strings": ["dd"], "min_new_tokens": 2}
    with Server(with_rules(tmp_path, "generation_config.json", keys), *SMALL) as server:

        def text(*favourites, **fields):
            bias = {token: 100 - 30 * place for place, token in enumerate(favourites)}
            return server.complete("Hello", **{"max_tokens": 5, "logit_bias": bias} | fields)[0]["text"]

        assert text(a, b, c) == "cbbbb"
        assert text(a, b, c, max_tokens=1) == "c"
        assert text(a, b, allowed_token_ids=[a, b, c]) == "cbbbb"
        assert text(a, b, structured_outputs={"regex": "[abc]{2}a"}) == "cba"
        assert text(allowed_token_ids=[a]) == "aaaaa"
        assert [text(d), text(d, min_tokens=0), text(d, stop="x")] == ["dd", "", "ddddd"]
        status, message = server.request("POST", "/v1/completions", {"prompt": "Hello", "num_beams": 2})
        assert status == 400 and "suppress_tokens" in str(message)
    override = json.dumps({"suppress_tokens": [], "bad_words_ids": [[b]]})
    with Server(tmp_path, *SMALL, "--override-generation-config", override) as server:
        assert text(b, a) == "aaaaa"


@pytest.mark.parametrize(
    "keys",
    [
        {"no_repeat_ngram_size": 3},
        {"forced_eos_token_id": 0},
        {"bad_words_ids": [[1], [2, 3]]},
        {"sequence_bias": [[[2, 3], 1.0]]},
        {"suppress_tokens": list(range(0, 2000, 2))},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_rule_that_cannot_be_followed_is_refused_with_a_way_out(tmp_path, keys):
    message = refusal(with_rules(tmp_path, "generation_config.json", keys))
    assert next(iter(keys)) in message and "--generation-config vllm" in message
    if "no_repeat_ngram_size" in keys:
        with Server(tmp_path, *SMALL, "--generation-config", "vllm") as server:
            assert server.complete("Hello")


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_tokenizer_matches_transformers(tmp_path, name):
    expected = RECORDS[name]
    requests = [{"encode": text, "special": True} for text in TEXTS]
    requests += [{"decode": ids, "skip": True} for ids in expected["ids"]]
    about, *replies = ask(TOKENIZERS[name](tmp_path), requests)
    assert {
        "size": about["size"],
        "end": about["end"] if about["end"] >= 0 else None,
        "ids": [reply["ids"] for reply in replies[: len(TEXTS)]],
        "texts": ["".join(reply["pieces"]) for reply in replies[len(TEXTS) :]],
    } == expected


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files"),
        ({"tokenizer_class": "RobertaTokenizer", "cls_token": "<s>", "sep_token": None}, "sep_token"),
        ({"added_tokens_decoder": {"265": {"content": "<mine>"}}}, '"<|turn|>" here and "<mine>"'),
    ],
)
def test_tokenizer_settings_that_cannot_be_honoured_are_refused(tmp_path, settings, named):
    assert named in launch(saved_folders.tokenizer(settings)(tmp_path), []).stderr.decode()


@pytest.mark.parametrize("name", ["described", "gpt2-files-for-llama"])
def test_a_server_has_the_tokenizer_that_transformers_makes(tmp_path, name):
    config = json.dumps(tiny_models.RECIPES["grouped"].config | {"vocab_size": 320})
    (TOKENIZERS[name](tmp_path) / "config.json").write_text(config)
    with Server(tmp_path, *SMALL, "--load-format", "dummy") as server:
        assert [choice["prompt_token_ids"] for choice in server.complete(TEXTS)] == RECORDS[name]["ids"]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("resized-tied", "-tp 2 -pp 2"),
        ("resized-saved", "-tp 1"),
        ("resized-adapted", "-tp 5"),
        ("resized-smaller", "-tp 2"),
    ],
)
def test_an_adapter_with_added_tokens_matches_peft(tmp_path, name, layout):
    adapter = saved_folders.write_adapter(tmp_path, name, RECORDS[name])
    with Server(adapter, *FLOAT32, *SMALL, *layout.split()) as server:
        golden.assert_matches_in_float32(server, f"folder-{name}")
        (choice,) = server.complete(saved_folders.ADAPTER_TEXT)
        assert choice["prompt_token_ids"] == golden.load(f"folder-{name}")[0]["prompt_ids"]


def test_the_base_of_an_adapter_with_added_tokens_is_not_served(tmp_path):
    adapter = saved_folders.write_adapter(tmp_path, "resized-tied", RECORDS["resized-tied"])
    with Server(adapter, *SMALL) as server:
        assert [card["id"] for card in server.get("/v1/models")["data"]] == [str(adapter)]
        status, text = server.request(
            "POST", "/v1/completions", {"model": str(tmp_path / "base"), "prompt": "a"}
        )
        assert status == 404 and "vocabulary" in text
    assert "no other adapter" in refusal(adapter, "--allow-runtime-lora")
    assert re.search("`tuned`.* 269 tokens", refusal(tmp_path / "base", "--lora-modules", f"tuned={adapter}"))


def test_added_tokens_without_rows_in_the_head_stop_the_start(tmp_path):
    saved = RECORDS["resized-saved"]
    shapes = {name: shape for name, shape in saved["shapes"].items() if "lm_head" not in name}
    adapter = saved_folders.write_adapter(tmp_path, "resized-saved", saved | {"shapes": shapes})
    assert "has not saved their rows of lm_head" in refusal(adapter)


@pytest.mark.parametrize(
    ("change", "named"),
    [(lambda values: values[:, 1:], "has shape"), (lambda values: values + np.inf, "not finite")],
    ids=["shape", "value"],
)
def test_an_adapter_that_cannot_load_stops_the_start(tiny_model, tmp_path, change, named):
    tensors = lora_models.random_tensors("plain")
    name = f"{lora_models.PREFIX}model.layers.1.mlp.down_proj.lora_A.weight"
    tensors[name] = change(tensors[name])
    good = lora_models.write_adapter(tmp_path / "good", "plain")
    bad = lora_models.write_adapter(
        tmp_path / "bad", "plain", tensors=tensors, base_model_name_or_path=str(tiny_model())
    )
    message = refusal(tiny_model(), "-pp", 2, "--max-loras", 1, "--lora-modules", f"a={good}", f"b={bad}")
    assert "the adapter `b` cannot be loaded" in message and name in message and named in message
    assert name in refusal(bad)


def test_an_adapter_that_breaks_later_does_not_stop_a_restart(tiny_model, tmp_path):
    adapter = lora_models.write_adapter(tmp_path / "adapter", "plain")
    with Server(tiny_model(), *SMALL, "--lora-modules", f"tuned={adapter}") as server:
        shutil.rmtree(adapter)
        os.kill(server.shards()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: "is ready again" in server.log, "the restart")
        assert server.complete("Hello")


def test_an_adapter_beside_the_weights_is_not_passed_over(tmp_path):
    lora_models.write_adapter(tiny(tmp_path), "plain")
    assert "both a model's weights and an adapter_config.json" in refusal(tmp_path)
    with Server(tmp_path, *FLOAT32, *SMALL, "--lora-modules", f"tuned={tmp_path}") as server:
        golden.assert_matches_in_float32(Adapted(server, "tuned"), "lora-plain")
