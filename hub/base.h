/* Resolves a model name that may be a PEFT adapter's, in which case the adapter's base model is meant too. */
#pragma once

#include "hub/hub.h"

struct hub_base {
    char *model;          /* a folder or a hub id */
    char *revision;       /* may be NULL */
    char *adapter_folder; /* NULL if a plain model was named; `model` and `revision` are then as given */
};

/* Like `hub_resolve`, but for an adapter it gives the folder of `base_model_name_or_path`. `base` may be
 * NULL; otherwise free it, even after a failure. */
char *hub_resolve_base(const char *model, const char *revision, unsigned files, struct hub_base *base,
                       struct error *error);
void hub_base_free(struct hub_base *base);
