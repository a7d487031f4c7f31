"""Writes golden/tasks.jsonl: what sentence-transformers and transformers answer for task_cases.py.

    python tests/reference/make_task_golden.py

Needs torch, transformers, sentence-transformers and the hub. Real embeddings are kept as float16, in base64.
"""

import base64
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import task_cases as cases
from task_cases import INSTRUCTION, QUERY, TEXTS

FLOAT32 = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
PAIRS = [(QUERY, text) for text in TEXTS]


def embedder(folder):
    model = SentenceTransformer(str(cases.write_embedder(folder)), **FLOAT32)
    queries, documents = model.encode_query(TEXTS), model.encode_document(TEXTS[::-1])
    return {
        "plain": model.encode(TEXTS),
        "title": model.encode(TEXTS, prompt_name="title"),
        "instruction": model.encode(TEXTS, prompt=INSTRUCTION),
        "five dimensions": model.encode(TEXTS, truncate_dim=5, normalize_embeddings=True),
        "unnormalized": SentenceTransformer(modules=list(model)[:-1], device="cpu").encode(TEXTS),
        "one with many": model.similarity(model.encode_query(QUERY), model.encode_document(TEXTS))[0],
        "each with each": model.similarity_pairwise(queries, documents),
    }


def cross_encoder(folder):
    model = CrossEncoder(str(cases.write_cross_encoder(folder)), **FLOAT32)
    return {
        "sigmoid": model.predict(PAIRS),
        "raw": model.predict(PAIRS, activation_fn=torch.nn.Identity()),
        "each with each": model.predict(list(zip(TEXTS, TEXTS[::-1], strict=True))),
    }


def cross_encoder_without_types(folder):
    model = CrossEncoder(str(cases.write_cross_encoder(folder, **cases.LEFT_WITHOUT_TYPES)), **FLOAT32)
    return {"sigmoid": model.predict(PAIRS)}


def saved_reranker(folder):
    model = CrossEncoder(str(cases.write_saved_reranker(folder)), **FLOAT32)
    return {
        "raw": model.predict(PAIRS, batch_size=1),
        "instruction": model.predict(PAIRS, prompt=INSTRUCTION, batch_size=1),
    }


@torch.inference_mode()
def qwen_reranker(folder):
    """The way of Qwen3-Reranker's model card: the middle is cut, and yes and no share a softmax."""
    model = transformers.AutoModelForCausalLM.from_pretrained(cases.write_qwen_reranker(folder))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    opening = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    )
    ending = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")[1:]
    answers = tokenizer.convert_tokens_to_ids(["no", "yes"])

    def score(instruction, text):
        start = tokenizer.encode(f"{opening}<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {text}")
        ids = start[1:][: model.config.max_position_embeddings - len(ending)] + ending
        return model(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[1].item()

    usual = "Given a web search query, retrieve relevant passages that answer the query"
    return {
        "sigmoid": [score(usual, text) for text in TEXTS],
        "instruction": [score(INSTRUCTION, text) for text in TEXTS],
    }


def rounded(values):
    return np.array(values.tolist() if hasattr(values, "tolist") else values).round(6).tolist()


def answers():
    for make in (embedder, cross_encoder, cross_encoder_without_types, saved_reranker, qwen_reranker):
        with tempfile.TemporaryDirectory() as scratch:
            yield make.__name__, {key: rounded(values) for key, values in make(Path(scratch)).items()}
    for name in cases.REAL_EMBEDDERS:
        vectors = SentenceTransformer(name, **FLOAT32).encode(cases.SENTENCES)
        yield name, [base64.b64encode(vector.astype("<f2").tobytes()).decode() for vector in vectors]
    yield cases.REAL_RERANKER, rounded(CrossEncoder(cases.REAL_RERANKER, **FLOAT32).predict(cases.REAL_PAIRS))
    classify = transformers.pipeline("text-classification", cases.REAL_CLASSIFIER, device="cpu", top_k=None)
    results = classify(cases.SENTENCES, truncation=True)
    yield cases.REAL_CLASSIFIER, [{item["label"]: round(item["score"], 6) for item in row} for row in results]


def main():
    torch.set_num_threads(1)
    lines = [
        json.dumps({"name": name, "answers": values}, separators=(",", ":")) for name, values in answers()
    ]
    (Path(__file__).parent / "golden/tasks.jsonl").write_text("".join(line + "\n" for line in lines))


if __name__ == "__main__":
    main()
