"""Small seeded models for the forward-only tasks: each encoder family, pooling and head.

They read bytes, through the tiny tokenizer. Their sizes divide badly, and their folders are like real ones.
"""

import json
from dataclasses import dataclass, field

import family_models
import tiny_models
from checkpoints import uniform, write_weights
from family_models import VOCABULARY, random_tensor, shape
from tiny_tokenizer import EOS, TURN

CONTEXT = 160
PROMPT = "find: "
STEP_TOKEN = TURN
COMPARED_TOKENS = (ord("y"), ord("n"))
EVERY_POOLING = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def _letters(length):
    return "".join(map(chr, uniform(f"text {length}", (length,), ord("A"), ord("Z")).astype(int)))


# Byte 1 is RoBERTa's padding token, and </s> a decoder's. With the prompt, the last text fills the context.
TEXTS = [
    "x<|turn|>",
    "a\x01b<|turn|>\x01</s></s>",
    f"{_letters(14)}<|turn|><|turn|>{_letters(17)}<|turn|>Z",
    f"{_letters(40)}<|turn|>{_letters(50)}<|turn|>{_letters(3)}",
    f"{_letters(CONTEXT - len(PROMPT) - 1)}<|turn|>",
]
PAIRS = [(TEXTS[0], TEXTS[1]), (TEXTS[2], TEXTS[0]), (TEXTS[2], TEXTS[3])]


@dataclass(frozen=True)
class Model:
    kind: str  # embed, classify, pairs, tokens, steps or compare
    config: dict
    head: dict = field(default_factory=dict)  # the shapes of its tensors
    prefix: str = ""  # of the body's tensors
    dtype: str = "F32"
    poolings: tuple = ()
    dense: tuple = ()  # the configs of sentence-transformers' modules
    skips_prompt: bool = False
    tensorflow_names: bool = False
    options: tuple = ()  # that the server needs to compute what the golden file holds


def encoder(architecture, model_type, labels=None, **others):
    sizes = {"hidden_size": 60, "num_attention_heads": 5, "intermediate_size": 200, "num_hidden_layers": 2}
    if model_type == "distilbert":
        sizes = {"dim": 48, "n_heads": 3, "hidden_dim": 136, "n_layers": 3}
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT + 2 * ("roberta" in model_type),
        **sizes,
        **labelled(labels),
        **others,
    }


def labelled(count):
    return {"id2label": {str(index): f"label {index}" for index in range(count)}} if count else {}


def decoder(architecture, model_type, labels=None, **others):
    return (
        shape(architecture, model_type, 64, 4, 2, 136, max_position_embeddings=CONTEXT)
        | labelled(labels)
        | others
    )


def linear(name, outputs, inputs):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def dense(inputs, outputs, activation, **others):
    path = "linear.Identity" if activation == "Identity" else f"activation.{activation}"
    return {
        "in_features": inputs,
        "out_features": outputs,
        "activation_function": f"torch.nn.modules.{path}",
    } | others


ROBERTA_HEAD = linear("classifier.dense", 60, 60) | linear("classifier.out_proj", 3, 60)

MODELS = {
    "bert": Model(
        "embed", encoder("BertForMaskedLM", "bert", layer_norm_eps=0.05), {"cls.predictions.bias": (9,)},
        "bert.", poolings=EVERY_POOLING, skips_prompt=True, tensorflow_names=True,
    ),
    "bert-pairs": Model(
        "pairs", encoder("BertForSequenceClassification", "bert", 1, hidden_size=96, num_attention_heads=3),
        linear("bert.pooler.dense", 96, 96) | linear("classifier", 1, 96), "bert.", "F16",
    ),
    "roberta": Model(
        "classify", encoder("RobertaForSequenceClassification", "roberta", 3, type_vocab_size=1),
        ROBERTA_HEAD, "roberta.",
    ),
    "xlm-roberta": Model(
        "classify", encoder("XLMRobertaForSequenceClassification", "xlm-roberta", 3, hidden_act="gelu_new"),
        ROBERTA_HEAD, "roberta.", "BF16",
    ),
    "xlm-roberta-dense": Model(
        "embed", encoder("XLMRobertaModel", "xlm-roberta", type_vocab_size=1), dtype="BF16",
        poolings=["mean"], dense=(
            dense(60, 70, "Tanh"), dense(70, 21, "GELU", use_residual=True),
            dense(21, 21, "Sigmoid", use_residual=True, bias=False), dense(21, 9, "Identity"),
        ),
    ),
    "distilbert": Model(
        "classify", encoder("DistilBertForSequenceClassification", "distilbert", 2),
        linear("pre_classifier", 48, 48) | linear("classifier", 2, 48), "distilbert.",
    ),
    "distilbert-tokens": Model(
        "tokens", encoder("DistilBertForTokenClassification", "distilbert", 2, activation="relu"),
        linear("classifier", 2, 48), "distilbert.",
    ),
    "llama-poolings": Model(
        "embed", decoder("LlamaForCausalLM", "llama"), {"lm_head.weight": (VOCABULARY, 64)}, "model.",
        poolings=EVERY_POOLING, skips_prompt=True,
    ),
    "qwen3-last": Model(
        "embed", decoder("Qwen3Model", "qwen3", head_dim=64), dtype="BF16", poolings=["lasttoken"],
    ),
    "mistral-score": Model(
        "classify", decoder("MistralForSequenceClassification", "mistral", 3, pad_token_id=EOS),
        {"score.weight": (3, 64)}, "model.",
    ),
    "qwen2-steps": Model(
        "steps", decoder("Qwen2ForProcessRewardModel", "qwen2", 2),
        linear("score.0", 64, 64) | linear("score.2", 2, 64), "model.",
        options=("--pooler-config", json.dumps({"step_tag_id": STEP_TOKEN})),
    ),
    "gemma2-compare": Model(
        "compare", decoder("Gemma2ForCausalLM", "gemma2", head_dim=16, final_logit_softcapping=3.0),
        prefix="model.", options=("--hf-overrides", json.dumps({"classifier_from_token": ["n", "y"]})),
    ),
}  # fmt: skip


def encoder_shapes(config):
    if config["model_type"] == "distilbert":
        hidden, mlp, count, layers = config["dim"], config["hidden_dim"], config["n_layers"], "transformer"
        square = [f"attention.{name}_lin" for name in ("q", "k", "v", "out")]
        up, down, norms, types = "ffn.lin1", "ffn.lin2", ["sa_layer_norm", "output_layer_norm"], {}
    else:
        hidden, mlp, count = (
            config[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers")
        )
        square = [f"attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense")]
        layers, up, down = "encoder", "intermediate.dense", "output.dense"
        norms = ["attention.output.LayerNorm", "output.LayerNorm"]
        types = {"token_type": config.get("type_vocab_size", 2)}
    layer = dict.fromkeys(square, (hidden, hidden)) | dict.fromkeys(norms, (hidden,))
    layer |= {up: (mlp, hidden), down: (hidden, mlp)}
    modules = {
        f"{layers}.layer.{index}.{name}": sizes for index in range(count) for name, sizes in layer.items()
    }
    tables = {"word": VOCABULARY, "position": config["max_position_embeddings"]} | types
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, hidden) for name, rows in tables.items()}
    for name, sizes in (modules | {"embeddings.LayerNorm": (hidden,)}).items():
        shapes |= {f"{name}.weight": sizes, f"{name}.bias": sizes[:1]}
    return shapes


def is_encoder(model):
    return "bert" in model.config["model_type"]


def random_tensors(model):
    if is_encoder(model):
        body = encoder_shapes(model.config)
    else:
        whole = family_models.tensor_shapes(model.config).items()
        body = {name.removeprefix("model."): sizes for name, sizes in whole if name.startswith("model.")}
    shapes = {model.prefix + name: sizes for name, sizes in body.items()} | model.head
    tensors = {name: random_tensor(name, sizes, model.config["model_type"]) for name, sizes in shapes.items()}
    if not model.tensorflow_names:
        return tensors
    return {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in tensors.items()
    }


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_dense(folder, config):
    write_json(folder / "config.json", config)
    sizes = config["out_features"], config["in_features"]
    shapes = linear("linear", *sizes) if config.get("bias", True) else {"linear.weight": sizes}
    if config.get("use_residual") and sizes[0] != sizes[1]:
        shapes["residual.weight"] = sizes
    write_weights(folder, {name: random_tensor(name, size, "") for name, size in shapes.items()}, "F32")


def write_modules(folder, model):
    paths = ["", "1_Pooling", *(f"{2 + index}_Dense" for index in range(len(model.dense)))]
    types = [f"sentence_transformers.models.{path[2:] or 'Transformer'}" for path in paths]
    modules = [{"idx": i, "name": str(i), "path": path, "type": types[i]} for i, path in enumerate(paths)]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": CONTEXT})
    pooling = {"pooling_mode": list(model.poolings), "include_prompt": not model.skips_prompt}
    write_json(
        folder / "1_Pooling/config.json", {"embedding_dimension": model.config["hidden_size"]} | pooling
    )
    prompts = {"prompts": {"query": PROMPT}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    for path, config in zip(paths[2:], model.dense, strict=True):
        write_dense(folder / path, config)


def write_model(folder, model):
    tiny_models.write_model(folder, tiny_models.Recipe(model.config, model.dtype), random_tensors(model))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["post_processor"]["pair"][-1] = {"Sequence": {"id": "B", "type_id": 1}}
    write_json(folder / "tokenizer.json", tokenizer)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "pad_token": "<|end|>"}
    write_json(folder / "tokenizer_config.json", settings)
    if model.poolings:
        write_modules(folder, model)
    return folder
