/* GPT-2: learned positions, layer norms, a plain MLP, and a bias everywhere. */
#include "model/families/family.h"

static bool read_gpt2(const cJSON *config, struct family_settings *settings, struct error *error)
{
    bool scaled = true;
    if (!json_read_int32(config, "n_layer", 1, STACK_MAX_LAYERS, &settings->layers, error) ||
        !json_read_int32(config, "n_embd", 1, CONFIG_MAX_WIDTH / 4, &settings->hidden_size, error) ||
        !json_read_int32(config, "n_head", 1, CONFIG_MAX_HEADS, &settings->attention.query_heads, error) ||
        !json_read_int32(config, "n_positions", 2, MODEL_MAX_CONTEXT, &settings->max_context, error) ||
        !config_read_shape(config, settings, error) ||
        !json_read_bool(config, "scale_attn_weights", &scaled, error))
        return false;
    settings->mlp.width = 4 * settings->hidden_size;
    settings->attention.unrotated = settings->attention.head_size;
    if (!scaled)
        settings->attention.scale = 1;
    return json_read_int32(config, "n_inner", 1, CONFIG_MAX_WIDTH, &settings->mlp.width, error) &&
           json_read_number(config, "layer_norm_epsilon", 0, 1, &settings->norms.epsilon, error) &&
           json_read_bool(config, "scale_attn_by_inverse_layer_idx",
                          &settings->attention.scale_falls_with_depth, error) &&
           config_read_activation(config, "activation_function", settings, error) &&
           config_refuse(config, "add_cross_attention", error);
}

const struct family family_gpt2 = {
    .architecture = "GPT2LMHeadModel",
    .model_type = "gpt2",
    .defaults = {.layers = 12,
                 .hidden_size = 768,
                 .attention.query_heads = 12,
                 .vocabulary_size = 50257,
                 .max_context = 1024,
                 .norms.epsilon = 1e-5,
                 .mlp.activation = ACTIVATION_GELU_TANH,
                 .embedding.tied = true,
                 .embedding.learned_positions = true,
                 .norms.layer_norm = true,
                 .attention.qkv_bias = true,
                 .attention.output_bias = true,
                 .mlp.form = MLP_PLAIN},
    .read = read_gpt2,
    .names.renames = {{NAME_EMBEDDING, "wte"},
                      {NAME_POSITIONS, "wpe"},
                      {NAME_FINAL_NORM, "ln_f"},
                      {NAME_LAYERS, "h"},
                      {NAME_NORM_BEFORE_ATTENTION, "ln_1"},
                      {NAME_QUERY, "attn.c_attn"},
                      {NAME_KEY, "attn.c_attn"},
                      {NAME_VALUE, "attn.c_attn"},
                      {NAME_ATTENTION_OUTPUT, "attn.c_proj"},
                      {NAME_NORM_BEFORE_MLP, "ln_2"},
                      {NAME_UP, "mlp.c_fc"},
                      {NAME_DOWN, "mlp.c_proj"}},
    .names.prefixes = {{"transformer.", ""}, {"", ""}},
    .classifiers = {.sequences = "score", .tokens = "classifier"},
    .names.transposed_layers = true,
    .ignored = {"*.attn.bias", "*.attn.masked_bias"}, /* causal masks */
};
