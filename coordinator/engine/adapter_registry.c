#include "coordinator/engine/adapter_registry.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/log.h"
#include "hub/cache.h"
#include "hub/hub.h"

struct entry {
    struct adapter *adapter;
    enum adapter_origin origin;
    uint64_t used_at;
    uint64_t broken_stamp; /* of newer files that could not be read */
};

struct adapter_registry {
    const char *folder;
    const struct link_setup *setup;
    pthread_mutex_t lock; /* guards the rest, and is never held while files are read */
    ARRAY(struct entry) entries;
    uint64_t clock;
};

struct adapter_registry *adapter_registry_create(const char *folder, const struct link_setup *setup)
{
    struct adapter_registry *registry = memory_new(1, sizeof *registry);
    *registry = (struct adapter_registry){.folder = folder, .setup = setup};
    pthread_mutex_init(&registry->lock, NULL);
    return registry;
}

void adapter_registry_destroy(struct adapter_registry *registry)
{
    for (size_t i = 0; i < registry->entries.count; i++)
        adapter_release(registry->entries.items[i].adapter);
    free(registry->entries.items);
    pthread_mutex_destroy(&registry->lock);
    free(registry);
}

bool adapter_registry_serves_base(const struct adapter_registry *registry)
{
    return registry->setup->model.stored_vocabulary_size == 0;
}

/* The caller of these four holds the lock. */

static struct entry *entry_of(const struct adapter_registry *registry, const char *name)
{
    for (size_t i = 0; i < registry->entries.count; i++)
        if (strcmp(registry->entries.items[i].adapter->name, name) == 0)
            return &registry->entries.items[i];
    return NULL;
}

static void drop(struct adapter_registry *registry, struct entry *entry)
{
    adapter_release(entry->adapter);
    const struct entry *end = registry->entries.items + registry->entries.count--;
    memmove(entry, entry + 1, (size_t)(end - entry - 1) * sizeof *entry);
}

/* The registry evicts the least recently used of such adapters. The others were named by an operator. */
static bool can_be_found_again(enum adapter_origin origin)
{
    return origin == ORIGIN_REQUEST || origin == ORIGIN_FOLDER;
}

static bool make_room(struct adapter_registry *registry, enum adapter_origin origin, struct error *error)
{
    size_t remembered = 0;
    struct entry *oldest = NULL;
    for (size_t i = 0; i < registry->entries.count; i++) {
        struct entry *entry = &registry->entries.items[i];
        if (can_be_found_again(entry->origin)) {
            remembered++;
            oldest = !oldest || entry->used_at < oldest->used_at ? entry : oldest;
        }
    }
    if (!can_be_found_again(origin))
        return registry->entries.count - remembered < REGISTRY_MAX_NAMED ||
               FAIL(error, "there are %d adapters already; unload some, or use --lora-dir",
                    REGISTRY_MAX_NAMED);
    if (oldest && remembered >= REGISTRY_MAX_REMEMBERED)
        drop(registry, oldest);
    return true;
}

static bool put(struct adapter_registry *registry, struct adapter *adapter, enum adapter_origin origin,
                struct error *error)
{
    struct entry *entry = entry_of(registry, adapter->name);
    if (!entry && !make_room(registry, origin, error))
        return false;
    struct entry fresh = {.adapter = adapter_keep(adapter), .origin = origin, .used_at = ++registry->clock};
    if (entry) {
        fresh.origin = MIN(origin, entry->origin);
        adapter_release(entry->adapter);
        *entry = fresh;
    } else {
        ARRAY_PUSH(&registry->entries, fresh);
    }
    return true;
}

bool adapter_registry_enter(struct adapter_registry *registry, struct adapter *adapter,
                            enum adapter_origin origin, bool may_replace, struct error *error)
{
    pthread_mutex_lock(&registry->lock);
    bool ok = (may_replace || !entry_of(registry, adapter->name) ||
               FAIL(error, "there is an adapter `%s` already", adapter->name)) &&
              put(registry, adapter, origin, error);
    pthread_mutex_unlock(&registry->lock);
    return ok;
}

/* Returns a copy of the entry, with a reference to its adapter; zeros if there is none. */
static struct entry recall(struct adapter_registry *registry, const char *name)
{
    pthread_mutex_lock(&registry->lock);
    struct entry *entry = entry_of(registry, name);
    if (entry)
        entry->used_at = ++registry->clock;
    struct entry copy = entry ? *entry : (struct entry){0};
    adapter_keep(copy.adapter);
    pthread_mutex_unlock(&registry->lock);
    return copy;
}

bool adapter_registry_has(struct adapter_registry *registry, const char *name)
{
    pthread_mutex_lock(&registry->lock);
    bool found = entry_of(registry, name);
    pthread_mutex_unlock(&registry->lock);
    return found;
}

bool adapter_registry_remove(struct adapter_registry *registry, const char *name)
{
    pthread_mutex_lock(&registry->lock);
    struct entry *entry = entry_of(registry, name);
    if (entry)
        drop(registry, entry);
    pthread_mutex_unlock(&registry->lock);
    return entry;
}

void adapter_registry_list(struct adapter_registry *registry, adapter_list *list)
{
    pthread_mutex_lock(&registry->lock);
    for (size_t i = 0; i < registry->entries.count; i++)
        ARRAY_PUSH(list, adapter_keep(registry->entries.items[i].adapter));
    pthread_mutex_unlock(&registry->lock);
}

struct adapter *adapter_registry_open(struct adapter_registry *registry, const char *name, const char *source,
                                      struct adapter_failure *failure)
{
    failure->is_missing = false;
    if (!*name || strlen(name) > ADAPTER_MAX_NAME_BYTES) {
        error_format(&failure->error, "an adapter's name must have from 1 to %d bytes",
                     ADAPTER_MAX_NAME_BYTES);
        return NULL;
    }
    bool is_from_hub = !file_is_folder(source);
    char *folder = hub_resolve(source, NULL, HUB_ADAPTER, &failure->error);
    struct adapter *adapter = NULL;
    if (folder) {
        adapter = adapter_open(name, source, folder, is_from_hub, registry->setup, &failure->error);
    } else {
        failure->is_missing = !file_exists(source, ADAPTER_CONFIG_FILE);
        error_prefix(&failure->error, "the adapter `%s`", name);
    }
    free(folder);
    return adapter;
}

/* Registers what was read in place of `old`, which may be NULL, unless the name has been given to another
 * adapter meanwhile. Requests that read the same files at once all end up with one adapter, and so with one
 * slot. */
static struct adapter *settle(struct adapter_registry *registry, const struct adapter *old,
                              struct adapter *fresh, enum adapter_origin origin)
{
    pthread_mutex_lock(&registry->lock);
    const struct entry *entry = entry_of(registry, fresh->name);
    struct adapter *current = entry ? entry->adapter : NULL;
    struct error never;
    if (current == old) {
        put(registry, fresh, origin, &never);
    } else if (current && current->stamp == fresh->stamp) {
        adapter_release(fresh);
        fresh = adapter_keep(current);
    }
    pthread_mutex_unlock(&registry->lock);
    return fresh;
}

/* If the files are gone or half written, the adapter stays as it was, and keeps serving while it is
 * resident. */
static struct adapter *follow(struct adapter_registry *registry, struct entry known)
{
    struct adapter *old = known.adapter;
    uint64_t stamp = old->is_from_hub ? 0 : adapter_stamp(old->source);
    if (stamp == 0 || stamp == old->stamp || stamp == known.broken_stamp)
        return old;
    struct adapter_failure failure;
    struct adapter *fresh = adapter_registry_open(registry, old->name, old->source, &failure);
    if (fresh) {
        fresh = settle(registry, old, fresh, known.origin);
        adapter_release(old);
        return fresh;
    }
    log_warning("keeping an adapter as it was, since its new files cannot be used: %s",
                failure.error.message);
    pthread_mutex_lock(&registry->lock);
    struct entry *entry = entry_of(registry, old->name);
    if (entry && entry->adapter == old)
        entry->broken_stamp = stamp;
    pthread_mutex_unlock(&registry->lock);
    return old;
}

/* The path with all links resolved. NULL unless it exists below `root`, which has no links itself. */
static char *path_below(const char *root, const char *folder, const char *name)
{
    char *joined = file_join(folder, name);
    char *path = realpath(joined, NULL);
    free(joined);
    size_t length = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (path && strncmp(path, root, length) == 0 && path[length] == '/')
        return path;
    free(path);
    return NULL;
}

/* An absent file passes, so that the reader reports it. */
static bool stays_below(const char *root, const char *folder, const char *name)
{
    char *path = path_below(root, folder, name);
    bool stays = path || !file_exists(folder, name);
    free(path);
    return stays;
}

/* Returns NULL both for an absent folder and for one outside --lora-dir, so that a client learns nothing of
 * the latter. */
static char *locate(const struct adapter_registry *registry, const char *name)
{
    if (!registry->folder || strlen(name) > ADAPTER_MAX_NAME_BYTES || !hub_is_inner_path(name))
        return NULL;
    char *root = realpath(registry->folder, NULL);
    char *folder = root ? path_below(root, root, name) : NULL;
    if (folder &&
        !(file_exists(folder, ADAPTER_CONFIG_FILE) && stays_below(root, folder, ADAPTER_CONFIG_FILE) &&
          stays_below(root, folder, ADAPTER_WEIGHTS_FILE))) {
        free(folder);
        folder = NULL;
    }
    free(root);
    return folder;
}

static void forget(struct adapter_registry *registry, const struct adapter *adapter)
{
    pthread_mutex_lock(&registry->lock);
    struct entry *entry = entry_of(registry, adapter->name);
    if (entry && entry->adapter == adapter)
        drop(registry, entry);
    pthread_mutex_unlock(&registry->lock);
}

static struct adapter *find_in_folder(struct adapter_registry *registry, const char *name,
                                      struct adapter *old, struct adapter_failure *failure)
{
    char *folder = locate(registry, name);
    struct adapter *adapter = NULL;
    failure->is_missing = !folder;
    if (!folder)
        error_format(&failure->error, "there is no adapter `%.200s`", name);
    else if (old && old->stamp == adapter_stamp(folder) && strcmp(old->folder, folder) == 0)
        adapter = adapter_keep(old);
    else if ((adapter = adapter_open(name, folder, folder, false, registry->setup, &failure->error)))
        adapter = settle(registry, old, adapter, ORIGIN_FOLDER);
    if (old && !adapter)
        forget(registry, old);
    adapter_release(old);
    free(folder);
    return adapter;
}

struct adapter *adapter_registry_find(struct adapter_registry *registry, const char *name,
                                      struct adapter_failure *failure)
{
    struct entry known = recall(registry, name);
    return known.adapter && known.origin != ORIGIN_FOLDER
               ? follow(registry, known)
               : find_in_folder(registry, name, known.adapter, failure);
}

struct adapter *adapter_registry_find_at(struct adapter_registry *registry, const char *name,
                                         const char *source, struct adapter_failure *failure)
{
    struct entry known = recall(registry, name);
    if (known.adapter && strcmp(known.adapter->source, source) == 0)
        return follow(registry, known);
    struct adapter *adapter = adapter_registry_open(registry, name, source, failure);
    /* The request gets the adapter that it asked for, but does not take over a name that an operator has
     * given. */
    if (adapter && known.adapter && !can_be_found_again(known.origin)) {
        bool is_same = adapter->stamp == known.adapter->stamp;
        adapter_release(adapter);
        adapter = is_same ? adapter_keep(known.adapter) : NULL;
        error_format(&failure->error,
                     "the adapter `%s` was loaded from another path; give this one another name", name);
    } else if (adapter) {
        adapter = settle(registry, known.adapter, adapter, ORIGIN_REQUEST);
    }
    adapter_release(known.adapter);
    return adapter;
}
