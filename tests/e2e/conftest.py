"""The models and servers that tests share. Each is made on first use and lasts for the whole run."""

import functools
import json
import shutil
import signal
import warnings

import pytest

pytest.register_assert_rewrite("golden", "serving", "task_helpers")

import real_models  # noqa: E402
import scripted_agent  # noqa: E402
import tiny_models  # noqa: E402
from serving import SANITIZED, Command, Endings, Server  # noqa: E402

# Servers run in sessions of their own, so a run that is told to end must unwind and stop them.
signal.signal(signal.SIGTERM, signal.default_int_handler)


# What reads other people's bytes or outlives a fault. The conformance suite covers the kernels.
SANITIZED_FILES = """
    access adapters agent_history agent_streams anthropic bad_requests batch_resume call_formats
    chat_templates client_expectations command_lines conversations decoding downloads embeddings
    every_dialect fuzz_corpus grammar heads http hub huggingface image_files image_requests joining kserve
    limits logs memory_budget metrics quantized_checkpoints reasoning recovery request_fields responses
    routes run_batch saved_folders schema_keywords senders small_fields soak start_errors stream_framing
    structured_output swift task_settings teams text_output tokenizer tokenizer_pairs tools web_pages
    nodes offloading traces admin_routes trainer_fields weight_updates
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that CI runs under the sanitizers. The scalar kernels are very slow there."""
    for item in items:
        is_slow = "scalar" in item.name or "megabyte" in item.name
        is_unfit = any(map(item.get_closest_marker, ("hub", "long", "resources")))
        if item.path.stem.removeprefix("test_") in SANITIZED_FILES.split() and not is_slow and not is_unfit:
            item.add_marker(pytest.mark.sanitized)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the longer form of each test that has one")


@pytest.fixture(scope="session", autouse=True)
def endings():
    Server.endings = Endings()
    yield Server.endings
    Server.endings.check(wait=True)


@pytest.fixture(autouse=True)
def servers_have_ended_well(endings):
    yield
    endings.check(wait=False)


@pytest.fixture(scope="session")
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a model in tiny_models.RECIPES. Tests must not change it."""

    @functools.cache
    def folder(name="grouped"):
        return tiny_models.write_model(tmp_path_factory.mktemp(name), tiny_models.RECIPES[name])

    return folder


@pytest.fixture(scope="session")
def streaming_model(tiny_model, tmp_path_factory):
    """For thousands of tokens. Sanitizers make a step ten times as slow, so there it is much smaller."""
    if not SANITIZED:
        return tiny_model()
    recipe = tiny_models.Recipe(tiny_models.llama_config(48, 3, 136, 267, num_key_value_heads=1), "BF16")
    return tiny_models.write_model(tmp_path_factory.mktemp("streaming"), recipe)


@pytest.fixture
def edited_model(tiny_model, tmp_path):
    """Gives a private copy of a tiny model, with these keys of config.json changed; None removes one."""

    def folder(name="grouped", **changes):
        copy = shutil.copytree(tiny_model(name), tmp_path / name)
        config = tiny_models.RECIPES[name].config | changes
        (copy / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
        return copy

    return folder


@pytest.fixture(scope="session")
def real_model():
    """Takes a hub id or a name in real_models.MODELS. Gives the id once it is in the cache, or skips."""

    @functools.cache
    def download_failure(hub_id):
        if Command("pull", hub_id, env={"HF_HUB_OFFLINE": 1}).wait() == 0:
            return None
        pull = Command("pull", hub_id)
        pull.process.wait()  # as long as the download takes
        return pull.refusal() if pull.wait() else None

    def cached(name):
        hub_id = real_models.MODELS.get(name, name)
        if failure := download_failure(hub_id):
            warnings.warn(f"{hub_id} is NOT TESTED: {failure}", stacklevel=1)
            pytest.skip(f"{hub_id} is out of reach: {failure}")
        return hub_id

    return cached


@pytest.fixture(scope="session")
def server(tiny_model):
    """A random model on two shards, which split its heads unevenly."""
    with Server(tiny_model(), "-tp", 2, "--served-model-name", "tiny") as running:
        yield running


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """A model that follows the scripts of scripted_agent.py, on a server with two keys."""
    model = scripted_agent.write_model(tmp_path_factory.mktemp("agent"))
    flags = ["--served-model-name", "agent", "--api-key", "first", "second"]
    with Server(model, *flags, key="first") as running:
        yield running


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """A model that answers with tiny_models.RECITAL."""
    with Server(tiny_models.write_reciter(tmp_path_factory.mktemp("reciter")), "-tp", 2) as running:
        yield running
