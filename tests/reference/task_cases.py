"""The models and inputs with which the routes of forward-only tasks are held against their own libraries."""

import json

import pooling_models
from pooling_models import Model, decoder, dense, encoder, write_json
from tiny_tokenizer import CHAT_TEMPLATE, END_OF_TURN

REAL_EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
REAL_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# The last is longer than any of the real models takes.
SENTENCES = [
    "A trireme was an ancient warship with three banks of oars.",
    "",
    "  what a DULL, lifeless film...\n",
    "It isn't bad, though hardly the best I've seen",
    "Die Galeere wurde von 170 Ruderern bewegt; naïve café, İstanbul.",
    "三段櫂船は古代の軍船である。 Трирема — боевой корабль 🚢",
    "def f(x):\n\treturn x ** 2  # [SEP] and </s> are special",
    "".join(f"On day {day} the crew rowed {day * 7 % 23 + 10} miles. " for day in range(1, 70)),
]
QUESTION = "How were ancient warships moved?"
REAL_PAIRS = [(QUESTION, text) for text in SENTENCES if text] + [(SENTENCES[-1], SENTENCES[-1][:1500])]

# The tiny models read bytes. Only the last text is too long for them.
TEXTS = ["Row, Boat", "é\0x", "the sea", "Far Too Long For A Tiny Model, " * 20]
QUERY = "which Ship?"
INSTRUCTION = "be brief: "
PROMPTS = {"query": "q: ", "document": "d: ", "title": "T: "}
LEFT_WITHOUT_TYPES = {"truncation_side": "left", "model_input_names": ["input_ids", "attention_mask"]}
QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "yes", "no"]
PAIR_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }} {{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|end|>Fits?{% endif %}"
)


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def add_tokens(folder, names):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    last = tokenizer["added_tokens"][-1]
    tokenizer["added_tokens"] += [
        last | {"id": END_OF_TURN + 1 + index, "content": name} for index, name in enumerate(names)
    ]
    write_json(folder / "tokenizer.json", tokenizer)


def list_modules(folder, *paths):
    package = {"LogitScore": "cross_encoder.modules.logit_score"}
    names = [path[2:] or "Transformer" for path in paths]
    types = [f"sentence_transformers.{package.get(name, 'models')}.{name}" for name in names]
    modules = [{"idx": i, "name": str(i), "path": path, "type": types[i]} for i, path in enumerate(paths)]
    write_json(folder / "modules.json", modules)


def write_embedder(folder):
    """In sentence-transformers' older layout, with every module that is supported."""
    model = Model("embed", encoder("BertModel", "bert"), poolings=["mean"], dense=(dense(120, 16, "Tanh"),))
    pooling_models.write_model(folder, model)
    list_modules(folder, "", "1_Pooling", "2_Dense", "3_Normalize")
    flags = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_max_tokens": True,
        "pooling_mode_cls_token": False,
    }
    write_json(
        folder / "1_Pooling/config.json", {"word_embedding_dimension": 60, "include_prompt": False} | flags
    )
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 32, "do_lower_case": True})
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS})
    return folder


def write_cross_encoder(folder, **settings):
    pooling_models.write_model(folder, pooling_models.MODELS["bert-pairs"])
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    edit_json(folder / "tokenizer_config.json", model_max_length=40, model_input_names=inputs)
    edit_json(folder / "tokenizer_config.json", **settings)
    return folder


def write_qwen_reranker(folder):
    """Like Qwen3-Reranker, it says nowhere that it is one."""
    config = decoder("Qwen3ForCausalLM", "qwen3", head_dim=16, tie_word_embeddings=True)
    model = Model("compare", config | {"max_position_embeddings": 400, "vocab_size": 275}, prefix="model.")
    add_tokens(pooling_models.write_model(folder, model), QWEN_TOKENS)
    return folder


def write_saved_reranker(folder):
    """A generative reranker as sentence-transformers saves it."""
    config = decoder("LlamaForCausalLM", "llama", tie_word_embeddings=True)
    pooling_models.write_model(folder, Model("compare", config, prefix="model."))
    list_modules(folder, "", "1_LogitScore")
    output = {"method": "forward", "method_output_name": "logits"}
    transformer = {
        "transformer_task": "text-generation",
        "modality_config": {"text": output, "message": output | {"format": "flat"}},
        "module_output_name": "causal_logits",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }
    general = {
        "model_type": "CrossEncoder",
        "activation_fn": "torch.nn.modules.linear.Identity",
        "prompts": {"query": "judge"},
        "default_prompt_name": "query",
    }
    write_json(folder / "sentence_bert_config.json", transformer)
    write_json(folder / "config_sentence_transformers.json", general)
    write_json(folder / "1_LogitScore/config.json", {"true_token_id": ord("1"), "false_token_id": ord("0")})
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    return folder


def write_chatting(folder, model):
    """A model of pooling_models.py's kind with a chat template, and Qwen's mark for a step."""
    add_tokens(pooling_models.write_model(folder, model), ["<extra_0>"])
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder
