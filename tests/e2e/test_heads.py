"""The routes of rerankers, classifiers and reward models, against their own libraries on tiny models."""

import base64
import json

import numpy as np
import pytest
from huggingface_hub import InferenceClient

import pooling_models
import task_cases
from serving import Server
from task_cases import INSTRUCTION, QUERY, TEXTS
from task_helpers import (
    ANSWERS,
    EXACT,
    assert_close,
    chat,
    column,
    golden,
    refusal,
    sigmoid,
    softmax,
    swift_choice,
    swift_content,
)

CROSS = ANSWERS["cross_encoder"]
LOGITS = golden("pooling.jsonl", "outputs")


def scores(server, **fields):
    return column(server.post("/score", {"text_1": QUERY, "text_2": TEXTS} | fields), "score")


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    folder = task_cases.write_cross_encoder(tmp_path_factory.mktemp("cross"))
    with Server(folder, "--task", "score", *EXACT) as server:
        yield server


@pytest.mark.parametrize(
    "names", [("text_1", "text_2"), ("queries", "documents"), ("queries", "items"), ("data_1", "data_2")]
)
def test_a_cross_encoder_scores_pairs(cross_encoder, names):
    many = cross_encoder.post("/score", dict(zip(names, [[QUERY], TEXTS], strict=True)))
    assert_close(column(many, "score"), CROSS["sigmoid"])
    assert ["truncated_tokens" in item for item in many["data"]] == [False, False, False, True]
    each = cross_encoder.post("/v1/score", dict(zip(names, [TEXTS, TEXTS[::-1]], strict=True)))
    assert_close(column(each, "score"), CROSS["each with each"])


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_first(cross_encoder, path):
    order = np.argsort(CROSS["raw"])[::-1].tolist()
    body = {"query": QUERY, "documents": [TEXTS[0], {"text": TEXTS[1]}, *TEXTS[2:]]}
    reply = cross_encoder.post(path, body | {"top_n": 0})
    assert reply["id"].startswith("rerank-") and reply["usage"]["total_tokens"] > 0
    assert [(item["index"], item["document"]["text"]) for item in reply["results"]] == [
        (index, TEXTS[index]) for index in order
    ]
    best = cross_encoder.post(path, body | {"top_n": 2, "return_documents": False, "use_activation": False})
    assert_close([item["relevance_score"] for item in best["results"]], sorted(CROSS["raw"])[:1:-1], 1e-3)
    assert not any("document" in item for item in best["results"])


def test_the_other_forms_of_a_pair(cross_encoder):
    pair = chat(QUERY, TEXTS[0])
    assert_close(swift_content(cross_encoder, pair), CROSS["sigmoid"][:1])
    assert_close(
        swift_content(cross_encoder, pair | {"reranker_use_activation": False}), CROSS["raw"][:1], 1e-3
    )
    classes = cross_encoder.post("/classify", {"input": [[QUERY, text] for text in TEXTS]})
    assert_close(np.ravel(column(classes, "probs")), CROSS["sigmoid"])
    ranking = cross_encoder.post("/", {"inputs": {"query": QUERY, "texts": TEXTS}})
    assert_close([item["score"] for item in ranking], sorted(CROSS["sigmoid"], reverse=True))
    assert [item["index"] for item in ranking] == np.argsort(CROSS["raw"])[::-1].tolist()


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/score", {"text_1": "a"}, "text_1 and text_2"),
        ("/score", {"text_1": "a", "text_2": []}, "text_2 must be a string, or a list"),
        ("/score", {"text_1": ["a", 5], "text_2": "b"}, "text_1 must be a string"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_1 has 2 texts and text_2 has 3"),
        ("/score", {"text_1": "a", "text_2": TEXTS, "truncate": False}, "text_2[3]: it has"),
        ("/score", {"text_1": "a", "text_2": "b", "dimensions": 1}, "only for embeddings"),
        ("/rerank", {"query": ["a"], "documents": ["b"]}, "a string in query"),
        ("/rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents must be"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/rerank", {"query": "a", "documents": ["b"], "max_tokens_per_doc": 5}, "max_tokens_per_doc"),
        ("/classify", {"input": TEXTS}, "input[3]: it has"),
        ("/classify", {"input": [["a", "b", "c"]]}, "is a pair"),
        ("/v1/embeddings", {"input": "a"}, "so use /score, /rerank, /classify, /pooling"),
        ("/v1/chat/completions", chat("a", system="b"), "takes two messages"),
        ("/v1/chat/completions", chat("a", "b", n=2), "n is not supported"),
    ],
    ids=str,
)
def test_bad_requests(cross_encoder, path, body, words):
    assert words in refusal(cross_encoder, path, body)


def test_the_tokenizer_s_settings_choose_the_cut_and_the_token_types(tmp_path):
    with Server(task_cases.write_cross_encoder(tmp_path, **task_cases.LEFT_WITHOUT_TYPES), *EXACT) as server:
        assert_close(scores(server), ANSWERS["cross_encoder_without_types"]["sigmoid"])


VLLM_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


@pytest.mark.parametrize(
    "options", [("--task", "generative_reranker", "-tp", 2), ("--hf-overrides", json.dumps(VLLM_RERANKER))]
)
def test_a_qwen_reranker_reads_the_text_of_its_model_card(tmp_path, options):
    expected = ANSWERS["qwen_reranker"]
    with Server(task_cases.write_qwen_reranker(tmp_path), *options, *EXACT) as server:
        assert_close(scores(server), expected["sigmoid"], 1e-3)
        assert_close(sigmoid(scores(server, use_activation=False)), expected["sigmoid"], 1e-3)
        assert_close(scores(server, instruction=INSTRUCTION), expected["instruction"], 1e-3)
        content = swift_content(server, chat(QUERY, TEXTS[0], system=INSTRUCTION))
        assert_close(content, expected["instruction"][:1], 1e-3)


def test_a_generative_reranker_that_sentence_transformers_saved(tmp_path):
    expected = ANSWERS["saved_reranker"]
    with Server(task_cases.write_saved_reranker(tmp_path), *EXACT) as server:
        assert_close(scores(server), expected["raw"], 1e-3)
        assert_close(scores(server, use_activation=True), sigmoid(expected["raw"]), 1e-3)
        assert_close(scores(server, instruction=INSTRUCTION), expected["instruction"], 1e-3)
        assert_close(swift_content(server, chat(QUERY, TEXTS[0])), sigmoid(expected["raw"][:1]), 1e-3)


def classifier(folder, problem):
    pooling_models.write_model(folder, pooling_models.MODELS["roberta"])
    return Server(folder, "--hf-overrides", json.dumps({"problem_type": problem}), *EXACT)


def probabilities(server, **fields):
    reply = server.post("/classify", {"input": pooling_models.TEXTS} | fields)
    assert column(reply, "label") == [f"label {index}" for index in np.argmax(LOGITS["roberta"], 1)]
    assert set(column(reply, "num_classes")) == {3}
    return column(reply, "probs")


def test_a_single_label(tmp_path):
    expected, text = softmax(LOGITS["roberta"]), pooling_models.TEXTS[0]
    order = np.argsort(expected[0])[::-1].tolist()
    with classifier(tmp_path, None) as server:
        assert_close(probabilities(server), expected, 1e-3)
        assert_close(probabilities(server, use_activation=False), LOGITS["roberta"], 1e-3)
        assert "so use /classify, /pooling" in refusal(server, "/score", {"text_1": "a", "text_2": "b"})

        choice = swift_choice(server, chat(text, top_logprobs=2, temperature=0.3))
        (entry,) = choice["logprobs"]["content"]
        assert choice["message"]["content"] == entry["index"] == order[0]
        assert [item["index"] for item in entry["top_logprobs"]] == order[:2]
        logprobs = [entry["logprobs"], entry["top_logprobs"][1]["logprob"]]
        assert_close(logprobs, np.log(expected[0, order[:2]]), 1e-3)

        client = InferenceClient(server.url, token="none")
        labels = client.text_classification(text, top_k=2, function_to_apply="sigmoid")
        assert [item.label for item in labels] == [f"label {index}" for index in order[:2]]
        assert_close([item.score for item in labels], sigmoid(LOGITS["roberta"])[0, order[:2]], 1e-3)


def test_several_labels(tmp_path):
    expected = sigmoid(LOGITS["roberta"])
    with classifier(tmp_path, "multi_label_classification") as server:
        assert_close(probabilities(server), expected, 1e-3)
        replies = server.post("/infer/", {"infer_requests": [chat(text) for text in pooling_models.TEXTS]})
    for reply, row in zip(replies, expected, strict=True):
        (choice,) = reply["choices"]
        assert choice["message"]["content"] == np.flatnonzero(row >= 0.5).tolist()
        assert_close(choice["logprobs"]["content"][0]["logprobs"], np.log(row[row >= 0.5]), 1e-3)
    assert 0 < (expected >= 0.5).sum() < expected.size


def test_regression(tmp_path):
    with classifier(tmp_path, "regression") as server:
        assert_close(probabilities(server), LOGITS["roberta"], 1e-3)
        choice = swift_choice(server, chat(pooling_models.TEXTS[0]))
    assert_close(choice["message"]["content"], LOGITS["roberta"][0], 1e-3)
    assert choice["logprobs"] is None


def test_a_reward_model_reads_a_chat_through_its_template(tmp_path):
    config = pooling_models.decoder("LlamaForSequenceClassification", "llama", 1)
    model = pooling_models.Model("classify", config, {"score.weight": (1, 64)}, "model.")
    with Server(task_cases.write_chatting(tmp_path, model), *EXACT) as server:

        def reward(body):
            return server.post("/classify", body | {"use_activation": False})["data"][0]["probs"][0]

        asked = "<|turn|>user\nHi<|end|><|turn|>assistant\n"
        assert swift_content(server, chat("Hi")) == reward({"input": asked})
        answered = reward({"input": asked + "Yo<|end|>"})
        assert swift_content(server, chat("Hi", "Yo")) == reward(chat("Hi", "Yo")) == answered
        assert "maximum context length" in refusal(server, "/classify", chat("Hi", "o" * 200))
        length = server.post("/tokenize", {"prompt": asked + "Yo<|end|>"})["count"]
        assert reward(chat("Hi", "Yo" + "o" * 200, truncate_prompt_tokens=length)) == answered


def test_a_process_reward_model_scores_each_step(tmp_path):
    """Its mark for a step takes the id of the token that the golden file was made with."""
    folder = task_cases.write_chatting(tmp_path, pooling_models.MODELS["qwen2-steps"])
    for name in ("tokenizer.json", "chat_template.jinja"):
        text = (folder / name).read_text().replace("<extra_0>", "<|role|>")
        mark = "<extra_0>" if name == "tokenizer.json" else "<|role|>"
        (folder / name).write_text(text.replace("<|turn|>", mark))
    texts = [text.replace("<|turn|>", "<extra_0>") for text in pooling_models.TEXTS]
    with Server(folder, *EXACT) as server:
        reply = server.post("/pooling", {"input": texts})
        assert set(column(reply, "object")) == {"pooling"}
        for steps, logits in zip(column(reply, "data"), LOGITS["qwen2-steps"], strict=True):
            assert_close(steps, softmax(logits), 1e-3)
        raw = server.post("/pooling", {"input": texts[2], "softmax": False, "encoding_format": "base64"})
        values = np.frombuffer(base64.b64decode(raw["data"][0]["data"]), "<f4")
        assert_close(values, np.ravel(LOGITS["qwen2-steps"][2]), 1e-3)

        marked = chat("2+2?", "Add.<extra_0>4<extra_0>")
        (steps,) = column(server.post("/pooling", marked), "data")
        assert len(steps) == 2 and swift_content(server, marked) == [step[1] for step in steps]
        assert swift_content(server, chat("2+2?", "Add.")) == [steps[0][1]]
        message = refusal(server, "/pooling", {"input": [texts[0], "plain"]})
        assert "input 1: it has no step to score" in message and "<extra_0>" in message
        assert "so use /pooling" in refusal(server, "/classify", {"input": "a"})
