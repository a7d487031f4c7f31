#include "shard/offload/host_store.h"

#include <stdlib.h>

/* An eviction sorts all items, so it makes room for this share of the store at once. */
#define EVICTED_DIVISOR 32

struct host_store host_store_create(size_t chunk_bytes, size_t most_items)
{
    return (struct host_store){chunk_bytes, .most_items = most_items,
                               .buckets = memory_new(most_items, sizeof(struct stored_bucket))};
}

void host_store_grow(struct host_store *store, char *memory, size_t chunks)
{
    for (size_t i = chunks; i > 0; i--)
        ARRAY_PUSH(&store->free_chunks, memory + (i - 1) * store->chunk_bytes);
    store->chunk_count += chunks;
}

static stored_list list_items(const struct host_store *store, bool with_pinned)
{
    stored_list list = {0};
    ARRAY_RESERVE(&list, store->item_count + 1);
    for (size_t i = 0; i < store->most_items; i++)
        for (struct stored *item = LIST_FIRST(&store->buckets[i]); item; item = LIST_NEXT(item, bucket))
            if (with_pinned || item->pins == 0)
                list.items[list.count++] = item;
    return list;
}

void host_store_destroy(struct host_store *store)
{
    stored_list all = list_items(store, true);
    for (size_t i = 0; i < all.count; i++)
        free(all.items[i]);
    free(all.items);
    free(store->buckets);
    free(store->free_chunks.items);
}

static struct stored_bucket *bucket_of(const struct host_store *store, const struct offload_key *key,
                                       int32_t part)
{
    uint64_t hash;
    memcpy(&hash, key->bytes, sizeof hash);
    return &store->buckets[(hash + (uint64_t)part) % store->most_items];
}

struct stored *host_store_find(const struct host_store *store, const struct offload_key *key, int32_t part)
{
    struct stored *item = LIST_FIRST(bucket_of(store, key, part));
    while (item && (item->part != part || memcmp(&item->key, key, sizeof *key) != 0))
        item = LIST_NEXT(item, bucket);
    return item;
}

void host_store_remove(struct host_store *store, struct stored *item)
{
    for (size_t i = 0; i < item->chunk_count; i++)
        ARRAY_PUSH(&store->free_chunks, item->chunks[i]);
    LIST_REMOVE(item, bucket);
    store->item_count--;
    free(item);
}

void host_store_empty(struct host_store *store)
{
    stored_list all = list_items(store, true);
    for (size_t i = 0; i < all.count; i++)
        host_store_remove(store, all.items[i]);
    free(all.items);
}

static int by_stamp(const void *one, const void *other)
{
    double first = (*(struct stored *const *)one)->stamp;
    double second = (*(struct stored *const *)other)->stamp;
    return (first > second) - (first < second);
}

static bool has_room(const struct host_store *store, size_t chunks, size_t items)
{
    return store->free_chunks.count >= chunks && store->item_count + items <= store->most_items;
}

static void evict_for(struct host_store *store, size_t chunks)
{
    stored_list oldest = list_items(store, false);
    qsort(oldest.items, oldest.count, sizeof(struct stored *), by_stamp);
    chunks += store->chunk_count / EVICTED_DIVISOR;
    for (size_t i = 0; i < oldest.count && !has_room(store, chunks, 1 + store->most_items / EVICTED_DIVISOR);
         i++)
        host_store_remove(store, oldest.items[i]);
    free(oldest.items);
}

struct stored *host_store_add(struct host_store *store, const struct offload_key *key, int32_t part,
                              size_t bytes)
{
    size_t chunks = DIVIDE_UP(bytes, store->chunk_bytes);
    if (!has_room(store, chunks, 1) && chunks <= store->chunk_count)
        evict_for(store, chunks);
    if (!has_room(store, chunks, 1))
        return NULL;
    struct stored *item = memory_new(1, sizeof *item + chunks * sizeof *item->chunks);
    *item = (struct stored){*key, part, .pins = 1, .bytes = bytes, .chunk_count = chunks};
    for (size_t i = 0; i < chunks; i++)
        item->chunks[i] = store->free_chunks.items[--store->free_chunks.count];
    LIST_INSERT_HEAD(bucket_of(store, key, part), item, bucket);
    store->item_count++;
    return item;
}
