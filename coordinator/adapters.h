/* The adapters that a command line names, and the room that the shards must keep for them and for later ones.
 */
#pragma once

#include "base/name_list.h"
#include "coordinator/engine/adapter_registry.h"
#include "hub/base.h"

/* What `auto` keeps room for where adapters may come later. */
enum {
    ADAPTERS_USUAL_SLOTS = 8,
    ADAPTERS_USUAL_RANK = 32,
};

struct adapter_options {
    struct name_list modules; /* each NAME=PATH, or JSON with `name` and `path` */
    struct name_list prompt_modules;
    const char *folder;
};

/* What MODEL is called. If it is an adapter, that is entered under the first of `names`. */
struct model_names {
    struct name_list names;
    const struct hub_base *base;
    const char *given; /* MODEL */
};

/* Completes `setup`, which must have the model's config. The registry is NULL if this server will have no
 * adapters; otherwise destroy it, even after a failure. Free `setup->trials` likewise. */
bool adapters_start(const struct adapter_options *options, bool clients_name_paths, struct model_names model,
                    struct link_setup *setup, struct adapter_registry **registry, struct error *error);
