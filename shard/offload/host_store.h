/* Items in host memory, found by key and part. The memory comes in chunks of one size, so any chunk serves
 * any item. Not for several threads at once. */
#pragma once

#include <sys/queue.h>

#include "comm/link/offload.h"

struct stored {
    struct offload_key key;
    int32_t part;
    int32_t pins; /* it is not evicted while it has any */
    double stamp;
    bool is_filling; /* from its file, so the contents are not yet valid */
    bool is_on_disk; /* or was, at some time */
    bool is_queued;  /* for the thread that writes */
    LIST_ENTRY(stored) bucket;
    size_t bytes; /* which fill the chunks in order */
    size_t chunk_count;
    char *chunks[];
};

typedef ARRAY(struct stored *) stored_list;

LIST_HEAD(stored_bucket, stored);

struct host_store {
    size_t chunk_bytes;
    size_t chunk_count;
    ARRAY(char *) free_chunks;
    size_t item_count;
    size_t most_items;             /* some take no chunk */
    struct stored_bucket *buckets; /* [most_items] */
};

/* It gets its memory from `host_store_grow`. */
struct host_store host_store_create(size_t chunk_bytes, size_t most_items);
void host_store_grow(struct host_store *store, char *memory, size_t chunks);
void host_store_destroy(struct host_store *store);

struct stored *host_store_find(const struct host_store *store, const struct offload_key *key, int32_t part);
/* Adds an item that has one pin, and evicts those with the lowest stamps for it. NULL if too many are pinned.
 */
struct stored *host_store_add(struct host_store *store, const struct offload_key *key, int32_t part,
                              size_t bytes);
void host_store_remove(struct host_store *store, struct stored *item);
/* Removes all items, pinned or not. */
void host_store_empty(struct host_store *store);
