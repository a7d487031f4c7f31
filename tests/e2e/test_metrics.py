"""/metrics, against promtool, a benchmark's own totals, and what vLLM's dashboards ask for."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import lora_models
import pooling_models
from serving import Server, wait_until
from test_bench import Bench
from tiny_models import RECIPES, Recipe, write_model
from traffic import wait_for_restart

NAME = 'a "tiny"\\\nmodel é'
ADAPTER = 'my "oars"'
ENDLESS = {"prompt": "Hello", "max_tokens": 40_000, "ignore_eos": True}
LORA = "vllm:lora_requests_info"
PROMTOOL = shutil.which("promtool", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

VLLM_TYPES = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info",
    "counter": """prompt_tokens_total generation_tokens_total request_success_total num_preemptions_total
        prefix_cache_queries_total prefix_cache_hits_total
        external_prefix_cache_queries_total external_prefix_cache_hits_total prompt_tokens_cached_total
        spec_decode_num_drafts_total spec_decode_num_draft_tokens_total spec_decode_num_verified_tokens_total
        spec_decode_num_accepted_tokens_total spec_decode_num_accepted_tokens_per_pos_total""",
    "histogram": """time_to_first_token_seconds inter_token_latency_seconds e2e_request_latency_seconds
        request_time_per_output_token_seconds request_queue_time_seconds request_prefill_time_seconds
        request_decode_time_seconds request_inference_time_seconds request_prompt_tokens request_params_n
        request_generation_tokens request_max_num_generation_tokens request_params_max_tokens
        request_prefill_kv_computed_tokens iteration_tokens_total""",
}


class Scrape:
    """`samples` maps a name and its labels, as sorted pairs, to a value."""

    def __init__(self, server):
        status, self.text = server.request("GET", "/metrics")
        assert status == 200
        self.types = dict(re.findall(r"^# TYPE (\S+) (\w+)$", self.text, re.M))
        self.samples = {}
        for line in re.findall(r"^[^#\n].*", self.text, re.M):
            name, labels, value = re.fullmatch(r"([\w:]+)(?:{(.*)})? (\S+)", line).groups("")
            pairs = re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels)
            key = name, tuple(sorted((label, self._unescape(text)) for label, text in pairs))
            assert key not in self.samples
            self.samples[key] = float(value)

    @staticmethod
    def _unescape(text):
        return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], text)

    def select(self, name, **wanted):
        """The labels and values of the samples that match."""
        found = [(dict(labels), value) for (own, labels), value in self.samples.items() if own == name]
        return [(labels, value) for labels, value in found if labels.items() >= wanted.items()]

    def sum(self, name, **wanted):
        return sum(value for _, value in self.select(name, **wanted))


def watch(server):
    """Gives a function for a metric's rise since this call."""
    before = Scrape(server)
    return lambda name, **labels: Scrape(server).sum(name, **labels) - before.sum(name, **labels)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    adapter = lora_models.write_adapter(tmp_path_factory.mktemp("adapter"), "plain")
    config = RECIPES["grouped"].config | {"max_position_embeddings": 50_000}
    model = write_model(tmp_path_factory.mktemp("roomy"), Recipe(config, "F32"))
    with Server(
        model,
        "-tp",
        2,
        "--served-model-name",
        NAME,
        "--max-num-seqs",
        4,
        "--lora-modules",
        f"{ADAPTER}={adapter}",
    ) as running:
        yield running


def test_counters_equal_a_benchmarks_totals(server, tmp_path):
    rise = watch(server)
    flags = (
        "--num-prompts 24 --max-concurrency 8 --random-input-len 30 --random-prefix-len 40 "
        "--random-output-len 12 --random-range-ratio 0.5"
    )
    [result] = Bench(tmp_path, server.url, flags).results()
    count, prompts, outputs, cached = (
        result[key]
        for key in ("completed", "total_input_tokens", "total_output_tokens", "total_cached_tokens")
    )
    assert count == 24 and 0 < cached < prompts
    expected = {
        "prompt_tokens_total": prompts,
        "prefix_cache_queries_total": prompts,
        "request_prompt_tokens_sum": prompts,
        "prefix_cache_hits_total": cached,
        "prompt_tokens_cached_total": cached,
        "request_prefill_kv_computed_tokens_sum": prompts - cached,
        "generation_tokens_total": outputs,
        "request_generation_tokens_sum": outputs,
        "request_max_num_generation_tokens_sum": outputs,
        "request_params_max_tokens_sum": outputs,
        "inter_token_latency_seconds_count": outputs - count,
        "iteration_tokens_total_sum": prompts - cached + outputs - count,
        "request_success_total": count,
        "request_params_n_sum": count,
        "time_to_first_token_seconds_count": count,
        "e2e_request_latency_seconds_count": count,
        "num_requests_running": 0,
        "kv_cache_usage_perc": 0,
    }
    assert {name: rise(f"vllm:{name}") for name in expected} == expected
    assert rise("vllm:request_success_total", finished_reason="length") == count
    assert rise("vllm:request_generation_tokens_bucket", le="10.0") == sum(
        n <= 10 for n in result["output_lens"]
    )
    assert rise("http_requests_total", handler="/v1/completions", method="POST", status="2xx") == count

    # Each span lies within the next.
    queue, prefill, decode, inference = (
        rise(f"vllm:request_{phase}_time_seconds_sum")
        for phase in ("queue", "prefill", "decode", "inference")
    )
    assert min(queue, prefill, decode) > 0 and prefill + decode == pytest.approx(inference)
    assert rise("vllm:inter_token_latency_seconds_sum") == pytest.approx(decode)
    assert queue + prefill < rise("vllm:time_to_first_token_seconds_sum") < sum(result["ttfts"])


def test_names_types_labels_and_buckets_are_vllms(server):
    scrape = Scrape(server)
    expected = {f"vllm:{name}": kind for kind, names in VLLM_TYPES.items() for name in names.split()}
    assert {name: kind for name, kind in scrape.types.items() if name.startswith("vllm:")} == expected | {
        LORA: "gauge"
    }
    for name, labels in scrape.samples:
        assert not name.startswith(tuple(expected)) or {("model_name", NAME), ("engine", "0")} <= set(labels)
    [(cache, _)] = scrape.select("vllm:cache_config_info")
    assert (cache["block_size"], int(cache["num_gpu_blocks"])) == ("16", server.scheduler()["kv_pages"])
    assert int(cache["kv_cache_size_tokens"]) == 16 * server.scheduler()["kv_pages"]

    def bounds(name):
        return " ".join(labels["le"] for labels, _ in scrape.select(f"vllm:{name}_bucket"))

    assert bounds("time_to_first_token_seconds") == (
        "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0 40.0 80.0 160.0 "
        "640.0 2560.0 +Inf"
    )
    assert bounds("request_prompt_tokens").endswith(" 5000.0 10000.0 20000.0 50000.0 +Inf")


def test_promtool_finds_only_vllms_own_naming(server):
    if not PROMTOOL:
        warnings.warn("/metrics is NOT CHECKED by promtool, which scripts/test fetches", stacklevel=1)
        pytest.skip("there is no promtool")
    server.complete("Hello")
    check = subprocess.run(
        [PROMTOOL, "check", "metrics"], input=Scrape(server).text, capture_output=True, text=True
    )
    findings = set((check.stdout + check.stderr).splitlines())
    assert check.returncode == 3, findings  # which means that it parsed, and has remarks on style
    assert {
        line for line in findings if not re.fullmatch(r"vllm:\w+ metric names should not contain ':'", line)
    } == {'vllm:iteration_tokens_total non-counter metrics should not have "_total" suffix'}


def test_each_choice_and_beam_counts(server):
    for fields in ({"n": 3}, {"n": 3, "use_beam_search": True}):
        rise = watch(server)
        choices = server.complete([[1, 2, 3], [4, 5]], max_tokens=5, **fields)
        assert rise("vllm:request_success_total") == len(choices) == 6
        assert (rise("vllm:prompt_tokens_total"), rise("vllm:generation_tokens_total")) == (15, 30)
        assert (rise("vllm:request_params_n_count"), rise("vllm:request_params_n_sum")) == (2, 6)
        assert 0 <= rise("vllm:request_queue_time_seconds_sum") < rise("vllm:e2e_request_latency_seconds_sum")


def test_adapters_in_use(server):
    def in_use():
        [(labels, seconds)] = Scrape(server).select(LORA)
        assert int(labels.pop("max_lora")) > 0 and seconds >= Scrape(server).sum("process_start_time_seconds")
        return labels

    def send(**fields):
        return contextlib.closing(server.send("POST", "/v1/completions", ENDLESS | fields))

    idle = {"running_lora_adapters": "", "waiting_lora_adapters": ""}
    assert in_use() == idle
    with send(n=4) as batch:
        wait_until(lambda: server.scheduler()["running"] == 4, "a full batch")
        with send(model=ADAPTER):
            wait_until(lambda: in_use() == idle | {"waiting_lora_adapters": ADAPTER}, "it to wait")
            batch.close()
            wait_until(lambda: in_use() == idle | {"running_lora_adapters": ADAPTER}, "it to run")
    server.wait_until_idle()


def test_inputs_that_generate_nothing(tmp_path):
    with Server(pooling_models.write_model(tmp_path, pooling_models.MODELS["bert"])) as server:
        tokens = server.post("/v1/embeddings", {"input": ["a", "few", "oars"]})["usage"]["prompt_tokens"]
        tokens += server.post("/rerank", {"query": "a", "documents": ["b"]})["usage"]["total_tokens"]
        scrape = Scrape(server)
    assert scrape.sum("vllm:request_success_total", finished_reason="stop") == 5
    assert (scrape.sum("vllm:prompt_tokens_total"), scrape.sum("vllm:generation_tokens_total")) == (tokens, 0)
    queue, whole = (
        scrape.sum(f"vllm:{name}_seconds_sum") for name in ("request_queue_time", "e2e_request_latency")
    )
    assert 0 < queue < whole
    assert sum(map(int, re.findall(r" prompt_tokens=(\d+)", server.log))) == tokens


def test_no_client_can_add_a_series(server):
    for index in range(2):
        before = set(Scrape(server).samples)
        for path in (f"/nowhere/{index}", f"/v2/models/m{index}", f"/v1/models?{index}"):
            server.request("GET", path)
        server.request("POST", "/v1/completions", {"model": f"m{index}", "prompt": "Hello"})
    assert set(Scrape(server).samples) == before


def test_nothing_goes_back_across_a_restart(server):
    rise = watch(server)
    client = server.send("POST", "/v1/completions", ENDLESS | {"n": 6})
    wait_until(lambda: rise("trireme_shard_collective_seconds_total", rank="1") > 0, "the shards' times")
    wait_until(lambda: rise("vllm:num_requests_running") == 4, "a full batch")
    last = Scrape(server)
    assert (last.sum("vllm:num_requests_waiting"), last.sum("trireme_replicas_ready")) == (2, 1)
    assert 0 < last.sum("vllm:kv_cache_usage_perc") < 1
    computed = last.sum("trireme_shard_compute_seconds_total")
    cluster = server.get("/cluster")
    os.kill(cluster["replicas"][0]["shards"][1]["pid"], signal.SIGKILL)

    def goes_on():
        nonlocal last
        now = Scrape(server)
        for key, value in last.samples.items():
            assert last.types.get(key[0]) == "gauge" or now.samples[key] >= value, key
        last = now
        fresh = sum(shard["seconds"]["compute"] for shard in server.shards())
        return now.sum("trireme_restarts_total") and now.sum("trireme_replicas_ready") and fresh > 0

    wait_until(goes_on, "new shards to work")
    wait_for_restart(server, cluster)
    client.close()
    server.wait_until_idle()
    assert Scrape(server).sum("trireme_shard_compute_seconds_total") > computed
    assert [
        rise(f"trireme_{name}_total") for name in ("restarts", "replica_losses", "replayed_requests")
    ] == [1, 1, 6]
    assert rise("vllm:request_success_total", finished_reason="abort") == 6
    assert rise("vllm:prompt_tokens_total") <= 4 * len(server.post("/tokenize", ENDLESS)["tokens"])
    assert rise("http_requests_total", handler="/v1/completions", status="4xx") == 1
