/* A model family: its defaults, the keys of config.json that it adds, and what its checkpoints call their
 * tensors. Each file in this folder is one family, or a few that are nearly alike. A family only describes a
 * model, and computes nothing. */
#pragma once

#include "base/json.h"
#include "model/model_config.h"
#include "model/tensor_spec.h"

/* The block of a layer that lets tokens see one another. */
enum layer_mixer {
    MIXER_ATTENTION,
    MIXER_RECURRENT,
    MIXER_LATENT,
    MIXER_SPARSE,
    MIXER_SPARSE_WITHOUT_INDEXER,
    /* DeepSeek-V4's attention: over a window alone, with all entries, and with those that an indexer selects.
     */
    MIXER_WINDOWED,
    MIXER_COMPRESSED,
    MIXER_COMPRESSED_SPARSE,
    MIXER_NONE,
};

/* What config.json says: one block of each kind, and where layers differ from
 * those. `family_list_layers` turns this into a spec for each layer. With every feature at zero, this is a
 * Llama. */
struct family_settings {
    int32_t layers;
    int32_t hidden_size;
    int32_t vocabulary_size;
    int32_t max_context;
    struct embedding_spec embedding;
    struct logit_spec logits;
    struct norm_spec norms;
    struct streams_spec streams;
    float block_output_scale;
    bool has_layer_factors;
    int32_t drafting_layers;

    /* In defaults, KV heads and head size may be 0, to follow from the other sizes. A scale of 0 stands for
     * one over the root of the head size. The window is that of the layers that slide. */
    struct attention_spec attention;
    bool slides[STACK_MAX_LAYERS];
    struct attention_spec sliding_attention; /* if it has query heads, the layers that slide take this one */
    /* Above 0, the family knows partial_rotary_factor, and this is its default. */
    double rotated_share;
    /* These layers have neither RoPE nor head norms. They have this query temperature. */
    bool lacks_rope[STACK_MAX_LAYERS];
    struct query_temperature temperature_without_rope;
    struct rope_config rope;
    bool has_sliding_rope;
    struct rope_config sliding_rope;

    struct mlp_spec mlp;
    /* If the count of experts is above 0, the mixture replaces the MLP in each layer that is not `dense`. The
     * experts have the MLP's activation, and the MLP's width if their own is 0. */
    struct experts_spec experts;
    bool dense[STACK_MAX_LAYERS];
    bool lacks_mlp[STACK_MAX_LAYERS]; /* and experts too */
    bool routes_by_token[STACK_MAX_LAYERS];

    struct recurrent_spec recurrent;
    struct latent_spec latent;
    struct indexer_spec indexer;
    enum rope_pairs index_pairs;
    /* That of MIXER_COMPRESSED. The layers without entries take the sliding RoPE. */
    struct compressed_spec compressed;
    int32_t sparse_period; /* of MIXER_COMPRESSED_SPARSE */
    enum layer_mixer mixers[STACK_MAX_LAYERS];
};

/* What precedes the names in one kind of checkpoint. */
struct name_prefixes {
    const char *body;
    const char *head;
};

/* The whole names of the modules in a family's classification heads. */
struct classifier_names {
    const char *hidden;               /* NULL, or a square layer that comes before `sequences` */
    enum dense_activation activation; /* applied after the `hidden` layer */
    const char *sequences;
    const char *tokens;
};

enum {
    FAMILY_MAX_RENAMES = 16,
    FAMILY_MAX_PREFIXES = 3,
    FAMILY_MAX_IGNORED = 6,
};

/* How a checkpoint's names differ from the usual ones, the NAME_ macros, which are mostly Llama's. */
struct tensor_names {
    /* Parts of a fused matrix that get one name are rows of one saved tensor, in the parts' order. A usual
     * name that ends in a dot replaces the start of any name. The first entry that matches counts. */
    struct {
        const char *usual;
        const char *own;
    } renames[FAMILY_MAX_RENAMES];
    struct name_prefixes prefixes[FAMILY_MAX_PREFIXES]; /* none for Llama's; the checkpoint shows which */
    const char *other_layers; /* NULL, or what some checkpoints have in place of "layers" */
    bool transposed_layers;   /* their matrices are stored [inputs, outputs] */
    /* The same for stacked experts in floats. It counts only where their shape could be either. */
    bool transposed_experts;
};

struct family {
    const char *architecture;
    const char *other_architecture; /* NULL, or the name that transformers saves, if that differs */
    const char *model_type;
    const char *nested_in; /* the key that holds the text model's config, if there is more than text */

    /* What transformers takes where a key is missing, and the family's features. */
    struct family_settings defaults;
    /* Reads what `config_read_shape` and `config_read_rope` do not, and usually calls both. */
    bool (*read)(const cJSON *config, struct family_settings *settings, struct error *error);

    struct tensor_names names;
    struct classifier_names classifiers;     /* none for Llama's */
    const char *ignored[FAMILY_MAX_IGNORED]; /* shell patterns of tensors that play no part */

    /* NULL, or reads the vision tower from all of config.json, once the text model is complete. */
    bool (*read_tower)(const cJSON *root, struct model_config *model, struct error *error);
    const struct tensor_names *tower_names;
};

/* Every family; `model_config.family` is a place in it. */
/* clang-format off */
#define FOR_EACH_FAMILY(X) \
    X(llama) X(mistral) X(mixtral) X(qwen2) X(qwen3) X(qwen3_moe) X(phi3) X(gemma2) X(gemma3) \
    X(gemma3_vision) X(gpt2) X(bert) X(roberta) X(xlm_roberta) X(distilbert) X(idefics3) X(smolvlm) \
    X(granite_moe) X(qwen3_next) X(qwen3_5) X(qwen3_5_text) X(qwen3_5_moe) X(qwen3_5_moe_text) X(nemotron_h) \
    X(glm4_moe) X(minimax_m2) X(gpt_oss) X(mimo_v2_flash) X(gemma4) X(gemma4_text) X(llama4) X(llama4_text) \
    X(olmo3) X(ministral3) X(mistral3) X(qwen3_vl) X(qwen3_vl_moe) X(deepseek_v3) X(kimi_k2) X(kimi_k25) \
    X(deepseek_v32) X(glm_moe_dsa) X(deepseek_v4)
/* clang-format on */

#define LLAMA_DEFAULTS                                                                  \
    .layers = 32, .hidden_size = 4096, .mlp.width = 11008, .attention.query_heads = 32, \
    .vocabulary_size = 32000, .max_context = 2048, .norms.epsilon = 1e-6, .rope.base = 1e4

#define DECLARE_FAMILY(name) extern const struct family family_##name;
FOR_EACH_FAMILY(DECLARE_FAMILY)

const struct family *family_of(const struct model_config *model);

/* Makes the list of layers. `config`, which may be NULL, can change single layers by per_layer_config. */
bool family_list_layers(const cJSON *config, const struct family_settings *settings, struct stack_spec *stack,
                        struct error *error);

/* Readers for families to share. Each leaves a default alone where its key is missing. */

enum {
    CONFIG_MAX_WIDTH = 1 << 20,
    CONFIG_MAX_HEADS = 4096,
    CONFIG_MAX_VOCABULARY = 1 << 24,
};

/* The sizes and the norms' epsilon, under the keys that Llama has for them. */
bool config_read_shape(const cJSON *config, struct family_settings *settings, struct error *error);
/* Fails unless the heads can be computed. */
bool config_check_heads(const struct attention_spec *attention, struct error *error);
bool config_read_activation(const cJSON *config, const char *key, struct family_settings *settings,
                            struct error *error);
/* attention_bias, which is for all four projections. */
bool config_read_attention_bias(const cJSON *config, struct family_settings *settings, struct error *error);
/* sliding_window, where null means none. With a window, the layers from `first_sliding` on slide. */
bool config_read_window(const cJSON *config, int32_t first_sliding, struct family_settings *settings,
                        struct error *error);
/* layer_types, which overrules a family's own rule. */
bool config_read_layer_types(const cJSON *config, struct family_settings *settings, struct error *error);
/* A list with one of `names`, which end in NULL, for each layer. kinds[layer] gets the name's place, and
 * stays as it is if the key is missing. */
bool config_read_layer_kinds(const cJSON *config, const char *key, const char *const *names, int32_t layers,
                             uint8_t *kinds, struct error *error);
/* Sets named[layer] to `value` for each layer number in a list. */
bool config_read_layer_numbers(const cJSON *config, const char *key, int32_t layers, bool value, bool *named,
                               struct error *error);
/* Fails if the key has a string other than `only`. */
bool config_require_string(const cJSON *config, const char *key, const char *only, struct error *error);
/* Fails if the key has a number other than 0. */
bool config_refuse_count(const cJSON *config, const char *key, struct error *error);
/* The sizes and the router of a mixture like DeepSeek-V3's: sigmoid scores, biased ranks and groups. */
bool config_read_sigmoid_experts(const cJSON *config, struct family_settings *settings, struct error *error);
/* Such mixtures with their shared experts, the dense layers before them, of which `dense_layers` is the
 * default, and the drafting layers after them. */
bool config_read_deepseek_mlps(const cJSON *config, int32_t dense_layers, struct family_settings *settings,
                               struct error *error);
/* Qwen's mixtures: their sizes, and the layers that are dense. */
bool config_read_qwen_experts(const cJSON *config, struct family_settings *settings, struct error *error);
/* The sizes of a sparse attention's indexer, whose RoPE turns `rotated` elements. */
bool config_read_indexer(const cJSON *config, int32_t rotated, struct indexer_spec *indexer,
                         struct error *error);
/* Fails unless the sizes can be computed. */
bool config_check_recurrence(const struct recurrence_shape *shape, struct error *error);
bool config_read_experts(const cJSON *config, struct family_settings *settings, struct error *error);
/* `json_read_number`, for a field that the kernels take as float32. */
bool config_read_float(const cJSON *config, const char *key, double least, double most, float *value,
                       struct error *error);
/* Fails if the key is true. */
bool config_refuse(const cJSON *config, const char *key, struct error *error);
/* Whether the key is there with the value null, which `json_get` takes for absence. */
bool config_is_null(const cJSON *config, const char *key);

/* For a vision tower's layers. */
#define TOWER_DEFAULTS                                                                                 \
    .hidden_size = 1152, .norms = {.epsilon = 1e-6, .layer_norm = true},                               \
    .attention = {.query_heads = 16, .reach = REACH_WHOLE_RUN, .qkv_bias = true, .output_bias = true}, \
    .mlp.form = MLP_PLAIN, .mlp.activation = ACTIVATION_GELU_TANH
/* Reads the sizes and the activation, and makes the layers. They have RoPE if `settings` has a base for it.
 */
bool config_read_tower_layers(const cJSON *config, struct family_settings *settings, struct stack_spec *stack,
                              struct error *error);

/* Reads one RoPE for all layers, as transformers 4 or 5 writes it. A family with a default original context
 * is taken to use Phi-3's keys, which have older names for LongRoPE. */
bool config_read_rope(const cJSON *config, struct family_settings *settings, struct error *error);
/* The same in a family whose RoPE is scaled even if the config says nothing: by the JSON object `scaling`. */
bool config_read_rope_or(const cJSON *config, const char *scaling, struct family_settings *settings,
                         struct error *error);
/* Reads one RoPE of a family that has several. `base_key` is a key of `config`. `parameters` and `scaling`
 * may be NULL. */
bool config_read_one_rope(const cJSON *config, const char *base_key, const cJSON *parameters,
                          const cJSON *scaling, struct family_settings *settings, struct rope_config *rope,
                          struct error *error);
/* Reads a RoPE for full layers and one for sliding layers from rope_parameters. Without that key, they have
 * their defaults' bases. */
bool config_read_two_ropes(const cJSON *config, struct family_settings *settings, struct error *error);
/* The object that has the scaling of the one RoPE, or NULL. */
const cJSON *config_rope_scaling(const cJSON *config);
