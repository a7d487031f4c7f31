#include "shard/memory/kv_cache.h"

#include <stdlib.h>

#include "base/log.h"
#include "model/entry_pages.h"

enum {
    COPIES_AT_ONCE = 512
};

static size_t ask_backend(void *context, const struct head_layout *heads)
{
    struct backend *backend = context;
    return backend->ops->kv_page_bytes(backend, heads);
}

static struct cache_pools pools_of(const struct cache_groups *groups, const struct model *model,
                                   struct cache_place *places)
{
    return cache_pools_of(model->slice->config, &model->slice->partition, groups,
                          (struct page_sizer){ask_backend, model->backend}, places);
}

static uint64_t entry_bytes_of(const struct cache_groups *groups, const struct model *model,
                               struct entry_place *places)
{
    return entry_pages_of(model->slice->config, model->slice->partition.layers, groups,
                          model->backend->kv_dtype, places)
        .bytes;
}

uint64_t kv_cache_page_bytes(const struct cache_groups *groups, const struct model *model)
{
    return pools_of(groups, model, NULL).page_bytes + entry_bytes_of(groups, model, NULL) +
           kv_cache_feature_bytes(model->slice, model->backend->activation_dtype);
}

/* The part of an error message that says what a sequence needs besides its pages. */
static struct error state_clause(const struct pool_units *units)
{
    struct error clause = {0};
    if (units->state_bytes > 0)
        error_format(&clause, " beside %s for a sequence's recurrent state",
                     size_text(units->state_bytes).text);
    return clause;
}

bool kv_cache_size(struct kv_cache *cache, const struct model *model, const struct link_setup *setup,
                   int32_t seats, struct error *error)
{
    const struct engine_options *engine = &setup->options;
    const struct cache_groups *groups = &cache->groups;
    const struct pool_units *units = &cache->units;
    struct backend *backend = model->backend;
    uint64_t available = backend->ops->memory_available(backend);
    cache->units = pool_size_units(setup, &model->slice->partition, groups,
                                   kv_cache_page_bytes(groups, model) + cache->drafter_page_bytes);
    uint64_t bytes = cache->budget_bytes = pool_size_bytes(engine, units, available, seats);
    if (bytes > available)
        return FAIL(error,
                    "too little memory on %s: --kv-cache-memory-bytes is %s and the weights leave %s a "
                    "shard; lower it",
                    backend->device, size_text(bytes).text, size_text(available).text);

    cache->state_slots = pool_size_slots(engine, units, bytes);
    int32_t pages = pool_size_pages(units, bytes, cache->state_slots);
    int32_t tables = cache_groups_tables(groups);
    const char *remedy = engine->kv_bytes ? "raise --kv-cache-memory-bytes" : "free some memory";
    if (pages < tables)
        return FAIL(error, "too little memory on %s for the KV cache: it has %s and one page needs %s%s; %s",
                    backend->device, size_text(bytes).text,
                    size_text(units->page_bytes * (uint64_t)tables).text, state_clause(units).message,
                    remedy);
    if (engine->max_context && pages < units->context_pages)
        return FAIL(
            error,
            "too little memory on %s for --max-model-len %d: it needs %s of KV cache%s and %s holds %d "
            "tokens; lower it, or %s",
            backend->device, engine->max_context,
            size_text(units->page_bytes * (uint64_t)units->context_pages).text, state_clause(units).message,
            size_text(bytes).text, cache_groups_longest_context(groups, pages, engine->max_context), remedy);
    return true;
}

static bool create_pools(struct kv_cache *cache, struct backend *backend, const struct cache_pools *pools)
{
    for (; cache->pool_count < pools->count; cache->pool_count++) {
        int32_t i = cache->pool_count;
        const struct head_layout *heads = &pools->items[i].heads;
        cache->pools[i] =
            i > 0 && pools->has_views
                ? backend->ops->kv_pool_view(backend, cache->pools[0], heads)
                : backend->ops->kv_pool_create(backend, heads, pools->items[i].layers, cache->pages);
        if (!cache->pools[i])
            return false;
    }
    return true;
}

static bool create_entry_pages(struct kv_cache *cache, struct model *model)
{
    struct range layers = model->slice->partition.layers;
    struct entry_place *places = memory_new((size_t)layers.count * LAYER_MAX_ENTRY_CACHES, sizeof *places);
    cache->entry_page_bytes = entry_bytes_of(&cache->groups, model, places);
    if (cache->entry_page_bytes > 0)
        cache->entry_pages =
            model->backend->ops->allocate(model->backend, cache->pages * cache->entry_page_bytes);
    for (size_t i = 0; cache->entry_pages && i < model->slice->stack.blocks.count; i++) {
        struct block *block = &model->stack.blocks[i];
        for (int32_t index = 0; index < LAYER_MAX_ENTRY_CACHES; index++) {
            struct entry_place place =
                places[(block->slice->layer - layers.first) * LAYER_MAX_ENTRY_CACHES + index];
            struct entry_cache *own = &block->cache.entries[index];
            own->pages = cache->entry_pages + place.offset;
            own->stride = cache->entry_page_bytes;
            own->table = place.table;
        }
    }
    free(places);
    return cache->entry_pages || cache->entry_page_bytes == 0;
}

bool kv_cache_create_pages(struct kv_cache *cache, struct model *model)
{
    struct backend *backend = model->backend;
    struct range layers = model->slice->partition.layers;
    struct cache_place *places = memory_new((size_t)layers.count, sizeof *places);
    struct cache_pools pools = pools_of(&cache->groups, model, places);
    bool ok = create_pools(cache, backend, &pools);
    for (size_t i = 0; i < model->slice->stack.blocks.count; i++) {
        struct block *block = &model->stack.blocks[i];
        struct cache_place place = places[block->slice->layer - layers.first];
        if (place.pool >= 0)
            block->cache = (struct block_cache){cache->pools[place.pool], place.layer, .table = place.table};
    }
    free(places);
    cache->feature_page_bytes = kv_cache_feature_bytes(model->slice, backend->activation_dtype);
    if (ok && cache->feature_page_bytes > 0) {
        model->features.values = cache->features =
            backend->ops->allocate(backend, cache->pages * cache->feature_page_bytes);
        ok = cache->features;
    }
    return ok && create_entry_pages(cache, model);
}

void kv_cache_lend(const struct kv_cache *cache, struct model *drafter)
{
    int32_t table = cache_groups_drafter_table(&cache->groups);
    struct entry_cache *own = &drafter->stack.blocks[0].cache.entries[COMPRESSED_LATEST];
    own->pages = cache->entry_pages;
    own->stride = cache->entry_page_bytes;
    own->table = table;
    size_t width = cache->entry_page_bytes / KV_PAGE_TOKENS / dtype_size(drafter->backend->activation_dtype);
    drafter->features = (struct feature_pages){cache->entry_pages, (int32_t)width, .first_table = table + 1};
}

bool kv_cache_create(struct kv_cache *cache, struct model *model, struct collectives *job,
                     struct error *error)
{
    struct backend *backend = model->backend;
    /* The numbers of slots and pages are common to all shards, so the smallest pools count. */
    cache->state_slots = collectives_least(job, cache->state_slots);
    cache->pages =
        collectives_least(job, pool_size_pages(&cache->units, cache->budget_bytes, cache->state_slots));
    /* The scheduler numbers the pages of a whole team. */
    cache->pages = MIN(cache->pages, INT32_MAX / 2 / cache_groups_team(&cache->groups));

    bool ok =
        kv_cache_create_pages(cache, model) && state_pool_create(&cache->states, model, cache->state_slots);
    return ok || FAIL(error, "too little memory on %s for a KV cache of %s; lower --kv-cache-memory-bytes",
                      backend->device, size_text(cache->budget_bytes).text);
}

static void copy_plain_pages(struct backend *backend, char *pages, uint64_t bytes,
                             const struct page_copy *copies, int32_t count)
{
    for (int32_t i = 0; bytes > 0 && i < count; i++)
        backend->ops->copy(backend, pages + copies[i].target * bytes, pages + copies[i].source * bytes,
                           bytes);
}

void kv_cache_copy(const struct kv_cache *cache, struct backend *backend, const struct page_copy *copies,
                   int32_t count)
{
    int32_t team = cache_groups_team(&cache->groups);
    for (int32_t next = 0; next < count;) {
        struct page_copy own[COPIES_AT_ONCE];
        int32_t taken = 0;
        for (; next < count && taken < COPIES_AT_ONCE; next++)
            if (copies[next].target % team == cache->team_place)
                own[taken++] = (struct page_copy){copies[next].source / team, copies[next].target / team};
        for (int32_t i = 0; i < cache->pool_count; i++)
            backend->ops->kv_pool_copy(backend, cache->pools[i], own, taken);
        copy_plain_pages(backend, cache->entry_pages, cache->entry_page_bytes, own, taken);
        copy_plain_pages(backend, cache->features, cache->feature_page_bytes, own, taken);
    }
}
