/* Phi-3, Phi-3.5 and Phi-4-mini: a Llama with fused projections, whose layers may slide. */
#include "model/families/family.h"

static bool read_phi3(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return config_read_shape(config, settings, error) && config_read_rope(config, settings, error) &&
           config_read_activation(config, "hidden_act", settings, error) &&
           config_read_window(config, 0, settings, error);
}

const struct family family_phi3 = {
    .architecture = "Phi3ForCausalLM",
    .model_type = "phi3",
    .defaults = {.layers = 32,
                 .hidden_size = 3072,
                 .mlp.width = 8192,
                 .attention.query_heads = 32,
                 .vocabulary_size = 32064,
                 .max_context = 4096,
                 .norms.epsilon = 1e-5,
                 .rotated_share = 1,
                 .rope = {.base = 1e4, .original_context = 4096}},
    .read = read_phi3,
    .names.renames = {{NAME_QUERY, "self_attn.qkv_proj"},
                      {NAME_KEY, "self_attn.qkv_proj"},
                      {NAME_VALUE, "self_attn.qkv_proj"},
                      {NAME_GATE, "mlp.gate_up_proj"},
                      {NAME_UP, "mlp.gate_up_proj"}},
};
