"""`trireme bench` against a mock whose replies are known, and against the real server."""

import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest

from mock_openai import CACHED_TOKENS, FAULTS, PROMPT_TOKENS, VERSION, MockOpenAI
from serving import DEADLINE_SECONDS, ROOT, Command, wait_until


@pytest.fixture
def mock():
    with MockOpenAI() as running:
        yield running


class Bench(Command):
    """A run in `folder`. `flags` is split at spaces, and `more` is not."""

    def __init__(self, folder, url, flags, *more, **settings):
        self.file = folder / "result.json"
        target = ["--base-url", url] if url else []
        arguments = [*target, *flags.split(), *more, "--save-detailed", "--result-filename", self.file]
        super().__init__("bench", *arguments, cwd=folder, **settings)

    def results(self, status=0):
        assert self.wait() == status, self.log
        return [json.loads(line) for line in self.file.read_text().splitlines()]


def custom(folder, *prompts):
    """Writes a dataset, and gives the flags that send it once, in order."""
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    return f"--dataset-name custom --dataset-path data.jsonl --disable-shuffle --num-prompts {len(prompts)}"


@pytest.mark.parametrize(
    ("backend", "route"), [("openai", "completions"), ("openai-chat", "chat/completions")]
)
def test_figures_follow_from_the_events(mock, tmp_path, backend, route):
    flags = (
        f"--backend {backend} --num-prompts 9 --max-concurrency 3 --random-input-len 11 "
        "--random-output-len 5 --temperature 0 --metric-percentiles 25,99.9 --goodput e2el:1e9 "
        "--header X-Team=oars --metadata tp=2"
    )
    bench = Bench(tmp_path, f"{mock.url}/v1", flags, env={"OPENAI_API_KEY": "sesame"})
    [result] = bench.results()

    path, headers = mock.last
    assert (path, headers["Authorization"], headers["X-Team"]) == (f"/v1/{route}", "Bearer sesame", "oars")
    assert mock.bodies[0].items() >= {"model": "mock", "temperature": 0, "ignore_eos": True}.items()
    assert {len(p.split() if isinstance(p, str) else p) for p in mock.prompts()} == {11}
    expected = {
        "completed": 9,
        "failed": 0,
        "max_concurrent_requests": 3,
        "total_input_tokens": 9 * PROMPT_TOKENS,
        "total_cached_tokens": 9 * CACHED_TOKENS,
        "total_output_tokens": 45,
        "generated_texts": ["xxxxx"] * 9,
        "output_throughput": pytest.approx(45 / result["duration"]),
        "request_goodput": pytest.approx(9 / result["duration"]),
        "tp": "2",
        "server_info": {"version": VERSION} | dict.fromkeys(["build", "hardware", "flags", "shards"]),
    }
    assert {key: result[key] for key in expected} == expected
    assert re.search(r"Total generated tokens: +45\n", bench.output)

    # Neither the role nor the finish reason is a token.
    assert np.shape(result["itls"]) == (9, 4)
    ttft, e2el = 1000 * np.array(result["ttfts"]), 1000 * np.array(result["latencies"])
    samples = {"ttft": ttft, "e2el": e2el, "tpot": (e2el - ttft) / 4, "itl": 1000 * np.ravel(result["itls"])}
    for metric, values in samples.items():
        found = [result[f"{name}_{metric}_ms"] for name in ("mean", "std", "median", "p25", "p99.9")]
        assert found == pytest.approx([values.mean(), values.std(), *np.percentile(values, [50, 25, 99.9])])


def test_a_missed_limit_is_not_goodput(mock, tmp_path):
    [result] = Bench(tmp_path, mock.url, "--num-prompts 2 --goodput ttft:0 e2el:1e9").results()
    assert (result["completed"], result["request_goodput"]) == (2, 0)


@pytest.mark.parametrize(("burstiness", "spread"), [("1", 1), ("4", 0.5), ("inf", 0)])
def test_arrivals_have_the_rate_and_the_spread(mock, tmp_path, burstiness, spread):
    flags = f"--num-prompts 200 --input-len 1 --output-len 1 --request-rate 2000 --burstiness {burstiness}"
    [result] = Bench(tmp_path, mock.url, f"{flags} --max-concurrency 8").results()
    assert min(result["queue_times"]) > -1e-6
    gaps = np.diff(np.subtract(result["start_times"], result["queue_times"]))
    assert gaps.mean() == pytest.approx(1 / 2000)
    assert gaps.std() / gaps.mean() == pytest.approx(spread, abs=0.15)


def test_the_seed_decides_the_prompts(mock, tmp_path):
    for seed in (1, 1, 2):
        Bench(tmp_path, mock.url, f"--num-prompts 1 --seed {seed}").results()
    first, again, other = mock.prompts()
    assert first == again != other


def test_failures_are_counted_with_their_reasons(mock, tmp_path):
    flags = custom(tmp_path, "fine", *FAULTS, "refuse")
    bench = Bench(tmp_path, mock.url, f"{flags} --output-len 3")
    [result] = bench.results(status=1)
    assert result["errors"] == ["", *FAULTS.values(), FAULTS["refuse"]]
    assert result["failures"] == dict.fromkeys(FAULTS.values(), 1) | {FAULTS["refuse"]: 2}
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (1, 6, 3)
    assert f"2 failed: {FAULTS['refuse']}" in bench.log
    assert "6 of 7 requests failed" in bench.refusal()


def test_an_interrupted_run_keeps_its_figures(mock, tmp_path):
    bench = Bench(tmp_path, mock.url, custom(tmp_path, "fine", "stall", "fine") + " --max-concurrency 1")
    wait_until(lambda: len(mock.bodies) == 2, "the second request")
    bench.process.send_signal(signal.SIGINT)
    [result] = bench.results(status=1)
    assert result["errors"] == ["", "interrupted", "interrupted before it was sent"]


def test_a_sweep_writes_a_page_that_stands_alone(mock, tmp_path):
    flags = custom(tmp_path, "fine", "fine", "refuse") + " --output-len 4 --sweep 2,1 --report out/page.html"
    bench = Bench(tmp_path, mock.url, flags, "--label", "<script>&", "--metadata", "<i>=<img src=x>")
    assert [result["max_concurrency"] for result in bench.results(status=1)] == [1, 2]
    page = (tmp_path / "out/page.html").read_text()
    assert not re.search(r"<(script|img|link|b|i)\b|https?:|url\(", page)
    assert "Server version<td>1.2&#60;b&#62;" in page
    assert "&#60;script&#62;&#38;" in page and "&#60;b&#62;slow down" in page
    plots = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page)]
    assert [len(plot.findall(".//circle")) for plot in plots] == [4] * 4


def test_a_file_is_tagged_for_each_phase_and_each_pass(mock, tmp_path):
    flags = custom(tmp_path, "the only prompt") + " --num-prompts 2 --num-warmups 1 --sweep 1,2"
    Bench(tmp_path, mock.url, flags).results()
    tags, texts = zip(*(prompt.split(" ", 1) for prompt in mock.prompts()), strict=True)
    assert (len(set(tags)), set(texts)) == (5, {"the only prompt"})


def test_a_file_from_windows(mock, tmp_path):
    lines = ['{"prompt": "café", "output_tokens": 2}', "", " ", '{"prompt": [5, 6], "max_tokens": 3}']
    flags = custom(tmp_path, "", "") + " --max-concurrency 1"
    (tmp_path / "data.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    [result] = Bench(tmp_path, mock.url, flags).results()
    assert (mock.prompts(), result["output_lens"]) == (["café", [5, 6]], [2, 3])


def test_sharegpt_asks_for_the_length_of_the_answer(mock, tmp_path):
    def conversation(*texts):
        turns = zip(("human", "gpt"), texts, strict=False)
        return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}

    question = "how many oars has it"
    records = [conversation(question), conversation("hi", "a b c d"), conversation(question, "a b c d e f")]
    (tmp_path / "chats.json").write_text(json.dumps(records, indent=1), "utf-8-sig", newline="\r\n")
    flags = "--dataset-name sharegpt --dataset-path chats.json --backend openai-chat --num-prompts 1"
    bench = Bench(tmp_path, mock.url, f"{flags} --disable-shuffle")
    [result] = bench.results()
    assert (mock.prompts(), result["output_lens"]) == ([question], [6])
    assert "no answered question: 1" in bench.log and "too short or too long: 1" in bench.log


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": ', "data.jsonl: invalid JSON at line 3, column "),
        ('{"text": "a"}', 'line 3: there is no "prompt"'),
        ('{"messages": [{"role": "user", "content": "a"}]}', "add --backend openai-chat"),
    ],
)
def test_a_bad_line_is_named(mock, tmp_path, line, message):
    flags = custom(tmp_path, "")
    (tmp_path / "data.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n', newline="\r\n")
    assert message in Bench(tmp_path, mock.url, flags).refusal()
    assert not mock.bodies


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--goodput speed:3", 1, '--goodput has "speed:3"'),
        ("--sweep 1,0", 1, '--sweep has "1,0"'),
        ("--dataset-name sharegpt", 1, "name it with --dataset-path"),
        ("-tp 2", 2, "trireme bench MODEL --tensor-parallel-size"),
        ("some/model", 2, "use --model"),
    ],
)
def test_bad_flags(mock, tmp_path, flags, status, message):
    assert message in Bench(tmp_path, mock.url, flags).refusal(status)


def test_no_server(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"no server is ready at {url}" in Bench(tmp_path, url, "").refusal()


def test_only_a_shared_prefix_hits_the_real_cache(server, tmp_path):
    common = "--num-prompts 4 --num-warmups 2 --output-len 3 --seed 77"
    points = Bench(tmp_path, server.url, f"{common} --input-len 40 --sweep 1,2").results()
    keys = ("total_input_tokens", "total_cached_tokens", "total_output_tokens")
    assert [[point[key] for key in keys] for point in points] == [[160, 0, 12]] * 2

    shared = (
        "--dataset-name prefix_repetition --prefix-repetition-num-prefixes 2 "
        "--prefix-repetition-prefix-len 32 --prefix-repetition-suffix-len 8 --max-concurrency 1"
    )
    [result] = Bench(tmp_path, server.url, f"{common} {shared}").results()
    assert [result[key] for key in keys] == [160, 2 * 32, 12]


def test_it_starts_and_ends_a_server_of_its_own(tiny_model, tmp_path):
    flags = "-tp 2 --device cpu --backend openai-chat --num-prompts 3 --input-len 5 --output-len 4"
    flags += " --api-key sesame --dtype half --no-enable-prefix-caching --kv-cache-memory-bytes 8M"
    flags += " --hf-overrides.rope_theta 5 --sweep 1 --report page.html"
    bench = Bench(tmp_path, None, flags, tiny_model())
    [result] = bench.results()
    assert result["output_lens"] == [4, 4, 4]

    server = result["server_info"]
    assert Command("--version").result() == f"trireme {server['version']} (build {server['build']})"
    expected = {"tensor-parallel-size": 2, "device": "cpu", "api-key": "(set)", "dtype": "float16"}
    expected |= {"enable-prefix-caching": False, "kv-cache-memory-bytes": 8 << 20}
    assert server["flags"].items() >= (expected | {"hf-overrides": '{"rope_theta":5}'}).items()
    assert "max-num-seqs" not in server["flags"]
    assert [(shard["rank"], shard["device"]) for shard in server["shards"]] == [(0, "cpu"), (1, "cpu")]
    assert server["hardware"] == result["client_info"]["hardware"]
    assert server["hardware"]["memory_bytes"] == psutil.virtual_memory().total
    assert (server["hardware"]["cpu"] or "") in Path("/proc/cpuinfo").read_text()
    page = (tmp_path / "page.html").read_text()
    assert "tensor-parallel-size: 2" in page and server["build"] in page and "device: cpu" in page
    assert "sesame" not in page + bench.file.read_text()


def test_its_server_does_not_outlive_it(tiny_model, tmp_path):
    bench = Bench(tmp_path, None, "--device cpu --input-len 5 --request-rate 1", tiny_model())
    try:
        wait_until(lambda: "listening on" in bench.log, "the server to listen")
    finally:
        bench.process.kill()
    assert bench.wait() == -signal.SIGKILL


def test_a_server_that_cannot_start(tmp_path):
    bench = Bench(tmp_path, None, "--device cpu", tmp_path)
    assert bench.wait() == 1
    assert "config.json" in bench.log and "the server ended before it was ready" in bench.log


def test_the_coordinator_benchmark_runs(tiny_model):
    script = ROOT / "benchmarks/coordinator/step_cost.py"
    command = [sys.executable, script, tiny_model(), "--streams=4", "--words=5", "--tokens=8", "--rounds=1"]
    output = subprocess.check_output(command, text=True, timeout=DEADLINE_SECONDS)
    assert re.search(r"^\d+\.\d\d ms of the coordinator's CPU per step of 4 streams$", output, re.MULTILINE)


@pytest.mark.parametrize("assignment", ["round-robin", "random"])
def test_requests_are_dealt_to_adapters(mock, tmp_path, assignment):
    flags = (
        f"--num-prompts 12 --max-concurrency 1 --input-len 2 --output-len 1 --lora-assignment {assignment}"
    )
    Bench(tmp_path, mock.url, f"{flags} --lora-modules a b c").results()
    models = "".join(body["model"] for body in mock.bodies)
    assert set(models) == set("abc") and (models == "abc" * 4) == (assignment == "round-robin")
