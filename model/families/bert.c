/* The encoders: BERT; RoBERTa and XLM-R, which number positions from past the padding token; and DistilBERT,
 * which has no token types. All norm after each block, and have a bias everywhere. */
#include <string.h>

#include "model/families/family.h"

#define MAX_TOKEN_TYPES 1024

#define ENCODER_DEFAULTS                                                                              \
    .hidden_size = 768, .mlp.width = 3072, .attention.query_heads = 12, .max_context = 512,           \
    .norms.epsilon = 1e-12, .mlp.activation = ACTIVATION_GELU, .attention.reach = REACH_WHOLE_RUN,    \
    .embedding.learned_positions = true, .norms.layer_norm = true, .norms.placement = NORM_OF_STREAM, \
    .attention.qkv_bias = true, .attention.output_bias = true, .mlp.form = MLP_PLAIN
#define BERT_DEFAULTS ENCODER_DEFAULTS, .layers = 12, .embedding.token_types = 2

#define EMBEDDING_NAMES                                                                                 \
    {NAME_EMBEDDING, "embeddings.word_embeddings"}, {NAME_POSITIONS, "embeddings.position_embeddings"}, \
        {NAME_TOKEN_TYPES, "embeddings.token_type_embeddings"},                                         \
    {                                                                                                   \
        NAME_EMBEDDING_NORM, "embeddings.LayerNorm"                                                     \
    }
#define BERT_NAMES                                                                                  \
    EMBEDDING_NAMES, {NAME_LAYERS, "encoder.layer"}, {NAME_QUERY, "attention.self.query"},          \
        {NAME_KEY, "attention.self.key"}, {NAME_VALUE, "attention.self.value"},                     \
        {NAME_ATTENTION_OUTPUT, "attention.output.dense"},                                          \
        {NAME_NORM_AFTER_ATTENTION, "attention.output.LayerNorm"}, {NAME_UP, "intermediate.dense"}, \
        {NAME_DOWN, "output.dense"},                                                                \
    {                                                                                               \
        NAME_NORM_AFTER_MLP, "output.LayerNorm"                                                     \
    }
#define OLD_BUFFERS "*embeddings.position_ids", "*embeddings.token_type_ids"

static bool read_shape(const cJSON *config, struct family_settings *settings, struct error *error)
{
    if (!config_read_shape(config, settings, error))
        return false;
    settings->attention.unrotated = settings->attention.head_size;
    return (settings->attention.kv_heads == settings->attention.query_heads &&
            settings->attention.query_heads * settings->attention.head_size == settings->hidden_size) ||
           FAIL(error, "an encoder's %d heads must divide its hidden size, %d, and each have its own keys",
                settings->attention.query_heads, settings->hidden_size);
}

static bool read_bert(const cJSON *config, struct family_settings *settings, struct error *error)
{
    const char *positions = "absolute";
    if (!read_shape(config, settings, error) ||
        !config_read_activation(config, "hidden_act", settings, error) ||
        !json_read_number(config, "layer_norm_eps", 0, 1, &settings->norms.epsilon, error) ||
        !json_read_int32(config, "type_vocab_size", 1, MAX_TOKEN_TYPES, &settings->embedding.token_types,
                         error) ||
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
    .names.renames = {BERT_NAMES},
    .names.prefixes = {{"", ""}, {"bert.", ""}},
    .classifiers = {"bert.pooler.dense", DENSE_TANH, "classifier", "classifier"},
    .ignored = {OLD_BUFFERS, "*pooler.dense.*", "cls.*"},
};

static bool read_roberta(const cJSON *config, struct family_settings *settings, struct error *error)
{
    int32_t padding = 1;
    if (!read_bert(config, settings, error) ||
        !json_read_int32(config, "pad_token_id", 0, settings->max_context, &padding, error))
        return false;
    settings->embedding.first_position = padding + 1;
    settings->max_context -= settings->embedding.first_position;
    return settings->max_context > 0 ||
           FAIL(error, "max_position_embeddings leaves no position after pad_token_id, %d", padding);
}

#define ROBERTA_FAMILY                                                                                   \
    .read = read_roberta, .names.renames = {BERT_NAMES}, .names.prefixes = {{"", ""}, {"roberta.", ""}}, \
    .classifiers = {"classifier.dense", DENSE_TANH, "classifier.out_proj", "classifier"},                \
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

static bool read_distilbert(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return json_read_int32(config, "n_layers", 1, STACK_MAX_LAYERS, &settings->layers, error) &&
           json_read_int32(config, "dim", 1, CONFIG_MAX_WIDTH, &settings->hidden_size, error) &&
           json_read_int32(config, "hidden_dim", 1, CONFIG_MAX_WIDTH, &settings->mlp.width, error) &&
           json_read_int32(config, "n_heads", 1, CONFIG_MAX_HEADS, &settings->attention.query_heads, error) &&
           read_shape(config, settings, error) &&
           config_read_activation(config, "activation", settings, error);
}

const struct family family_distilbert = {
    .architecture = "DistilBertModel",
    .model_type = "distilbert",
    .defaults = {ENCODER_DEFAULTS, .layers = 6, .vocabulary_size = 30522},
    .read = read_distilbert,
    .names.renames = {EMBEDDING_NAMES,
                      {NAME_LAYERS, "transformer.layer"},
                      {NAME_QUERY, "attention.q_lin"},
                      {NAME_KEY, "attention.k_lin"},
                      {NAME_VALUE, "attention.v_lin"},
                      {NAME_ATTENTION_OUTPUT, "attention.out_lin"},
                      {NAME_NORM_AFTER_ATTENTION, "sa_layer_norm"},
                      {NAME_UP, "ffn.lin1"},
                      {NAME_DOWN, "ffn.lin2"},
                      {NAME_NORM_AFTER_MLP, "output_layer_norm"}},
    .names.prefixes = {{"", ""}, {"distilbert.", ""}},
    .classifiers = {"pre_classifier", DENSE_RELU, "classifier", "classifier"},
    .ignored = {OLD_BUFFERS, "vocab_*"},
};
