/* Llama 2 and 3. Other families take their tensors' names from here, where they have none of their own. */
#include "model/families/family.h"

static bool read_llama(const cJSON *config, struct model_config *model, struct error *error)
{
    return config_read_shape(config, model, error) && config_read_rope(config, model, error) &&
           config_read_activation(config, "hidden_act", model, error) &&
           config_read_attention_bias(config, model, error) && config_refuse(config, "mlp_bias", error);
}

const struct family family_llama = {
    .architecture = "LlamaForCausalLM",
    .model_type = "llama",
    .defaults = {LLAMA_DEFAULTS},
    .read = read_llama,
    .modules = {[MODULE_HEAD] = "lm_head",
                [MODULE_EMBEDDING] = "embed_tokens",
                [MODULE_FINAL_NORM] = "norm",
                [MODULE_LAYERS] = "layers",
                [MODULE_ATTENTION_NORM] = "input_layernorm",
                [MODULE_QUERY] = "self_attn.q_proj",
                [MODULE_KEY] = "self_attn.k_proj",
                [MODULE_VALUE] = "self_attn.v_proj",
                [MODULE_QUERY_NORM] = "self_attn.q_norm",
                [MODULE_KEY_NORM] = "self_attn.k_norm",
                [MODULE_ATTENTION_OUTPUT] = "self_attn.o_proj",
                [MODULE_MLP_NORM] = "post_attention_layernorm",
                [MODULE_GATE] = "mlp.gate_proj",
                [MODULE_UP] = "mlp.up_proj",
                [MODULE_DOWN] = "mlp.down_proj"},
    .prefixes = {{"model.", ""}, {"", ""}},
    .classifiers = {.sequences = "score", .tokens = "score"},
    .ignored = {"*rotary_emb.inv_freq"},
};
