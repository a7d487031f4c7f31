"""TRL's asynchronous client, unchanged, swaps adapters as its trainer does. trl_rounds.py trains with it."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest import mock

import golden
import lora_models
from serving import Server
from trainer import Rollout

ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": 1, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1}
# As in TRL's manual.
FLAGS = ("--logprobs-mode", "processed_logprobs", "--max-logprobs", 100, "--enable-lora", "--max-loras", 6)
FLAGS += ("--weight-transfer-config", '{"backend":"nccl"}', "--dtype", "float32")


def load_client():
    """TRL is installed without PyTorch, so the packages around the client's module are empty stand-ins."""
    (folder,) = find_spec("trl").submodule_search_locations
    names = ("accelerate", "accelerate.logging", "trl", "trl.generation", "trl.import_utils")
    modules = {name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in names}
    modules["trl.generation"].__path__ = [f"{folder}/generation"]
    with mock.patch.dict(sys.modules, modules):
        return importlib.import_module("trl.generation.async_vllm_client").AsyncVLLMClient


def test_three_rounds_match_peft(tiny_model, tmp_path):
    with Server(tiny_model(), *FLAGS, "-tp", 2, env=ENVIRONMENT) as server:
        client = load_client()(server.url, timeout=60)
        client.wait_for_server_ready()
        assert (client.get_dtype(), client.get_world_size()) == ("torch.float32", 2)
        assert client.get_max_model_len() == 512 and client.get_server_info()["lora_config"]["max_loras"] == 6
        for version, name in enumerate(["plain", "patterns", "vocabulary"]):
            client.pause()
            held = Rollout(server, max_tokens=9, model=f"policy-v{version - 1}" if version else server.name)
            client.load_lora_adapter(
                f"policy-v{version}", str(lora_models.write_adapter(tmp_path / name, name))
            )
            client.resume()
            assert held.choices()[0]["finish_reason"] == "length"
            client.unload_lora_adapter(f"policy-v{version - 2}")
            server.name = f"policy-v{version}"
            golden.assert_matches_in_float32(server, f"lora-{name}")


def test_the_variable_for_adapters_opens_nothing_alone(tiny_model, tmp_path):
    with Server(tiny_model(), "--enable-lora", env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1}) as server:
        body = {"lora_name": "a", "lora_path": str(lora_models.write_adapter(tmp_path, "plain"))}
        status, text = server.request("POST", "/v1/load_lora_adapter", body)
        assert status == 400 and "--allow-runtime-lora" in text
