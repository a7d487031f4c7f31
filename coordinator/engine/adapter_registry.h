/* Maps names to adapters. When the files in an adapter's folder change, the next look-up reads them again.
 * Any thread may call these functions, but those that touch the disk or the hub belong on a worker. The
 * caller releases each adapter that they return. */
#pragma once

#include "coordinator/engine/adapter.h"

enum {
    ADAPTER_MAX_NAME_BYTES = 1024,
    REGISTRY_MAX_NAMED = 16384,
    REGISTRY_MAX_REMEMBERED = 1024,
};

enum adapter_origin {
    ORIGIN_START,
    ORIGIN_ROUTE,
    ORIGIN_REQUEST,
    ORIGIN_FOLDER,
};

struct adapter_failure {
    bool is_missing; /* there is no such adapter, as opposed to one that is broken */
    struct error error;
};

/* `folder` is --lora-dir, or NULL. It and `setup` must outlive the registry. */
struct adapter_registry *adapter_registry_create(const char *folder, const struct link_setup *setup);
void adapter_registry_destroy(struct adapter_registry *registry);

/* When the served model is an adapter: whether requests for its base model can be answered. They cannot if
 * the adapter has changed the size of the vocabulary. */
bool adapter_registry_serves_base(const struct adapter_registry *registry);

/* Reads an adapter from a folder or a hub id, without registering it. */
struct adapter *adapter_registry_open(struct adapter_registry *registry, const char *name, const char *source,
                                      struct adapter_failure *failure);
/* Registers the adapter under its name. This and the next three functions touch no disk. */
bool adapter_registry_enter(struct adapter_registry *registry, struct adapter *adapter,
                            enum adapter_origin origin, bool may_replace, struct error *error);
bool adapter_registry_has(struct adapter_registry *registry, const char *name);
/* Returns false if no adapter has that name. */
bool adapter_registry_remove(struct adapter_registry *registry, const char *name);
/* Appends all adapters, oldest first. */
void adapter_registry_list(struct adapter_registry *registry, adapter_list *list);

struct adapter *adapter_registry_find(struct adapter_registry *registry, const char *name,
                                      struct adapter_failure *failure);
/* Returns the adapter at `source`, and registers it under `name` unless it is registered already. */
struct adapter *adapter_registry_find_at(struct adapter_registry *registry, const char *name,
                                         const char *source, struct adapter_failure *failure);
