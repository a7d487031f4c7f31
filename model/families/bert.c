/* The encoders: BERT; RoBERTa and XLM-R, which number positions from past the padding token; and DistilBERT,
 * which has no token types. All norm after each block, and have a bias everywhere. */
#include <string.h>

#include "model/families/family.h"

#define MAX_TOKEN_TYPES 1024

#define ENCODER_DEFAULTS                                                                                \
    .hidden_size = 768, .mlp_size = 3072, .query_heads = 12, .max_context = 512, .norm_epsilon = 1e-12, \
    .activation = ACTIVATION_GELU, .encoder = true, .learned_positions = true, .layer_norms = true,     \
    .post_norms = true, .qkv_bias = true, .attention_output_bias = true, .plain_mlp = true
#define BERT_DEFAULTS ENCODER_DEFAULTS, .layers = 12, .token_types = 2

#define EMBEDDING_NAMES                                        \
    [MODULE_EMBEDDING] = "embeddings.word_embeddings",         \
    [MODULE_POSITIONS] = "embeddings.position_embeddings",     \
    [MODULE_TOKEN_TYPES] = "embeddings.token_type_embeddings", \
    [MODULE_EMBEDDING_NORM] = "embeddings.LayerNorm"
#define BERT_NAMES                                                                                 \
    EMBEDDING_NAMES, [MODULE_LAYERS] = "encoder.layer", [MODULE_QUERY] = "attention.self.query",   \
                     [MODULE_KEY] = "attention.self.key", [MODULE_VALUE] = "attention.self.value", \
                     [MODULE_ATTENTION_OUTPUT] = "attention.output.dense",                         \
                     [MODULE_ATTENTION_OUTPUT_NORM] = "attention.output.LayerNorm",                \
                     [MODULE_UP] = "intermediate.dense", [MODULE_DOWN] = "output.dense",           \
                     [MODULE_MLP_OUTPUT_NORM] = "output.LayerNorm"
#define OLD_BUFFERS "*embeddings.position_ids", "*embeddings.token_type_ids"

static bool read_shape(const cJSON *config, struct model_config *model, struct error *error)
{
    if (!config_read_shape(config, model, error))
        return false;
    model->unrotated = model->head_size;
    return (model->kv_heads == model->query_heads &&
            model->query_heads * model->head_size == model->hidden_size) ||
           FAIL(error, "an encoder's %d heads must divide its hidden size, %d, and each have its own keys",
                model->query_heads, model->hidden_size);
}

static bool read_bert(const cJSON *config, struct model_config *model, struct error *error)
{
    const char *positions = "absolute";
    if (!read_shape(config, model, error) || !config_read_activation(config, "hidden_act", model, error) ||
        !json_read_number(config, "layer_norm_eps", 0, 1, &model->norm_epsilon, error) ||
        !json_read_int32(config, "type_vocab_size", 1, MAX_TOKEN_TYPES, &model->token_types, error) ||
        !json_read_string(config, "position_embedding_type", &positions, error))
        return false;
    if (strcmp(positions, "absolute") != 0)
        return FAIL(error, "position_embedding_type %s is not supported; supported: absolute", positions);
    return config_refuse(config, "is_decoder", error) && config_refuse(config, "add_cross_attention", error);
}

const struct family family_bert = {
    .architecture = "BertModel",
    .model_type = "bert",
    .defaults = {BERT_DEFAULTS, .vocabulary_size = 30522},
    .read = read_bert,
    .modules = {BERT_NAMES},
    .prefixes = {{"", ""}, {"bert.", ""}},
    .classifiers = {"bert.pooler.dense", DENSE_TANH, "classifier", "classifier"},
    .ignored = {OLD_BUFFERS, "*pooler.dense.*", "cls.*"},
};

static bool read_roberta(const cJSON *config, struct model_config *model, struct error *error)
{
    int32_t padding = 1;
    if (!read_bert(config, model, error) ||
        !json_read_int32(config, "pad_token_id", 0, model->max_context, &padding, error))
        return false;
    model->first_position = padding + 1;
    model->max_context -= model->first_position;
    return model->max_context > 0 ||
           FAIL(error, "max_position_embeddings leaves no position after pad_token_id, %d", padding);
}

#define ROBERTA_FAMILY                                                                       \
    .read = read_roberta, .modules = {BERT_NAMES}, .prefixes = {{"", ""}, {"roberta.", ""}}, \
    .classifiers = {"classifier.dense", DENSE_TANH, "classifier.out_proj", "classifier"},    \
    .ignored = {OLD_BUFFERS, "*pooler.dense.*", "lm_head.*"}

const struct family family_roberta = {
    .architecture = "RobertaModel",
    .model_type = "roberta",
    .defaults = {BERT_DEFAULTS, .vocabulary_size = 50265},
    ROBERTA_FAMILY,
};

const struct family family_xlm_roberta = {
    .architecture = "XLMRobertaModel",
    .model_type = "xlm-roberta",
    .defaults = {BERT_DEFAULTS, .vocabulary_size = 30522},
    ROBERTA_FAMILY,
};

static bool read_distilbert(const cJSON *config, struct model_config *model, struct error *error)
{
    return json_read_int32(config, "n_layers", 1, MODEL_MAX_LAYERS, &model->layers, error) &&
           json_read_int32(config, "dim", 1, CONFIG_MAX_WIDTH, &model->hidden_size, error) &&
           json_read_int32(config, "hidden_dim", 1, CONFIG_MAX_WIDTH, &model->mlp_size, error) &&
           json_read_int32(config, "n_heads", 1, CONFIG_MAX_HEADS, &model->query_heads, error) &&
           read_shape(config, model, error) && config_read_activation(config, "activation", model, error);
}

const struct family family_distilbert = {
    .architecture = "DistilBertModel",
    .model_type = "distilbert",
    .defaults = {ENCODER_DEFAULTS, .layers = 6, .vocabulary_size = 30522},
    .read = read_distilbert,
    .modules = {EMBEDDING_NAMES, [MODULE_LAYERS] = "transformer.layer", [MODULE_QUERY] = "attention.q_lin",
                [MODULE_KEY] = "attention.k_lin", [MODULE_VALUE] = "attention.v_lin",
                [MODULE_ATTENTION_OUTPUT] = "attention.out_lin",
                [MODULE_ATTENTION_OUTPUT_NORM] = "sa_layer_norm", [MODULE_UP] = "ffn.lin1",
                [MODULE_DOWN] = "ffn.lin2", [MODULE_MLP_OUTPUT_NORM] = "output_layer_norm"},
    .prefixes = {{"", ""}, {"distilbert.", ""}},
    .classifiers = {"pre_classifier", DENSE_RELU, "classifier", "classifier"},
    .ignored = {OLD_BUFFERS, "vocab_*"},
};
