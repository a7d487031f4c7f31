#include "shard/offload/mover.h"

#include <stdlib.h>

/* A state is moved chunk by chunk, so a shard that has one but few pages needs larger chunks than pages. */
#define CHUNK_BYTES_WITHOUT_PAGES (256 * KIB)

static size_t state_bytes(const struct mover *mover)
{
    return mover->cache->states.slot_floats * sizeof(float);
}

struct mover mover_create(struct backend *backend, const struct kv_cache *cache,
                          const struct kv_cache *drafter_cache)
{
    struct mover mover = {backend,
                          cache,
                          {{cache->entry_pages, cache->entry_page_bytes},
                           {drafter_cache->features, drafter_cache->feature_page_bytes}},
                          .is_busy = memory_new((size_t)cache->pages + cache->state_slots, sizeof(bool))};
    for (int32_t i = 0; i < cache->pool_count; i++)
        mover.page_bytes += backend->ops->kv_pool_packed_bytes(backend, cache->pools[i]);
    for (size_t i = 0; i < COUNT_OF(mover.plain); i++)
        mover.page_bytes += ROUND_UP(mover.plain[i].page_bytes, 16);
    mover.chunk_bytes = mover.page_bytes > 0 ? mover.page_bytes : CHUNK_BYTES_WITHOUT_PAGES;
    return mover;
}

void mover_destroy(struct mover *mover)
{
    free(mover->moves.items);
    free(mover->is_busy);
    free(mover->busy.items);
}

size_t mover_item_bytes(const struct mover *mover, int32_t part, int32_t entry)
{
    const struct cache_groups *groups = &mover->cache->groups;
    if (part == OFFLOAD_STATE)
        return state_bytes(mover);
    bool is_here = part > 0 || entry % cache_groups_team(groups) == mover->cache->team_place;
    return is_here ? mover->page_bytes * (size_t)groups->items[part].tables : 0;
}

size_t mover_own_pages(const struct mover *mover, const struct offload_item *item, int32_t *pages)
{
    const struct kv_cache *cache = mover->cache;
    if (item->part == OFFLOAD_STATE) {
        CHECK(item->page_count == 1 && pages[0] >= 0 && pages[0] < cache->state_slots);
        return state_bytes(mover);
    }
    int32_t team = cache_groups_team(&cache->groups);
    size_t own = 0;
    for (int32_t i = 0; i < item->page_count; i++) {
        CHECK(pages[i] >= 0 && pages[i] / team < cache->pages);
        if (pages[i] % team == cache->team_place)
            pages[own++] = pages[i] / team;
    }
    return own * mover->page_bytes;
}

static void note_busy(struct mover *mover, int32_t index)
{
    if (!mover->is_busy[index])
        ARRAY_PUSH(&mover->busy, index);
    mover->is_busy[index] = true;
}

void mover_add(struct mover *mover, const struct stored *item, const int32_t *pages,
               enum move_direction direction)
{
    const struct kv_cache *cache = mover->cache;
    for (size_t i = 0; i < item->chunk_count; i++) {
        if (item->part != OFFLOAD_STATE) {
            ARRAY_PUSH(&mover->moves, (struct page_move){pages[i], item->chunks[i]});
            note_busy(mover, pages[i]);
            continue;
        }
        size_t done = i * mover->chunk_bytes;
        char *state = (char *)cache->states.values + (size_t)pages[0] * item->bytes;
        mover->backend->ops->move(mover->backend, state + done, item->chunks[i],
                                  MIN(item->bytes - done, mover->chunk_bytes), direction);
        note_busy(mover, cache->pages + pages[0]);
    }
}

void mover_flush(struct mover *mover, enum move_direction direction)
{
    const struct kv_cache *cache = mover->cache;
    struct backend *backend = mover->backend;
    struct page_move *moves = mover->moves.items;
    size_t count = mover->moves.count;
    for (int32_t pool = 0; count > 0 && pool < cache->pool_count; pool++) {
        backend->ops->kv_pool_move(backend, cache->pools[pool], moves, (int32_t)count, direction);
        size_t bytes = backend->ops->kv_pool_packed_bytes(backend, cache->pools[pool]);
        for (size_t i = 0; i < count; i++)
            moves[i].packed += bytes;
    }
    for (const struct plain_pages *pages = mover->plain; pages < mover->plain + COUNT_OF(mover->plain);
         pages++) {
        for (size_t i = 0; pages->page_bytes > 0 && i < count; i++) {
            backend->ops->move(backend, pages->memory + (size_t)moves[i].page * pages->page_bytes,
                               moves[i].packed, pages->page_bytes, direction);
            moves[i].packed += ROUND_UP(pages->page_bytes, 16);
        }
    }
    mover->moves.count = 0;
}

static bool is_page_busy(const struct mover *mover, int32_t page)
{
    int32_t team = cache_groups_team(&mover->cache->groups);
    return page % team == mover->cache->team_place && mover->is_busy[page / team];
}

static bool is_slot_busy(const struct mover *mover, int32_t slot)
{
    return slot >= 0 && mover->is_busy[mover->cache->pages + slot];
}

/* A page that changes hands is among the plan's new pages or its copies. */
static bool touches_busy(const struct mover *mover, const struct plan *plan)
{
    bool touches = false;
    for (size_t i = 0; i < plan->pages.count; i++)
        touches |= is_page_busy(mover, plan->pages.items[i]);
    for (size_t i = 0; i < plan->copies.count; i++)
        touches |= is_page_busy(mover, plan->copies.items[i].source) ||
                   is_page_busy(mover, plan->copies.items[i].target);
    for (size_t i = 0; i < plan->state_copies.count; i++)
        touches |= is_slot_busy(mover, plan->state_copies.items[i].source) ||
                   is_slot_busy(mover, plan->state_copies.items[i].target);
    for (size_t i = 0; i < plan->states.count; i++) {
        const struct plan_state *state = &plan->states.items[i];
        touches |= is_slot_busy(mover, state->source) || is_slot_busy(mover, state->target) ||
                   is_slot_busy(mover, state->snapshot);
    }
    return touches;
}

void mover_guard(struct mover *mover, const struct plan *plan)
{
    if (mover->busy.count == 0 || !touches_busy(mover, plan))
        return;
    mover->backend->ops->await_moves(mover->backend);
    while (mover->busy.count > 0)
        mover->is_busy[mover->busy.items[--mover->busy.count]] = false;
}
