#include "coordinator/api/response_store.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/queue.h>

/* For the entry's node in the tree, and the allocator's own records. */
#define OVERHEAD_BYTES 64

/* One allocation: the parts and then the id follow the struct. */
struct stored {
    struct response_name name;
    TAILQ_ENTRY(stored) by_use;
    size_t bytes;
    size_t lengths[STORED_PART_COUNT];
    char texts[];
};

struct response_store {
    pthread_mutex_t lock;
    size_t limit;
    size_t bytes;
    void *by_name;               /* a tree of entries, for tsearch */
    TAILQ_HEAD(, stored) by_use; /* the least recently used first */
};

static int compare_names(const void *left, const void *right)
{
    const struct response_name *first = left;
    const struct response_name *second = right;
    return first->owner != second->owner ? (first->owner < second->owner ? -1 : 1)
                                         : strcmp(first->id, second->id);
}

struct response_store *response_store_create(int64_t limit)
{
    struct response_store *store = memory_new(1, sizeof *store);
    pthread_mutex_init(&store->lock, NULL);
    store->limit = (size_t)limit;
    TAILQ_INIT(&store->by_use);
    return store;
}

void response_store_destroy(struct response_store *store)
{
    if (!store)
        return;
    tdestroy(store->by_name, free);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

static void remove_entry(struct response_store *store, struct stored *entry)
{
    tdelete(entry, &store->by_name, compare_names);
    TAILQ_REMOVE(&store->by_use, entry, by_use);
    store->bytes -= entry->bytes;
    free(entry);
}

void response_store_add(struct response_store *store, struct response_name name,
                        const struct buffer *const parts[STORED_PART_COUNT])
{
    size_t size = sizeof(struct stored) + strlen(name.id) + 1;
    for (int part = 0; part < STORED_PART_COUNT; part++)
        size += parts[part]->length;
    if (size + OVERHEAD_BYTES > store->limit)
        return;
    struct stored *entry = memory_new(1, size);
    char *at = entry->texts;
    for (int part = 0; part < STORED_PART_COUNT; part++)
        at = mempcpy(at, buffer_text(parts[part]), entry->lengths[part] = parts[part]->length);
    entry->name = (struct response_name){memcpy(at, name.id, strlen(name.id) + 1), name.owner};
    entry->bytes = size + OVERHEAD_BYTES;

    pthread_mutex_lock(&store->lock);
    struct stored **node = tsearch(entry, &store->by_name, compare_names);
    CHECK(node && *node == entry); /* ids are random, and long enough never to repeat */
    TAILQ_INSERT_TAIL(&store->by_use, entry, by_use);
    store->bytes += entry->bytes;
    for (struct stored *oldest = TAILQ_FIRST(&store->by_use), *next; store->bytes > store->limit;
         oldest = next) {
        next = TAILQ_NEXT(oldest, by_use);
        remove_entry(store, oldest);
    }
    pthread_mutex_unlock(&store->lock);
}

static struct stored *find(struct response_store *store, struct response_name name, struct error *error)
{
    struct stored **node = tfind(&name, &store->by_name, compare_names);
    if (!node)
        error_format(
            error,
            "the response '%.100s' is not stored: it has expired or was deleted, or it was made with "
            "store false, another API key or another server; send the whole conversation, or raise "
            "--max-stored-response-bytes",
            name.id);
    return node ? *node : NULL;
}

bool response_store_read(struct response_store *store, struct response_name name, enum stored_part part,
                         struct buffer *out, struct error *error)
{
    pthread_mutex_lock(&store->lock);
    struct stored *entry = find(store, name, error);
    if (entry) {
        TAILQ_REMOVE(&store->by_use, entry, by_use);
        TAILQ_INSERT_TAIL(&store->by_use, entry, by_use);
        size_t start = part == STORED_HISTORY ? entry->lengths[STORED_RESPONSE] : 0;
        buffer_append(out, entry->texts + start, entry->lengths[part]);
    }
    pthread_mutex_unlock(&store->lock);
    return entry;
}

bool response_store_delete(struct response_store *store, struct response_name name, struct error *error)
{
    pthread_mutex_lock(&store->lock);
    struct stored *entry = find(store, name, error);
    bool found = entry;
    if (found)
        remove_entry(store, entry);
    pthread_mutex_unlock(&store->lock);
    return found;
}
