/* Opens the adapters that the command line names, and sizes the shards' adapter slots for them and for those
 * loaded later. */
#pragma once

#include "base/name_list.h"
#include "coordinator/engine/adapter_registry.h"
#include "hub/base.h"

/* What `auto` reserves if more adapters may be loaded while the server runs. */
enum {
    ADAPTERS_USUAL_SLOTS = 8,
    ADAPTERS_USUAL_RANK = 32,
};

struct adapter_options {
    struct name_list modules; /* each NAME=PATH, or JSON with `name` and `path` */
    struct name_list prompt_modules;
    const char *folder;
};

/* The names of the served model. If MODEL is an adapter, it is registered under the first of `names`. */
struct model_names {
    struct name_list names;
    const struct hub_base *base;
    const char *given; /* MODEL, as given on the command line */
};

/* Fills in the adapter settings of `setup`, which must already have the model's config. `*registry` is NULL
 * if this server will have no adapters; otherwise destroy it, even after a failure. Free `setup->trials`
 * likewise. */
bool adapters_start(const struct adapter_options *options, bool clients_name_paths, struct model_names model,
                    struct link_setup *setup, struct adapter_registry **registry, struct error *error);
