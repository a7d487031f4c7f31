/* What Qwen3-VL and Qwen3.5 share around their text models. */
#pragma once

#include "model/families/family.h"

/* clang-format off */
#define QWEN_VISION_PREFIXES {"model.language_model.", ""}, {"language_model.", ""}
/* clang-format on */

bool qwen3_vl_read_tower(const cJSON *root, struct model_config *model, struct error *error);
bool qwen3_5_read_tower(const cJSON *root, struct model_config *model, struct error *error);
extern const struct tensor_names qwen_tower_names;

/* Fields of a `struct family`. A checkpoint may have mergers for taps that are never reached. */
#define QWEN_VISION(reader)                                                               \
    .nested_in = "text_config", .read_tower = (reader), .tower_names = &qwen_tower_names, \
    .ignored = {"mtp.*", "*visual.deepstack_merger_list.*"}
