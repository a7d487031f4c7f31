/* Granite MoE: a Llama with experts, and with constant factors on its embeddings, its attention scores, its
 * blocks' outputs and its logits. */
#include "model/families/family.h"

#define LEAST_FACTOR 1e-9
#define MOST_FACTOR 1e9

static bool read_factor(const cJSON *config, const char *key, float *factor, struct error *error)
{
    *factor = 1;
    return config_read_float(config, key, LEAST_FACTOR, MOST_FACTOR, factor, error);
}

static bool read_granite_moe(const cJSON *config, struct family_settings *settings, struct error *error)
{
    float logit_divisor;
    if (!family_llama.read(config, settings, error) || !config_read_experts(config, settings, error) ||
        !read_factor(config, "embedding_multiplier", &settings->embedding.scale, error) ||
        !read_factor(config, "attention_multiplier", &settings->attention.scale, error) ||
        !read_factor(config, "residual_multiplier", &settings->block_output_scale, error) ||
        !read_factor(config, "logits_scaling", &logit_divisor, error))
        return false;
    settings->logits.scale = 1 / logit_divisor;
    return true;
}

const struct family family_granite_moe = {
    .architecture = "GraniteMoeForCausalLM",
    .model_type = "granitemoe",
    .defaults = {LLAMA_DEFAULTS, .embedding.scales_supplied_rows = true,
                 .experts = {.count = 8, .per_token = 2, .renormalize = true}},
    .read = read_granite_moe,
    .names.renames = {{NAME_ROUTER, "block_sparse_moe.router.layer"},
                      {NAME_EXPERTS, "block_sparse_moe.experts"},
                      {NAME_STACKED_GATE_UP, "block_sparse_moe.input_linear.weight"},
                      {NAME_STACKED_DOWN, "block_sparse_moe.output_linear.weight"}},
};
