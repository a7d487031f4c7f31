"""What encoders need of a tokenizer, against the `tokenizers` library: pairs, cuts, and the older files."""

import json
import random

import pytest
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, Tokenizer, processors

from test_tokenizer import ask, launch
from tokenizer_cases import seeded_texts

BERT_MARKERS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_MARKERS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def template(pair):
    return processors.TemplateProcessing("[CLS] $A [SEP]", pair, [("[CLS]", 2), ("[SEP]", 3)])


PROCESSORS = {
    "none": None,
    "bert": processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
    "roberta": processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2)),
    "bert template": template("[CLS] $A [SEP] $B:1 [SEP]:1"),
    "llama template": template("[CLS] $A [CLS]:1 $B:1"),
    "untyped template": template("[CLS] $A [SEP] [SEP] $B [SEP]"),
}


def trained_wordpiece(**settings):
    library = BertWordPieceTokenizer(**settings)
    library.train_from_iterator(
        seeded_texts(200, seed=1), 1500, special_tokens=BERT_MARKERS, show_progress=False
    )
    return library


@pytest.fixture(scope="module")
def wordpiece():
    return trained_wordpiece().to_str()


@pytest.mark.parametrize("name", PROCESSORS)
def test_texts_and_pairs_are_cut_and_framed_as_the_library_does(wordpiece, tmp_path, name):
    library = Tokenizer.from_str(wordpiece)
    library.post_processor = PROCESSORS[name]
    library.save(str(tmp_path / "tokenizer.json"))
    generator = random.Random(5)
    texts = seeded_texts(100, seed=2)
    requests = [
        {
            "frame": generator.sample(texts, generator.choice([1, 2, 2])),
            "limit": generator.choice([6, 7, 12, 25, 40, 10000]),
            "left": generator.random() < 0.3,
            "special": generator.random() < 0.8,
        }
        for _ in range(400)
    ]
    _, *replies = ask(tmp_path, requests)
    for request, reply in zip(requests, replies, strict=True):
        library.no_truncation()
        whole = library.encode(*request["frame"], add_special_tokens=request["special"])
        library.enable_truncation(request["limit"], direction="left" if request["left"] else "right")
        cut = library.encode(*request["frame"], add_special_tokens=request["special"])
        assert reply["ids"] == cut.ids, request
        assert [int(i >= reply["second"]) for i in range(len(cut))] == cut.type_ids, request
        assert reply["dropped"] == len(whole) - len(cut)
    assert sum(reply["dropped"] > 0 for reply in replies) > 100


@pytest.mark.parametrize("pair", ["$B [SEP] $A:1", "$A [SEP] $B:1 [CLS]:2", "$A:1 [SEP] $B"])
def test_an_unusual_pair_template_fails_only_pairs(wordpiece, tmp_path, pair):
    library = Tokenizer.from_str(wordpiece)
    library.post_processor = template(pair)
    library.save(str(tmp_path / "tokenizer.json"))
    requests = [{"frame": texts, "limit": 99, "special": True} for texts in [["a"], ["a", "b"]]]
    _, single, double = ask(tmp_path, requests)
    assert single["ids"] == library.encode("a").ids
    assert "template for pairs is not supported" in double["error"]


def assert_encodes_like(library, folder, markers):
    texts = seeded_texts(300, seed=3, markers=markers)
    pairs = list(zip(texts, reversed(texts), strict=True))
    _, *replies = ask(folder, [{"frame": pair, "limit": 10**6, "special": True} for pair in pairs])
    assert [reply["ids"] for reply in replies] == [library.encode(*pair).ids for pair in pairs]


@pytest.mark.parametrize("lower", [True, False])
def test_vocab_txt_serves_in_place_of_tokenizer_json(tmp_path, lower):
    trained_wordpiece(lowercase=lower).save_model(str(tmp_path))
    library = BertWordPieceTokenizer(str(tmp_path / "vocab.txt"), lowercase=lower)
    size = library.get_vocab_size()
    library.add_tokens(["zebra~", "aardvark~"])
    (tmp_path / "added_tokens.json").write_text(json.dumps({"aardvark~": size + 1, "zebra~": size}))
    (tmp_path / "config.json").write_text('{"model_type": "distilbert"}')
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lower}))
    assert_encodes_like(library, tmp_path, [*BERT_MARKERS, "zebra~", "Aardvark~"])

    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    assert "has no tokenizer.json" in launch(tmp_path, []).stderr.decode()


def test_vocab_json_and_merges_serve_for_roberta(tmp_path):
    library = ByteLevelBPETokenizer()
    library.train_from_iterator(
        seeded_texts(200, seed=1), 600, special_tokens=ROBERTA_MARKERS, show_progress=False
    )
    library.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    library.save_model(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "RobertaTokenizerFast"}')
    assert_encodes_like(library, tmp_path, ROBERTA_MARKERS)
