/* What the loaded model can be asked for, which follows from its task. */
#pragma once

#include "coordinator/api/api.h"

enum ability {
    ABILITY_GENERATE,
    ABILITY_EMBED,
    ABILITY_SCORE,
    ABILITY_CLASSIFY,
    ABILITY_POOL, /* any task but generation */
};

bool ability_has(const struct served_model *model, enum ability ability);
/* The error says what the model can do. */
bool ability_require(const struct served_model *model, enum ability ability, struct error *error);

/* Hugging Face's name for the task. */
const char *ability_pipeline_tag(const struct served_model *model);
