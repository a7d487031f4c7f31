#include "shard/memory/kv_cache.h"

#include <stdlib.h>

#include "base/log.h"
#include "shard/memory/limits.h"
#include "shard/memory/pool_size.h"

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

uint64_t kv_cache_page_bytes(const struct cache_groups *groups, const struct model *model)
{
    return pools_of(groups, model, NULL).page_bytes;
}

bool kv_cache_size(struct kv_cache *cache, const struct model *model, const struct link_setup *setup,
                   int32_t seats, struct error *error)
{
    const struct engine_options *engine = &setup->options;
    const struct cache_groups *groups = &cache->groups;
    struct backend *backend = model->backend;
    int32_t context = limits_context(setup);
    uint64_t available = backend->ops->memory_available(backend);
    uint64_t page = kv_cache_page_bytes(groups, model);
    uint64_t page_of_all_layers = page * (uint64_t)cache_groups_tables(groups);
    uint64_t one_context = page * (uint64_t)cache_groups_most_pages(groups, context, CACHE_CHUNK_ROWS);

    uint64_t bytes = pool_size_bytes(engine, available, one_context, seats);
    if (bytes > available)
        return FAIL(error,
                    "too little memory on %s: --kv-cache-memory-bytes is %s and the weights leave %s a "
                    "shard; lower it",
                    backend->device, size_text(bytes).text, size_text(available).text);
    const char *remedy = engine->kv_bytes ? "raise --kv-cache-memory-bytes" : "free some memory";
    if (bytes < page_of_all_layers)
        return FAIL(error, "too little memory on %s for the KV cache: it has %s and one page needs %s; %s",
                    backend->device, size_text(bytes).text, size_text(page_of_all_layers).text, remedy);
    cache->pages = (int32_t)MIN(bytes / page, (uint64_t)INT32_MAX / KV_PAGE_TOKENS);
    if (engine->max_context && bytes < one_context)
        return FAIL(error,
                    "too little memory on %s for --max-model-len %d: it needs %s of KV cache and %s holds %d "
                    "tokens; lower it, or %s",
                    backend->device, engine->max_context, size_text(one_context).text, size_text(bytes).text,
                    cache_groups_longest_context(groups, cache->pages, context), remedy);
    return true;
}

/* Page numbers are common to all shards, so the smallest pool counts. */
static void agree_on_pages(struct kv_cache *cache, struct collectives *job)
{
    int32_t *pages = memory_new((size_t)job->count, sizeof *pages);
    job->all_gather(job, &cache->pages, pages, sizeof *pages);
    for (int32_t rank = 0; rank < job->count; rank++)
        cache->pages = MIN(cache->pages, pages[rank]);
    free(pages);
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

bool kv_cache_create(struct kv_cache *cache, struct model *model, struct collectives *job,
                     struct error *error)
{
    struct backend *backend = model->backend;
    struct range layers = model->slice->partition.layers;
    agree_on_pages(cache, job);

    struct cache_place *places = memory_new((size_t)layers.count, sizeof *places);
    struct cache_pools pools = pools_of(&cache->groups, model, places);
    cache->bytes = (uint64_t)cache->pages * pools.page_bytes;
    bool ok = create_pools(cache, backend, &pools);
    for (size_t i = 0; i < model->slice->stack.blocks.count; i++) {
        struct block *block = &model->stack.blocks[i];
        struct cache_place place = places[block->slice->layer - layers.first];
        if (place.pool >= 0)
            block->cache = (struct block_cache){cache->pools[place.pool], place.layer, .table = place.table};
    }
    free(places);
    return ok || FAIL(error, "too little memory on %s for a KV cache of %s; lower --kv-cache-memory-bytes",
                      backend->device, size_text(cache->bytes).text);
}

void kv_cache_copy(const struct kv_cache *cache, struct backend *backend, const struct page_copy *copies,
                   int32_t count)
{
    for (int32_t i = 0; i < cache->pool_count; i++)
        backend->ops->kv_pool_copy(backend, cache->pools[i], copies, count);
}
