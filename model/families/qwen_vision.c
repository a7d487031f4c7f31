/* The vision tower of Qwen3-VL and Qwen3.5, and the M-RoPE of their text models. The tower takes a whole
 * image as one tile. Only Qwen3-VL has deepstack. */
#include "model/families/qwen_vision.h"

#include <math.h>

enum {
    MAX_FRAMES = 8,
    MAX_GROUP_SIDE = 8,
    AXES = 3, /* time, row and column */
};

/* What transformers takes where a key is missing. */
struct vision_defaults {
    int32_t image_token;
    int32_t sections[AXES];
    int32_t tap_count; /* 0 if the family has no deepstack */
    int32_t taps[TOWER_MAX_TAPS];
};

/* Reads a list of up to `most` whole numbers, and leaves `values` and `count` alone if the key is missing. */
static bool read_numbers(const cJSON *config, const char *key, int32_t most, int32_t *values, int32_t *count,
                         struct error *error)
{
    const cJSON *list = json_get(config, key);
    if (!list)
        return true;
    bool ok = cJSON_IsArray(list) && cJSON_GetArraySize(list) <= most;
    *count = 0;
    for (const cJSON *item = list->child; ok && item; item = item->next) {
        double value = cJSON_GetNumberValue(item);
        ok = value >= 0 && value <= CONFIG_MAX_HEADS && value == floor(value);
        values[(*count)++] = ok ? (int32_t)value : 0;
    }
    return ok || FAIL(error, "%s must be a list of at most %d whole numbers from 0 to %d", key, most,
                      CONFIG_MAX_HEADS);
}

static bool read_layers(const cJSON *config, struct tower_config *tower, struct error *error)
{
    struct family_settings settings = {TOWER_DEFAULTS, .layers = 27, .mlp.width = 4304,
                                       .rope = {.base = 1e4, .amplitude = 1}};
    const cJSON *rope = json_get(config, "rope_parameters");
    return json_read_int32(config, "depth", 1, STACK_MAX_LAYERS, &settings.layers, error) &&
           json_read_int32(config, "num_heads", 1, CONFIG_MAX_HEADS, &settings.attention.query_heads,
                           error) &&
           config_require_string(rope, "rope_type", "axial", error) &&
           json_read_number(rope, "rope_theta", 1, 1e12, &settings.rope.base, error) &&
           config_read_tower_layers(config, &settings, &tower->stack, error);
}

static bool read_patches(const cJSON *config, struct tower_config *tower, struct error *error)
{
    int32_t channels = TOWER_CHANNELS;
    int32_t places = 2304;
    if (!json_read_int32(config, "in_channels", channels, channels, &channels, error) ||
        !json_read_int32(config, "patch_size", 1, TOWER_MAX_PATCH_SIDE, &tower->patch_side, error) ||
        !json_read_int32(config, "temporal_patch_size", 1, MAX_FRAMES, &tower->frames, error) ||
        !json_read_int32(config, "spatial_merge_size", 1, MAX_GROUP_SIDE, &tower->group_side, error) ||
        !json_read_int32(config, "num_position_embeddings", 1,
                         TOWER_MAX_PATCHES_ALONG * TOWER_MAX_PATCHES_ALONG, &places, error))
        return false;
    tower->table_side = (int32_t)sqrt(places);
    tower->most_rows = TOWER_USUAL_PATCHES / tower_group_patches(tower);
    if (tower->table_side * tower->table_side != places)
        return FAIL(error, "num_position_embeddings is %d; it must be a square", places);
    return tower_group_size(tower) <= CONFIG_MAX_WIDTH ||
           FAIL(error, "spatial_merge_size is %d, which gives the merger more than %d inputs",
                tower->group_side, CONFIG_MAX_WIDTH);
}

/* A tap counts only if the tower has its layer, and the text model a layer to add it to. */
static bool read_taps(const cJSON *config, struct vision_defaults found, struct model_config *model,
                      struct error *error)
{
    struct tower_config *tower = &model->tower;
    if (found.tap_count > 0 && !read_numbers(config, "deepstack_visual_indexes", TOWER_MAX_TAPS, found.taps,
                                             &found.tap_count, error))
        return false;
    for (int32_t i = 0; i < found.tap_count; i++) {
        if (i > 0 && found.taps[i] <= found.taps[i - 1])
            return FAIL(error, "deepstack_visual_indexes must ascend");
        if (found.taps[i] < tower->stack.layer_count && i < model->stack.layer_count)
            tower->taps[tower->tap_count++] = found.taps[i];
    }
    return true;
}

static bool read_sections(const cJSON *text, struct vision_defaults found, struct rope_config *rope,
                          struct error *error)
{
    int32_t count = AXES;
    if (!read_numbers(config_rope_scaling(text), "mrope_section", AXES, found.sections, &count, error))
        return false;
    rope->row_section = found.sections[1];
    rope->column_section = found.sections[2];
    return count == AXES || FAIL(error, "mrope_section must have %d numbers", AXES);
}

static bool read_tower(const cJSON *root, struct vision_defaults defaults, struct model_config *model,
                       struct error *error)
{
    const cJSON *config = json_get(root, "vision_config");
    struct tower_config *tower = &model->tower;
    if (!config)
        return true;
    *tower = (struct tower_config){.kind = TOWER_QWEN,
                                   .patch_side = 16,
                                   .frames = 2,
                                   .group_side = 2,
                                   .output_size = model->stack.hidden_size,
                                   .image_token = defaults.image_token,
                                   .has_mergers = true};
    if (!read_layers(config, tower, error) || !read_patches(config, tower, error) ||
        !read_taps(config, defaults, model, error)) {
        error_prefix(error, "vision_config");
        return false;
    }
    return json_read_int32(root, "image_token_id", 0, INT32_MAX, &tower->image_token, error) &&
           read_sections(json_get(root, "text_config"), defaults, &model->stack.ropes[0], error);
}

bool qwen3_vl_read_tower(const cJSON *root, struct model_config *model, struct error *error)
{
    return read_tower(root, (struct vision_defaults){151655, {24, 20, 20}, 3, {8, 16, 24}}, model, error);
}

bool qwen3_5_read_tower(const cJSON *root, struct model_config *model, struct error *error)
{
    return read_tower(root, (struct vision_defaults){248056, .sections = {11, 11, 10}}, model, error);
}

const struct tensor_names qwen_tower_names = {
    .renames = {{NAME_EMBEDDING, "patch_embed.proj"},
                {NAME_POSITIONS, "pos_embed"},
                {NAME_FINAL_NORM, "merger.norm"},
                {NAME_LAYERS, "blocks"},
                {NAME_NORM_BEFORE_ATTENTION, "norm1"},
                {NAME_QUERY, "attn.qkv"},
                {NAME_KEY, "attn.qkv"},
                {NAME_VALUE, "attn.qkv"},
                {NAME_ATTENTION_OUTPUT, "attn.proj"},
                {NAME_NORM_BEFORE_MLP, "norm2"},
                {NAME_UP, "mlp.linear_fc1"},
                {NAME_DOWN, "mlp.linear_fc2"}},
    .prefixes = {{"model.visual.", "model.visual."}, {"visual.", "visual."}},
};
