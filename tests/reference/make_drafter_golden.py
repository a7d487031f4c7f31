"""Writes golden/drafters.jsonl: what each model of drafter_models.py drafts along its target's greedy reply.

    python tests/reference/make_drafter_golden.py

Needs torch, transformers and speculators.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

import drafter_models
import large_families
import tiny_models
from drafter_models import DEPTH, EAGLES, GOLDEN, MTPS, NEW_TOKENS, PROMPT, TOP_TOKENS, V4, V4_CONFIG
from make_large_golden import class_of

EXACT = {"dtype": torch.float32, "attn_implementation": "eager"}


def run(model, tokens):
    return model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)


def load_eagle(folder, name, target):
    """Gives a function from the known tokens and those drafted so far to the next logits."""
    sys.modules["speculators.train.data"] = mock.MagicMock()  # its clients and data sets are not needed
    eagle3 = importlib.import_module("speculators.models.eagle3")
    settings = EAGLES[name]
    if "transformer_layer_config" not in settings:
        settings = drafter_models.speculators_config(settings, draft_vocab_size=settings["draft_vocab_size"])
    config = eagle3.Eagle3SpeculatorConfig(**settings)
    config.transformer_layer_config._attn_implementation = "eager"
    model = eagle3.Eagle3DraftModel(config).float()
    saved = load_file(folder / "model.safetensors")
    tensors = {key.replace("midlayer.", "layers.0."): values for key, values in saved.items()}
    tensors.setdefault("embed_tokens.weight", target.get_input_embeddings().weight)
    ids = torch.arange(config.draft_vocab_size) + tensors.pop("d2t", 0)
    missing, unexpected = torch.nn.Module.load_state_dict(model, tensors, strict=False)
    assert not unexpected and all(key.startswith(("verifier", "d2t", "t2d")) for key in missing), missing
    passes = []
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: passes.append(logits))

    def guess(known, drafted):
        # In pass j, the library gives each row the token that comes j places after its own.
        tokens = known + drafted
        states = run(target, tokens[:-1]).hidden_states
        taps = torch.cat([states[layer] for layer in drafter_models.taps_of(settings)], dim=-1)
        inputs = torch.tensor([tokens[1:]])
        model(taps, inputs, torch.zeros_like(inputs), ttt_steps=len(drafted) + 1)
        logits = torch.full((drafter_models.VOCABULARY,), -torch.inf)
        logits[ids] = passes[-1][0, len(known) - 2]
        return logits

    return guess


class NoLayer(torch.nn.Module):
    def __init__(self, *_):
        super().__init__()

    def forward(self, states, **_):
        return states


def load_mtp(folder, name, target):
    """A copy of the model, with the MTP layer and its norm in place of the last ones, runs that layer."""
    tensors = drafter_models.mtp_tensors(name)
    last, own, modules = drafter_models.mtp_names(name, tensors)
    tensors |= {key.replace(own, last): values for key, values in tensors.items() if key.startswith(own)}
    tensors[last.partition("layers")[0] + "norm.weight"] = tensors[modules[3]]
    large_families.write_model(folder / "copy", name, tensors=tensors)
    model = class_of(name).from_pretrained(folder / "copy", **EXACT)
    decoder = model.get_decoder()
    joiner = MtpLayer(decoder.config, NoLayer, type(decoder.norm), 0, use_post_norm=False)
    saved = load_file(folder / "model.safetensors")
    joiner.load_state_dict(
        {
            f"{part}.weight": saved[key]
            for part, key in zip(("enorm", "hnorm", "eh_proj"), modules, strict=False)
        }
    )
    joined = []
    decoder.layers[-1].register_forward_pre_hook(lambda _module, inputs: (joined[-1], *inputs[1:]))

    def guess(known, drafted):
        features = run(target, known[:-1]).hidden_states[-1]
        for count in range(len(drafted) + 1):
            tokens = known[1:] + drafted[:count]
            embeddings = model.get_input_embeddings()(torch.tensor([tokens]))
            joined.append(joiner(embeddings, features, None, None, None, None))
            result = run(model, tokens)
            features = torch.cat([features, result.hidden_states[-1][:, -1:]], dim=1)
        return result.logits[0, -1]

    return guess


def load_v4_mtp(folder, _name, target):
    """A model of one layer runs the MTP layer. Streams and embedding join as in DeepSeek's model.py."""
    saved = drafter_models.v4_tensors()
    own = {key.removeprefix("mtp.0."): values for key, values in saved.items() if key.startswith("mtp.0.")}
    joiners = {key: own.pop(f"{key}.weight") for key in ("enorm", "hnorm", "e_proj", "h_proj")}
    tensors = {key: saved[key] for key in ("embed.weight", "head.weight")}
    tensors |= {
        key if key.startswith(("hc_head", "norm")) else f"layers.0.{key}": values
        for key, values in own.items()
    }
    config = V4_CONFIG | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
    tiny_models.write_model(folder / "copy", tiny_models.Recipe(config, "BF16"), tensors)
    model, report = class_of(V4).from_pretrained(folder / "copy", output_loading_info=True, **EXACT)
    assert not report["missing_keys"], report
    stored = load_file(folder / "model.safetensors")
    joiners = {key: stored[f"mtp.0.{key}.weight"].float() for key in joiners}
    streams, joined = [], []
    for each in (target, model):
        each.model.hc_head.register_forward_pre_hook(lambda _module, inputs: streams.append(inputs[0]))
    model.model.layers[0].register_forward_pre_hook(lambda _module, inputs: (joined[-1], *inputs[1:]))

    def project(values, norm, matrix):
        return (
            torch.rms_norm(values, values.shape[-1:], joiners[norm], config["rms_norm_eps"])
            @ joiners[matrix].T
        )

    def guess(known, drafted):
        run(target, known[:-1])
        features = streams[-1]
        for count in range(len(drafted) + 1):
            tokens = known[1:] + drafted[:count]
            embeddings = project(model.get_input_embeddings()(torch.tensor([tokens])), "enorm", "e_proj")
            joined.append(embeddings.unsqueeze(2) + project(features, "hnorm", "h_proj"))
            logits = run(model, tokens).logits
            features = torch.cat([features, streams[-1][:, -1:]], dim=1)
        return logits[0, -1]

    return guess


def drafts_of(name, scratch):
    folder, settings = drafter_models.write_pair(scratch, name)
    target = (class_of(name) if name in MTPS else transformers.LlamaForCausalLM).from_pretrained(
        folder, **EXACT
    )
    load = load_v4_mtp if name == V4 else load_mtp if name in MTPS else load_eagle
    guess = load(Path(settings.get("model", folder)), name, target)
    tokens, drafts = list(PROMPT), {}
    for _ in range(NEW_TOKENS - 2):
        tokens.append(int(run(target, tokens).logits[0, -1].argmax()))
        draft = drafts[len(tokens)] = []
        for _ in range(DEPTH):
            logprobs, ids = guess(tokens, [top[0][0] for top in draft]).log_softmax(-1).topk(TOP_TOKENS)
            draft.append([[int(i), round(float(value), 5)] for i, value in zip(ids, logprobs, strict=True)])
    return drafts


def main():
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.compiler.set_stance("force_eager")
    lines = []
    for name in [*EAGLES, *MTPS]:
        with tempfile.TemporaryDirectory() as scratch:
            line = {"name": name, "drafts": drafts_of(name, Path(scratch))}
        lines.append(json.dumps(line, separators=(",", ":")) + "\n")
    GOLDEN.write_text("".join(lines))


if __name__ == "__main__":
    main()
