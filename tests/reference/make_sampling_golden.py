"""Writes golden/sampling.jsonl: transformers' answers in float32 with penalties, biases, cuts and beams.

Each line has its kind, a prompt, the fields of a completions request, and the answer.

    python tests/reference/make_sampling_golden.py

Needs torch and transformers.
"""

import json
import math
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LogitsProcessor

import tiny_models
from tiny_tokenizer import EOS

MODEL = "grouped"
PROMPTS = {len(prompt): prompt for prompt in tiny_models.token_prompts()}


class OpenAiPenalties(LogitsProcessor):
    """transformers has none. This is the formula of OpenAI's manual, which counts only the output."""

    def __init__(self, prompt_length, fields):
        self.prompt_length = prompt_length
        self.presence, self.frequency = fields.get("presence_penalty", 0), fields.get("frequency_penalty", 0)

    def __call__(self, input_ids, scores):
        output = input_ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add(1, output, torch.ones(output.shape))
        return scores - counts * self.frequency - (counts > 0) * self.presence


def generate(model, prompt, fields, **settings):
    bias = [[[int(token)], float(value)] for token, value in fields.get("logit_bias", {}).items()]
    allowed = fields.get("allowed_token_ids")
    return model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=fields["max_tokens"],
        min_new_tokens=fields.get("min_tokens"),
        repetition_penalty=fields.get("repetition_penalty", 1.0),
        sequence_bias=bias or None,
        suppress_tokens=allowed and sorted(set(range(model.config.vocab_size)) - set(allowed)),
        eos_token_id=[EOS, *fields.get("stop_token_ids", [])],
        pad_token_id=EOS,
        logits_processor=[OpenAiPenalties(len(prompt), fields)],
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )


def raw_logprobs(model, tokens):
    """Of each token after the first."""
    logprobs = model(torch.tensor([tokens])).logits[0, :-1].double().log_softmax(-1)
    return [round(logprobs[place, token].item(), 5) for place, token in enumerate(tokens[1:])]


def greedy(model, prompt, fields):
    tokens = generate(model, prompt, fields, do_sample=False).sequences[0].tolist()
    return {"tokens": tokens[len(prompt) :], "logprobs": raw_logprobs(model, tokens)[len(prompt) - 1 :]}


def beams(model, prompt, fields):
    result = generate(
        model,
        prompt,
        fields,
        do_sample=False,
        num_beams=fields["num_beams"],
        num_return_sequences=fields["n"],
        length_penalty=fields["length_penalty"],
    )
    lengths = (result.beam_indices >= 0).sum(1).tolist()
    outputs = [
        row[len(prompt) :][:length] for row, length in zip(result.sequences.tolist(), lengths, strict=True)
    ]
    return {"beams": outputs, "scores": [round(score, 5) for score in result.sequences_scores.tolist()]}


def shares(model, prompt, fields):
    cuts = {"top_k": 0} | {
        name: fields[name] for name in ("temperature", "top_k", "top_p", "min_p") if name in fields
    }
    (scores,) = generate(model, prompt, fields, do_sample=True, **cuts).scores
    weights = scores[0].double().softmax(-1).tolist()
    return {"shares": [[token, round(share, 6)] for token, share in enumerate(weights) if share > 0]}


def modes(model, prompt, fields):
    """The first step's logits as they are, and as they are sampled from. A token that is cut has null."""
    cuts = {"top_k": 0} | {
        name: fields[name] for name in ("temperature", "top_k", "top_p", "min_p") if name in fields
    }
    sampling = {"do_sample": True, **cuts} if fields["temperature"] else {"do_sample": False}
    result = generate(model, prompt, fields, output_logits=True, **sampling)
    return {
        name: [round(value, 5) if math.isfinite(value) else None for value in values[0][0].tolist()]
        for name, values in (("raw", result.logits), ("processed", result.scores))
    }


def scores(model, prompt, _):
    return {"logprobs": raw_logprobs(model, prompt)}


def cases(model):
    def favourites(length):
        """Tokens that the model comes to after this prompt, so that stopping on them matters."""
        return greedy(model, PROMPTS[length], {"max_tokens": 12})["tokens"]

    bias = {str(token): value for token, value in [(0, 4), (63, 5), (64, 5.5), (191, 6), (266, 5)]}
    for length in (1, 17, 100):
        plain = favourites(length)
        for fields in [
            {"repetition_penalty": 1.6},
            {"repetition_penalty": 0.6},
            {"logit_bias": bias | {str(plain[0]): -100}},
            {"logit_bias": bias, "presence_penalty": 1.5},
            {"logit_bias": bias, "frequency_penalty": 0.7},
            {"logit_bias": bias, "repetition_penalty": 1.2, "presence_penalty": -1, "frequency_penalty": 0.4},
            {"stop_token_ids": [plain[4], plain[9]]},
            {"stop_token_ids": [plain[4], plain[9]], "min_tokens": 5},
            {"logit_bias": {str(EOS): 100}, "min_tokens": 7},
            {"allowed_token_ids": [3, 31, 32, 130, 200, 255], "frequency_penalty": 1},
        ]:
            yield greedy, length, {"max_tokens": 24} | fields

    for length in (2, 15, 33):
        stops = sorted(set(favourites(length)[2:8]))
        for fields in [
            {"num_beams": 2, "n": 1, "length_penalty": 1.0},
            {"num_beams": 5, "n": 5, "length_penalty": 1.0},
            {"num_beams": 4, "n": 4, "length_penalty": 1.0, "stop_token_ids": stops},
            {"num_beams": 4, "n": 3, "length_penalty": 0.0, "stop_token_ids": stops},
            {"num_beams": 3, "n": 3, "length_penalty": 2.0, "stop_token_ids": stops},
            {"num_beams": 3, "n": 2, "length_penalty": -1.0, "stop_token_ids": stops, "min_tokens": 6},
            {"num_beams": 12, "n": 12, "length_penalty": 0.6, "stop_token_ids": stops},
        ]:
            yield beams, length, {"max_tokens": 20} | fields

    for fields in [
        {"temperature": 1.0},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 30, "top_p": 0.8, "min_p": 0.25},
        {"temperature": 1.2, "top_p": 0.7, "repetition_penalty": 0.5, "logit_bias": bias},
    ]:
        yield shares, 1, {"max_tokens": 1} | fields

    for length in (1, 2, 16, 17, 65, 129):
        yield scores, length, {}

    for fields in [
        {"temperature": 0, "repetition_penalty": 1.6},
        {"temperature": 0.6},
        {"temperature": 2.0, "top_k": 30, "top_p": 0.8, "min_p": 0.25},
        {"temperature": 1.2, "top_p": 0.9, "repetition_penalty": 0.5, "logit_bias": bias},
        {"temperature": 1.0, "allowed_token_ids": [3, 31, 32, 130, 200, 255]},
    ]:
        yield modes, 17, {"max_tokens": 1} | fields


@torch.inference_mode()
def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny_models.write_model(Path(scratch), tiny_models.RECIPES[MODEL])
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    lines = [
        {"kind": kind.__name__, "prompt_length": length, "fields": fields}
        | kind(model, PROMPTS[length], fields)
        for kind, length, fields in cases(model)
    ]
    path = Path(__file__).parent / "golden" / "sampling.jsonl"
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


if __name__ == "__main__":
    main()
