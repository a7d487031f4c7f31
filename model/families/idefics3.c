/* Idefics3 and SmolVLM: a Llama, and a SigLIP tower whose patches are joined by a pixel shuffle. */
#include <string.h>

#include "model/families/family.h"

enum {
    MAX_TILE_SIDE = 4096,
    MAX_PATCH_SIDE = 256,
    MAX_PATCHES_ALONG = 128,
};

static bool read_text(const cJSON *config, struct family_settings *settings, struct error *error)
{
    const char *type = json_get_string(config, "model_type");
    if (type && strcmp(type, family_llama.model_type) != 0)
        return FAIL(error, "a text_config with model_type %s is not supported; supported: llama", type);
    return family_llama.read(config, settings, error);
}

static bool read_encoder(const cJSON *config, struct tower_config *tower, struct error *error)
{
    struct family_settings settings = {
        .layers = 12,
        .hidden_size = 1152,
        .norms = {.epsilon = 1e-6, .layer_norm = true},
        .attention = {.query_heads = 16, .reach = REACH_WHOLE_RUN, .qkv_bias = true, .output_bias = true},
        .mlp = {.width = 3072, .form = MLP_PLAIN, .activation = ACTIVATION_GELU_TANH}};
    struct attention_spec *attention = &settings.attention;
    int32_t channels = TOWER_CHANNELS;
    if (!config_read_shape(config, &settings, error) ||
        !config_read_activation(config, "hidden_act", &settings, error) ||
        !json_read_number(config, "layer_norm_eps", 0, 1, &settings.norms.epsilon, error) ||
        !json_read_int32(config, "num_channels", channels, channels, &channels, error) ||
        !json_read_int32(config, "image_size", 1, MAX_TILE_SIDE, &tower->tile_side, error) ||
        !json_read_int32(config, "patch_size", 1, MIN(tower->tile_side, MAX_PATCH_SIDE), &tower->patch_side,
                         error))
        return false;
    if (attention->query_heads * attention->head_size != settings.hidden_size)
        return FAIL(error, "hidden_size is %d; it must be a multiple of num_attention_heads, %d",
                    settings.hidden_size, attention->query_heads);
    attention->kv_heads = attention->query_heads;
    attention->unrotated = attention->head_size;
    return family_list_layers(NULL, &settings, &tower->stack, error);
}

static bool check_patches(const struct tower_config *tower, struct error *error)
{
    int32_t along = tower_patches_along(tower);
    if (along < 1 || along > MAX_PATCHES_ALONG || along % tower->group_side != 0)
        return FAIL(error, "a tile is %d patches wide; that must be a multiple of scale_factor, %d, up to %d",
                    along, tower->group_side, MAX_PATCHES_ALONG);
    return tower->group_side * tower->group_side <= CONFIG_MAX_WIDTH / tower->stack.hidden_size ||
           FAIL(error, "scale_factor is %d, which gives the connector more than %d inputs", tower->group_side,
                CONFIG_MAX_WIDTH);
}

static bool read_tower(const cJSON *root, struct model_config *model, struct error *error)
{
    struct tower_config *tower = &model->tower;
    *tower = (struct tower_config){.kind = TOWER_IDEFICS3,
                                   .tile_side = 224,
                                   .patch_side = 32,
                                   .group_side = 2,
                                   .output_size = model->stack.hidden_size,
                                   .image_token = 128257};
    if (!read_encoder(json_get(root, "vision_config"), tower, error)) {
        error_prefix(error, "vision_config");
        return false;
    }
    return json_read_int32(root, "scale_factor", 1, MAX_PATCHES_ALONG, &tower->group_side, error) &&
           json_read_int32(root, "image_token_id", 0, model->vocabulary_size - 1, &tower->image_token,
                           error) &&
           check_patches(tower, error);
}

static const struct tensor_names siglip_names = {
    .renames = {{NAME_CONNECTOR, "modality_projection.proj"},
                {NAME_EMBEDDING, "embeddings.patch_embedding"},
                {NAME_POSITIONS, "embeddings.position_embedding"},
                {NAME_FINAL_NORM, "post_layernorm"},
                {NAME_LAYERS, "encoder.layers"},
                {NAME_NORM_BEFORE_ATTENTION, "layer_norm1"},
                {NAME_ATTENTION_OUTPUT, "self_attn.out_proj"},
                {NAME_NORM_BEFORE_MLP, "layer_norm2"},
                {NAME_UP, "mlp.fc1"},
                {NAME_DOWN, "mlp.fc2"}},
    .prefixes = {{"model.vision_model.", "model.connector."}},
};

#define IDEFICS3_FAMILY(name, type)                                                  \
    {                                                                                \
        .architecture = (name), .model_type = (type), .nested_in = "text_config",    \
        .defaults = {LLAMA_DEFAULTS}, .read = read_text, .read_tower = read_tower,   \
        .tower_names = &siglip_names, .names.prefixes = {{"model.text_model.", ""}}, \
    }

const struct family family_idefics3 = IDEFICS3_FAMILY("Idefics3ForConditionalGeneration", "idefics3");
const struct family family_smolvlm = IDEFICS3_FAMILY("SmolVLMForConditionalGeneration", "smolvlm");
