#include "coordinator/schedule/prefix_cache.h"

#include <string.h>

#include "base/numbers.h"

static bool uses_cache(const struct prefix_cache *cache, const struct sequence *sequence)
{
    return (cache->is_on || sequence->request.fork_group) && cache->has_pages;
}

/* Each adapter has a cache of its own. Without prefix caching, so has a fork group. */
static uint64_t root_of(const struct prefix_cache *cache, const struct sequence *sequence)
{
    return page_pool_root(sequence->request.cache_salt ^ sequence->request.adapter ^
                          (cache->is_on ? 0 : sequence->request.fork_group));
}

static struct page_key key_of_page(const struct sequence *sequence, size_t page)
{
    int32_t first = (int32_t)page * KV_PAGE_TOKENS;
    struct page_key key = {.supplied =
                               span_list_digest(sequence->request.spans, first, first + KV_PAGE_TOKENS)};
    sequence_copy_tokens(sequence, (struct range){first, KV_PAGE_TOKENS}, key.tokens);
    return key;
}

void prefix_cache_publish(const struct prefix_cache *cache, struct sequence *sequence)
{
    int32_t full = MIN(sequence->progress.planned, sequence_token_count(sequence)) / KV_PAGE_TOKENS;
    for (; uses_cache(cache, sequence) && sequence->placement.pages_published < full;
         sequence->placement.pages_published++)
        page_pool_publish(cache->pool, sequence->placement.pages.items[sequence->placement.pages_published],
                          &sequence->placement.prefix,
                          key_of_page(sequence, (size_t)sequence->placement.pages_published));
}

int32_t prefix_cache_count(const struct prefix_cache *cache, const struct sequence *sequence, int32_t most)
{
    uint64_t prefix = root_of(cache, sequence);
    int32_t pages = 0;
    while (cache->has_pages && pages < most &&
           page_pool_find(cache->pool, &prefix, key_of_page(sequence, (size_t)pages)) != NO_PAGE)
        pages++;
    return pages;
}

bool prefix_cache_will_serve(const struct prefix_cache *cache, const struct sequence *running,
                             const struct sequence *waiting)
{
    int32_t page = running->placement.pages_published;
    if (!uses_cache(cache, running) || root_of(cache, running) != root_of(cache, waiting) ||
        page >= sequence_token_count(running) / KV_PAGE_TOKENS || page >= sequence_sharable_pages(waiting))
        return false;
    struct page_key coming = key_of_page(running, (size_t)page);
    struct page_key wanted = key_of_page(waiting, (size_t)page);
    return memcmp(&coming, &wanted, sizeof coming) == 0;
}

bool prefix_cache_claim(const struct prefix_cache *cache, struct sequence *sequence, int32_t most,
                        int32_t needed)
{
    struct page_pool *pool = cache->pool;
    sequence->placement.prefix = root_of(cache, sequence);
    while (uses_cache(cache, sequence) && (int32_t)sequence->placement.pages.count < most) {
        int32_t page = page_pool_find(pool, &sequence->placement.prefix,
                                      key_of_page(sequence, sequence->placement.pages.count));
        if (page == NO_PAGE)
            break;
        ARRAY_PUSH(&sequence->placement.pages, page);
        needed -= page_pool_holders(pool, page) > 0;
    }
    if (needed > page_pool_available(pool)) {
        sequence->placement.pages.count = 0;
        return false;
    }
    for (size_t i = 0; i < sequence->placement.pages.count; i++)
        page_pool_share(pool, sequence->placement.pages.items[i]);
    return true;
}
