/* Idefics3 and SmolVLM: a Llama, and a SigLIP tower whose patches are joined by a pixel shuffle. */
#include <string.h>

#include "model/families/family.h"

enum {
    MAX_TILE_SIDE = 4096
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
    struct family_settings settings = {TOWER_DEFAULTS, .layers = 12, .mlp.width = 3072};
    int32_t channels = TOWER_CHANNELS;
    return json_read_number(config, "layer_norm_eps", 0, 1, &settings.norms.epsilon, error) &&
           config_read_tower_layers(config, &settings, &tower->stack, error) &&
           json_read_int32(config, "num_channels", channels, channels, &channels, error) &&
           json_read_int32(config, "image_size", 1, MAX_TILE_SIDE, &tower->tile_side, error) &&
           json_read_int32(config, "patch_size", 1, MIN(tower->tile_side, TOWER_MAX_PATCH_SIDE),
                           &tower->patch_side, error);
}

static bool count_patches(struct tower_config *tower, struct error *error)
{
    int32_t along = tower->table_side = tower->tile_side / tower->patch_side;
    if (along < 1 || along > TOWER_MAX_PATCHES_ALONG || along % tower->group_side != 0)
        return FAIL(error, "a tile is %d patches wide; that must be a multiple of scale_factor, %d, up to %d",
                    along, tower->group_side, TOWER_MAX_PATCHES_ALONG);
    tower->most_rows = along * along / tower_group_patches(tower);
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
    return json_read_int32(root, "scale_factor", 1, TOWER_MAX_PATCHES_ALONG, &tower->group_side, error) &&
           json_read_int32(root, "image_token_id", 0, model->vocabulary_size - 1, &tower->image_token,
                           error) &&
           count_patches(tower, error);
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
