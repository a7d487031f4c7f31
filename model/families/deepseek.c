/* DeepSeek-V3 and R1, and Kimi K2 and K2.5, which are built alike: latent attention, and GLM's kind of
 * mixture. Of K2.5 only the text model runs. */
#include <math.h>

#include "model/families/family.h"

/* transformers gives the norms of the two low-rank vectors this epsilon, whatever rms_norm_eps says. */
#define DEFAULTS                                                                                             \
    .layers = 61, .drafting_layers = 1, .hidden_size = 7168, .vocabulary_size = 129280, .max_context = 4096, \
    .norms.epsilon = 1e-6, .attention = {.query_heads = 128, .head_size = 64}, .rope.base = 1e4,             \
    .latent = {.query_rank = 1536,                                                                           \
               .rank = 512,                                                                                  \
               .rotated = 64,                                                                                \
               .unrotated = 128,                                                                             \
               .value_size = 128,                                                                            \
               .epsilon = 1e-6F},                                                                            \
    .mlp.width = 18432,                                                                                      \
    .experts = {                                                                                             \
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

const struct family family_deepseek_v3 = {
    .architecture = "DeepseekV3ForCausalLM",
    .model_type = "deepseek_v3",
    .defaults = {DEFAULTS},
    .read = read_deepseek_v3,
};

const struct family family_kimi_k2 = {
    .architecture = "DeepseekV3ForCausalLM",
    .model_type = "kimi_k2",
    .defaults = {DEFAULTS},
    .read = read_deepseek_v3,
};

const struct family family_kimi_k25 = {
    .architecture = "KimiK25ForConditionalGeneration",
    .other_architecture = "Kimi_K25ForConditionalGeneration",
    .model_type = "kimi_k25",
    .nested_in = "text_config",
    .defaults = {DEFAULTS, .embedding.tied = true},
    .read = read_deepseek_v3,
    .names.prefixes = {{"language_model.model.", "language_model."}, {"model.language_model.", ""}},
    .names.other_layers = "blocks", /* as transformers saves them */
    .ignored = {"*vision_tower.*", "*mm_projector.*"},
};
