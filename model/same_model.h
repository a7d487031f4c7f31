/* Whether a folder holds other weights of the model that is being served. */
#pragma once

#include "model/model_config.h"

/* `served` is the served model's config.json with `overrides` applied, and `quantization` is what was read
 * from it. The configs are compared by what they mean, since a trainer that saves a model spells its config
 * anew. The error names the keys that differ. */
bool same_model_check(const struct cJSON *served, const char *folder, const char *overrides,
                      const struct quantization_config *quantization, struct error *error);
