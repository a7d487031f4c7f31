/* What Qwen3-VL and Qwen3.5 share around their text models. */
#pragma once

#include "model/families/family.h"

/* clang-format off */
#define QWEN_VISION_PREFIXES {"model.language_model.", ""}, {"language_model.", ""}
/* clang-format on */

/* Fields of a `struct family`. */
#define QWEN_VISION .nested_in = "text_config", .ignored = {"mtp.*", "*visual.*"}
