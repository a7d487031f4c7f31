/* The keys of config.json that describe a mixture of experts, in several families. */
#include "model/families/family.h"

bool config_read_experts(const cJSON *config, struct family_settings *settings, struct error *error)
{
    static const char *const counts[] = {"n_routed_experts", "num_experts", "num_local_experts"};
    struct experts_spec *experts = &settings->experts;
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (!json_read_int32(config, counts[i], 1, MODEL_MAX_EXPERTS, &experts->count, error))
            return false;
    return json_read_int32(config, "num_experts_per_tok", 1, MODEL_MAX_EXPERTS, &experts->per_token, error) &&
           (experts->per_token <= experts->count ||
            FAIL(error, "num_experts_per_tok is %d, but there are only %d experts", experts->per_token,
                 experts->count));
}

static bool read_groups(const cJSON *config, struct experts_spec *experts, struct error *error)
{
    int32_t groups = MAX(experts->groups, 1);
    int32_t chosen = MAX(experts->chosen_groups, 1);
    experts->groups = experts->chosen_groups = 0;
    if (!json_read_int32(config, "n_group", 1, experts->count, &groups, error) ||
        !json_read_int32(config, "topk_group", 1, groups, &chosen, error))
        return false;
    if (chosen >= groups)
        return true;
    int32_t size = experts->count / groups;
    if (experts->count % groups != 0 || size < 2 || chosen * size < experts->per_token)
        return FAIL(
            error,
            "n_group is %d and topk_group %d; the %d experts must form equal groups of 2 or more, and the "
            "chosen groups must have a token's %d",
            groups, chosen, experts->count, experts->per_token);
    experts->groups = groups;
    experts->chosen_groups = chosen;
    return true;
}

bool config_read_sigmoid_experts(const cJSON *config, struct family_settings *settings, struct error *error)
{
    struct experts_spec *experts = &settings->experts;
    experts->scoring = SCORING_SIGMOID;
    experts->rank_biases = experts->renormalize = true;
    return config_read_experts(config, settings, error) && read_groups(config, experts, error) &&
           config_require_string(config, "scoring_func", "sigmoid", error) &&
           config_require_string(config, "topk_method", "noaux_tc", error) &&
           json_read_int32(config, "moe_intermediate_size", 1, CONFIG_MAX_WIDTH, &experts->width, error) &&
           json_read_bool(config, "norm_topk_prob", &experts->renormalize, error) &&
           config_read_float(config, "routed_scaling_factor", 1e-6, 1e6, &experts->factor, error);
}

bool config_read_deepseek_mlps(const cJSON *config, int32_t dense_layers, struct family_settings *settings,
                               struct error *error)
{
    int32_t shared_experts = 1;
    if (!config_read_activation(config, "hidden_act", settings, error) ||
        !config_read_sigmoid_experts(config, settings, error) ||
        !json_read_int32(config, "first_k_dense_replace", 0, INT32_MAX, &dense_layers, error) ||
        !json_read_int32(config, "n_shared_experts", 0, CONFIG_MAX_WIDTH / settings->experts.width,
                         &shared_experts, error))
        return false;
    for (int32_t layer = 0; layer < settings->layers; layer++)
        settings->dense[layer] = layer < dense_layers;
    settings->experts.shared_width = shared_experts * settings->experts.width;
    return json_read_int32(config, "num_mtp_layers", 0, STACK_MAX_LAYERS, &settings->drafting_layers,
                           error) &&
           json_read_int32(config, "num_nextn_predict_layers", 0, STACK_MAX_LAYERS,
                           &settings->drafting_layers, error);
}

/* The last layer of each decoder_sparse_step has experts, unless mlp_only_layers names it. */
bool config_read_qwen_experts(const cJSON *config, struct family_settings *settings, struct error *error)
{
    int32_t sparse_step = 1;
    if (!json_read_int32(config, "decoder_sparse_step", 1, INT32_MAX, &sparse_step, error))
        return false;
    for (int32_t layer = 0; layer < settings->layers; layer++)
        settings->dense[layer] = (layer + 1) % sparse_step != 0;
    return config_read_experts(config, settings, error) &&
           config_read_layer_numbers(config, "mlp_only_layers", settings->layers, true, settings->dense,
                                     error) &&
           json_read_int32(config, "moe_intermediate_size", 1, CONFIG_MAX_WIDTH, &settings->experts.width,
                           error);
}
