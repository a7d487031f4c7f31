/* Whether the served model can answer a route. Its task decides: see model/tasks/traits.h. */
#pragma once

#include "coordinator/api/api.h"

bool ability_has(const struct served_model *model, enum ability ability);
/* On failure the error says what the model can do instead. */
bool ability_require(const struct served_model *model, enum ability ability, struct error *error);

/* Hugging Face's name for the task. */
const char *ability_pipeline_tag(const struct served_model *model);
