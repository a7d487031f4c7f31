/* DeepSeek-V4: compressed attention, hyper-connections, and mixtures of which the first route by token. Its
 * published config and the one that transformers saves have different keys for most of that. */
#include "base/types/entries.h"
#include "model/families/family.h"

enum {
    MOST_STREAMS = 8,
    MOST_HEAD_SIZE = ENTRY_MAX_WIDTH / 4, /* a compressor takes four times as much from each token */
    MOST_PERIOD = 1024,
};

static bool read_period(const cJSON *config, const char *layer_type, const char *older_key, int32_t *period,
                        struct error *error)
{
    return json_read_int32(json_get(config, "compress_rates"), layer_type, 2, MOST_PERIOD, period, error) &&
           json_read_int32(config, older_key, 2, MOST_PERIOD, period, error) &&
           ((*period & (*period - 1)) == 0 ||
            FAIL(error, "the compression rate of %s is %d; it must be a power of two", layer_type, *period));
}

/* In the order of the mixers from MIXER_WINDOWED on. */
static const char *const layer_types[] = {"sliding_attention", "heavily_compressed_attention",
                                          "compressed_sparse_attention", NULL};

/* The list may go on past the layers, for those that draft. A ratio only names a type of layer. */
static bool read_ratios(const cJSON *ratios, int32_t layers, uint8_t *kinds, struct error *error)
{
    const cJSON *ratio = cJSON_IsArray(ratios) ? ratios->child : NULL;
    for (int32_t layer = 0; layer < layers; layer++, ratio = ratio->next) {
        double value = cJSON_GetNumberValue(ratio);
        if (!ratio || (value != 0 && value != 128 && value != 4))
            return FAIL(error, "compress_ratios must have 0, 4 or 128 for each of the %d layers", layers);
        kinds[layer] = value == 0 ? 0 : value == 128 ? 1 : 2;
    }
    return true;
}

static bool read_layer_kinds(const cJSON *config, struct family_settings *settings, struct error *error)
{
    static const char *const mlp_types[] = {"moe", "hash_moe", NULL};
    uint8_t kinds[STACK_MAX_LAYERS];
    uint8_t by_token[STACK_MAX_LAYERS];
    int32_t layers = settings->layers;
    int32_t hash_layers = 3;
    if (!json_read_int32(config, "num_hash_layers", 0, INT32_MAX, &hash_layers, error))
        return false;
    for (int32_t layer = 0; layer < layers; layer++) {
        kinds[layer] = layer >= 2 && layer % 2 ? 2 : 1;
        by_token[layer] = layer < hash_layers;
    }
    const cJSON *ratios = json_get(config, "compress_ratios");
    if ((ratios && !read_ratios(ratios, layers, kinds, error)) ||
        !config_read_layer_kinds(config, "layer_types", layer_types, layers, kinds, error) ||
        !config_read_layer_kinds(config, "mlp_layer_types", mlp_types, layers, by_token, error))
        return false;
    for (int32_t layer = 0; layer < layers; layer++) {
        settings->mixers[layer] = (enum layer_mixer)(MIXER_WINDOWED + kinds[layer]);
        settings->routes_by_token[layer] = by_token[layer];
    }
    return true;
}

/* Only the layers with entries scale their RoPE, and YaRN leaves their cosines and sines as they are. */
static bool read_ropes(const cJSON *config, struct family_settings *settings, struct error *error)
{
    const cJSON *scaling = config_rope_scaling(config);
    const cJSON *plain = json_get(scaling, "main");
    const cJSON *compress = json_get(scaling, "compress");
    int32_t rotated = 0;
    if (!json_read_int32(config, "qk_rope_head_dim", 2, settings->attention.head_size, &rotated, error))
        return false;
    if (rotated > 0) /* and a little more, so that rounding down gives that number */
        settings->rotated_share = MIN((rotated + 0.25) / settings->attention.head_size, 1);
    bool is_nested = plain && compress;
    if (!config_read_one_rope(config, "rope_theta", is_nested ? plain : NULL, NULL, settings,
                              &settings->sliding_rope, error) ||
        !config_read_one_rope(config, "compress_rope_theta", NULL, is_nested ? compress : scaling, settings,
                              &settings->rope, error))
        return false;
    if (settings->rope.type == ROPE_LONG || settings->sliding_rope.type == ROPE_LONG)
        return FAIL(error, "longrope is not supported in this architecture");
    if (is_nested)
        return true;
    if (!json_get(scaling, "attention_factor"))
        settings->rope.amplitude = 1;
    settings->rope.base = 1.6e5; /* a rope_theta among the scaling's keys does not count */
    return json_read_number(config, "compress_rope_theta", 2, 1e30, &settings->rope.base, error);
}

static bool read_attention(const cJSON *config, struct family_settings *settings, struct error *error)
{
    struct compressed_spec *spec = &settings->compressed;
    if (!json_read_int32(config, "head_dim", 2, MOST_HEAD_SIZE, &settings->attention.head_size, error) ||
        !json_read_int32(config, "num_key_value_heads", 1, 1, &settings->attention.kv_heads, error) ||
        !json_read_int32(config, "q_lora_rank", 1, CONFIG_MAX_WIDTH / 2, &spec->query_rank, error) ||
        !json_read_int32(config, "o_groups", 1, CONFIG_MAX_HEADS, &spec->groups, error) ||
        !json_read_int32(config, "o_lora_rank", 1, CONFIG_MAX_WIDTH / spec->groups, &spec->output_rank,
                         error) ||
        !json_read_int32(config, "sliding_window", 1, MODEL_MAX_CONTEXT, &spec->window, error) ||
        !read_period(config, layer_types[1], "compress_rate_hca", &spec->period, error) ||
        !read_period(config, layer_types[2], "compress_rate_csa", &settings->sparse_period, error) ||
        !read_ropes(config, settings, error))
        return false;
    spec->heads = settings->attention.query_heads;
    spec->head_size = settings->attention.head_size;
    spec->rotated = spec->head_size - settings->attention.unrotated;
    if (spec->heads % spec->groups != 0)
        return FAIL(error, "num_attention_heads is %d; it must be a multiple of o_groups, %d", spec->heads,
                    spec->groups);
    return config_read_indexer(config, spec->rotated, &settings->indexer, error);
}

/* transformers always normalizes the chosen scores, and always has one shared expert. */
static bool read_mixture(const cJSON *config, struct family_settings *settings, struct error *error)
{
    struct experts_spec *experts = &settings->experts;
    int32_t shared = 1;
    if (!config_read_experts(config, settings, error) ||
        !config_read_activation(config, "hidden_act", settings, error) ||
        !json_read_int32(config, "moe_intermediate_size", 1, CONFIG_MAX_WIDTH, &experts->width, error) ||
        !json_read_int32(config, "n_shared_experts", 1, 1, &shared, error) ||
        !config_read_float(config, "routed_scaling_factor", 1e-6, 1e6, &experts->factor, error) ||
        !config_read_float(config, "swiglu_limit", 1e-6, 1e30, &experts->function.limit, error) ||
        !config_require_string(config, "scoring_func", "sqrtsoftplus", error))
        return false;
    experts->shared_width = experts->width;
    return !cJSON_IsFalse(json_get(config, "norm_topk_prob")) ||
           FAIL(error, "norm_topk_prob must be true in this architecture");
}

static bool read_deepseek_v4(const cJSON *config, struct family_settings *settings, struct error *error)
{
    struct streams_spec *streams = &settings->streams;
    return config_read_shape(config, settings, error) && read_attention(config, settings, error) &&
           read_layer_kinds(config, settings, error) && read_mixture(config, settings, error) &&
           config_refuse(config, "attention_bias", error) && config_refuse(config, "mlp_bias", error) &&
           json_read_int32(config, "num_nextn_predict_layers", 0, STACK_MAX_LAYERS,
                           &settings->drafting_layers, error) &&
           json_read_int32(config, "hc_mult", 2, MOST_STREAMS, &streams->count, error) &&
           json_read_int32(config, "hc_sinkhorn_iters", 1, 1000, &streams->rounds, error) &&
           config_read_float(config, "hc_eps", 0, 1, &streams->epsilon, error);
}

const struct family family_deepseek_v4 = {
    .architecture = "DeepseekV4ForCausalLM",
    .model_type = "deepseek_v4",
    .defaults =
        {.layers = 43,
         .drafting_layers = 1,
         .hidden_size = 4096,
         .vocabulary_size = 129280,
         .max_context = 1 << 20,
         .norms.epsilon = 1e-6,
         .streams = {4, 20, 1e-6F},
         .attention = {.query_heads = 64, .kv_heads = 1, .head_size = 512},
         .rotated_share = 0.125,
         .rope.base = 1.6e5,
         .has_sliding_rope = true,
         .sliding_rope.base = 1e4,
         .compressed = {.query_rank = 1024, .groups = 8, .output_rank = 1024, .window = 128, .period = 128},
         .sparse_period = 4,
         .indexer = {64, 128, 512},
         .experts = {.count = 256,
                     .per_token = 6,
                     .width = 2048,
                     .function.limit = 10,
                     .scoring = SCORING_ROOT_OF_SOFTPLUS,
                     .factor = 1.5F,
                     .renormalize = true,
                     .rank_biases = true}},
    .read = read_deepseek_v4,
    .names.renames = {{NAME_OUTPUT_HEAD, "head"},
                      {NAME_NORM_BEFORE_ATTENTION, "attn_norm"},
                      {NAME_NORM_BEFORE_MLP, "ffn_norm"},
                      {NAME_RANK_BIASES, "ffn.gate.bias"},
                      {NAME_SHARED_GATE, "ffn.shared_experts.w1"},
                      {NAME_SHARED_UP, "ffn.shared_experts.w3"},
                      {NAME_SHARED_DOWN, "ffn.shared_experts.w2"},
                      {NAME_EXPERT_GATE, "w1"},
                      {NAME_EXPERT_UP, "w3"},
                      {NAME_EXPERT_DOWN, "w2"},
                      {"self_attn.", "attn."},
                      {"mlp.", "ffn."}},
    .names.prefixes = {{"", ""}, {"model.", ""}},
    .ignored = {"mtp.*", "model.mtp.*"},
};
