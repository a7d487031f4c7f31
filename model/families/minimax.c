/* MiniMax-M2: sigmoid routing, and norms across all heads. */
#include "model/families/family.h"

static bool read_minimax_m2(const cJSON *config, struct family_settings *settings, struct error *error)
{
    if (!config_read_shape(config, settings, error))
        return false;
    int32_t size = settings->attention.head_size;
    int32_t rotated = size;
    if (!json_read_int32(config, "rotary_dim", 2, size, &rotated, error))
        return false;
    settings->rotated_share = (double)rotated / size;
    for (const cJSON *type = cJSON_GetArrayItem(json_get(config, "attn_type_list"), 0); type;
         type = type->next)
        if (type->valueint != 1)
            return FAIL(error, "attn_type_list asks for lightning attention, which is not supported");
    return config_read_rope(config, settings, error) &&
           config_read_activation(config, "hidden_act", settings, error) &&
           config_read_experts(config, settings, error) &&
           config_require_string(config, "scoring_func", "sigmoid", error) &&
           config_require_string(config, "qk_norm_type", "per_layer", error) &&
           config_refuse_count(config, "shared_intermediate_size", error) &&
           json_read_int32(config, "num_mtp_modules", 0, STACK_MAX_LAYERS, &settings->drafting_layers, error);
}

const struct family family_minimax_m2 = {
    .architecture = "MiniMaxM2ForCausalLM",
    .model_type = "minimax_m2",
    .defaults = {.layers = 62,
                 .hidden_size = 3072,
                 .vocabulary_size = 200064,
                 .max_context = 196608,
                 .norms.epsilon = 1e-6,
                 .attention = {.query_heads = 48,
                               .kv_heads = 8,
                               .head_size = 128,
                               .head_norms = true,
                               .norm_form = NORM_ACROSS_HEADS},
                 .rope.base = 5e6,
                 .mlp.width = 1536,
                 .experts = {.count = 256,
                             .per_token = 8,
                             .scoring = SCORING_SIGMOID,
                             .renormalize = true,
                             .rank_biases = true}},
    .read = read_minimax_m2,
    .names.renames = {{NAME_RANK_BIASES, "block_sparse_moe.e_score_correction_bias"},
                      {"mlp.", "block_sparse_moe."},
                      {NAME_EXPERT_GATE, "w1"},
                      {NAME_EXPERT_UP, "w3"},
                      {NAME_EXPERT_DOWN, "w2"}},
};
