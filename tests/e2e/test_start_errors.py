"""A server that cannot start says why in one line, exits with a failure and leaves nothing running."""

import json
import socket
import struct

import pytest

import tiny_models
from checkpoints import write_weights
from serving import Command, mpirun


def refusal(model, *options, **settings):
    return Command("serve", model, "--port", 0, "--device", "cpu", *options, **settings).refusal()


@pytest.mark.parametrize(
    "kept", [0, 5, 100, -1], ids=["empty", "in the length", "in the header", "last byte"]
)
def test_a_truncated_checkpoint(edited_model, kept):
    weights = edited_model() / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    assert "model.safetensors" in refusal(weights.parent, "-tp", 2)


def test_a_git_lfs_pointer_in_place_of_the_weights(edited_model):
    weights = edited_model() / "model.safetensors"
    weights.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n")
    assert "model.safetensors" in refusal(weights.parent)


@pytest.mark.parametrize(
    "change",
    [{"data_offsets": [0, 2]}, {"data_offsets": [-288, 0]}, {"shape": [2**62, 2**62]}, {"dtype": "I16"}],
    ids=str,
)
def test_a_header_that_misdescribes_a_tensor(edited_model, change):
    weights = edited_model() / "model.safetensors"
    data = weights.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:end])
    header["model.norm.weight"] |= change
    text = json.dumps(header).encode()
    weights.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])
    assert "model.norm.weight" in refusal(weights.parent)


def test_a_file_that_the_index_names_is_missing(edited_model):
    missing = edited_model("llama3") / "model-00002-of-00003.safetensors"
    missing.unlink()
    assert missing.name in refusal(missing.parent, "-tp", 2)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"intermediate_size": 256}, ["mlp", "256", "200"]),
        ({"num_hidden_layers": 3}, ["model.layers.2"]),
        ({"num_hidden_layers": 1}, ["model.layers.1"]),
        ({"tie_word_embeddings": False}, ["lm_head.weight"]),
        ({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, ["amba", "lama"]),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2}}, ["spiral"]),
        ({"rope_theta": None, "rope_parameters": {"rope_type": "spiral"}}, ["spiral"]),
        ({"hidden_act": "tanh"}, ["tanh"]),
        ({"num_key_value_heads": 4}, ["num_attention_heads is 9", "multiple of num_key_value_heads, 4"]),
        ({"num_attention_heads": 0}, ["num_attention_heads"]),
    ],
    ids=str,
)
def test_a_config_that_is_unsupported_or_does_not_match_the_weights(edited_model, changes, named):
    message = refusal(edited_model(**changes), "-tp", 2)
    assert all(part in message for part in named), message


def test_a_tensor_that_would_be_left_out_of_the_computation(edited_model):
    model = edited_model()
    name = "model.layers.0.self_attn.q_proj.bias"
    tensors = tiny_models.random_tensors(tiny_models.RECIPES["grouped"].config)
    write_weights(model, tensors | {name: tiny_models.random_tensor(name, (576,))}, "BF16")
    assert name in refusal(model)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_missing_or_broken_json_file(edited_model, name):
    path = edited_model() / name
    path.write_text('{"cut": ')
    assert name in refusal(path.parent)
    path.unlink()
    assert name in refusal(path.parent)


def test_pickled_weights_get_advice(edited_model):
    model = edited_model()
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    assert "save_pretrained" in refusal(model, "-tp", 2)


@pytest.mark.parametrize("launcher", [(), mpirun(2)], ids=["serve", "mpirun"])
def test_a_taken_port(tiny_model, launcher):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal(tiny_model(), "--port", port, launcher=launcher)
    assert str(port) in message and "--port" in message


def test_a_bad_checkpoint_under_the_user_s_mpirun(edited_model):
    assert "model.layers.2" in refusal(edited_model(num_hidden_layers=3), launcher=mpirun(2))


def test_a_pool_too_small_for_a_page_or_for_the_context(tiny_model):
    assert "it has 100 bytes and one page needs" in refusal(tiny_model(), "--kv-cache-memory-bytes", 100)
    assert "--max-model-len" in refusal(
        tiny_model(), "--kv-cache-memory-bytes", 100_000, "--max-model-len", 500
    )


def test_a_pool_larger_than_memory(tiny_model):
    assert "--kv-cache-memory-bytes is 64.0 TiB" in refusal(tiny_model(), "--kv-cache-memory-bytes", 2**46)


def test_weights_larger_than_memory(edited_model):
    model = edited_model(hidden_size=2**15, intermediate_size=2**19, num_hidden_layers=500)
    assert "too little memory on cpu: a shard's weights need" in refusal(
        model, "--load-format", "dummy", "-tp", 2
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--max-num-sqs", 4], "--max-num-seqs"),
        (["--max_num_seqs=0"], "--max-num-seqs"),
        (["--dtype", "float64"], "bfloat16"),
        (["--port", "http"], "http"),
        (["--threads"], "--threads"),
    ],
    ids=str,
)
def test_usage_errors_have_status_2(tiny_model, options, named):
    assert named in Command("serve", tiny_model(), "--port", 0, *options).refusal(status=2)


def test_options_beyond_the_model_s_limits(tiny_model):
    assert "10 shards are too many: each needs a query head and the model has 9" in refusal(
        tiny_model(), "-tp", 10
    )
    assert "max_position_embeddings is 512" in refusal(tiny_model(), "--max-model-len", 513)


def test_a_shard_count_that_is_not_mpirun_s(tiny_model):
    message = refusal(tiny_model(), "-tp", 3, launcher=mpirun(2))
    assert "need 3 ranks for a replica, but mpirun started 2" in message


def test_help_lists_the_options():
    text = Command("serve", "--help").result()
    assert all(
        option in text for option in ("--tensor-parallel-size", "--kv-cache-memory-bytes", "--revision")
    )
