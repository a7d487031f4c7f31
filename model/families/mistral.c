/* Mistral, a Llama whose layers may slide; Mixtral, its mixture of experts; and Ministral 3 and Devstral 2,
 * whose queries grow with the position. */
#include <string.h>

#include "model/families/family.h"

#define SHARED_DEFAULTS                                                                 \
    .layers = 32, .hidden_size = 4096, .mlp.width = 14336, .attention.query_heads = 32, \
    .attention.kv_heads = 8, .vocabulary_size = 32000, .max_context = 131072

static bool read_shared(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return config_read_shape(config, settings, error) && config_read_rope(config, settings, error) &&
           config_read_activation(config, "hidden_act", settings, error) &&
           config_read_window(config, 0, settings, error);
}

static bool read_mistral(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return read_shared(config, settings, error) && config_read_layer_types(config, settings, error);
}

const struct family family_mistral = {
    .architecture = "MistralForCausalLM",
    .model_type = "mistral",
    .defaults = {SHARED_DEFAULTS, .norms.epsilon = 1e-6, .rope.base = 1e4, .attention.window = 4096},
    .read = read_mistral,
};

static bool read_mixtral(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return read_shared(config, settings, error) && config_read_experts(config, settings, error);
}

const struct family family_mixtral = {
    .architecture = "MixtralForCausalLM",
    .model_type = "mixtral",
    .defaults = {SHARED_DEFAULTS, .norms.epsilon = 1e-5, .rope.base = 1e6, .experts.count = 8,
                 .experts.per_token = 2, .experts.renormalize = true},
    .read = read_mixtral,
    .names.renames = {{NAME_ROUTER, "block_sparse_moe.gate"},
                      {NAME_EXPERTS, "block_sparse_moe.experts"},
                      {NAME_EXPERT_GATE, "w1"},
                      {NAME_EXPERT_UP, "w3"},
                      {NAME_EXPERT_DOWN, "w2"}},
};

#define MINISTRAL3_SCALING                                                                                  \
    "{\"rope_type\": \"yarn\", \"rope_theta\": 1e6, \"factor\": 16, \"original_max_position_embeddings\": " \
    "16384, "                                                                                               \
    "\"mscale\": 1, \"mscale_all_dim\": 1}"

static bool read_ministral3(const cJSON *config, struct family_settings *settings, struct error *error)
{
    const cJSON *scaling = config_rope_scaling(config);
    struct query_temperature *temperature = &settings->attention.temperature;
    if (!config_read_shape(config, settings, error) ||
        !config_read_rope_or(config, MINISTRAL3_SCALING, settings, error))
        return false;
    *temperature =
        (struct query_temperature){.slope = scaling ? 0 : 0.1F, .period = settings->rope.original_context};
    return config_read_float(scaling, "llama_4_scaling_beta", 0, 1e3, &temperature->slope, error) &&
           config_read_activation(config, "hidden_act", settings, error) &&
           config_read_window(config, 0, settings, error);
}

const struct family family_ministral3 = {
    .architecture = "Ministral3ForCausalLM",
    .model_type = "ministral3",
    .defaults = {.layers = 34,
                 .hidden_size = 4096,
                 .vocabulary_size = 131072,
                 .max_context = 262144,
                 .norms.epsilon = 1e-5,
                 .attention = {.query_heads = 32, .kv_heads = 8, .head_size = 128},
                 .rope.base = 1e4,
                 .mlp.width = 14336},
    .read = read_ministral3,
};

static bool read_mistral3(const cJSON *config, struct family_settings *settings, struct error *error)
{
    const char *type = json_get_string(config, "model_type");
    const struct family *text =
        type && strcmp(type, family_ministral3.model_type) == 0 ? &family_ministral3 : &family_mistral;
    if (type && strcmp(type, text->model_type) != 0)
        return FAIL(error, "a text model of type %s is not supported; supported: mistral, ministral3", type);
    *settings = text->defaults;
    settings->embedding.tied = true;
    return text->read(config, settings, error);
}

/* Either of those text models beside a vision tower, which does not run. */
const struct family family_mistral3 = {
    .architecture = "Mistral3ForConditionalGeneration",
    .model_type = "mistral3",
    .nested_in = "text_config",
    .read = read_mistral3,
    .names.prefixes = {{"language_model.model.", "language_model."}, {"model.language_model.", ""}},
    .ignored = {"*vision_tower.*", "*multi_modal_projector.*"},
};
