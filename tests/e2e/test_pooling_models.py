"""Each encoder family, pooling and head against transformers and sentence-transformers, however it is split.

Each model takes one shard count, and a few the CUDA harness. With --thorough, each takes all.
"""

import functools
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import cuda_harness
import pooling_models
from checkpoints import write_weights
from pooling_models import MODELS, PAIRS, TEXTS
from serving import ROOT, Command, Server, wait_until

with (ROOT / "tests/reference/golden/pooling.jsonl").open() as lines:
    GOLDEN = {line["name"]: line["outputs"] for line in map(json.loads, lines)}

# A decoder's longer texts then take several steps, and an encoder's take one to themselves.
SMALL_STEPS = ("--max-num-batched-tokens", 37, "--max-num-seqs", 4, "--threads", 1)


def pytest_generate_tests(metafunc):
    thorough = metafunc.config.getoption("--thorough")
    if "shards" in metafunc.fixturenames:
        some = [(name, 3 - index % 3) for index, name in enumerate(MODELS)]
        metafunc.parametrize(
            ("name", "shards"), list(itertools.product(MODELS, (1, 2, 3))) if thorough else some
        )
    if "on_gpu" in metafunc.fixturenames:
        metafunc.parametrize("on_gpu", MODELS if thorough else ["xlm-roberta-dense", "qwen2-steps"])
    if "quantization" in metafunc.fixturenames:
        metafunc.parametrize("quantization", ["int8", "fp8"] if thorough else ["int8"])


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(
        lambda name: pooling_models.write_model(tmp_path_factory.mktemp(name), MODELS[name])
    )


@pytest.fixture
def serve(folder_of):
    return lambda name, *options: Server(folder_of(name), *MODELS[name].options, *SMALL_STEPS, *options)


def raw_outputs(server, name, chosen=slice(None)):
    if MODELS[name].kind == "pairs":
        first, second = zip(*PAIRS[chosen], strict=True)
        reply = server.post("/score", {"text_1": first, "text_2": second, "use_activation": False})
        return [[item["score"]] for item in reply["data"]]
    reply = server.post("/pooling", {"input": TEXTS[chosen], "use_activation": False})
    return [item["data"] for item in reply["data"]]


def assert_golden(outputs, name, tolerance=1e-3):
    for output, wanted in zip(outputs, GOLDEN[name], strict=True):
        np.testing.assert_allclose(np.ravel(output), np.ravel(wanted), rtol=0, atol=tolerance)


def assert_alike(outputs, name, least_cosine):
    for output, wanted in zip(outputs, GOLDEN[name], strict=True):
        assert np.dot(output, wanted) > least_cosine * np.linalg.norm(output) * np.linalg.norm(wanted)


def test_outputs_match_the_library_and_have_the_same_bits_alone(serve, name, shards):
    with serve(name, "--dtype", "float32", "-tp", shards) as server:
        together = raw_outputs(server, name)
        assert_golden(together, name)
        # By now a decoder also finds their pages in its cache.
        assert [raw_outputs(server, name, slice(i, i + 1))[0] for i in range(len(together))] == together


@cuda_harness.needs_harness
def test_outputs_match_in_the_cuda_harness(folder_of, on_gpu):
    name = on_gpu
    with cuda_harness.serve(folder_of(name), *MODELS[name].options, "--dtype", "float32", "-tp", 2) as server:
        assert server.shards()[0]["device"] == "cuda:0"
        assert_golden(raw_outputs(server, name), name)


@cuda_harness.needs_harness
def test_an_encoder_runs_on_tensor_cores_in_stages(folder_of):
    with cuda_harness.serve(folder_of("bert-pairs"), "-pp", 2) as server:
        assert server.shards()[0]["device"] == "cuda:0"
        assert_golden(raw_outputs(server, "bert-pairs"), "bert-pairs", 0.025)  # float16


def test_an_encoder_has_the_same_bits_however_it_is_split_when_deterministic(serve):
    outputs = []
    for layout in (("-tp", 1), ("-pp", 2, "--tensor-split", "1,3,2,1")):
        with serve("bert", "--deterministic", *layout) as server:
            outputs.append(raw_outputs(server, "bert"))
            assert {shard["kv_bytes"] for shard in server.shards()} == {0}
    assert_golden(outputs[0], "bert")
    assert outputs[0] == outputs[1]


def test_a_quantized_encoder_keeps_its_embeddings_close(serve, quantization):
    with serve("bert", "--quantization", quantization, "-tp", 2) as server:
        outputs = raw_outputs(server, "bert")
    assert_alike(outputs, "bert", 0.995)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):  # as they are without quantization
        assert_golden(outputs, "bert")


@pytest.mark.parametrize(("name", "replicas"), [("distilbert-tokens", 2), ("llama-poolings", 1)])
def test_outputs_outlive_a_shard(serve, name, replicas):
    with serve(name, "--dtype", "float32", "-dp", replicas) as server, ThreadPoolExecutor() as pool:
        wait_until(
            lambda: all(each["state"] == "ready" for each in server.get("/cluster")["replicas"]), "replicas"
        )
        wanted = raw_outputs(server, name)
        shard = psutil.Process(server.shards()[0]["pid"])
        shard.suspend()
        reply = pool.submit(raw_outputs, server, name)
        wait_until(lambda: server.scheduler()["running"] > 0, "a step to be on its way")
        shard.kill()
        assert reply.result() == wanted
        assert server.get("/cluster")["replayed_sequences"] > 0
        server.wait_until_idle()


def test_an_output_that_is_not_finite_fails_only_its_own_request(tmp_path):
    model = MODELS["distilbert"]
    tensors = pooling_models.random_tensors(model)
    tensors["distilbert.embeddings.word_embeddings.weight"][ord("!")] = np.nan
    write_weights(pooling_models.write_model(tmp_path, model), tensors, model.dtype)
    with Server(tmp_path, "--threads", 1) as server, ThreadPoolExecutor() as pool:
        broken = pool.submit(server.request, "POST", "/pooling", {"input": "no!"})
        assert_golden(raw_outputs(server, "distilbert"), "distilbert")
        status, text = broken.result()
        assert status == 500 and "not finite" in text
        assert_golden(raw_outputs(server, "distilbert"), "distilbert")


def test_a_head_that_the_checkpoint_lacks_is_named(folder_of):
    run = Command("serve", folder_of("bert"), "--task", "classify", "--device", "cpu", "--port", 0)
    assert "bert.pooler.dense.weight is missing" in run.refusal()


def test_plan_refuses_what_it_cannot_estimate(folder_of):
    assert "forward-only" in Command("plan", folder_of("bert"), "--devices", "1xh100").refusal()
