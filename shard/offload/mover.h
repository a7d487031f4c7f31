/* Moves items between a shard's pools and host memory. A chunk of the host store holds one page of all pools.
 */
#pragma once

#include "comm/link/plan.h"
#include "shard/memory/kv_cache.h"
#include "shard/offload/host_store.h"

struct mover {
    struct backend *backend;
    const struct kv_cache *cache;
    /* What a page has outside the pools. A drafter computes its own cache again, but not the features. */
    struct plain_pages {
        char *memory;
        size_t page_bytes;
    } plain[2];
    size_t page_bytes; /* packed; 0 if the shard has no layer with pages */
    size_t chunk_bytes;
    ARRAY(struct page_move) moves; /* not yet given to the back end */
    /* Which pages, and after them which state slots, a move may still be using. */
    bool *is_busy;
    ARRAY(int32_t) busy;
};

struct mover mover_create(struct backend *backend, const struct kv_cache *cache,
                          const struct kv_cache *drafter_cache);
void mover_destroy(struct mover *mover);

/* This shard's bytes of a part of that entry. */
size_t mover_item_bytes(const struct mover *mover, int32_t part, int32_t entry);
/* Keeps this shard's among an item's `pages`, in its own numbering, and returns the item's bytes here. */
size_t mover_own_pages(const struct mover *mover, const struct offload_item *item, int32_t *pages);

/* `pages` are from `mover_own_pages`. Call `mover_flush` after the last. */
void mover_add(struct mover *mover, const struct stored *item, const int32_t *pages,
               enum move_direction direction);
void mover_flush(struct mover *mover, enum move_direction direction);

/* Makes the plan wait for the moves if it may touch what they use. Otherwise they run beside it. */
void mover_guard(struct mover *mover, const struct plan *plan);
