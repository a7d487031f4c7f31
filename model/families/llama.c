/* Llama 2 and 3. */
#include "model/families/family.h"

static bool read_llama(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return config_read_shape(config, settings, error) && config_read_rope(config, settings, error) &&
           config_read_activation(config, "hidden_act", settings, error) &&
           config_read_attention_bias(config, settings, error) && config_refuse(config, "mlp_bias", error);
}

const struct family family_llama = {
    .architecture = "LlamaForCausalLM",
    .model_type = "llama",
    .defaults = {LLAMA_DEFAULTS},
    .read = read_llama,
};
