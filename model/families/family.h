/* A model family: its defaults and features, the keys of config.json that it adds, and what its checkpoints
 * call their tensors. Each file in this folder is one family, or a few that are nearly alike. */
#pragma once

#include "base/json.h"
#include "model/model_config.h"

/* A module's tensors are NAME.weight and NAME.bias. The model's features decide which ones exist, and
 * shard/models/parameters.c gives their shapes. */
enum module {
    MODULE_NONE,
    MODULE_HEAD,
    /* In the body. */
    MODULE_EMBEDDING,
    MODULE_POSITIONS,
    MODULE_TOKEN_TYPES,
    MODULE_EMBEDDING_NORM,
    MODULE_FINAL_NORM,
    MODULE_LAYERS,
    /* In a layer, which is named LAYERS.number. */
    MODULE_ATTENTION_NORM,
    MODULE_QUERY,
    MODULE_KEY,
    MODULE_VALUE,
    MODULE_QUERY_NORM,
    MODULE_KEY_NORM,
    MODULE_ATTENTION_OUTPUT,
    MODULE_ATTENTION_OUTPUT_NORM,
    MODULE_MLP_NORM,
    MODULE_GATE,
    MODULE_UP,
    MODULE_DOWN,
    MODULE_MLP_OUTPUT_NORM,
    MODULE_ROUTER,
    MODULE_EXPERTS,
    /* In an expert, which is named EXPERTS.number. */
    MODULE_EXPERT_GATE,
    MODULE_EXPERT_UP,
    MODULE_EXPERT_DOWN,
    MODULE_COUNT,
};

/* What precedes the names in one kind of checkpoint. */
struct name_prefixes {
    const char *body;
    const char *head;
};

/* The whole names of the modules in a family's classification heads. */
struct classifier_names {
    const char *hidden;               /* NULL, or a square layer that comes before `sequences` */
    enum dense_activation activation; /* after it */
    const char *sequences;
    const char *tokens;
};

enum {
    FAMILY_MAX_PREFIXES = 2,
    FAMILY_MAX_IGNORED = 4,
};

struct family {
    const char *architecture;
    const char *model_type;
    const char *nested_in; /* the key that holds the text model's config, if there is more than text */

    /* What transformers takes where a key is missing, and the family's features. KV heads and head size may
     * be 0, to follow from the other sizes. */
    struct model_config defaults;
    /* Reads what `config_read_shape` and `config_read_rope` do not, and usually calls both. */
    bool (*read)(const cJSON *config, struct model_config *model, struct error *error);

    /* Only the names that are not Llama's. Neighbours with one name are rows of one tensor, in this order. */
    const char *modules[MODULE_COUNT];
    struct name_prefixes prefixes[FAMILY_MAX_PREFIXES]; /* none for Llama's; the checkpoint shows which */
    bool transposed_layers;                             /* their matrices are stored [inputs, outputs] */
    struct classifier_names classifiers;                /* none for Llama's */
    const char *ignored[FAMILY_MAX_IGNORED];            /* shell patterns of tensors that play no part */

    /* NULL, or the vision tower's names, and a reader that takes all of config.json once the text model is
     * read. */
    const struct family *tower;
};

/* Every family; `model_config.family` is a place in it. */
/* clang-format off */
#define FOR_EACH_FAMILY(X) \
    X(llama) X(mistral) X(mixtral) X(qwen2) X(qwen3) X(qwen3_moe) X(phi3) X(gemma2) X(gemma3) \
    X(gemma3_vision) X(gpt2) X(bert) X(roberta) X(xlm_roberta) X(distilbert) X(idefics3) X(smolvlm)
/* clang-format on */

#define LLAMA_DEFAULTS                                                                                 \
    .layers = 32, .hidden_size = 4096, .mlp_size = 11008, .query_heads = 32, .vocabulary_size = 32000, \
    .max_context = 2048, .norm_epsilon = 1e-6, .rope.base = 1e4

#define DECLARE_FAMILY(name) extern const struct family family_##name;
FOR_EACH_FAMILY(DECLARE_FAMILY)

const struct family *family_of(const struct model_config *model);

/* Readers for families to share. Each leaves a default alone where its key is missing. */

enum {
    CONFIG_MAX_WIDTH = 1 << 20,
    CONFIG_MAX_HEADS = 4096,
    CONFIG_MAX_VOCABULARY = 1 << 24,
};

/* The sizes and the norms' epsilon, under the keys that Llama has for them. */
bool config_read_shape(const cJSON *config, struct model_config *model, struct error *error);
bool config_read_activation(const cJSON *config, const char *key, struct model_config *model,
                            struct error *error);
/* attention_bias, which is for all four projections. */
bool config_read_attention_bias(const cJSON *config, struct model_config *model, struct error *error);
/* sliding_window, where null means none. With a window, the layers from `first_sliding` on slide. */
bool config_read_window(const cJSON *config, int32_t first_sliding, struct model_config *model,
                        struct error *error);
/* layer_types, which overrules a family's own rule. */
bool config_read_layer_types(const cJSON *config, struct model_config *model, struct error *error);
bool config_read_experts(const cJSON *config, struct model_config *model, struct error *error);
/* Fails if the key is true. */
bool config_refuse(const cJSON *config, const char *key, struct error *error);
/* Whether the key is there with the value null, which `json_get` takes for absence. */
bool config_is_null(const cJSON *config, const char *key);

/* One RoPE for all layers, in either spelling. A default original context marks Phi-3's dialect, which alone
 * has partial rotation and calls LongRoPE by older names. */
bool config_read_rope(const cJSON *config, struct model_config *model, struct error *error);
/* One RoPE of a family that has several. `base_key` is in `config`; the other two may be NULL. */
bool config_read_one_rope(const cJSON *config, const char *base_key, const cJSON *parameters,
                          const cJSON *scaling, struct model_config *model, struct rope_config *rope,
                          struct error *error);
