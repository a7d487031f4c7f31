/* DeepSeek-V3 and R1, and Kimi K2 and K2.5, which are built alike: latent attention, and GLM's kind of
 * mixture. Of K2.5 only the text model runs. DeepSeek-V3.2 and GLM-5 add an indexer, which makes that
 * attention sparse. */
#include <math.h>
#include <string.h>

#include "model/families/family.h"

/* transformers gives the norms of the two low-rank vectors this epsilon, whatever rms_norm_eps says. */
#define DEFAULTS                                                                                 \
    .layers = 61, .drafting_layers = 1, .hidden_size = 7168, .vocabulary_size = 129280,          \
    .norms.epsilon = 1e-6, .attention = {.query_heads = 128, .head_size = 64}, .rope.base = 1e4, \
    .latent = {.query_rank = 1536,                                                               \
               .rank = 512,                                                                      \
               .rotated = 64,                                                                    \
               .unrotated = 128,                                                                 \
               .value_size = 128,                                                                \
               .epsilon = 1e-6F},                                                                \
    .mlp.width = 18432,                                                                          \
    .experts = {                                                                                 \
        .count = 256, .per_token = 8, .width = 2048, .groups = 8, .chosen_groups = 4, .factor = 2.5F}

static bool read_latent_sizes(const cJSON *config, struct latent_spec *latent, struct error *error)
{
    bool adjacent = !config_is_null(config, "rope_interleave");
    if (config_is_null(config, "q_lora_rank"))
        latent->query_rank = 0;
    if (!json_read_int32(config, "q_lora_rank", 1, CONFIG_MAX_WIDTH / 2, &latent->query_rank, error) ||
        !json_read_int32(config, "kv_lora_rank", 2, CONFIG_MAX_HEADS / 2, &latent->rank, error) ||
        !json_read_int32(config, "qk_rope_head_dim", 2, CONFIG_MAX_HEADS / 2, &latent->rotated, error) ||
        !json_read_int32(config, "qk_nope_head_dim", 1, CONFIG_MAX_HEADS, &latent->unrotated, error) ||
        !json_read_int32(config, "v_head_dim", 1, CONFIG_MAX_HEADS, &latent->value_size, error) ||
        !json_read_bool(config, "rope_interleave", &adjacent, error))
        return false;
    latent->pairs = adjacent ? PAIRS_ADJACENT : PAIRS_BY_HALVES;
    return (latent->rank % 2 == 0 && latent->rotated % 2 == 0) ||
           FAIL(error, "kv_lora_rank is %d and qk_rope_head_dim %d; both must be even", latent->rank,
                latent->rotated);
}

/* YaRN's mscale_all_dim scales all of a score, and not only the part that RoPE turns. */
static bool read_score_scale(const cJSON *config, struct family_settings *settings, struct error *error)
{
    double strength = 0;
    if (!json_read_number(config_rope_scaling(config), "mscale_all_dim", 0, 1e6, &strength, error))
        return false;
    const struct rope_config *rope = &settings->rope;
    double amplitude =
        rope->type != ROPE_DEFAULT && rope->factor > 1 ? 1 + 0.1 * strength * log(rope->factor) : 1;
    settings->latent.scale =
        (float)(amplitude * amplitude / sqrt(settings->latent.unrotated + settings->latent.rotated));
    return true;
}

static bool read_deepseek_v3(const cJSON *config, struct family_settings *settings, struct error *error)
{
    int32_t mixture_period = 1;
    if (!config_read_shape(config, settings, error) || !read_latent_sizes(config, &settings->latent, error))
        return false;
    settings->latent.heads = settings->attention.query_heads;
    settings->attention.head_size = settings->latent.rotated; /* for the readers of RoPE */
    for (int32_t layer = 0; layer < settings->layers; layer++)
        settings->mixers[layer] = MIXER_LATENT;
    return config_read_rope(config, settings, error) && read_score_scale(config, settings, error) &&
           config_refuse(config, "attention_bias", error) &&
           json_read_int32(config, "moe_layer_freq", 1, 1, &mixture_period, error) &&
           config_read_deepseek_mlps(config, 3, settings, error);
}

bool config_read_indexer(const cJSON *config, int32_t rotated, struct indexer_spec *indexer,
                         struct error *error)
{
    enum {
        MOST_HEADS = 256,
        MOST_HEAD_SIZE = 1024,
        MOST_SELECTED = 1 << 14,
    };
    return json_read_int32(config, "index_n_heads", 1, MOST_HEADS, &indexer->heads, error) &&
           json_read_int32(config, "index_head_dim", 2, MOST_HEAD_SIZE, &indexer->head_size, error) &&
           json_read_int32(config, "index_topk", 1, MOST_SELECTED, &indexer->most_selected, error) &&
           (indexer->head_size >= rotated ||
            FAIL(error, "index_head_dim is %d; it must be at least the %d elements that RoPE turns",
                 indexer->head_size, rotated));
}

static bool read_deepseek_v32(const cJSON *config, struct family_settings *settings, struct error *error)
{
    static const char *const mlp_kinds[] = {"sparse", "dense", NULL};
    if (!read_deepseek_v3(config, settings, error))
        return false;
    if (settings->latent.query_rank == 0)
        return FAIL(error, "q_lora_rank is null, and the indexer needs it");
    if (settings->latent.pairs != PAIRS_ADJACENT)
        return FAIL(error, "rope_interleave must be true in this architecture");
    uint8_t dense[STACK_MAX_LAYERS];
    for (int32_t layer = 0; layer < settings->layers; layer++)
        dense[layer] = settings->dense[layer];
    if (!config_read_layer_kinds(config, "mlp_layer_types", mlp_kinds, settings->layers, dense, error))
        return false;
    for (int32_t layer = 0; layer < settings->layers; layer++) {
        settings->dense[layer] = dense[layer];
        settings->mixers[layer] = MIXER_SPARSE;
    }
    return config_read_indexer(config, settings->latent.rotated, &settings->indexer, error);
}

/* shared[layer] is 1 where a layer has no indexer. A list of types wins over a pattern, and that over a
 * period. */
static bool read_shared_layers(const cJSON *config, int32_t layers, uint8_t *shared, struct error *error)
{
    static const char *const kinds[] = {"full", "shared", NULL};
    int32_t period = 1;
    int32_t offset = 2;
    const char *pattern = json_get_string(config, "index_topk_pattern");
    if (!json_read_int32(config, "index_topk_freq", 0, INT32_MAX, &period, error) ||
        !json_read_int32(config, "index_skip_topk_offset", 0, STACK_MAX_LAYERS, &offset, error))
        return false;
    if (pattern && (strlen(pattern) != (size_t)layers || strspn(pattern, "FS") != (size_t)layers))
        return FAIL(error, "index_topk_pattern must have an F or an S for each of the %d layers", layers);
    for (int32_t layer = 0; layer < layers; layer++)
        shared[layer] = pattern ? pattern[layer] == 'S' : MAX(layer - offset + 1, 0) % MAX(period, 1) != 0;
    return (pattern || config_read_layer_kinds(config, "index_topk_pattern", kinds, layers, shared, error)) &&
           config_read_layer_kinds(config, "indexer_types", kinds, layers, shared, error) &&
           (!shared[0] ||
            FAIL(error, "indexer_types gives the first layer no indexer, and it has none to share"));
}

static bool read_glm_moe_dsa(const cJSON *config, struct family_settings *settings, struct error *error)
{
    uint8_t shared[STACK_MAX_LAYERS] = {0};
    if (!read_deepseek_v32(config, settings, error) ||
        !read_shared_layers(config, settings->layers, shared, error))
        return false;
    for (int32_t layer = 0; layer < settings->layers; layer++)
        settings->mixers[layer] = shared[layer] ? MIXER_SPARSE_WITHOUT_INDEXER : MIXER_SPARSE;
    return !cJSON_IsFalse(json_get(config, "indexer_rope_interleave")) ||
           FAIL(error, "indexer_rope_interleave must be true in this architecture");
}

const struct family family_deepseek_v3 = {
    .architecture = "DeepseekV3ForCausalLM",
    .model_type = "deepseek_v3",
    .defaults = {DEFAULTS, .max_context = 4096},
    .read = read_deepseek_v3,
};

const struct family family_kimi_k2 = {
    .architecture = "DeepseekV3ForCausalLM",
    .model_type = "kimi_k2",
    .defaults = {DEFAULTS, .max_context = 4096},
    .read = read_deepseek_v3,
};

const struct family family_kimi_k25 = {
    .architecture = "KimiK25ForConditionalGeneration",
    .other_architecture = "Kimi_K25ForConditionalGeneration",
    .model_type = "kimi_k25",
    .nested_in = "text_config",
    .defaults = {DEFAULTS, .max_context = 4096, .embedding.tied = true},
    .read = read_deepseek_v3,
    .names.prefixes = {{"language_model.model.", "language_model."}, {"model.language_model.", ""}},
    .names.other_layers = "blocks", /* as transformers saves them */
    .ignored = {"*vision_tower.*", "*mm_projector.*"},
};

const struct family family_deepseek_v32 = {
    .architecture = "DeepseekV32ForCausalLM",
    .model_type = "deepseek_v32",
    .defaults = {DEFAULTS, .max_context = 163840, .indexer = {64, 128, 2048}},
    .read = read_deepseek_v32,
};

const struct family family_glm_moe_dsa = {
    .architecture = "GlmMoeDsaForCausalLM",
    .model_type = "glm_moe_dsa",
    .defaults = {.layers = 78,
                 .drafting_layers = 1,
                 .hidden_size = 6144,
                 .vocabulary_size = 154880,
                 .max_context = 202752,
                 .norms.epsilon = 1e-5,
                 .attention = {.query_heads = 64, .head_size = 64},
                 .rope.base = 1e4,
                 .latent = {.query_rank = 2048,
                            .rank = 512,
                            .rotated = 64,
                            .unrotated = 192,
                            .value_size = 256,
                            .epsilon = 1e-6F},
                 .indexer = {32, 128, 2048},
                 .index_pairs = PAIRS_ADJACENT,
                 .mlp.width = 12288,
                 .experts = {.count = 256, .per_token = 8, .width = 2048, .factor = 2.5F}},
    .read = read_glm_moe_dsa,
};
