"""How the task follows from the folder and the flags, what is refused at the start, and the hub's part."""

import contextlib
import json
import shutil

import numpy as np
import pytest

import pooling_models
import task_cases
from mock_hub import REPOSITORY, MockHub, hub_environment
from serving import Command, Coordinator, Server
from task_cases import TEXTS, edit_json, list_modules
from task_helpers import ANSWERS, EXACT, assert_close, column, refusal


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return task_cases.write_embedder(tmp_path_factory.mktemp("embedder"))


def start_error(model, *options):
    return Command("serve", model, "--port", 0, "--device", "cpu", *options).refusal()


def test_the_hub_supplies_the_modules_and_the_older_tokenizer_files(embedder, tmp_path, monkeypatch):
    """The shards have a cache of their own, as on another host."""
    files = {str(path.relative_to(embedder)): path.read_bytes() for path in embedder.rglob("*.*")}
    spare = {"vocab.txt": b"[UNK]", "2_Dense/pytorch_model.bin": b"pickle", "onnx/model.safetensors": b""}
    with contextlib.closing(MockHub()) as hub:
        env = hub_environment(hub, tmp_path / "coordinator")
        for name, value in env.items():
            monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, str(value))
        hub.publish(files | spare)
        shard_env = hub_environment(hub, tmp_path / "shards")
        with Coordinator(REPOSITORY, *EXACT) as server, server.group(2, env=shard_env):
            reply = server.post("/v1/embeddings", {"input": TEXTS})
            server.stop()
        assert list(tmp_path.glob("shards/**/2_Dense/model.safetensors"))
        assert_close(column(reply, "embedding"), ANSWERS["embedder"]["plain"])
        assert not [path for name in spare for path in tmp_path.rglob(name)]

        del files["tokenizer.json"]
        hub.publish(files | spare)
        snapshot = Command("pull", REPOSITORY, env=env).result()
        assert (tmp_path / snapshot / "vocab.txt").exists()
        assert Command("pull", REPOSITORY, env=env | {"HF_HUB_OFFLINE": 1}).result() == snapshot


def test_flags_make_a_generative_model_embed_and_choose_its_pooling(tiny_model):
    def pool(*options):
        with Server(tiny_model(), *options, *EXACT) as server:
            (data,) = column(server.post("/pooling", {"input": "Hello"}), "data")
            if np.ndim(data) == 2:
                assert "it embeds each token" in refusal(server, "/v1/embeddings", {"input": "a"})
            return np.array(data)

    states = pool("--runner", "pooling", "--pooler-config", '{"pooling_type": "ALL", "normalize": false}')
    assert len(states) == len("<Hello")
    assert_close(pool("--task", "embedding"), states[-1] / np.linalg.norm(states[-1]))
    mean = json.dumps({"pooling_type": "MEAN", "use_activation": False, "dimensions": 7, "step_tag_id": None})
    assert_close(pool("--convert", "embed", "--override-pooler-config", mean), states.mean(0)[:7])


def test_max_model_len_overrules_the_folder_s_length(embedder):
    with Server(embedder, "--max-model-len", 100, *EXACT) as server:
        assert server.post("/v1/embeddings", {"input": TEXTS[-1]})["usage"]["prompt_tokens"] == 100


def test_a_decoder_saved_for_embeddings_can_still_generate(tmp_path):
    pooling_models.write_model(tmp_path, pooling_models.MODELS["llama-poolings"])
    with Server(
        tmp_path, "--task", "generate", "--hf-overrides", '{"max_position_embeddings": 50}'
    ) as server:
        assert server.get("/v1/models")["data"][0]["max_model_len"] == 50
        assert len(server.complete("Hello")[0]["token_ids"]) == 16


def test_ms_swift_s_arguments_name_the_task(edited_model):
    folder = edited_model()
    (folder / "args.json").write_text("of another program")
    assert "add --task embed" in start_error(folder, "--pooler-config", "{}")
    (folder / "args.json").write_text('{"task_type": "generative_reranker"}')
    assert 'the vocabulary has no token "yes"' in start_error(folder)
    answers = {"GENERATIVE_RERANKER_POSITIVE_TOKEN": "y", "GENERATIVE_RERANKER_NEGATIVE_TOKEN": "n"}
    with Server(folder, env=answers) as server:
        assert server.get("/info")["model_pipeline_tag"] == "text-ranking"
        assert "nothing says how this reranker reads a pair" in server.log


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode has median"),
        ("1_Pooling/config.json", {"pooling_mode": ["max"] * 7}, "up to six"),
        ("1_Pooling/config.json", {"pooling_mode": "cls"}, "2_Dense takes 120 inputs, but"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "torch.nn.Mish is not supported"),
        ("2_Dense/config.json", {"out_features": None}, "out_features"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length is not supported"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs.text"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "which prompts lacks"),
        ("config_sentence_transformers.json", {"truncate_dim": 17}, "cut to 17 dimensions"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("modules.json", ["", "1_Pooling", "2_LayerNorm"], "LayerNorm after Pooling"),
        ("modules.json", ["", "1_Pooling", "3_Normalize", "2_Dense"], "Dense after Normalize"),
        ("modules.json", ["0_StaticEmbedding", "1_Normalize"], "starts with StaticEmbedding"),
    ],
    ids=str,
)
def test_a_module_that_would_be_computed_wrongly_is_refused(embedder, tmp_path, file, changes, words):
    folder = shutil.copytree(embedder, tmp_path / "model")
    if file == "modules.json":
        list_modules(folder, *changes)
    else:
        edit_json(folder / file, **changes)
    assert words in start_error(folder)


def test_a_module_cannot_lie_outside_the_folder(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "model")
    (folder / "modules.json").write_text((folder / "modules.json").read_text().replace("2_D", "../model/2_D"))
    assert "must name a folder beside that file" in start_error(folder)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("bert", ["--task", "generate"], "is an encoder"),
        ("bert", ["--task", "embed", "--convert", "classify"], "--task and --convert differ"),
        ("bert", ["--task", "embed", "--runner", "generate"], "--runner does not go"),
        ("bert", ["--pooler-config", '{"pooling_type": "STEP"}'], "CLS, MEAN, LAST or ALL"),
        ("bert", ["--pooler-config", '{"logit_bias": 1}'], "--pooler-config: logit_bias is not supported"),
        ("bert", ["--hf-overrides", "[]"], "--hf-overrides: it must be a JSON object"),
        ("roberta", ["--task", "score"], "has 3 labels"),
        ("roberta", ["--pooler-config", '{"pooling_type": "MEAN"}'], "takes only CLS"),
        ("roberta", ["--hf-overrides", '{"problem_type": "other"}'], "problem_type is other"),
        ("bert-pairs", ["--hf-overrides", '{"sbert_ce_default_activation_function": "Tanh"}'], "Tanh"),
        ("qwen2-steps", [], 'no token "<extra_0>"'),
        ("gemma2-compare", ["--pooler-config", "{}"], "add --task embed"),
        ("gemma2-compare", ["--hf-overrides", '{"classifier_from_token": []}'], "one token, or two"),
    ],
    ids=str,
)
def test_flags_that_do_not_fit_the_model_are_refused(tmp_path, name, options, words):
    assert words in start_error(pooling_models.write_model(tmp_path, pooling_models.MODELS[name]), *options)
