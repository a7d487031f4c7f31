"""Writes golden/pooling.jsonl: the raw float32 outputs of each model of pooling_models.py, one model a line.

    python tests/reference/make_pooling_golden.py

Needs torch, transformers and sentence-transformers.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from pooling_models import COMPARED_TOKENS, MODELS, PAIRS, STEP_TOKEN, TEXTS, write_model

CLASSES = {
    "classify": transformers.AutoModelForSequenceClassification,
    "pairs": transformers.AutoModelForSequenceClassification,
    "tokens": transformers.AutoModelForTokenClassification,
    "steps": transformers.AutoModel,
    "compare": transformers.AutoModelForCausalLM,
}


def step_scores(folder, hidden):
    """Qwen's process reward models bring their own class. Its head is this, on transformers' Qwen2Model."""
    weights = load_file(folder / "model.safetensors")
    hidden = torch.relu(
        torch.nn.functional.linear(hidden, weights["score.0.weight"], weights["score.0.bias"])
    )
    return torch.nn.functional.linear(hidden, weights["score.2.weight"], weights["score.2.bias"])


@torch.inference_mode()
def outputs(folder, kind):
    if kind == "embed":
        encoder = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
        yield from encoder.encode(TEXTS, batch_size=1)
        return
    model, report = CLASSES[kind].from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for encoding in tokenizer.encode_batch(PAIRS if kind == "pairs" else TEXTS):
        ids = torch.tensor([encoding.ids])
        types = {"token_type_ids": torch.tensor([encoding.type_ids])} if kind == "pairs" else {}
        result = model(ids, attention_mask=torch.ones_like(ids), **types)[0]
        if kind == "steps":
            yield step_scores(folder, result[ids == STEP_TOKEN])
        elif kind == "compare":
            yield result[0, -1, COMPARED_TOKENS[:1]] - result[0, -1, COMPARED_TOKENS[1:]]
        else:
            yield result[0]


def main():
    torch.set_num_threads(1)
    lines = []
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_model(Path(scratch), model)
            values = [np.array(output.tolist()).round(5).tolist() for output in outputs(folder, model.kind)]
        lines.append(json.dumps({"name": name, "outputs": values}, separators=(",", ":")) + "\n")
    (Path(__file__).parent / "golden/pooling.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
