/* GPT-2: learned positions, layer norms, a plain MLP, and a bias everywhere. */
#include "model/families/family.h"

static bool read_gpt2(const cJSON *config, struct model_config *model, struct error *error)
{
    bool scaled = true;
    if (!json_read_int32(config, "n_layer", 1, MODEL_MAX_LAYERS, &model->layers, error) ||
        !json_read_int32(config, "n_embd", 1, CONFIG_MAX_WIDTH / 4, &model->hidden_size, error) ||
        !json_read_int32(config, "n_head", 1, CONFIG_MAX_HEADS, &model->query_heads, error) ||
        !json_read_int32(config, "n_positions", 2, MODEL_MAX_CONTEXT, &model->max_context, error) ||
        !config_read_shape(config, model, error) ||
        !json_read_bool(config, "scale_attn_weights", &scaled, error))
        return false;
    model->mlp_size = 4 * model->hidden_size;
    model->unrotated = model->head_size;
    if (!scaled)
        model->score_divisor = 1;
    return json_read_int32(config, "n_inner", 1, CONFIG_MAX_WIDTH, &model->mlp_size, error) &&
           json_read_number(config, "layer_norm_epsilon", 0, 1, &model->norm_epsilon, error) &&
           json_read_bool(config, "scale_attn_by_inverse_layer_idx", &model->scale_falls_with_depth, error) &&
           config_read_activation(config, "activation_function", model, error) &&
           config_refuse(config, "add_cross_attention", error);
}

const struct family family_gpt2 = {
    .architecture = "GPT2LMHeadModel",
    .model_type = "gpt2",
    .defaults = {.layers = 12,
                 .hidden_size = 768,
                 .query_heads = 12,
                 .vocabulary_size = 50257,
                 .max_context = 1024,
                 .norm_epsilon = 1e-5,
                 .activation = ACTIVATION_GELU_TANH,
                 .tied_embeddings = true,
                 .learned_positions = true,
                 .layer_norms = true,
                 .qkv_bias = true,
                 .attention_output_bias = true,
                 .plain_mlp = true},
    .read = read_gpt2,
    .modules = {[MODULE_EMBEDDING] = "wte",
                [MODULE_POSITIONS] = "wpe",
                [MODULE_FINAL_NORM] = "ln_f",
                [MODULE_LAYERS] = "h",
                [MODULE_ATTENTION_NORM] = "ln_1",
                [MODULE_QUERY] = "attn.c_attn",
                [MODULE_KEY] = "attn.c_attn",
                [MODULE_VALUE] = "attn.c_attn",
                [MODULE_ATTENTION_OUTPUT] = "attn.c_proj",
                [MODULE_MLP_NORM] = "ln_2",
                [MODULE_UP] = "mlp.c_fc",
                [MODULE_DOWN] = "mlp.c_proj"},
    .prefixes = {{"transformer.", ""}, {"", ""}},
    .classifiers = {.sequences = "score", .tokens = "classifier"},
    .transposed_layers = true,
    .ignored = {"*.attn.bias", "*.attn.masked_bias"}, /* causal masks */
};
