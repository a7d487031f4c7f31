"""Real embedding models, a reranker and a classifier against their own libraries, with no flag but -tp."""

import base64
import itertools

import numpy as np
import pytest

import task_cases
from serving import Server
from task_cases import REAL_CLASSIFIER, REAL_PAIRS, REAL_RERANKER, SENTENCES
from task_helpers import ANSWERS, assert_close, column

pytestmark = [pytest.mark.hub, pytest.mark.long]


def pytest_generate_tests(metafunc):
    """Without --thorough the first embedding model runs on one shard, and every other model on two."""
    thorough = metafunc.config.option.thorough
    if "name" in metafunc.fixturenames:
        every = list(itertools.product(task_cases.REAL_EMBEDDERS, (1, 2)))
        metafunc.parametrize(("name", "shards"), every if thorough else [every[0], *every[3::2]])
    else:
        metafunc.parametrize("shards", [1, 2] if thorough else [2])


def test_embeddings(real_model, name, shards):
    with Server(real_model(name), "-tp", shards) as server:
        reply = server.client.embeddings.create(model=name, input=SENTENCES)
    vectors = np.array([item.embedding for item in reply.data])
    expected = np.array([np.frombuffer(base64.b64decode(text), "<f2") for text in ANSWERS[name]], float)
    norms, expected_norms = np.linalg.norm(vectors, axis=1), np.linalg.norm(expected, axis=1)
    cosines = (vectors * expected).sum(1) / (norms * expected_norms)
    print(f"the lowest cosine is {cosines.min():.8f}")
    assert cosines.min() >= 0.9999
    assert_close(norms / expected_norms, np.ones(len(SENTENCES)), 1e-3)


def test_reranking(real_model, shards):
    queries, documents = zip(*REAL_PAIRS, strict=True)
    with Server(real_model(REAL_RERANKER), "-tp", shards) as server:
        scores = column(server.post("/score", {"text_1": queries, "text_2": documents}), "score")
    print(f"the largest error is {np.abs(np.subtract(scores, ANSWERS[REAL_RERANKER])).max():.1e}")
    assert_close(scores, ANSWERS[REAL_RERANKER], 1e-3)


def test_classification(real_model, shards):
    with Server(real_model(REAL_CLASSIFIER), "-tp", shards) as server:
        reply = server.post("/classify", {"input": SENTENCES, "truncate_prompt_tokens": -1})
    expected = [[row["NEGATIVE"], row["POSITIVE"]] for row in ANSWERS[REAL_CLASSIFIER]]
    print(f"the largest error is {np.abs(np.subtract(column(reply, 'probs'), expected)).max():.1e}")
    assert_close(column(reply, "probs"), expected, 1e-3)
    assert column(reply, "label") == [max(row, key=row.get) for row in ANSWERS[REAL_CLASSIFIER]]
