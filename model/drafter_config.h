/* Reads a drafter's config.json, and fits the drafter and its target to each other. */
#pragma once

#include "model/model_config.h"

enum drafter_verdict {
    DRAFTER_FITS,
    DRAFTER_UNSUPPORTED, /* nothing is wrong with the request, but this cannot draft here */
    DRAFTER_WRONG,
};

/* `kind` is DRAFTER_NONE if the config is to say which. A `folder` of NULL stands for the target itself. The
 * target is changed only if the drafter fits; otherwise `error` has the reason. */
enum drafter_verdict drafter_config_load(const char *folder, enum drafter_kind kind,
                                         struct model_config *target, struct model_config *drafter,
                                         struct error *error);

/* A first guess at the time of a pass of the drafter, as a share of a step of its target. The formats are
 * those that are made at load. */
float drafter_cost(const struct model_config *drafter, enum weight_format drafter_format,
                   const struct model_config *target, enum weight_format target_format, bool on_gpu);
