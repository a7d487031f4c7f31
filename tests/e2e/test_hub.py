"""Downloading into the Hugging Face cache, against a mock hub."""

import contextlib
import json
import os
import pty
import shutil
import ssl
import subprocess
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest

from mock_hub import REPOSITORY, MockHub, content_hash, hub_environment
from serving import DEADLINE_SECONDS, TRIREME, Command, Server, wait_until

WEIGHTS = bytes(range(256)) * 1000
HALF = len(WEIGHTS) // 2
NEEDED = {
    "config.json": b"{}",
    "generation_config.json": b'{"eos_token_id": 2}',
    "hf_quant_config.json": b'{"quantization": {}}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"",
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tool use.jinja": b"{{ tools }}",
    "model.safetensors": WEIGHTS,
}
SPARE = {"README.md": b"# Model", "pytorch_model.bin": b"pickle", "onnx/config.json": b"[]"}


@pytest.fixture
def hub():
    with contextlib.closing(MockHub()) as mock:
        mock.publish(SPARE | NEEDED)
        yield mock


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home/hub"


@pytest.fixture
def env(hub, cache):
    return hub_environment(hub, cache.parent)


@pytest.fixture
def pull(env, tmp_path):
    def start(*options, model=REPOSITORY, **variables):
        return Command("pull", model, *options, env=env | variables, cwd=tmp_path)

    return start


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def index_of(*names):
    weight_map = {f"tensor{index}": name for index, name in enumerate(names)}
    return {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()}


def without_weights(files):
    return {name: data for name, data in files.items() if name != "model.safetensors"}


def send_half(handler, data):
    handler.reply(200, data[:HALF], {"Content-Length": len(data)})


def pause_halfway(release):
    def fault(handler, data):
        send_half(handler, data)
        release.wait(DEADLINE_SECONDS)
        with contextlib.suppress(ConnectionError):
            handler.wfile.write(data[HALF:])

    return fault


def blob_of(cache):
    return cache / "models--owner--model/blobs" / content_hash("model.safetensors", WEIGHTS)


def drafts(cache):
    return list(blob_of(cache).parent.glob(f"{blob_of(cache).name}.*"))


def wait_for_half(cache):
    wait_until(lambda: [draft.stat().st_size for draft in drafts(cache)] == [HALF], "half of the weights")


def test_only_the_needed_files_arrive_in_the_standard_layout(hub, pull, cache):
    snapshot = Path(pull().result())
    repository = cache / "models--owner--model"
    assert snapshot == repository / "snapshots" / hub.refs["main"]
    assert contents(snapshot) == NEEDED
    assert (repository / "refs/main").read_text() == hub.refs["main"]
    assert os.readlink(snapshot / "model.safetensors") == f"../../blobs/{content_hash('.bin', WEIGHTS)}"


def test_the_index_chooses_the_weight_files(hub, pull):
    parts = {"a.safetensors": b"first", "more/b.safetensors": b"second"}
    needed = without_weights(NEEDED) | parts | index_of(*parts, *parts)
    hub.publish(needed | {"consolidated.safetensors": WEIGHTS})
    assert contents(pull().result()) == needed
    assert len(hub.downloads()) == 2


def test_a_tiktoken_model_arrives_only_in_place_of_tokenizer_json(hub, pull):
    ranks = {"tiktoken.model": b"AA== 0"}
    hub.publish(NEEDED | ranks)
    assert contents(pull().result()) == NEEDED
    needed = {name: data for name, data in NEEDED.items() if name != "tokenizer.json"} | ranks
    hub.publish(needed | {"tokenization_kimi.py": b"code"})
    snapshot = pull().result()
    assert contents(snapshot) == needed
    assert pull(HF_HUB_OFFLINE=1).result() == snapshot


def test_huggingface_hub_reads_what_trireme_wrote(pull, cache):
    snapshot = pull().result()
    for name in NEEDED:
        found = huggingface_hub.hf_hub_download(REPOSITORY, name, cache_dir=cache, local_files_only=True)
        assert found == f"{snapshot}/{name}"
    report = huggingface_hub.scan_cache_dir(cache)
    assert not report.warnings
    assert [set(repository.refs) for repository in report.repos] == [{"main"}]


def test_trireme_reads_what_huggingface_hub_wrote(hub, pull, cache):
    snapshot = huggingface_hub.snapshot_download(REPOSITORY, cache_dir=cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    assert pull().result() == snapshot
    assert [request.path for request in hub.requests] == [f"/api/models/{REPOSITORY}/revision/main"]


def test_serve_downloads_once_and_then_starts_without_the_network(hub, env, tiny_model):
    hub.publish(contents(tiny_model("llama3")))
    with Server(REPOSITORY, "-tp", 2, env=env) as server:
        assert server.name == REPOSITORY
        first = server.complete("Hello")
    assert len(hub.downloads()) == 3
    hub.requests.clear()
    with Server(REPOSITORY, "-tp", 2, env=env) as server:
        assert server.complete("Hello") == first
    assert not hub.requests


def test_dummy_weights_download_no_weights(hub, env, tiny_model):
    hub.publish(contents(tiny_model()))
    with Server(REPOSITORY, "--load-format", "dummy", env=env):
        assert not hub.downloads()


def test_a_cache_with_no_listing_serves_when_the_hub_is_down(hub, pull, cache):
    snapshot = pull().result()
    shutil.rmtree(cache / "models--owner--model/trees")
    hub.close()
    assert pull("--revision", hub.refs["main"]).result() == snapshot


def test_pull_follows_the_branch_and_reuses_unchanged_files(hub, pull):
    old = pull().result()
    changed = NEEDED | {"config.json": b'{"new": true}'}
    hub.publish(changed)
    assert contents(pull().result()) == changed
    assert contents(old) == NEEDED
    assert len(hub.downloads()) == 1


def test_a_failed_update_leaves_the_old_commit_in_use(hub, pull):
    old = pull().result()
    hub.publish(NEEDED | {"model.safetensors": b"new weights"})
    hub.faults = [lambda handler, _: handler.reply(403)]
    assert "403" in pull().refusal()
    assert pull(HF_HUB_OFFLINE=1).result() == old


def test_revisions(hub, pull):
    commit = hub.publish(NEEDED | {"config.json": b"[1]"}, ref="refs/pr/7")
    snapshot = pull("--revision", "refs/pr/7").result()
    assert Path(snapshot).name == commit
    hub.requests.clear()
    assert pull("--revision", commit).result() == snapshot
    assert not hub.requests
    assert 'no revision "v9"' in pull("--revision", "v9").refusal()
    assert "not a revision" in pull("--revision", "../../elsewhere").refusal()


def test_offline_mode_makes_no_request(hub, pull):
    assert "HF_HUB_OFFLINE" in pull(HF_HUB_OFFLINE="yes").refusal()
    assert not hub.requests
    snapshot = pull(HF_HUB_OFFLINE=0).result()
    hub.requests.clear()
    assert pull(HF_HUB_OFFLINE=1).result() == snapshot
    (Path(snapshot) / "model.safetensors").resolve().unlink()
    assert "model.safetensors" in pull(HF_HUB_OFFLINE=1).refusal()
    assert not hub.requests
    assert contents(pull().result()) == NEEDED


@pytest.mark.parametrize(
    ("variable", "place"),
    [("HF_HUB_CACHE", ""), ("XDG_CACHE_HOME", "huggingface/hub"), ("HOME", ".cache/huggingface/hub")],
)
def test_where_the_cache_is(pull, tmp_path, variable, place):
    snapshot = pull(**{"HF_HOME": None, "HOME": tmp_path / "unused", variable: tmp_path / "chosen"}).result()
    assert Path(snapshot).parents[2] == tmp_path / "chosen" / place


def test_the_cache_can_be_named_on_the_command_line(pull, tmp_path):
    snapshot = pull("--download-dir", tmp_path / "chosen", HF_HUB_CACHE=tmp_path / "unused").result()
    assert Path(snapshot).parents[2] == tmp_path / "chosen"


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_opens_a_gated_model_and_stays_with_the_hub(hub, pull, cache, source):
    hub.token = "test-token"
    message = pull().refusal()
    assert "gated" in message and "HF_TOKEN" in message
    hub.requests.clear()

    if source == "file":
        cache.parent.mkdir(exist_ok=True)
        (cache.parent / "token").write_text("test-token\n")
    run = pull(HF_TOKEN="test-token" if source == "variable" else None)
    assert contents(run.result()) == NEEDED
    assert "test-token" not in run.log
    sent = {(request.at_storage, request.headers.get("Authorization")) for request in hub.requests}
    assert sent == {(False, "Bearer test-token"), (True, None)}


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "CURL_CA_BUNDLE"])
def test_a_private_certificate_authority(pull, tmp_path, variable):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=mock"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with contextlib.closing(MockHub(tls)) as secure:
        secure.publish(NEEDED)
        assert "SSL_CERT_FILE" in pull(HF_ENDPOINT=secure.url).refusal()
        assert contents(pull(HF_ENDPOINT=secure.url, **{variable: certificate}).result()) == NEEDED


def test_a_broken_transfer_goes_on_where_it_stopped(hub, pull):
    hub.faults = [send_half, lambda handler, _: handler.reply(503, b"busy")]
    assert contents(pull().result()) == NEEDED
    assert hub.downloads() == [None, f"bytes={HALF}-", f"bytes={HALF}-"]


def test_a_server_that_ignores_the_range_starts_the_file_again(hub, pull):
    hub.faults = [send_half, lambda handler, data: handler.reply(200, data)]
    assert contents(pull().result()) == NEEDED
    assert hub.downloads()[:2] == [None, f"bytes={HALF}-"]


def test_a_rate_limit_is_waited_out(hub, pull):
    hub.faults = [lambda handler, _: handler.reply(429, headers={"Retry-After": 1})]
    run = pull()
    assert contents(run.result()) == NEEDED
    assert "trying again in 1 s" in run.log


def test_retries_end(hub, pull):
    hub.faults = [lambda handler, _: handler.reply(500)] * 100
    assert "HTTP 500" in pull(TRIREME_DOWNLOAD_RETRY_SECONDS=1).refusal()
    assert len(hub.downloads()) == 4


def test_a_killed_download_is_resumed(hub, pull, cache):
    release = threading.Event()
    hub.faults = [pause_halfway(release)]
    first = pull()
    wait_for_half(cache)
    first.kill()
    release.set()
    assert contents(pull().result()) == NEEDED
    assert hub.downloads() == [None, f"bytes={HALF}-"]


@pytest.mark.parametrize("length", [HALF, len(WEIGHTS), len(WEIGHTS) + 1])
def test_a_damaged_earlier_part_is_replaced(hub, pull, cache, length):
    hub.faults = [send_half, lambda handler, _: handler.reply(403)]
    pull().refusal()
    drafts(cache)[0].write_bytes(b"x" * length)
    run = pull()
    assert contents(run.result()) == NEEDED
    assert "was damaged" in run.log and not drafts(cache)


@pytest.mark.parametrize(
    "sent", [WEIGHTS[::-1], WEIGHTS[:-1], WEIGHTS + b"x"], ids=["wrong", "short", "long"]
)
def test_wrong_bytes_never_enter_the_cache(hub, pull, cache, sent):
    hub.faults = [lambda handler, _: handler.reply(200, sent)]
    assert "model.safetensors" in pull().refusal()
    assert not blob_of(cache).exists()
    assert contents(pull().result()) == NEEDED


def test_small_files_are_verified_too(hub, pull):
    hub.listing_changes["config.json"] = {"oid": "0" * 40}
    assert "config.json arrived damaged" in pull().refusal()


def test_two_processes_share_one_download(hub, pull, cache):
    release = threading.Event()
    hub.faults = [pause_halfway(release)]
    first = pull()
    wait_for_half(cache)
    second = pull()
    wait_until(lambda: "waiting for another process" in second.log, "the second process to meet the lock")
    release.set()
    assert first.result() == second.result()
    assert hub.downloads() == [None]


def test_a_terminal_gets_a_bar_and_a_log_does_not(hub, pull, env, cache):
    def slowly(handler, data):
        send_half(handler, data)
        wait_for_half(cache)
        time.sleep(0.2)  # longer than the bar rests between two drawings
        handler.wfile.write(data[HALF:])

    hub.faults = [slowly, slowly]
    logged = pull()
    logged.result()
    assert "downloading model.safetensors (250.0 KiB)" in logged.log and "\r" not in logged.log

    shutil.rmtree(cache)
    screen, terminal = pty.openpty()
    variables = {name: str(value) for name, value in env.items() if value is not None}
    subprocess.run([TRIREME, "pull", REPOSITORY], env=variables, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # a terminal's end is an error
        while block := os.read(screen, 4096):
            shown += block
    os.close(screen)
    assert b"[####" in shown and b"% of 250.0 KiB" in shown


@pytest.mark.parametrize("lie", ["name", "absolute name", "hash"])
def test_the_hub_cannot_name_a_place_outside_the_cache(hub, pull, tmp_path, lie):
    target = tmp_path / "outside.safetensors"
    names = {"name": f"../../../../../{target.name}", "absolute name": str(target), "hash": "a.safetensors"}
    hub.publish(without_weights(NEEDED) | {names[lie]: WEIGHTS} | index_of(names[lie]))
    if lie == "hash":
        hub.listing_changes[names[lie]] = {"lfs": {"oid": f"../../../../{target.name}"}}
    assert names[lie] in pull().refusal()
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize("local", [False, True], ids=["hub", "folder"])
@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["config.json", "pytorch_model.bin"], "save_pretrained"),
        (["model-Q4_K_M.gguf"], 'gguf_file="model-Q4_K_M.gguf"'),
        (["config.json"], "--load-format dummy"),
        (["model.safetensors"], "no config.json"),
    ],
)
def test_a_model_in_another_form_gets_advice(hub, pull, tmp_path, names, advice, local):
    hub.publish(dict.fromkeys(names, b"{}"))
    for name in names:
        (tmp_path / name).write_text("{}")
    assert advice in pull(model=tmp_path if local else REPOSITORY).refusal()
    assert not hub.downloads()


def test_local_paths_never_reach_the_hub(hub, pull, tiny_model, tmp_path):
    assert pull(model=os.path.relpath(tiny_model(), tmp_path)).result() == str(tiny_model())
    for mistyped in ["./model", "/no/such/model", "models/llama/7b"]:
        assert f'no folder "{mistyped}"' in pull(model=mistyped).refusal()
    assert "give the folder" in pull(model=tiny_model() / "model.safetensors").refusal()
    assert not hub.requests


def test_an_unknown_model_and_a_hub_that_is_down(hub, pull, cache):
    assert "owner/modle is neither a folder nor a model" in pull(model="owner/modle").refusal()
    hub.close()
    assert "check the network" in pull().refusal()
    assert not cache.exists()
