/* Which name stands for which adapter. A name follows its folder: when the files there change, the next
 * look-up reads them again. Any thread, but those that touch the disk or the hub belong on a worker.
 *
 * An adapter that one of these returns is the caller's to release. */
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
    /* These two can be found again, so the least recently used are forgotten. */
    ORIGIN_REQUEST,
    ORIGIN_FOLDER,
};

struct adapter_failure {
    bool is_missing; /* there is no such adapter, as opposed to one that is broken */
    struct error error;
};

/* `folder` is that of --lora-dir, or NULL. Both must outlive the registry. */
struct adapter_registry *adapter_registry_create(const char *folder, const struct link_setup *setup);
void adapter_registry_destroy(struct adapter_registry *registry);

/* Whether requests for the base of an adapter that is served as the model can be answered. They cannot if the
 * adapter has changed the size of the vocabulary. */
bool adapter_registry_serves_base(const struct adapter_registry *registry);

/* Reads a folder or a hub id, and does not enter it. */
struct adapter *adapter_registry_open(struct adapter_registry *registry, const char *name, const char *source,
                                      struct adapter_failure *failure);
/* Makes the adapter the one of its name. Touches no disk, nor do the next three. */
bool adapter_registry_enter(struct adapter_registry *registry, struct adapter *adapter,
                            enum adapter_origin origin, bool may_replace, struct error *error);
bool adapter_registry_has(struct adapter_registry *registry, const char *name);
/* False if there is none. */
bool adapter_registry_remove(struct adapter_registry *registry, const char *name);
/* Appends all, oldest first. */
void adapter_registry_list(struct adapter_registry *registry, adapter_list *list);

struct adapter *adapter_registry_find(struct adapter_registry *registry, const char *name,
                                      struct adapter_failure *failure);
/* The adapter at `source`, which is entered under `name` unless it is there already. */
struct adapter *adapter_registry_find_at(struct adapter_registry *registry, const char *name,
                                         const char *source, struct adapter_failure *failure);
